import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def kitti(shared):
    return shared / "data/kitti"


@pytest.fixture
def few_kitti(kitti, tmp_path):
    """Four frames, which a test may change."""
    root, splits = tmp_path / "kitti", {"train": ["000010", "000007"], "val": ["000001", "000008"]}
    (root / "ImageSets").mkdir(parents=True)
    for split, names in splits.items():
        (root / f"ImageSets/{split}.txt").write_text("\n".join(names))
        for path in (p for name in names for p in kitti.glob(f"training/*/{name}.*")):
            (target := root / path.relative_to(kitti)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
    return root


@pytest.fixture
def nuscenes(shared, tmp_path):
    """One keyframe, which a test may change."""
    source, root = shared / "data/nuscenes", tmp_path / "nuscenes"
    for path in filter(Path.is_file, source.rglob("*")):
        (target := root / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    return root


@pytest.fixture(scope="session")
def tiny_detector():
    """Hardly trained, but it finds boxes with a spread of scores."""
    return min(Path(__file__).parents[1].glob("compatibility/versions/*/detection"))
