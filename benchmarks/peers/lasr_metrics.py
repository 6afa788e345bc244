"""Forest metrics in lasR's Python binding, on two cores: lasr_metrics.py OUT FILE...

It writes `all.tif`, with the metrics below, and `first.tif`, with the cover and the count.
"""

import sys
from pathlib import Path

import pylasr as lasr

PERCENTILES = 5, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 95, 99
METRICS = ["z_max", "z_mean", "z_sd", *(f"z_p{own}" for own in PERCENTILES)]
METRICS += [*(f"z_above{own}" for own in (2, 5, 10, 20, 30)), "count"]

out, files = Path(sys.argv[1]), sys.argv[2:]
out.mkdir(parents=True, exist_ok=True)
tin, real = lasr.triangulate(filter=["Classification %in% 2 9"]), ["Classification %out% 7 18"]
pipeline = lasr.Pipeline()
for stage in (
    tin,
    lasr.transform_with(tin),
    lasr.rasterize(20, 20, METRICS, real, str(out / "all.tif")),
    lasr.rasterize(
        20, 20, ["z_above2", "count"], [*real, "ReturnNumber == 1"], str(out / "first.tif")
    ),
):
    pipeline += stage
if len(files) > 1:
    pipeline.set_concurrent_files_strategy(2)
else:
    pipeline.set_concurrent_points_strategy(2)
if not (result := pipeline.execute(files))["success"]:
    raise SystemExit(result["message"])
