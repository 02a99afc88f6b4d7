"""Keeps the latest few clusters, since their routes and solved collectives serve the next job."""

from collections.abc import Callable, Hashable

from simflow.engine.cluster import Cluster
from simflow.engine.settings import Settings
from simflow.hardware.profiles import DEFAULT_PROFILE, is_simai, load_profile
from simflow.topology.fabric import Fabric
from simflow.topology.generate import fabric_of
from simflow.topology.options import Design

_MOST_GPUS, _LEAST_CHARGED_GPUS = 1 << 14, 1 << 11
_kept: dict[Hashable, Cluster] = {}


def kept_cluster(key: Hashable, make: Callable[[], Cluster]) -> Cluster:
    _kept[key] = cluster = _kept.pop(key, None) or make()
    while sum(max(each.fabric.gpus, _LEAST_CHARGED_GPUS) for each in _kept.values()) > _MOST_GPUS:
        del _kept[next(iter(_kept))]
    return cluster


def cluster_of(hardware: Fabric | Design, settings: Settings) -> Cluster:
    is_built_in = is_simai(settings.profile) or settings.profile == DEFAULT_PROFILE
    profile = None if is_built_in else load_profile(settings.profile).model_dump_json()
    return kept_cluster(
        (hardware, settings.model_dump_json(), profile),
        lambda: Cluster(
            hardware if isinstance(hardware, Fabric) else fabric_of(hardware), settings
        ),
    )
