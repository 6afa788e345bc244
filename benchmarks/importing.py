"""Imported detectors beside their own tools: the same outputs and boxes, and the speed."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import yaml

import pointmill
from benchmarks.detection import KITTI, scans, time_scans
from benchmarks.measure import PEERS, POINTMILL, SHARED, measure, print_header, print_row, run_parts
from pointmill.boxes import wrap_angle
from pointmill.compat.dialects import read_document
from pointmill.config.documents import read_layers
from pointmill.config.tree import plain
from pointmill.detection.datasets.simulated import simulate_drive
from pointmill.detection.inference import BoxInference
from pointmill.detection.scans import scan_of
from pointmill.threads import allowed_cores

RECORDED = Path(__file__).parents[1] / "tests/compat/recorded"

_PCDET = "detector_configs/openpcdet/cfgs"
MODELS = {
    "pillars": ("OpenPCDet", f"{_PCDET}/kitti_models/pointpillar.yaml"),
    "second": ("OpenPCDet", f"{_PCDET}/kitti_models/second.yaml"),
    "centre_pillars": ("OpenPCDet", f"{_PCDET}/nuscenes_models/cbgs_dyn_pp_centerpoint.yaml"),
    "centre_voxels": ("OpenPCDet", f"{_PCDET}/nuscenes_models/cbgs_voxel01_res3d_centerpoint.yaml"),
    "open3d": ("Open3dMl", "configs/open3d-ml/ml3d/configs/pointpillars_kitti.yml"),
    "paddle3d": (
        "Paddle3d",
        "configs/paddle3d/configs/pointpillars/pointpillars_xyres16_kitti_car.yml",
    ),
}


def config_of(name: str, shared: Path = SHARED) -> dict:
    return plain(read_document(read_layers(shared / "data" / MODELS[name][1])))


def shrunk(name: str, shared: Path = SHARED) -> dict:
    """The config with narrow layers, a short range, and room for fewer voxels than a scan has."""
    config, side = config_of(name, shared), 12.8
    if data := config.get("DATA_CONFIG"):
        bounds, model, voxels = (
            data["POINT_CLOUD_RANGE"],
            config["MODEL"],
            data["DATA_PROCESSOR"][-1],
        )
        data["POINT_CLOUD_RANGE"] = [0, -side / 2, bounds[2], side, side / 2, bounds[5]]
        voxels["MAX_NUMBER_OF_VOXELS"] = (
            {"train": 1, "test": 900} if name != "centre_pillars" else {}
        )
        levels = len(model["BACKBONE_2D"]["LAYER_NUMS"])
        model["BACKBONE_2D"] |= {"LAYER_NUMS": [1] * levels, "NUM_FILTERS": [8] * levels}
        model["BACKBONE_2D"]["NUM_UPSAMPLE_FILTERS"] = [8] * levels
        if "CLASS_NAMES_EACH_HEAD" in (head := model["DENSE_HEAD"]):
            head |= {"SHARED_CONV_CHANNEL": 8, "CLASS_NAMES_EACH_HEAD": [["bus", "truck"], ["car"]]}
            head["POST_PROCESSING"]["MAX_OBJ_PER_SAMPLE"] = 10
            config["CLASS_NAMES"] = ["car", "truck", "bus"]
        return config
    model, bounds = config["model"], [0, -side / 2, -3, side, side / 2, 1]
    for part in (model, *model.values()):
        if isinstance(part, dict) and "point_cloud_range" in part:
            part["point_cloud_range"] = bounds
    model["backbone"] |= {"out_channels": [8] * 3, "layer_nums": [1] * 3}
    model["neck"] |= {"in_channels": [8] * 3, "out_channels": [8] * 3}
    if name == "open3d":
        model["voxelize"]["max_voxels"], model["scatter"]["output_shape"] = [1, 900], [80, 80]
        ranges = [[0, -side / 2, own[2], 13, side / 2, own[5]] for own in model["head"]["ranges"]]
        model["head"] |= {"in_channels": 24, "feat_channels": 24, "ranges": ranges}
    else:
        model["voxelizer"]["max_num_voxels"], model["head"]["feature_channels"] = [1, 900], 24
        model["head"]["prediction_center_limit_range"] = [1, -6, -5, 12, 6, 5]
        model["anchor_configs"][0]["anchor_offsets"][1] = 0.16 - side / 2
    return config


def outputs_of(predictor, scan: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The maps, and for each box its seven values, its class and its score."""
    cloud, spec = pointmill.PointCloud(scan[:, :3], {"intensity": scan[:, 3]}), predictor.spec
    inputs = BoxInference(spec, dict).inputs(spec.taken(scan_of(cloud)), spec.whole_grid)
    rows = [
        [*box.center, *box.size, box.yaw, predictor.classes.index(box.class_name), box.score]
        for box in next(predictor(cloud)).boxes
    ]
    return predictor.model.run(inputs)["maps"][0], np.reshape(rows, (-1, 9))


def unmatched(ours: np.ndarray, theirs: np.ndarray, tolerance: float = 1e-3) -> int:
    """The boxes of either that the other lacks."""
    gaps = ours[:, None] - theirs
    gaps[..., 3:6] /= theirs[:, 3:6].clip(1)
    gaps[..., 6] = wrap_angle(gaps[..., 6])
    is_same = (np.abs(gaps) < tolerance).all(axis=2)
    return int((~is_same.any(axis=0)).sum() + (~is_same.any(axis=1)).sum())


def run_tool(
    name: str, config: dict, folder: Path, paths: list, peer: Path, sources: Path, threads: int = 1
) -> dict:
    """With several threads, spconv's results on a CPU are wrong, and differ from run to run."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    source = sources / {"Paddle3d": "Paddle3D"}.get(tool := MODELS[name][0], tool)
    measure(
        peer,
        PEERS / "original_detectors.py",
        tool,
        folder / "config.yaml",
        source,
        folder,
        *paths,
        OMP_NUM_THREADS=threads,
    )
    return np.load(folder / "results.npz")


def agreement(out: Path, peer: Path, sources: Path, models: list, **_: object) -> None:
    print_header(
        "Model", "Largest difference", "Boxes", "Not the same", "Its tool", "Engine", "Ours", "int8"
    )
    for name in models:
        folder, paths = out / name, scans(7)
        timed = run_tool(name, config_of(name), folder, paths[:3], peer, sources, allowed_cores())[
            "seconds"
        ]
        theirs, run = run_tool(name, config_of(name), folder, paths, peer, sources), folder / "run"
        weights = next(folder.glob("weights.*"))
        measure(POINTMILL, "import", SHARED / "data" / MODELS[name][1], weights, "--out", run)
        predictor, worst, boxes, wrong = pointmill.Predictor(run, engine="onnxruntime"), 0, 0, 0
        for n in range(len(paths)):
            maps, found = outputs_of(predictor, theirs[f"scan{n}"])
            worst = max(worst, np.abs(maps - theirs[f"maps{n}"]).max())
            boxes, wrong = boxes + len(own := theirs[f"boxes{n}"]), wrong + unmatched(found, own)
        peer_time, (engine, taken, _), small = (
            1000 * min(np.median(timed), np.median(theirs["seconds"])),
            time_scans(run, 7, None),
            "",
        )
        if name == "pillars":
            every_layer = "quantization.tolerance=1e9"  # random weights are no guide to the harm
            measure(
                POINTMILL,
                "quantize",
                run,
                f"data.path={KITTI}",
                every_layer,
                "--out",
                folder / "int8",
            )
            own = time_scans(folder / "int8", 7, None)[1]
            small = f"{own:.0f} ms, {peer_time / own:.1f} times"
        times = f"{peer_time:.0f} ms", engine, f"{taken:.0f} ms, {peer_time / taken:.1f} times"
        print_row(name, f"{worst:.0e}", boxes, wrong, *times, small)


def record(out: Path, peer: Path, sources: Path, models: list, **_: object) -> None:
    """Renew the tests' recordings, on a simulated scan with points on the borders of voxels."""
    cloud, _ = simulate_drive(0)
    near = np.flatnonzero(
        ((cloud.xyz[:, :2] > [-1, -7]) & (cloud.xyz[:, :2] < [14, 7])).all(axis=1)
    )
    rng = np.random.default_rng(0)
    xyz = cloud.xyz[rng.permutation(near)[:2500]]
    xyz[:200] = rng.normal([5, 1, 0], [0.05, 0.05, 1.5], (200, 3))  # more than a voxel keeps
    out.mkdir(parents=True, exist_ok=True)
    np.column_stack([xyz, rng.random(len(xyz))]).round(2).astype("f").tofile(
        scan := out / "scan.bin"
    )
    RECORDED.mkdir(exist_ok=True)
    for name in models:
        found = dict(run_tool(name, shrunk(name), out / "small", [scan], peer, sources))
        found["maps0"] = found["maps0"][:, 1::3, ::3]
        np.savez_compressed(
            RECORDED / f"{name}.npz", **{k: v for k, v in found.items() if k != "seconds"}
        )
        shutil.rmtree(out / "small")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer", type=Path, required=True, help="a Python with spconv, Open3D, Paddle"
    )
    parser.add_argument("--sources", type=Path, required=True, help="holds OpenPCDet and Paddle3D")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    run_parts(parser, [agreement, record], "runs/importing")
