"""Plug-in registries: built-in classes, those registered at run time, and entry points."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

from pointmill.errors import PointmillError, UnknownNameError

Factory = Callable[..., Any]
F = TypeVar("F", bound=Factory)


class Registry:
    """Looks up classes or factories by name.

    `own` has `module:name` for each built-in one. Packages add theirs to the entry point `group`.
    """

    def __init__(self, kind: str, group: str, own: Mapping[str, str]) -> None:
        self._kind, self._group = kind, group
        self._built_in = {name: EntryPoint(name, target, group) for name, target in own.items()}
        self._registered: dict[str, Factory] = {}

    def register(self, factory: F | None = None, *, name: str | None = None) -> Any:
        """Add a class, as `register(cls)` or `@register()`. A notebook may define it again."""
        if factory is None:
            return lambda factory: self.register(factory, name=name)
        name = name or factory.__name__
        earlier = self._registered.get(name, factory)
        if name in self._built_in or _origin(earlier) != _origin(factory):
            raise PointmillError(f"There is a {self._kind} {name} already. Register another name.")
        self._registered[name] = factory
        return factory

    def get(self, name: str) -> Factory:
        if name in self._registered:
            return self._registered[name]
        entry_point = self._built_in.get(name) or self._installed().get(name)
        if entry_point is None:
            known = ", ".join(self.names())
            raise UnknownNameError(f"There is no {self._kind} {name!r}. Use one of: {known}.")
        try:
            return entry_point.load()
        except (ImportError, AttributeError) as error:
            raise PointmillError(
                f"The {self._kind} {name} cannot be loaded from {entry_point.value} ({error}). "
                "Install its package again."
            ) from error

    def build(self, name: str, options: Mapping[str, Any], *arguments: str) -> Factory:
        """A class's instance, or a function with its `options`, that takes these `arguments`."""
        factory = self.get(name)
        try:
            built: Any = factory(**options) if inspect.isclass(factory) else factory
            keywords = {} if inspect.isclass(factory) else options
            inspect.signature(getattr(built, "forward", built)).bind(*arguments, **keywords)
        except TypeError as error:
            raise PointmillError(
                f"The {self._kind} {name} does not fit ({error}). It must take its options as "
                f"keywords, and be callable with ({', '.join(arguments)})."
            ) from error
        return partial(built, **keywords) if keywords else built

    def names(self) -> list[str]:
        return sorted({*self._built_in, *self._registered, *self._installed()})

    def plug_ins(self) -> list[str]:
        """The names that are not built in."""
        return [name for name in self.names() if name not in self._built_in]

    def __contains__(self, name: object) -> bool:
        return name in self._built_in or name in self.names()

    @contextmanager
    def temporarily(self, name: str, factory: Factory) -> Iterator[None]:
        """Register `factory` under `name` for the length of the block only."""
        before = self._registered
        self._registered = {**before, name: factory}
        try:
            yield
        finally:
            self._registered = before

    def _installed(self) -> dict[str, EntryPoint]:
        return {point.name: point for point in entry_points(group=self._group)}


def _origin(factory: Factory) -> tuple[str, str]:
    return factory.__module__, factory.__qualname__
