PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-install lint fuzz bench-accuracy bench-speed bench-formats bench-training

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

fuzz: $(READY)
	$(BIN)/python -m tests.fuzz $(ARGS)

bench-accuracy: $(READY)
	$(BIN)/python -m benchmarks.accuracy $(ARGS)

bench-speed: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-training: $(READY)
	$(BIN)/python -m benchmarks.training $(ARGS)

bench-formats: $(READY)
	$(BIN)/python -m benchmarks.formats $(ARGS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[all,dev]"
	touch $@
