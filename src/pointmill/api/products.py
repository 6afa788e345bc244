"""The function of each product, which is made from its typed options.

Each takes files, folders and globs. A bad file is listed in the report's `failed`, and the product
is made from the others.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any

from pointmill.errors import PointmillError
from pointmill.products.table import PRODUCTS, load

if TYPE_CHECKING:
    from pointmill.collection.report import Report


def __getattr__(name: str) -> Any:
    if name not in PRODUCTS:
        raise AttributeError(name)
    return _function(name)


@cache
def _function(name: str) -> Callable[..., "Report"]:
    def function(*given: Any, **named: Any) -> "Report":
        kind = load(name)
        from pointmill.config.settings import validate
        from pointmill.products.product import SharedOptions
        from pointmill.products.run import make

        values = _signature(name).bind(*given, **named).arguments
        product, shared = (
            validate(own, {key: values[key] for key in values.keys() & own.model_fields.keys()})
            for own in (kind, SharedOptions)
        )
        return make(product, values["inputs"], values[kind.TARGET.name], shared)  # type: ignore[arg-type]

    function.__name__ = function.__qualname__ = name
    with suppress(PointmillError):  # a call says which extra is missing
        function.__doc__ = f"{load(name).__doc__}\n\n{__doc__.partition(chr(10) * 2)[2]}"
        function.__signature__ = _signature(name)  # type: ignore[attr-defined]
    return function


def _signature(name: str) -> Signature:
    kind = load(name)
    from pointmill.products.product import SharedOptions

    places = (
        Parameter(own, Parameter.POSITIONAL_OR_KEYWORD)
        for own in (*kind.ARGUMENTS, "inputs", kind.TARGET.name)
    )
    options = (
        Parameter(key, Parameter.KEYWORD_ONLY, default=field.default, annotation=field.annotation)
        for key, field in (kind.model_fields | SharedOptions.model_fields).items()
        if key not in kind.ARGUMENTS
    )
    return Signature([*places, *options])
