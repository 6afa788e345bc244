"""False points in their thousands: from sunlight, from clouds, and from under the ground."""

import numpy as np

from pointmill.cloud import NOISE_CODES, PointCloud, concatenate_clouds
from pointmill.config.classes import GROUND, NEVER_CLASSIFIED
from pointmill.datasets.simulated.terrain import Rng, bumps, log_uniform, patches
from pointmill.geometry.tin import Tin

_LOW, _HIGH = NOISE_CODES
_NEAR = 0.25  # metres from the ground, within which noise cannot be told from it
_VOXEL = 1.0  # metres; nor can it in one that has real points


def with_photon_noise(cloud: PointCloud, rng: Rng) -> PointCloud:
    """Add what a single-photon sensor sees by day: points all through its range gate."""
    ground = cloud.xyz[cloud.fields["classification"] == GROUND]
    if not len(ground):
        return cloud
    count = round(log_uniform(0.02, 0.45, rng) * len(cloud))
    xyz = cloud.xyz[rng.integers(len(cloud), size=count)] + rng.normal(0, 1, (count, 3))
    surface = Tin(ground[:: 1 + len(ground) // 50_000]).heights(xyz)[0]
    below, above = log_uniform(8, 80, rng), log_uniform(25, 100, rng)
    if rng.random() < 0.5:  # the gate follows the ground
        xyz[:, 2] = surface + rng.uniform(-below, above, count)
    else:
        xyz[:, 2] = rng.uniform(surface.min() - below, surface.max() + above, count)
    height = xyz[:, 2] - surface
    voxels = [
        np.floor(own / _VOXEL).astype(np.int64) @ [2**40, 2**20, 1] for own in (xyz, cloud.xyz)
    ]
    is_unsure = np.where(height < 0, height > -_NEAR, np.isin(*voxels))
    codes = np.where(is_unsure, NEVER_CLASSIFIED, np.where(height < 0, _LOW, _HIGH))
    return _with_false(cloud, rng.integers(len(cloud), size=count), xyz, codes, rng)


def with_cloud_layer(cloud: PointCloud, rng: Rng) -> PointCloud:
    """Move many of the pulses in some patches up into cloud, fog or smoke."""
    plan = (cloud.xyz[:, :2] - cloud.xyz[:, :2].min(axis=0)).astype(np.intp)
    axis, cells = np.arange(plan.max() + 2.0), tuple(plan.T)
    cover = patches(axis, log_uniform(25, 150, rng), rng.uniform(0.1, 0.6), rng)[cells]
    hit = np.flatnonzero(rng.random(len(cloud)) < cover * log_uniform(0.1, 2, rng))
    is_seen = np.ones(len(cloud), bool)
    is_seen[hit] = rng.random(len(hit)) < rng.choice([0, 0, 0.5, 1])
    hit = hit[rng.random(len(hit)) < rng.uniform(0.4, 1)]
    base = cloud.xyz[:, 2].max() + log_uniform(45, 700, rng)
    billows = bumps(axis, log_uniform(15, 80, rng), rng)[cells][hit] * rng.uniform(0, 7)
    z = base + billows + rng.normal(0, log_uniform(0.7, 9, rng), len(hit))
    xyz = np.column_stack([cloud.xyz[hit, :2], z])
    noisy = _with_false(cloud, hit, xyz, np.full(len(hit), _HIGH), rng)
    return noisy[np.append(is_seen, np.ones(len(hit), bool))]


def with_low_echoes(cloud: PointCloud, rng: Rng) -> PointCloud:
    """Add echoes a little under the ground, as from ringing in the detector or from puddles."""
    ground = np.flatnonzero(cloud.fields["classification"] == GROUND)
    seeds = ground[rng.random(len(ground)) < log_uniform(0.004, 0.08, rng)]
    least = rng.uniform(0.3, 0.8)
    depths = least + rng.random(len(seeds)) ** rng.uniform(1, 2) * log_uniform(0.7, 6, rng)
    xyz = cloud.xyz[seeds] + rng.normal(0, 0.08, (len(seeds), 3)) * [1, 1, 0]
    xyz[:, 2] -= depths
    return _with_false(cloud, seeds, xyz, np.full(len(seeds), _LOW), rng)


def _with_false(
    cloud: PointCloud, models: np.ndarray, xyz: np.ndarray, codes: np.ndarray, rng: Rng
) -> PointCloud:
    """Add points whose other fields are those of the `models`, or else faint or single returns."""
    fields = {**cloud[models].fields, "classification": codes.astype(np.uint8)}
    if "intensity" in fields and rng.random() < 0.5:
        faint = fields["intensity"] * log_uniform(0.05, 1, rng)
        fields["intensity"] = np.ceil(faint).astype(fields["intensity"].dtype)
    for name in (
        fields.keys() & {"return_number", "number_of_returns"} if rng.random() < 0.5 else ()
    ):
        fields[name] = np.minimum(fields[name], 1)
    return concatenate_clouds([cloud, PointCloud(xyz, fields)])
