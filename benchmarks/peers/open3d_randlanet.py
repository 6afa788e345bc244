"""RandLA-Net on aerial LAS/LAZ through Open3D-ML's own SemanticSegmentation pipeline.

train:   --seconds counts from process start (imports, reading, subsampling included);
         a short validation and the checkpoint follow it. Coordinates are taken as metres.
predict: stock pipeline.run_inference; points/s covers read + classify + write.
"""

import time

T0 = time.time()
import argparse
import json
import math
import os
import shutil
import warnings
from pathlib import Path

os.environ.setdefault("TQDM_DISABLE", "1")
import laspy
import numpy as np
import open3d.ml.torch as ml3d
import torch
from open3d._ml3d.datasets.base_dataset import BaseDataset, BaseDatasetSplit
from open3d._ml3d.datasets.samplers import SemSegRandomSampler

warnings.filterwarnings("ignore", message="It is recommended to recenter")


def to_data(las, classes=None):
    xyz = np.column_stack([las.x, las.y, las.z])
    xyz -= xyz.mean(0)  # in float64: Open3D-ML casts to float32 without recentring
    i = np.asarray(las.intensity, np.float32)
    r, n = (np.asarray(a, np.float32) for a in (las.return_number, las.number_of_returns))
    feat = np.column_stack(
        [
            np.clip(i / max(np.percentile(i, 98), 1), 0, 1.5) * 4 - 2,
            np.minimum(r, 5) - 1,
            np.minimum(n, 5) - 1,
            r >= n,
        ]
    )
    lut = np.zeros(256, np.int32)  # 0 = ignored, class k = k + 1
    for code, k in (classes or {}).items():
        lut[int(code)] = k + 1
    return {
        "point": xyz.astype(np.float32),
        "feat": feat.astype(np.float32),
        "label": lut[np.asarray(las.classification)],
    }


class Split(BaseDatasetSplit):
    def __len__(self):
        return len(self.path_list)

    def get_data(self, i):
        return self.dataset.tiles[self.path_list[i]]

    def get_attr(self, i):
        return {
            "idx": i,
            "name": f"{self.split}_{i}",
            "path": str(self.path_list[i]),
            "split": self.split,
        }


class LazTiles(BaseDataset):
    def __init__(self, train, val, classes, **kw):
        def find(d):
            return sorted(p for p in Path(d).iterdir() if p.suffix.lower() in (".las", ".laz"))

        self.files = {"train": find(train), "validation": find(val)}
        self.tiles = {p: to_data(laspy.read(p), classes) for ps in self.files.values() for p in ps}
        counts = sum(
            np.bincount(self.tiles[p]["label"], minlength=max(classes.values()) + 2)
            for p in self.files["train"]
        )
        print("training points: ignored, then each class:", counts.tolist())
        super().__init__(
            name="Laz", dataset_path=str(train), class_weights=counts[1:].tolist(), **kw
        )

    def get_split_list(self, split):
        return self.files[split]

    def get_split(self, split):
        s = Split(self, split)
        if split == "train":
            s.sampler = self.sampler = BudgetSampler(s)
        return s

    get_label_to_names = staticmethod(dict)
    is_tested = save_test_result = lambda *a: False


class BudgetSampler(SemSegRandomSampler):
    """One long epoch that ends at the deadline; tiles drawn by size; warm-up, then cosine decay."""

    def get_cloud_sampler(self):
        ds, pipe = self.dataset.dataset, self.dataset.dataset.pipe
        size = np.array(
            [np.count_nonzero(ds.tiles[p]["label"]) for p in self.dataset.path_list], float
        )
        self.start, self.steps = time.time(), 0
        if self.start >= ds.deadline:
            raise SystemExit("the budget was spent before the first step")
        while (f := (time.time() - self.start) / (ds.deadline - self.start)) < 1:
            lr = (
                pipe.cfg.optimizer["lr"]
                * min(1, (self.steps + 1) / 5)
                * (0.01 + 0.495 * (1 + math.cos(math.pi * f)))
            )
            pipe.optimizer.param_groups[0]["lr"] = lr
            if self.steps % 25 == 0 and pipe.losses:
                print(
                    f"{time.time() - T0:6.0f}s step {self.steps} lr {lr:.5f} "
                    f"loss {np.nanmean(pipe.losses[-25:]):.3f}",
                    flush=True,
                )
            yield from np.random.choice(len(size), pipe.cfg.batch_size, p=size / size.sum())
            self.steps += 1
        self.end = time.time()


def train(a):
    classes = json.loads(
        a.classes if a.classes.lstrip().startswith("{") else Path(a.classes).read_text()
    )
    out = Path(a.out)
    out.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(
        out / "o3d_cache", ignore_errors=True
    )  # its key covers neither grid size nor data
    np.random.seed(a.seed)
    torch.manual_seed(a.seed)
    cfg = {
        "num_classes": max(classes.values()) + 1,
        "ignored_label_inds": [0],
        "in_channels": 7,
        "num_points": a.points,
        "grid_size": a.grid,
        "num_neighbors": 16,
        "num_layers": 4,
        "sub_sampling_ratio": [4] * 4,
        "dim_output": [16, 64, 128, 256],
        "is_resume": False,
        "seed": a.seed,
        "augment": {
            "recenter": {"dim": [0, 1, 2]},
            "rotate": {"method": "vertical"},
            "scale": {"min_s": 0.9, "max_s": 1.1},
            "noise": {"noise_std": 0.01},
        },
    }
    model = ml3d.models.RandLANet(**cfg)
    for m in model.modules():  # the hard-coded 0.01 lags badly in a run of a few hundred steps
        if isinstance(m, torch.nn.BatchNorm2d):
            m.momentum = a.bn_momentum
    ds = LazTiles(
        a.train,
        a.val,
        classes,
        use_cache=True,
        cache_dir=str(out / "o3d_cache"),
        steps_per_epoch_train=10**9,
        steps_per_epoch_valid=a.val_patches,
    )
    pipe = ml3d.pipelines.SemanticSegmentation(
        model,
        ds,
        device="cpu",
        batch_size=a.batch,
        val_batch_size=1,
        max_epoch=0,
        seed=a.seed,
        optimizer={"lr": a.lr},
        scheduler_gamma=1.0,
        num_workers=0,
        pin_memory=False,
        main_log_dir=str(out),
        train_sum_dir=str(out / "tb"),
    )
    ds.pipe, ds.deadline = pipe, T0 + a.seconds
    pipe.run_train()
    shutil.rmtree(out / "o3d_cache")
    (out / "model.json").write_text(json.dumps({"model": cfg, "classes": classes}, indent=1))
    s = ds.sampler
    print(
        f"set-up {s.start - T0:.1f}s, {s.steps} steps in {s.end - s.start:.1f}s = "
        f"{s.steps * a.batch * a.points / (s.end - s.start):,.0f} training points/s, "
        f"total {time.time() - T0:.1f}s"
    )
    print(
        f"IoU per class, then mean, on {a.val_patches} random validation patches:",
        np.round(pipe.metric_val.iou(), 3).tolist(),
    )


def load(folder):
    meta = json.loads((Path(folder) / "model.json").read_text())
    pipe = ml3d.pipelines.SemanticSegmentation(
        ml3d.models.RandLANet(**meta["model"]), device="cpu", batch_size=1, main_log_dir=str(folder)
    )
    pipe.load_ckpt(str(Path(folder) / "RandLANet_Laz_torch/checkpoint/ckpt_00000.pth"))
    return pipe, meta


def predict(a):
    pipe, meta = load(a.model)
    codes = np.zeros(meta["model"]["num_classes"], np.uint8)
    for code, k in reversed(meta["classes"].items()):  # the first code of each class wins
        codes[k] = int(code)
    net = []
    pipe.model.register_forward_pre_hook(lambda *_: net.append(-time.time()))
    pipe.model.register_forward_hook(lambda *_: net.append(net.pop() + time.time()))
    t0 = time.time()
    las = laspy.read(a.input)
    data = to_data(las)
    t1 = time.time()
    las.classification = codes[pipe.run_inference(data)["predict_labels"]]
    t2 = time.time()
    las.write(a.output)
    t3, n, kept = time.time(), len(las.points), len(pipe.test_probs[0])
    print(
        f"{n:,} points, {kept:,} after the grid, {len(net)} patches "
        f"({len(net) * meta['model']['num_points'] / kept:.1f}x overlap); "
        f"start-up {t0 - T0:.1f}s, read {t1 - t0:.1f}s, classify {t2 - t1:.1f}s "
        f"(network {sum(net):.1f}s), write {t3 - t2:.1f}s"
    )
    print(f"{n / (t3 - t0):,.0f} points per second ({n / (t3 - T0):,.0f} with start-up)")


if __name__ == "__main__":
    p = argparse.ArgumentParser(description=__doc__)
    sub = p.add_subparsers(required=True)
    t, q = sub.add_parser("train"), sub.add_parser("predict")
    for name in ("train", "val", "classes", "out"):
        t.add_argument("--" + name, required=True)
    t.add_argument("--seconds", type=float, required=True)
    for name, v in {
        "grid": 0.4,
        "points": 8192,
        "batch": 2,
        "lr": 0.005,
        "bn_momentum": 0.1,
        "val_patches": 16,
        "seed": 0,
    }.items():
        t.add_argument("--" + name.replace("_", "-"), type=type(v), default=v, help=f"default {v}")
    q.add_argument("--model", required=True)
    q.add_argument("input")
    q.add_argument("output")
    t.set_defaults(run=train)
    q.set_defaults(run=predict)
    a = p.parse_args()
    a.run(a)
