"""Score a submission with nuscenes-devkit, and print its figures as JSON.

python nuscenes_devkit.py ROOT SUBMISSION SPLIT
"""

import json
import sys
import tempfile
import time

from nuscenes import NuScenes
from nuscenes.eval.detection.config import config_factory
from nuscenes.eval.detection.evaluate import DetectionEval

root, submission, split = sys.argv[1:]
started = time.perf_counter()
with tempfile.TemporaryDirectory() as folder:
    data, rules = NuScenes("v1.0-mini", root, verbose=False), config_factory("detection_cvpr_2019")
    scores = DetectionEval(data, rules, submission, split, folder, verbose=False).evaluate()[0]
figures = {"map": scores.mean_ap, "nds": scores.nd_score, "errors": scores.tp_errors}
print(json.dumps(figures | {"seconds": time.perf_counter() - started}))
