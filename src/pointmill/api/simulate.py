"""The `simulate` command: drives with motion, poses, sweeps and images, to try things on."""

from pathlib import Path

from pointmill.collection.targets import PathLike, require_output
from pointmill.detection.simulation.layout import write_drives
from pointmill.errors import ConfigError, PointmillError
from pointmill.predict.predictor import whole_number
from pointmill.storage import atomic_folder, require_space

_LONGEST = 60  # seconds
_BYTES_A_SECOND = 6_000_000


def simulate(
    out: PathLike, *, scenes: int = 30, seconds: float = 3, seed: int = 0, cameras: bool = True
) -> Path:
    """Write simulated drives in nuScenes' layout into a new folder, and return that."""
    require_output(out, is_folder=True)
    if not (0.5 <= seconds <= _LONGEST and whole_number(scenes, "scenes") > 1 and seed >= 0):
        raise ConfigError(
            f"Give 2 scenes or more, of 0.5 to {_LONGEST} seconds, and a seed of 0 or more."
        )
    if (root := Path(out)).exists() and any(root.iterdir()):
        raise PointmillError(f"{root} is not empty. Name a new folder.")
    require_space(root, round(scenes * (seconds + 0.5) * _BYTES_A_SECOND), "the drives")
    with atomic_folder(root, replace=False) as draft:
        write_drives(draft, scenes, seconds, seed, cameras)
        for own in list(draft.iterdir()) if root.exists() else ():
            own.rename(root / own.name)
    return root
