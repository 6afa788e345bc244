"""Running calls at once on an engine whose objects threads cannot share."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class ObjectPool(Generic[T]):
    """Lends each caller an object of its own. One that is not given back is dropped.

    It needs no lock, as a list's `pop` and `append` are atomic.
    """

    def __init__(self, make: Callable[[], T], first: T) -> None:
        self._make, self._idle = make, [first]
        self.give_back = self._idle.append

    def take(self) -> T:
        try:
            return self._idle.pop()
        except IndexError:
            return self._make()
