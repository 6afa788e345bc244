"""Run a detector in its own tool on a CPU, with random weights, and save what it gives.

The tools' own code makes the voxels, runs the layers and decodes the boxes. Where it needs a CUDA
build, which is for suppression in OpenPCDet and Paddle3D, Shapely stands in. So does PyTorch for
torch_scatter. Results are saved in pointmill's frame and order of channels.
"""

import argparse
import importlib
import json
import sys
import time
import zlib
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import shapely
import yaml

_PASSING = 0.002  # of the scores, which get over the threshold


def seeded(name, shape):
    """A matrix that depends on its name alone, so that a recording need not hold it."""
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    return (rng.standard_normal(shape) * np.sqrt(max(shape[:2]) / np.prod(shape))).astype("f")


def suppress(boxes, most_iou):
    """The rows that stay, of boxes in OpenPCDet's frame that are sorted by score."""
    x, y, _, length, width, _, yaw = np.asarray(boxes, float).T[:7, :, None]
    along, across = length / 2 * [1, 1, -1, -1], width / 2 * [1, -1, -1, 1]
    corners = x + 1j * y + (along + 1j * across) * np.exp(1j * yaw)
    shapes = shapely.polygons(np.stack([corners.real, corners.imag], axis=-1))
    tree, is_left = shapely.STRtree(shapes), np.ones(len(shapes), bool)
    for n, shape in enumerate(shapes):
        if is_left[n]:
            near = (found := tree.query(shape))[(found > n) & is_left[found]]
            shared = shapely.area(shapely.intersection(shape, shapes[near]))
            is_left[near] = shared / (shape.area + shapely.area(shapes[near]) - shared) <= most_iou
    return np.flatnonzero(is_left)


def bare_packages(root, *names):
    """Packages without their `__init__`, which would import the whole tool."""
    for name in names:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(root.joinpath(*name.split(".")))]


def anchor_maps(scores, codes, directions, is_turned):
    """Channels x rows x columns, from the same in the tool's order."""
    codes = codes.reshape(-1, 7, *codes.shape[1:])
    if is_turned:
        codes = codes[:, [0, 1, 2, 4, 3, 5, 6]] * np.float32([1] * 6 + [-1])[:, None, None]
    codes = np.concatenate([codes, (directions[1::2] - directions[::2])[:, None]], axis=1)
    return np.concatenate([scores, codes.reshape(-1, *scores.shape[1:])])


def turned(boxes):
    """From a base, a width before a length, and a yaw that goes clockwise from the right."""
    x, y, z, width, length, height, yaw = np.asarray(boxes).T
    return np.column_stack([x, y, z + height / 2, length, width, height, -yaw - np.pi / 2])


class InTorch:
    suffix = ".pth"

    def state(self):
        return {name: own.numpy() for name, own in self.model.state_dict().items()}

    def load(self, state):
        import torch

        self.model.load_state_dict({name: torch.tensor(own) for name, own in state.items()})

    def learn_statistics(self, scan):
        norms = [own for own in self.model.modules() if hasattr(own, "running_mean")]
        for norm in norms:
            norm.train().momentum = 1.0
        self.maps(self.forward(scan))
        self.model.eval()

    def save(self, path):
        import torch

        rest = {"epoch": 80, "optimizer_state": {"param_groups": [{"lr": np.float64(3e-8)}]}}
        torch.save(
            {self.key: self.model.state_dict(), **rest}, path, _use_new_zipfile_serialization=False
        )


class OpenPCDet(InTorch):
    key = "model_state"

    def __init__(self, config, source):
        import torch
        from easydict import EasyDict

        torch.set_grad_enabled(False)
        torch.Tensor.cuda, np.int = lambda self, *_: self, int  # noqa: NPY001
        bare_packages(source, "pcdet", "pcdet.datasets")
        for name in (
            "SharedArray",
            "skimage",
            "torchvision",
            "kornia",
            "torch_scatter",
            "pcdet.ops",
        ):
            sys.modules[name] = MagicMock()
        for path in (source / "pcdet/ops").rglob("*"):
            name = ".".join(path.relative_to(source).with_suffix("").parts)
            sys.modules[name] = MagicMock()
        sys.modules["pcdet.ops.iou3d_nms"].iou3d_nms_utils.nms_gpu = lambda boxes, _, iou, **__: (
            torch.tensor(suppress(boxes.numpy(), iou)),
            None,
        )

        def scatter(x, rows, how):
            empty = x.new_zeros(int(rows.max()) + 1, x.shape[1])
            return empty.scatter_reduce(0, rows[:, None].expand_as(x), x, how, include_self=False)

        sys.modules["torch_scatter"].scatter_mean = lambda x, rows, dim: scatter(x, rows, "mean")
        sys.modules["torch_scatter"].scatter_max = lambda x, rows, dim: [scatter(x, rows, "amax")]
        sys.modules["torchvision"].__version__ = "0"
        cfg = EasyDict(config)
        data, bounds = cfg.DATA_CONFIG, np.float32(cfg.DATA_CONFIG.POINT_CLOUD_RANGE)
        self.columns = len(data.POINT_FEATURE_ENCODING.used_feature_list)
        steps = [own for own in data.DATA_PROCESSOR if own.NAME != "shuffle_points"]
        processors = importlib.import_module("pcdet.datasets.processor.data_processor")
        self.processor = processors.DataProcessor(steps, bounds, False, self.columns)
        dataset = SimpleNamespace(
            class_names=cfg.CLASS_NAMES,
            point_feature_encoder=SimpleNamespace(num_point_features=self.columns),
            grid_size=self.processor.grid_size,
            voxel_size=self.processor.voxel_size,
            point_cloud_range=bounds,
            depth_downsample_factor=None,
        )
        build = importlib.import_module("pcdet.models").build_network
        self.model = build(cfg.MODEL, len(cfg.CLASS_NAMES), dataset).eval()
        self.gain = 255 if data.DATASET == "NuScenesDataset" else 1
        self.threshold = 0.1

    def forward(self, scan):
        import torch

        points = np.pad(scan * np.float32([1, 1, 1, self.gain]), [(0, 0), (0, self.columns - 4)])
        batch = self.processor.forward({"points": points, "use_lead_xyz": True})
        for key in batch.keys() & {"points", "voxel_coords"}:
            batch[key] = np.pad(batch[key], [(0, 0), (1, 0)])
        batch = {key: torch.tensor(own).float() for key, own in batch.items()} | {"batch_size": 1}
        for layer in self.model.modules():  # on a CPU, spconv adds a bias only in training mode
            layer.training |= hasattr(layer, "subm") and layer.bias is not None
        head = self.model.dense_head
        if hasattr(head, "heads_list"):  # it decodes as it goes, which is timed apart
            head.generate_predicted_boxes = lambda *_: None
        for module in self.model.module_list:
            batch = module(batch)
        return batch

    def maps(self, batch):
        own = self.model.dense_head.forward_ret_dict
        if heads := own.get("pred_dicts"):
            parts = [h[key] for h in heads for key in ("center", "center_z", "dim", "rot", "vel")]
            return np.concatenate([part[0].numpy() for part in [h["hm"] for h in heads] + parts])
        keys = "cls_preds", "box_preds", "dir_cls_preds"
        return anchor_maps(*(own[key][0].permute(2, 0, 1).numpy() for key in keys), False)

    def boxes(self, batch):
        head = self.model.dense_head
        if heads := head.forward_ret_dict.get("pred_dicts"):
            batch["final_box_dicts"] = type(head).generate_predicted_boxes(head, 1, heads)
        [own], _ = self.model.post_processing(batch)
        return np.column_stack(
            [own["pred_boxes"][:, :7], own["pred_labels"] - 1, own["pred_scores"]]
        )


class Open3dMl(InTorch):
    key = "model_state_dict"

    def __init__(self, config, _):
        import open3d.ml.torch as ml3d
        import torch

        torch.set_grad_enabled(False)
        self.model = ml3d.models.PointPillars(**config["model"], device="cpu").eval()
        self.threshold = 0.1

    def forward(self, scan):
        import torch

        points = self.model.preprocess({"point": scan, "calib": None}, {"split": "test"})["point"]
        return self.model(SimpleNamespace(point=[torch.tensor(points)]))

    def maps(self, outputs):
        return anchor_maps(*(own[0].numpy() for own in outputs), True)

    def boxes(self, outputs):
        [boxes], [scores], [labels] = self.model.bbox_head.get_bboxes(*outputs)
        return np.column_stack([turned(boxes), labels, scores])


class Paddle3d:
    suffix = ".pdparams"

    def __init__(self, config, source):
        import paddle

        paddle.set_grad_enabled(False)
        parts = "backbones", "necks", "layers", "voxel_encoders", "middle_encoders", "detection"
        bare_packages(source, "paddle3d", "paddle3d.transforms", "paddle3d.models")
        bare_packages(
            source, *(f"paddle3d.models.{own}" for own in (*parts, "detection.pointpillars"))
        )
        for name in (
            "apis",
            "ops",
            "geometries",
            "geometries.bbox",
            "sample",
            "utils",
            "utils.logger",
        ):
            sys.modules[f"paddle3d.{name}"] = MagicMock()
        sys.modules["cv2"] = MagicMock()
        for group in ("HEADS", "NECKS", "BACKBONES", "VOXEL_ENCODERS", "MIDDLE_ENCODERS"):
            getattr(sys.modules["paddle3d.apis"].manager, group).add_component = lambda own: own

        def nms(boxes, most_iou):
            return paddle.to_tensor(kept := suppress(boxes.numpy(), most_iou)), len(kept)

        sys.modules["paddle3d.ops"].iou3d_nms.nms_gpu = nms
        model, self.model = config["model"], paddle.nn.Layer()
        limits = model["head"]["prediction_center_limit_range"]
        limits[:] = map(float, limits)
        for part, module in {
            "pillar_encoder": "voxel_encoders.pillar_encoder",
            "middle_encoder": "middle_encoders.pillar_scatter",
            "backbone": "backbones.second_backbone",
            "neck": "necks.second_fpn",
            "head": "detection.pointpillars.pointpillars_head",
        }.items():
            kind = getattr(
                importlib.import_module(f"paddle3d.models.{module}"), model[part].pop("type")
            )
            setattr(self.model, part, kind(**model[part]))
        self.model.eval()
        self.grid, self.threshold = model["voxelizer"], model["head"]["nms_score_threshold"]
        anchors = importlib.import_module(
            "paddle3d.models.detection.pointpillars.anchors_generator"
        )
        place = self.grid["point_cloud_range"], self.grid["voxel_size"]
        self.anchors = anchors.AnchorGenerator(
            2, *place, model["anchor_configs"], model["anchor_area_threshold"]
        )
        self.voxelize = importlib.import_module("paddle3d.transforms.functional").points_to_voxel

    def state(self):
        return {name: own.numpy() for name, own in self.model.state_dict().items()}

    def load(self, state):
        self.model.set_state_dict(state)

    def learn_statistics(self, scan):
        for norm in (own for own in self.model.sublayers() if hasattr(own, "_variance")):
            norm.training, norm._momentum = True, 0.0
        self.forward(scan)
        self.model.eval()

    def save(self, path):
        import paddle

        paddle.save(self.model.state_dict(), str(path))

    def forward(self, scan):
        import paddle

        bounds, size = (
            np.float32(self.grid["point_cloud_range"]),
            np.float32(self.grid["voxel_size"]),
        )
        sides = np.round((bounds[3:] - bounds[:3]) / size).astype(np.int32)
        most, points, model = (
            self.grid["max_num_voxels"][1],
            self.grid["max_num_points_in_voxel"],
            self.model,
        )
        arrays = np.zeros((most, points, 4), "f"), np.zeros((most, 3), "i"), np.zeros(most, "i")
        count = self.voxelize(
            scan, size, bounds, sides, *arrays, np.full(sides[::-1], -1, "i"), points, most
        )
        voxels, cells, counts = (paddle.to_tensor(own[:count]) for own in arrays)
        places = paddle.concat([cells[:, :1] * 0, cells], axis=1)
        canvas = model.middle_encoder(model.pillar_encoder(voxels, counts, places), places, 1)
        features = model.neck(model.backbone(canvas))
        return model.head(features), cells, features.shape[2:]

    def maps(self, outputs):
        parts = (outputs[0][key].numpy() for key in ("cls_preds", "box_preds", "dir_preds"))
        return anchor_maps(
            *(own.reshape(*outputs[2], -1).transpose(2, 0, 1) for own in parts), True
        )

    def boxes(self, outputs):
        self.model.head.in_export_mode = True
        own = self.model.head.post_process(
            None, outputs[0], self.anchors.anchors, self.anchors(outputs[1])
        )
        rows = np.column_stack(
            [turned(own["box3d_lidar"].numpy()), own["label_preds"], own["scores"]]
        )
        return rows[rows[:, -1] >= 0]


def randomize(tool, scan):
    """Give it weights that keep its values in their usual range, and find a few hundred boxes."""
    state, rng = tool.state(), np.random.default_rng(0)
    for name, own in state.items():
        if own.ndim > 1:
            state[name] = seeded(name, own.shape)
        elif name.endswith((".weight", ".bias")):
            state[name] = rng.normal(name.endswith("weight"), 0.1, own.shape).astype("f")
    tool.load(state)
    tool.learn_statistics(scan)
    state = tool.state()
    last = "heads_list" if any("heads_list" in own for own in state) else "deblocks"
    gain = np.float32(2 / np.abs(tool.maps(tool.forward(scan))).max())  # or boxes would be huge
    for name in (own for own in state if own.endswith(".weight") and state[own].ndim == 1):
        state[name] = state[name] * (gain if last in name else 1)
    tool.load(state)
    maps, start = tool.maps(tool.forward(scan)), 0
    ends = "conv_cls.bias", "cls_head.bias", "hm.1.bias"
    for name in (own for own in state if own.endswith(ends)):
        logits = maps[start : (start := start + len(state[name]))]
        high = np.quantile(logits, 1 - max(_PASSING, 6 / logits[0].size), axis=(1, 2)) + 1e-3
        state[name] = (state[name] - high + np.log(tool.threshold / (1 - tool.threshold))).astype(
            "f"
        )
    tool.load(state)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=["OpenPCDet", "Open3dMl", "Paddle3d"])
    parser.add_argument("config", type=Path, help="with any base written out")
    parser.add_argument("source", type=Path, help="the tool's repository")
    parser.add_argument("out", type=Path)
    parser.add_argument("scans", nargs="+", type=Path)
    given = parser.parse_args()
    tool = globals()[given.tool](yaml.safe_load(given.config.read_text()), given.source)
    scans = [np.fromfile(path, np.float32).reshape(-1, 4) for path in given.scans]
    randomize(tool, scans[0])
    tool.save(given.out / f"weights{tool.suffix}")
    state, seconds = tool.state(), []
    results = {f"state:{name}": own for name, own in state.items() if own.ndim < 2}
    results["shapes"] = json.dumps({name: own.shape for name, own in state.items() if own.ndim > 1})
    for n, scan in enumerate(scans):
        started = time.perf_counter()
        outputs = tool.forward(scan)
        seconds.append(time.perf_counter() - started)
        results |= {f"scan{n}": scan, f"maps{n}": tool.maps(outputs)}
        results[f"boxes{n}"] = tool.boxes(outputs)
    np.savez(given.out / "results.npz", seconds=seconds, **results)


if __name__ == "__main__":
    main()
