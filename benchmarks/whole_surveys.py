"""Training tiles from three whole surveys, in the codes of the reference data's `surveys`.

A producer's codes are mapped by rule. Where it has not told plants from buildings and wires, the
confident answers of a model stand in, so those points are model-labelled.
"""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path

import laspy
import numpy as np
from scipy import ndimage

import pointmill
from benchmarks.measure import SHARED
from pointmill.config.classes import BRIDGE, BUILDING, GROUND, PYLON, VEGETATION, WATER, WIRE
from pointmill.geometry.tin import Tin

LOW, PLANT, RAISED = 100, 101, 102  # the codes that stand for several classes
_LEFT_OUT = 255  # pylons that nobody has labelled, where a model would be held to its errors
TOWER_REACH = 15.0  # metres from a pylon's axis

# For each survey: the side of its pieces in metres, and its own codes in ours. Others are unknown.
_SURVEYS = {
    "auckland": (250, {1: RAISED, 2: 2, 3: LOW, 4: PLANT, 5: 5, 6: 6, 9: 9, 10: BRIDGE}),
    "holtalen": (150, {1: RAISED, 2: 2, 10: BRIDGE}),
    "gelsenkirchen": (250, {1: RAISED, 2: 2, 3: RAISED, 4: RAISED, 5: RAISED, 6: RAISED}),
}
_NEAR_GROUND, _BESIDE_WALL, _CELL = 0.5, 1.5, 0.5  # metres
_SURE, _FEWEST_POINTS = 0.93, 20_000
_STEEPEST, _EVERY = 3, 7  # of a wooded tile's pieces: the steepest, and one in so many of the rest
_CROWNS, _TOWER_CELL, _UNDERGROWTH = 34.0, 5.0, 8.0  # metres: over every tree; a cell; its height


def heights_of(xyz: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The height of each point over the ground and the water."""
    terrain = xyz[np.isin(codes, [GROUND, WATER])]
    return xyz[:, 2] - Tin(terrain).heights(xyz)[0] if len(terrain) else np.full(len(xyz), np.inf)


def near_towers(xyz: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Which points lie around a column that is filled from the undergrowth to above every tree."""
    is_near, layers = np.zeros(len(xyz), bool), np.arange(_UNDERGROWTH, _CROWNS + 2, 2)
    tall = np.flatnonzero((heights > layers[0]) & (heights < layers[-1]))
    cells = (xyz[tall, :2] - xyz[:, :2].min(axis=0)) // _TOWER_CELL
    filled = np.zeros((*cells.max(axis=0, initial=0).astype(int) + 1, len(layers) - 1), bool)
    filled[*cells.astype(int).T, np.searchsorted(layers, heights[tall]) - 1] = True
    towers, count = ndimage.label(ndimage.maximum_filter(filled, (2, 2, 1)).all(axis=2))
    for centre in ndimage.center_of_mass(towers > 0, towers, range(1, count + 1)):
        axis = xyz[:, :2].min(axis=0) + np.multiply(centre, _TOWER_CELL)
        is_near |= np.hypot(*(xyz[:, :2] - axis).T) < TOWER_REACH
    return is_near


def with_pylons(xyz: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The codes of a corridor whose wires are labelled, with its pylons found by rule.

    What is among the undergrowth at a pylon's foot may be either.
    """
    heights = heights_of(xyz, codes)
    is_tower = near_towers(xyz, heights) & np.isin(codes, [PLANT, RAISED])
    return np.where(is_tower, np.where(heights > _UNDERGROWTH, PYLON, RAISED), codes)


def _recoded(las: laspy.LasData, table: dict[int, int], model: pointmill.Predictor) -> np.ndarray:
    xyz = las.xyz
    codes = np.array([table.get(code, 0) for code in range(256)])[las.classification]
    heights = heights_of(xyz, codes)
    is_low = (heights < _NEAR_GROUND) & np.isin(codes, [VEGETATION, PLANT, RAISED])
    codes[is_low] = 0 if (codes == WATER).any() else LOW
    if BUILDING in table.values():
        cells = tuple(((xyz[:, :2] - xyz[:, :2].min(axis=0)) / _CELL).astype(int).T)
        built = np.zeros([own.max() + 1 for own in cells], bool)
        built[*(own[codes == BUILDING] for own in cells)] = True
        is_beside = ndimage.maximum_filter(built, 1 + 2 * round(_BESIDE_WALL / _CELL))[cells]
        codes[is_beside & np.isin(codes, [VEGETATION, PLANT])] = RAISED
        return codes
    answers = _sure_answers(las, model)
    codes[near_towers(xyz, heights) & (heights > _UNDERGROWTH)] = _LEFT_OUT
    return np.where(
        (codes == RAISED) & np.isin(answers, [VEGETATION, BUILDING, WIRE]), answers, codes
    )


def _sure_answers(las: laspy.LasData, model: pointmill.Predictor) -> np.ndarray:
    """The codes that a model is sure of both as the points lie and when they are turned, or 0."""
    names = "intensity", "return_number", "number_of_returns"
    fields, xyz = {name: np.array(las[name]) for name in names}, las.xyz - las.xyz.min(axis=0)
    turned = xyz @ np.array([[0.6, 0.8, 0], [0.8, -0.6, 0], [0, 0, 1]])
    first, second = (next(model(pointmill.PointCloud(own, fields))) for own in (xyz, turned))
    is_sure = np.minimum(first.scores.max(axis=1), second.scores.max(axis=1)) > _SURE
    return np.where(is_sure & (first.labels == second.labels), first.labels, 0)


def _pieces(path: Path, side: float) -> Iterator[laspy.LasData]:
    las = laspy.read(path)
    squares = (las.xyz[:, :2] // side) @ [1, 1j]
    pieces = [las[squares == square] for square in np.unique(squares)]
    pieces = [piece for piece in pieces if len(piece) >= _FEWEST_POINTS]
    if len(pieces) > _STEEPEST + _EVERY:
        pieces.sort(key=lambda piece: -np.ptp(piece.xyz[piece.classification == GROUND, 2]))
        pieces = pieces[:_STEEPEST] + pieces[_STEEPEST + _EVERY // 2 :: _EVERY]
    yield from pieces


def write_tiles(surveys: Path, out: Path, model: str) -> None:
    """Write `out/train`, and `out/val` with only the corridor, which shows the rule for pylons."""
    logging.getLogger("pointmill").setLevel(logging.ERROR)
    for corridor in sorted(SHARED.glob("data/surveys/[tv][ra]*/corridors_*.laz")):
        las = laspy.read(corridor)
        las.classification = with_pylons(las.xyz, np.array(las.classification))
        (out / corridor.parent.name).mkdir(parents=True, exist_ok=True)
        las.write(out / corridor.parent.name / corridor.name)
    with pointmill.Predictor(model, units="m") as predictor:
        for name, (side, table) in _SURVEYS.items():
            if not (paths := sorted(surveys.glob(f"{name}/train/*.laz"))):
                raise SystemExit(f"{surveys}: it has no {name}/train. Build it with large_data.py.")
            for path in paths:
                for number, piece in enumerate(_pieces(path, side)):
                    piece.classification = _recoded(piece, table, predictor)
                    kind = "_sea" if np.mean(piece.classification == WATER) > 0.75 else ""
                    piece[piece.classification != _LEFT_OUT].write(
                        out / f"train/{path.stem.replace('_', f'{kind}_', 1)}_{number}.laz"
                    )
            print(f"Prepared {name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("surveys", type=Path, help="the folder that large_data.py has filled")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="aerial", help="whose answers stand in")
    write_tiles(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
