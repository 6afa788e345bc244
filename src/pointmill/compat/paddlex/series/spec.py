"""What a forecaster's `inference.yml` says. Keys that only its training used are passed over."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveInt

Group = Literal["past_target", "observed_cov_numeric", "known_cov_numeric", "static_cov_numeric"]


def _names(value: Any) -> Any:
    """Column names as text, since YAML reads a column named 1 as a number."""
    if value is None:
        return []
    if isinstance(value, list):
        return list(map(str, value))
    return [name.strip() for name in str(value).split(",")]


Names = Annotated[list[str], BeforeValidator(_names)]


class Size(BaseModel):
    """The `size` section: the lengths of the history and the forecast, in steps."""

    in_chunk_len: PositiveInt
    out_chunk_len: NonNegativeInt = 0
    skip_chunk_len: NonNegativeInt = 0

    @property
    def history(self) -> int:
        return self.in_chunk_len + self.skip_chunk_len


class Info(BaseModel):
    """The `info_params` section: the columns and the frequency."""

    time_col: str | None = None
    freq: str | PositiveInt | None = None
    target_cols: Names = []
    feature_cols: Names = []
    observed_cov_cols: Names = []
    known_cov_cols: Names = []
    static_cov_cols: Names = []

    @property
    def observed(self) -> list[str]:
        return self.feature_cols or self.observed_cov_cols

    @property
    def columns(self) -> list[str]:
        named = [*self.target_cols, *self.observed, *self.known_cov_cols, *self.static_cov_cols]
        return list(dict.fromkeys(named))


class SeriesSpec(BaseModel):
    """The settings of a forecasting model in its `inference.yml`."""

    size: Size
    info_params: Info
    input_data: Annotated[dict[Group, Any], Field(min_length=1)] = {"past_target": None}
    scale: bool | None = False
    time_feat: bool | None = False
    holiday: bool | None = False
