"""Finding the files that have points on the water's surface under another class."""

from pathlib import Path

import numpy as np

from pointmill.collection.block import Block
from pointmill.collection.cache import Arrays
from pointmill.collection.codes import REAL, selecting
from pointmill.collection.executor import Executor
from pointmill.collection.points import read_points
from pointmill.collection.run import Needs, run_stages
from pointmill.collection.survey import Survey
from pointmill.collection.water.bodies import Water
from pointmill.config.classes import WATER


class _Afloat:
    needs = Needs(points=0, water=True, tiles=True)

    def __repr__(self) -> str:
        return "Afloat"

    def on_block(self, block: Block) -> Arrays:
        ranks, chosen = [np.empty(0, np.int32)], selecting(*REAL, without=0)
        if water := block.water:
            for points in read_points(block.cache, block.tiles, block.box, chosen):
                others = points.codes != WATER
                ranks.append(np.unique(points.ranks[others][water.floats(points.xyz[others])]))
        return {"ranks": np.concatenate(ranks)}


def files_afloat(survey: Survey, water: Water, executor: Executor) -> tuple[set[Path], set[str]]:
    """Those files, and the keys in the cache that a rerun may use."""
    if not water:
        return set(), set()
    results = run_stages(survey, [_Afloat()], executor, water=water)
    ranks = {rank for part in results.parts[0] for rank in part["ranks"].tolist()}
    return {survey.paths[rank] for rank in ranks}, results.keys
