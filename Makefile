PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-install lint bench-accuracy bench-speed

demo: $(READY)
	$(BIN)/pointmill demo

test: $(READY)
	$(BIN)/pytest

# Builds a wheel and installs it, and the repository's HEAD, into fresh environments.
test-install: $(READY)
	$(BIN)/pytest -m install

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-accuracy: $(READY)
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

bench-speed: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[all,dev]"
	touch $@
