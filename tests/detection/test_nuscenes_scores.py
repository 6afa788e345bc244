import json

import numpy as np
import pytest

import pointmill
from pointmill.boxes import Boxes
from pointmill.detection.datasets.nuscenes import NuScenes
from pointmill.formats.boxes.plain import as_records

RANGES = {"pedestrian": 40, "bicycle": 40, "traffic_cone": 30, "barrier": 30}


def table(root, name):
    return json.loads((root / f"v1.0-mini/{name}.json").read_text())


def append(root, name, record):
    (root / f"v1.0-mini/{name}.json").write_text(json.dumps([*table(root, name), record]))


def frame_in(root):
    return NuScenes({"data": {"path": str(root)}}, "val")[0]


def scored_by_the_devkit(root):
    """Worked out on the map, where the dataset works in the lidar's frame."""
    (pose,), boxes = table(root, "ego_pose"), table(root, "sample_annotation")
    offsets = np.array([box["translation"] for box in boxes]) - pose["translation"]
    near = np.hypot(*offsets.T[:2]) < [RANGES.get(n, 50) for n in frame_in(root).boxes.names]
    return near & [box["num_lidar_pts"] + box["num_radar_pts"] > 0 for box in boxes]


def score(root, *found):
    (folder := root.parent / "found").mkdir(exist_ok=True)
    records = [record for boxes in found for record in as_records(boxes)]
    (folder / f"{frame_in(root).name}.json").write_text(json.dumps(records))
    return pointmill.evaluate(folder, root).headlines


def test_a_perfect_detector_gets_100(nuscenes):
    boxes, scored = frame_in(nuscenes).boxes, scored_by_the_devkit(nuscenes)
    assert 0 < scored.sum() < len(boxes)
    for found in (boxes[scored], boxes):
        curves = score(nuscenes, found)
        assert {curve.ap for curve in curves.values()} == {100}
        counts = {name: (boxes.names[scored] == name).sum() for name in NuScenes.usual_classes}
        assert {name: curve.objects for name, curve in curves.items()} == {
            name: count for name, count in counts.items() if count
        }


@pytest.mark.parametrize(("name", "is_false"), [("car", True), ("pedestrian", False)])
def test_a_find_is_false_only_within_the_range_of_its_class(nuscenes, name, is_false):
    stray = Boxes.of([-45, 0, 9, 1, 1, 1, 0], [name], 2.0)
    assert (score(nuscenes, frame_in(nuscenes).boxes, stray)[name].ap < 100) == is_false


def test_a_bicycle_in_a_rack_is_not_scored_and_one_seen_by_radar_is(nuscenes):
    place = np.add(table(nuscenes, "ego_pose")[0]["translation"], [5, 0, 9])
    box = table(nuscenes, "sample_annotation")[0] | {"num_lidar_pts": 0, "num_radar_pts": 1}

    def add(name):
        append(nuscenes, "category", {"token": name, "name": name})
        append(nuscenes, "instance", {"token": name, "category_token": name})
        own = {"token": name, "instance_token": name, "translation": place.tolist()}
        append(nuscenes, "sample_annotation", box | own)
        return score(nuscenes, frame_in(nuscenes).boxes)

    assert add("vehicle.bicycle")["bicycle"].objects == 1
    assert not {"bicycle", "static_object.bicycle_rack"} & add("static_object.bicycle_rack").keys()
