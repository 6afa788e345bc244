"""From datasets to batches. `Wrapper(cfg, dataset, split=split)` adapts one to a task."""

from pointmill.loaders.building import DATASETWRAPPER_REGISTRY
from pointmill.loaders.sceneverse import build_dataloader, get_dataset
from pointmill.loaders.voxels import VoxelDatasetWrapper

__all__ = ["DATASETWRAPPER_REGISTRY", "VoxelDatasetWrapper", "build_dataloader", "get_dataset"]
