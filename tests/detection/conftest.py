import shutil

import pytest

import pointmill
from pointmill.datasets.simulated.drives import simulate_drive
from pointmill.formats import write
from pointmill.formats.boxes.plain import as_table
from pointmill.predict.saving import write_table


@pytest.fixture(scope="session")
def drives(tmp_path_factory):
    """A user's own folder of simulated scans, each with a table of boxes beside it."""
    root = tmp_path_factory.mktemp("drives")
    for seed, split in enumerate(["train"] * 16 + ["val"] * 4):
        cloud, boxes = simulate_drive(seed)
        write(root / split / f"{seed:02}.pcd", cloud)
        write_table(root / split / f"{seed:02}.csv", as_table(boxes))
    return root


@pytest.fixture(scope="session")
def detector(drives, tmp_path_factory):
    out, settings = tmp_path_factory.mktemp("detector"), {"training.crop": 20}
    return pointmill.train(drives, out=out, steps=120, device="cpu", settings=settings)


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
