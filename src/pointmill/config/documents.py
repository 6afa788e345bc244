"""YAML as people write it, and files that build on others through `_base_`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from pointmill.config.tree import plain
from pointmill.errors import PointmillError, reading_path

CONFIG_SUFFIXES = (".yaml", ".yml")

_BASE = "_base_"
_TRAPS = {
    b"\t": "has a tab; indent with spaces",
    "\N{NO-BREAK SPACE}".encode(): "has a no-break space; type a plain one",
    b"```": "has a code fence; remove it",
}


class _Loader(yaml.SafeLoader):
    """Safe, and without YAML 1.1's surprises: `010` is ten, `1:30` is text, `1e-3` a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen: dict[str, Any] = {}
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                given = self.construct_object(value, deep=True)
                if seen.setdefault(key.value, given) != given:
                    problem = f"{key.value} is given twice, with different values"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:
            return node.value
        return int(node.value) if node.value.isdecimal() else super().construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_yaml(content: bytes, owner: object) -> Any:
    try:
        return plain(yaml.load(content, _Loader))
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        lines = list(enumerate(content.splitlines(), 1))[max(number - 1, 0) : number + 1]
        traps = [f"line {n} {t}" for n, line in lines for mark, t in _TRAPS.items() if mark in line]
        cause = traps[-1] if traps else f"line {number + 1}: {error.problem}"
        if "unknown escape" in cause or "hexadecimal" in cause:
            cause += "; put a path with backslashes in single quotes"
        raise PointmillError(f"{owner}: not valid YAML ({cause}).") from None
    except yaml.YAMLError:
        raise PointmillError(f"{owner}: not YAML text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise PointmillError(f"{owner}: not valid YAML ({error}).") from None


def read_layers(path: Path, heirs: tuple[Path, ...] = ()) -> list[tuple[Path, dict[str, Any]]]:
    """The file's mapping, after those of the files that it inherits from."""
    if path.resolve() in (heir.resolve() for heir in heirs):
        circle = " -> ".join(map(str, (*heirs, path)))
        raise PointmillError(f"{heirs[0]}: its {_BASE} goes in a circle ({circle}). Break it.")
    if heirs and not path.is_file():
        raise PointmillError(f"{heirs[-1]}: its {_BASE}, {path}, is not there. Check that path.")
    with reading_path(path):
        document = parse_yaml(path.read_bytes(), path)
    if not isinstance(document, Mapping):
        cause = "it is empty" if document is None else "it is not a mapping"
        raise PointmillError(f"{path}: {cause}. Write lines such as `data: {{path: tiles/}}`.")
    own = dict(document)
    bases = own.pop(_BASE, None) or []
    layers = []
    for base in bases if isinstance(bases, list) else [bases]:
        layers += read_layers(path.parent / str(base).replace("\\", "/"), (*heirs, path))
    return [*layers, (path, own)]


def to_yaml(tree: Mapping[str, Any]) -> str:
    """Mappings get a line for each key, and lists of plain values one line in all."""

    class Dumper(yaml.SafeDumper):
        def represent_list(self, items: Any) -> yaml.SequenceNode:
            flat = not any(isinstance(item, dict) for item in items)
            return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=flat)

    Dumper.add_representer(list, Dumper.represent_list)
    Dumper.yaml_implicit_resolvers = _Loader.yaml_implicit_resolvers
    return yaml.dump(plain(tree), Dumper=Dumper, sort_keys=False, allow_unicode=True)


def parse_overrides(options: list[str]) -> dict[str, Any]:
    """From `KEY=VALUE` arguments, whose values are YAML."""
    settings = {}
    for option in options:
        key, equals, value = option.partition("=")
        if not equals:
            raise PointmillError(
                f"{option}: expected KEY=VALUE. Give one folder or config, then any settings."
            )
        settings[key.strip()] = parse_yaml(value.encode(errors="surrogateescape"), option)
    return settings
