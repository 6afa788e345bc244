"""A user's own folder of simulated scans, each with a table of boxes beside it."""

from pointmill.detection.datasets.simulated import simulate_drive
from pointmill.formats import write
from pointmill.formats.boxes.plain import as_table
from pointmill.formats.spreadsheet import write_table
from pointmill.outputs import Output


def write_drives(root):
    for seed, split in enumerate(["train"] * 16 + ["val"] * 4):
        cloud, boxes = simulate_drive(seed)
        write(root / split / f"{seed:02}.pcd", cloud)
        write_table(Output.unrecorded(root / split / f"{seed:02}.csv"), as_table(boxes))
