"""Forecasts for tables of readings."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from pydantic import ValidationError

from pointmill.compat.paddlex.series.forecasts import forecast_of, network_inputs
from pointmill.compat.paddlex.series.history import History, read_history
from pointmill.compat.paddlex.series.result import ForecastResult
from pointmill.compat.paddlex.series.scaler import Scaler
from pointmill.compat.paddlex.series.spec import SeriesSpec
from pointmill.compat.paddlex.series.tables import SUFFIXES
from pointmill.compat.paddlex.series.times import parse_frequency
from pointmill.compat.paddlex.stacking import StackingPredictor
from pointmill.errors import ConfigError, InputError
from pointmill.predict.samples import Sample
from pointmill.runtime.bundle import first_fault


class ForecastPredictor(StackingPredictor):
    """Forecasts time series with a PaddleX model.

    `date_format` is as for `strptime`, for times whose spelling cannot be told from them.
    """

    NOUN, SUFFIXES, RESULT = "tables", SUFFIXES, ForecastResult

    def load(self, date_format: str | None = None) -> None:
        owner, folder = self._config_source, self._artifact.folder
        try:
            self._spec = spec = SeriesSpec.model_validate(self.config)
        except ValidationError as error:
            raise ConfigError(f"{owner}: {first_fault(error)}.") from None
        self._step, self._date_format = parse_frequency(spec.info_params.freq, owner), date_format
        self._scaler = Scaler(folder, self._setup.trust) if spec.scale else None
        super().load()
        self._require_inputs(len(spec.input_data))

    def results(
        self, inputs: Any, batch_size: int, date_format: str | None = None
    ) -> Iterator[Any]:
        samples = self._samples(inputs, partial(self._accept, date_format=date_format))
        return self._run(samples, batch_size)

    def _accept(self, given: Any, name: str, date_format: str | None = None) -> History:
        return read_history(given, name, self._spec, self._step, date_format or self._date_format)

    def _arrays(self, sample: Sample) -> list[np.ndarray]:
        try:
            return network_inputs(sample.content, self._spec, self._scaler)
        except InputError as error:
            raise InputError(f"{sample.origin}: {error}") from None

    def _finish(self, sample: Sample, output: np.ndarray) -> ForecastResult:
        forecast = forecast_of(sample.content, output, self._spec, self._scaler)
        return ForecastResult(sample.origin, sample.content.past, forecast)
