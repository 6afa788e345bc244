"""The splits of a dataset on disk, by its layout alone."""

from pathlib import Path

from pointmill.datasets.entries import split_folders
from pointmill.formats.finding import clouds_in, find_clouds
from pointmill.formats.semantic_kitti import sequences_in
from pointmill.progress import log
from pointmill.segmentation.datasets.semantic_kitti import SEQUENCES, scans_in_sequences


def files_by_split(root: Path) -> dict[str, list[Path]]:
    """The files of each split; empty for a folder with no splits."""
    if sequences_in(root):
        splits = {name: scans_in_sequences(root, numbers) for name, numbers in SEQUENCES.items()}
        return {name: paths for name, paths in splits.items() if paths}
    return {name: clouds_in(folder) for name, folder in split_folders(root).items()}


def evaluation_files(root: Path) -> list[Path]:
    """The files given or, of a dataset with splits, those of `val`."""
    if (paths := files_by_split(root).get("val")) and not clouds_in(root):
        log.info("Scoring the validation split, %s", paths[0].parent)
        return paths
    return find_clouds([root])
