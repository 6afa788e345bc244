"""Labelled data. A dataset is built as `Dataset(cfg, split)`, and is a sequence of raw samples."""

from pointmill.registry import Registry

__all__ = ["DATASET_REGISTRY"]

DATASET_REGISTRY = Registry(
    "dataset",
    "pointmill.datasets",
    {
        "BoxFolder": "pointmill.datasets.box_folder:BoxFolder",
        "KITTI": "pointmill.datasets.kitti:KITTI",
        "NuScenes": "pointmill.datasets.nuscenes:NuScenes",
        "SimulatedDrives": "pointmill.datasets.simulated.drives:SimulatedDrives",
        "Folder": "pointmill.datasets.folder:Folder",
        "SemanticKITTI": "pointmill.datasets.semantic_kitti:SemanticKITTI",
        "Simulated": "pointmill.datasets.simulated.datasets:Simulated",
        "Varied": "pointmill.datasets.simulated.datasets:Varied",
    },
)
