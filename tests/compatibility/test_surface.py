from importlib import import_module
from pathlib import Path

from tests.compatibility.surface import MODULES, RECORD, surface


def test_programs_keep_working_and_nothing_is_public_by_accident():
    recorded, current = set(RECORD.read_text().splitlines()), set(surface())
    assert not recorded - current, "a program may rely on these, so put them back"
    assert not current - recorded, "if they are meant: python -m tests.compatibility.surface"


def test_the_manual_lists_every_public_name():
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    names = [name for module in MODULES for name in import_module(module).__all__]
    assert [name for name in names if name not in page] == []
