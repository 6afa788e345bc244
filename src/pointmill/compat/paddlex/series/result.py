"""The forecast for one table."""

import math
from typing import Any

import pandas as pd
from PIL import Image

from pointmill.compat.paddlex.series.chart import forecast_chart
from pointmill.outputs import Output
from pointmill.predict.samples import SampleResult
from pointmill.predict.saving import InputOrigin, write_table


class ForecastResult(SampleResult):
    """The forecast for one table.

    `forecast` has a row for each future time, and a column for each target.
    """

    SUFFIX = ".csv"

    def __init__(self, origin: InputOrigin, past: pd.DataFrame, forecast: pd.DataFrame) -> None:
        super().__init__(origin)
        self.forecast, self._past = forecast, past[forecast.columns]

    def __repr__(self) -> str:
        return f"ForecastResult({self._origin}, {len(self.forecast)} steps)"

    def to_dict(self) -> dict[str, Any]:
        header, *rows = self._rows()
        records = [dict(zip(header, row, strict=True)) for row in rows]
        return {"input_path": self.input_path, "forecast": records}

    def _picture(self) -> Image.Image:
        past, ahead = self._past, self.forecast
        lines = {name: (past[name].to_numpy(), ahead[name].to_numpy()) for name in ahead.columns}
        return forecast_chart(
            lines, [str(t) for t in (past.index[0], ahead.index[0], ahead.index[-1])]
        )

    def _write_csv(self, output: Output) -> None:
        write_table(output, self._rows())

    def _rows(self) -> list[list[Any]]:
        index = self.forecast.index
        times = index.tolist() if index.dtype.kind == "i" else index.astype(str)
        rows = [
            [time, *(value if math.isfinite(value) else None for value in values)]
            for time, values in zip(times, self.forecast.to_numpy().tolist(), strict=True)
        ]
        return [[index.name, *self.forecast.columns], *rows]
