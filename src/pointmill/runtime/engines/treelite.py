"""Tree ensembles: XGBoost's and LightGBM's files on Treelite, and libraries compiled from them."""

import os
import threading
from collections.abc import Sequence

import numpy as np

from pointmill.runtime.device import Device
from pointmill.runtime.engines.early_stopping import stop_at_best_iteration
from pointmill.runtime.engines.protocol import RefusalError, Setup
from pointmill.runtime.engines.xgboost_nesting import check_nesting
from pointmill.runtime.forms import Form, Format
from pointmill.runtime.tensors import Tensor
from pointmill.threads import allowed_cores

_MOST_FEATURES = 2**26


class _Ensemble:
    """A tree ensemble.

    It takes a row of features for each sample, with NaN for one that is missing.
    """

    device = Device("cpu")

    def _describe(self, features: int, dtype: str) -> None:
        """Set the inputs and outputs of the ensemble.

        `dtype` is that of the thresholds, at which features must be compared.
        """
        if features > _MOST_FEATURES:
            raise RefusalError(f"it claims more than the limit of {_MOST_FEATURES:,} features.")
        self.inputs = [Tensor("data", (None, features), dtype)]
        scores = self._predict(np.zeros((1, features), dtype))
        self._columns, self._dtype = scores.size, scores.dtype
        self.outputs = [Tensor("", (None, scores.size), scores.dtype.name)]

    def run(self, arrays: list[np.ndarray]) -> Sequence[np.ndarray]:
        scores = self._predict(arrays[0]) if len(arrays[0]) else np.empty(0, self._dtype)
        return [scores.reshape(-1, self._columns)]

    def _predict(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class Trees(_Ensemble):
    """The engine for XGBoost and LightGBM models, through Treelite."""

    def __init__(self, form: Form, setup: Setup) -> None:
        from treelite import frontend, gtil

        content = form.file.read_bytes()
        if form.format is Format.LIGHTGBM:
            if b"end of trees" not in content:  # Treelite would use the trees that are there
                raise RefusalError("it is cut short: it has no `end of trees`. Copy it again.")
            self._model = frontend.load_lightgbm_model(form.file)
        elif content.lstrip().startswith(b"{"):  # JSON, or its binary form
            check_nesting(content)
            self._model = frontend.load_xgboost_model(form.file, format_choice="inspect")
        else:
            self._model = frontend.load_xgboost_model_legacy_binary(form.file)
        if form.format is Format.XGBOOST:  # LightGBM saves only the trees up to its best round
            stop_at_best_iteration(self._model, content)
        self._gtil = gtil
        self._threads = _allowed(setup.threads)
        self._margin = setup.margin
        self._describe(self._model.num_feature, self._model.input_type)

    def _predict(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(
            self._gtil.predict(self._model, rows, nthread=self._threads, pred_margin=self._margin)
        )


class CompiledTrees(_Ensemble):
    """The engine for tree ensembles that were compiled into a library, through TL2cgen."""

    def __init__(self, form: Form, setup: Setup) -> None:
        import tl2cgen

        self._predictor = tl2cgen.Predictor(form.file, nthread=_allowed(setup.threads))
        self._matrix = tl2cgen.DMatrix
        self._margin = setup.margin
        self._lock = threading.Lock()
        self._describe(self._predictor.num_feature, self._predictor.threshold_type)

    def _predict(self, rows: np.ndarray) -> np.ndarray:
        with self._lock:
            return np.asarray(self._predictor.predict(self._matrix(rows), pred_margin=self._margin))


def _allowed(threads: int) -> int:
    """The number of threads to ask for.

    Both libraries refuse more threads than OpenMP has. With -1 they take those that it has.
    """
    is_limited = "OMP_NUM_THREADS" in os.environ or threads > allowed_cores()
    return -1 if is_limited and threads > 1 else threads
