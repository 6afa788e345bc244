"""The books that a translation keeps, so that no key is passed over in silence."""

from collections.abc import Collection, Mapping
from typing import Any

from pointmill.config.tree import Tree, assign, leaves


class Translation:
    def __init__(self, dialect: str, document: Mapping[str, Any]) -> None:
        self.dialect, self.document = dialect, Tree.of(document)
        self.settings: dict[str, Any] = {}  # ours
        self.differences: list[str] = []  # where we follow a key in another way
        self._lacking: dict[str, tuple[list[str], Collection[str]]] = {}
        self._taken: set[str] = set()

    def take(self, key: str, default: Any = None) -> Any:
        """The value at a dotted key, which now counts as having an effect."""
        self._taken.add(key)
        return self.document.at(key, default)

    def put(self, key: str, value: Any) -> None:
        if value is not None:
            assign(self.settings, key, value)

    def carry(self, keys: Mapping[str, str]) -> None:
        """Each of their keys to one of ours, unchanged."""
        for theirs, ours in keys.items():
            self.put(ours, self.take(theirs))

    def has(self, kind: str, name: object, ours: Collection[str]) -> bool:
        """Whether `name` is among ours. If not, it is noted as lacking."""
        if str(name) not in ours:
            self._lacking.setdefault(kind, ([], ours))[0].append(str(name))
        return str(name) in ours

    def symmetric_scale(self, least: float, most: float) -> float:
        """Our scale goes as far up as down."""
        if abs(least + most - 2) > 1e-6:
            self.differences.append(f"Scaling from {least} to {most} is made even around 1.")
        return round(max(most - 1, 1 - least), 9)

    @property
    def lacking(self) -> list[str]:
        return [
            f"no {kind} {', '.join(dict.fromkeys(names))} (it has {', '.join(ours)})"
            for kind, (names, ours) in self._lacking.items()
        ]

    @property
    def without_effect(self) -> list[str]:
        """The shortest keys that cover what nothing took."""

        def related(key: str) -> bool:
            return any(f"{taken}.".startswith(f"{key}.") for taken in self._taken)

        found: dict[str, None] = {}
        for key, value in leaves(self.document):
            names = key.split(".")
            stems = [".".join(names[: depth + 1]) for depth in range(len(names))]
            if value is not None and not self._taken.intersection(stems):
                found[next((stem for stem in stems[1:] if not related(stem)), key)] = None
        return list(found)
