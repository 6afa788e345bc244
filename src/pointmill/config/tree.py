"""Settings as nested mappings, before they are typed."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from pydantic import BaseModel

from pointmill.errors import ConfigError, PointmillError

INHERITED = "_inherited_"

MOST_LEVELS = 50
MOST_VALUES = 100_000  # keys included; ImageNet's longest list of labels has 21,843


class Tree(dict[str, Any]):
    """A dict whose keys are also attributes, as other tools' configs are."""

    @classmethod
    def of(cls, config: Any) -> "Tree":
        """A deep copy of a mapping, typed settings or an OmegaConf object."""
        if not isinstance(tree := _copy(config, cls, count()), Tree):
            raise PointmillError(f"A config must be a mapping, not a {type(config).__name__}.")
        return tree

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def at(self, key: str, default: Any = None) -> Any:
        """The value at a dotted key. `null` counts as absent."""
        node: Any = self
        for name in key.split("."):
            node = node.get(name) if isinstance(node, Mapping) else None
        return default if node is None else node


def plain(node: Any) -> Any:
    """A deep copy made of dicts and lists."""
    return _copy(node, dict, count())


def _copy(node: Any, mapping: type[dict[str, Any]], copied: Iterator[int], level: int = 0) -> Any:
    if level > MOST_LEVELS:
        raise ConfigError(f"A config is nested over {MOST_LEVELS} levels deep. Flatten it.")
    if next(copied) > MOST_VALUES:
        raise ConfigError(f"A config has over {MOST_VALUES:,} values. Leave some out.")
    if isinstance(node, BaseModel):
        node = node.model_dump(mode="json")
    elif type(node).__module__.startswith("omegaconf"):
        from omegaconf import OmegaConf

        node = OmegaConf.to_container(node, resolve=True)
    if isinstance(node, Mapping):
        return mapping({k: _copy(value, mapping, copied, level + 1) for k, value in node.items()})
    if isinstance(node, list | tuple):
        return [_copy(item, mapping, copied, level + 1) for item in node]
    return node


def merge(base: Any, over: Any) -> Any:
    """Lay `over` on a copy of `base`.

    Mappings merge, unless the later one says `_inherited_: false`. All else is replaced.
    """
    return _merge_into(plain(base), plain(over))


def _merge_into(base: Any, over: Any) -> Any:
    if not isinstance(over, dict):
        return over
    merged = base if isinstance(base, dict) and over.get(INHERITED, True) else {}
    for key, value in over.items():
        if key != INHERITED:
            merged[key] = _merge_into(merged.get(key), value)
    return merged


def assign(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set the value at a dotted key, where a number picks from a list."""
    node: Any = tree
    *sections, last = names = key.split(".")
    if len(names) > MOST_LEVELS:
        raise ConfigError(f"{key[:40]}...: a key may have {MOST_LEVELS} parts at most. Shorten it.")
    for depth, name in enumerate(names):
        place: Any = name
        if isinstance(node, list):
            if not (name.isdecimal() and int(name) < len(node)):
                owner = ".".join(names[:depth])
                raise PointmillError(f"{key}: {owner} is a list of {len(node)}. Count from 0.")
            place = int(name)
        elif depth < len(sections) and not isinstance(node.get(name), dict | list):
            node[name] = {}
        if depth == len(sections):
            node[place] = value
        elif not isinstance(node := node[place], dict | list):
            raise PointmillError(f"{key}: {'.'.join(names[: depth + 1])} has no {last}.")


def leaves(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is not a mapping, with its dotted key."""
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
