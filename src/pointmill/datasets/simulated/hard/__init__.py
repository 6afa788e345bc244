"""The bank of hard scenes: things that ordinary training tiles lack, and that a model gets wrong.

Most kinds are built on a site, which is simulated land or a real tile. The rest alter a cloud.
"""

from collections.abc import Callable, Sequence

from pointmill.cloud import PointCloud
from pointmill.datasets.simulated import lines
from pointmill.datasets.simulated.hard import land, noise, plants, structures
from pointmill.datasets.simulated.site import Site
from pointmill.datasets.simulated.terrain import Rng

BUILT: dict[str, Callable[[Site], None]] = {
    "hedges": plants.hedges,
    "crowns": plants.crowns,
    "crops": plants.crops,
    "vineyards": plants.vineyards,
    "sheds": structures.sheds,
    "green_roofs": structures.green_roofs,
    "walls": structures.walls,
    "solar_farms": structures.solar_farms,
    "greenhouses": structures.greenhouses,
    "containers": structures.containers,
    "pylons": lines.power_line,
    "street_wires": lines.street_wires,
    "railway_wires": lines.railway_wires,
    "stockpiles": land.stockpiles,
    "dunes": land.dunes,
    "snow": land.snow,
    "dams": land.dams,
    "pits": land.pits,
    "crags": land.crags,
    "headlands": land.headlands,
    "lakes": land.lakes,
    "canals": land.canals,
}
ALTERED: dict[str, Callable[[PointCloud, Rng], PointCloud]] = {
    "closed_canopy": plants.with_closed_canopy,
    "photon_noise": noise.with_photon_noise,
    "cloud_layer": noise.with_cloud_layer,
    "low_echoes": noise.with_low_echoes,
}
KINDS = (*BUILT, *ALTERED)


def builders(kinds: Sequence[str]) -> list[Callable[[Site], None]]:
    return [BUILT[kind] for kind in kinds if kind in BUILT]


def altered(cloud: PointCloud, kinds: Sequence[str], rng: Rng) -> PointCloud:
    for kind in (kind for kind in kinds if kind in ALTERED):
        cloud = ALTERED[kind](cloud, rng)
    return cloud
