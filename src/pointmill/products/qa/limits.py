"""The limits of a specification: the built-in ones, and a client's own in a YAML file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from pointmill.config.documents import line_of, read_yaml
from pointmill.config.settings import Settings, validate
from pointmill.errors import PointmillError
from pointmill.formats.projection import require_crs
from pointmill.products.lengths import parse_limit
from pointmill.products.product import checked_by, parsed_by


def _percent(given: Any) -> Any:
    return given.strip().removesuffix("%").replace(",", ".") if isinstance(given, str) else given


def _no_fraction(percent: float) -> float:
    if percent <= 1:
        raise ValueError("Give a percentage, as in 95")
    return percent


def _listed(given: Any) -> Any:
    return re.findall(r"[^,;\s]+", str(given)) if isinstance(given, str | int) else given


_Percent = Annotated[float, BeforeValidator(_percent), Field(ge=0, le=100)]
_Most = Annotated[_Percent, AfterValidator(_no_fraction)]
_Length = Annotated[float, parsed_by(parse_limit)]
_Codes = Annotated[tuple[Annotated[int, Field(ge=0, le=255)], ...], BeforeValidator(_listed)]


class Limits(Settings):
    """What a delivery must reach. The defaults are the mild limits, and None is not checked."""

    coverage: _Most | None = 98.0
    density: Annotated[float, Field(ge=0.01, le=100)] | None = 0.5
    evenness: _Most | None = 90.0
    voids: Annotated[_Length, Field(ge=1, le=30)] | None = 5.0
    strips: _Length | None = 0.16
    checkpoints_open: _Length | None = 0.2
    checkpoints_vegetated: _Length | None = 0.6
    blunder: _Length | None = 0.35
    crs: bool | Annotated[str, checked_by(require_crs)] = True
    las_version: Annotated[float, Field(ge=1, lt=2)] | None = None
    point_formats: _Codes | None = None
    classes: _Percent | None = 5.0
    forbidden_codes: _Codes = (0,)
    allowed_codes: _Codes | None = None
    required_codes: _Codes = ()


# From the USGS Lidar Base Specification 2.1. A void is four nominal spacings wide, and by ASPRS's
# Positional Accuracy Standards a blunder is three times the RMSE that is asked for.
_USGS = {
    "coverage": 99.9,
    "strips": 0.08,
    "checkpoints_open": 0.1,
    "checkpoints_vegetated": 0.3,
    "blunder": 0.3,
    "las_version": 1.4,
    "point_formats": (6, 7, 8, 9, 10),
    "classes": 0,
    "forbidden_codes": (0, 12),
    "required_codes": (2,),
}
BUILT_IN: Mapping[str, Mapping[str, Any]] = {
    "usgs-ql1": _USGS | {"density": 8, "voids": 1.4},
    "usgs-ql2": _USGS | {"density": 2, "voids": 2.84},
}


def built_in_name(given: object) -> str | None:
    name = re.sub(r"[\s_]+", "-", str(given).strip().lower())
    return name if name in BUILT_IN else None


def read_limits(spec: str | Path | None) -> Limits:
    """The limits of a built-in specification or a file, or else the mild ones."""
    if spec is None or (name := built_in_name(spec)):
        return validate(Limits, {} if spec is None else BUILT_IN[name or ""])
    if not (path := Path(spec)).is_file():
        raise PointmillError(f"No specification {spec}. Give {', '.join(BUILT_IN)} or a YAML file.")
    if not isinstance(saved := read_yaml(path), Mapping):
        raise PointmillError(f"{path}: it has no limits. Write lines such as `density: 4`.")
    own = {re.sub(r"[\s-]+", "_", str(key).lower()): value for key, value in saved.items()}
    if (base := own.pop("base", None)) and not built_in_name(base):
        raise PointmillError(f"{path}: its base {base!r} is unknown. Use {' or '.join(BUILT_IN)}.")
    tree = dict(BUILT_IN.get(built_in_name(base) or "", {}))
    if own.keys() & {"allowed_codes", "forbidden_codes"}:
        tree["classes"] = 0
    if own.get("checkpoints_open", True) is None:
        tree["blunder"] = None
    if type(own.get("crs")) is int:
        own["crs"] = f"EPSG:{own['crs']}"
    tree |= own
    return validate(Limits, tree, lambda key: f"{path}, line {line_of(path, key)}: ")
