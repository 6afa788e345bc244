"""A model on simulated scenes of each hard kind, and on the reference data's own hard cases.

The scenes come from the generators that training uses, with seeds that it does not.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

import pointmill
from benchmarks.measure import SHARED, print_header, print_row
from pointmill.cloud import PointCloud
from pointmill.datasets.simulated import hard
from pointmill.datasets.simulated.scanner import Sensor, scan
from pointmill.datasets.simulated.scenes import Style, random_scene
from pointmill.datasets.simulated.terrain import Landform
from pointmill.geometry.tin import Tin

CASES = SHARED / "data/cases/scenes"

_SCENES, _SIZE, _DENSITY = 6, 70, 10  # of each kind; metres; pulses per m²
_BARE = Style(Landform(0.03), built={}, woods=0, lone_trees=0, shrubs=0)
_TERRAIN = [2, 9]
_KINDS_BY_CODE = {
    5: "hedges crowns crops vineyards closed_canopy",
    6: "sheds green_roofs greenhouses",
    1: "walls solar_farms containers",
    15: "pylons",
    14: "street_wires railway_wires",
    2: "stockpiles dunes snow dams pits crags headlands",
    9: "lakes canals",
    7: "photon_noise low_echoes",
    18: "cloud_layer",
}
CODES = {kind: code for code, kinds in _KINDS_BY_CODE.items() for kind in kinds.split()}

Classify = Callable[[PointCloud], np.ndarray]


def classifier(predictor: pointmill.Predictor) -> Classify:
    """A function that gives the codes of a cloud whose own have been taken away."""

    def classify(cloud: PointCloud) -> np.ndarray:
        fields = {name: own for name, own in cloud.fields.items() if name != "classification"}
        return np.asarray(next(predictor(PointCloud(cloud.xyz, fields))).labels)

    return classify


def scenes_of(kind: str) -> Iterator[PointCloud]:
    for number in range(_SCENES):
        rng = np.random.default_rng([number, *kind.encode()])
        style = _BARE if kind in hard.BUILT else Style()
        scene = random_scene(_SIZE, rng, style, extras=hard.builders([kind]))
        sensor = replace(
            Sensor.draw(_DENSITY, rng), plan_error=0.1 * (kind in ("crags", "headlands"))
        )
        yield hard.altered(scan(scene, _DENSITY, rng, sensor), [kind], rng)


def terrain_errors(truth: np.ndarray, found: np.ndarray) -> np.ndarray:
    """The difference between the surfaces through two sets of points, on a grid of 1 m."""
    axes = map(np.arange, truth[:, :2].min(axis=0) + 0.5, truth[:, :2].max(axis=0))
    places = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    true, inside = Tin(truth).heights(places)
    return np.abs((Tin(found).heights(places)[0] if len(found) else np.inf) - true)[inside]


def kind_scores(classify: Classify, kind: str) -> tuple[float, float]:
    """The IoU of the kind's class, and the share of the terrain that is right to 1 m, in %."""
    counts, errors = np.zeros(2), []
    for cloud in scenes_of(kind):
        truth, found = cloud.fields["classification"], classify(cloud)
        is_true, is_found = truth == CODES[kind], (found == CODES[kind]) & (truth != 0)
        counts += (is_true & is_found).sum(), (is_true | is_found).sum()
        errors.append(terrain_errors(*(cloud.xyz[np.isin(c, _TERRAIN)] for c in (truth, found))))
    return 100 * counts[0] / counts[1], 100 * np.mean(np.concatenate(errors) <= 1)


def case_scores(classify: Classify) -> dict[str, float]:
    """Shares in percent, and errors in metres."""
    clouds = {path.stem: pointmill.read(path) for path in CASES.glob("*.laz")}
    found, scores = {name: classify(cloud) for name, cloud in clouds.items()}, {}

    def ground(name: str) -> np.ndarray:
        return clouds[name].xyz[np.isin(found[name], _TERRAIN)]

    for name, code in {"photon_noise": 7, "echoes_under_ground": 7, "cloud_layer": 18}.items():
        is_noise = clouds[name].fields["user_data"] == code
        scores[f"{name}: noise found as {code}"] = 100 * np.mean(found[name][is_noise] == code)
        if (clean := f"{name}_clean") in clouds:
            errors = terrain_errors(ground(clean), ground(name))
            scores[f"{name}: RMSE from the clean terrain"] = np.sqrt(np.mean(errors**2))
    for name in ("stockpiles", "stockpiles_level"):
        scores[f"{name}: ground"] = 100 * np.mean(found[name] == 2)
    for name, code in {"maize": 5, "solar_farm": 1}.items():
        is_raised = _over_plane(clouds[name].xyz) > 0.6
        scores[f"{name}: found as {code}"] = 100 * np.mean(found[name][is_raised] == code)
        scores[f"{name}: points of it called ground"] = np.sum(found[name][is_raised] == 2)
    return scores


def _over_plane(xyz: np.ndarray) -> np.ndarray:
    """Heights over a smooth surface through the rim of a scene, where the ground is bare."""
    x, y = (xyz[:, :2] - xyz[:, :2].mean(axis=0)).T / np.ptp(xyz[:, :2], axis=0)[:, None]
    terms = np.polynomial.polynomial.polyvander2d(x, y, [3, 3])
    on_rim = np.maximum(np.abs(x), np.abs(y)) > 0.41
    fit = np.linalg.lstsq(terms[on_rim], xyz[on_rim, 2], rcond=1e-3)[0]
    return np.asarray(xyz[:, 2] - terms @ fit)


def print_hard_scenes(model: str) -> None:
    with pointmill.Predictor(model, units="m", up="z") as predictor:
        classify = classifier(predictor)
        print_header("Kind", "Code", "IoU", "Terrain")
        for kind, code in CODES.items():
            print_row(kind, code, *(f"{own:.1f}" for own in kind_scores(classify, kind)))
        print_header("Case", "Result")
        for name, score in case_scores(classify).items():
            print_row(name, f"{score:.3g}")
