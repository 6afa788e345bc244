from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pointmill.runtime import Model

ROWS = np.random.default_rng(0).normal(size=(200, 5))
NOISY = ROWS[:, :3] + np.random.default_rng(1).normal(size=(200, 3))


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
@pytest.mark.parametrize("options", [{}, {"num_parallel_tree": 3}, {"booster": "dart"}])
@pytest.mark.parametrize("truth", [NOISY[:, 0] > 0, NOISY.argmax(axis=1), NOISY[:, 0], NOISY])
def test_a_model_stops_at_its_best_iteration_as_xgboosts_estimator(truth, options, name, tmp_path):
    import xgboost

    kind = xgboost.XGBRegressor if truth.dtype == float else xgboost.XGBClassifier
    estimator = kind(early_stopping_rounds=3, subsample=0.8, max_depth=3, n_jobs=1, **options)
    estimator.fit(ROWS[:100], truth[:100], eval_set=[(ROWS[100:], truth[100:])], verbose=False)
    assert estimator.best_iteration + 1 < estimator.get_booster().num_boosted_rounds()
    estimator.save_model(tmp_path / name)
    [found] = Model(tmp_path / name, margin=True).run(ROWS).values()
    assert_allclose(found.squeeze(), estimator.predict(ROWS, output_margin=True), atol=1e-5)


def test_a_legacy_binary_stops_at_its_best_iteration():
    """XGBoost 1.7.6 made the file, with two parallel trees, and its estimator gave the answers."""
    model = Model(Path(__file__).parent / "stored/xgboost-1.7.6.model")
    [found] = model.run([[-2, 0, 1], [0, 1, -1], [2, -1, 0]]).values()
    assert_allclose(found[:, 0], [-1.93353, 0.627646, 2.076665], atol=1e-5)
