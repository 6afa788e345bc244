"""Time Open3D-ML's PointPillars on a CPU, with its KITTI config and random weights, by stage."""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import open3d
import open3d.ml.torch as ml3d
import torch
from open3d._ml3d.utils import Config


def build():
    torch.manual_seed(0)
    cfg = Config.load_from_file(
        str(Path(open3d.__file__).parent / "_ml3d/configs/pointpillars_kitti.yml")
    )
    return ml3d.models.PointPillars(**cfg.model, device="cpu").eval()


def frames(paths):
    return [np.fromfile(p, np.float32).reshape(-1, 4) for p in paths]


if __name__ == "__main__":
    p = argparse.ArgumentParser(description=__doc__)
    p.add_argument("bins", nargs="+", help="KITTI .bin files")
    p.add_argument("--runs", type=int, default=20)
    p.add_argument("--threads", type=int, default=torch.get_num_threads())
    a = p.parse_args()
    torch.set_num_threads(a.threads)
    m, clouds, ms = build(), frames(a.bins), defaultdict(list)
    m.bbox_head.score_thr = 0  # random weights score under 0.1, which would leave NMS idle

    def timed(name, f, *args):
        t = time.perf_counter()
        out = f(*args)
        ms[name].append(1e3 * (time.perf_counter() - t))
        return out

    with torch.no_grad():
        for i in range(-2, a.runs):
            if i == 0:
                ms.clear()  # two warm-up frames
            raw = clouds[i % len(clouds)]
            pts = torch.from_numpy(
                timed("crop", m.preprocess, {"point": raw, "calib": None}, {"split": "test"})[
                    "point"
                ]
            )
            vox, num, coors = timed("voxelize", m.voxelize, [pts])
            x = timed("pillar encoder", m.voxel_encoder, vox, num, coors)
            x = timed("scatter", m.middle_encoder, x, coors, 1)
            x = timed("backbone", m.backbone, x)
            x = timed("neck", m.neck, x)
            x = timed("head", m.bbox_head, x)
            boxes = timed("decode + NMS", m.inference_end, x, SimpleNamespace(calib=[None]))
    print(
        f"last frame: {len(raw):,} points, {len(pts):,} in range, "
        f"{len(vox):,} pillars, {len(boxes[0])} boxes; "
        f"{sum(w.numel() for w in m.parameters()):,} parameters, {a.threads} threads, {a.runs} runs"
    )
    for name, v in {**ms, "TOTAL": np.sum(list(ms.values()), 0)}.items():
        print(f"{name:16s}{np.median(v):9.1f} ms")
