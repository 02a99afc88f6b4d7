"""What each fault does to a simulated run."""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from simflow.collectives.tuning import Tuning
from simflow.engine.cluster import Cluster
from simflow.engine.settings import Settings
from simflow.measure.curve import Curve
from simflow.measure.diagnosis.rewiring import with_nics
from simflow.names import Collective, Protocol
from simflow.topology.fabric import Fabric


def rebuilt(
    curve: Curve, fabric: Fabric | None = None, tuning: Tuning | None = None, **settings: Any
) -> Curve:
    """The same run on another fabric, or under other NCCL settings or routing."""
    old = curve.cluster
    settings.setdefault("routing", old.settings.routing)
    settings.setdefault("seed", old.settings.seed)
    cluster = Cluster(fabric or old.fabric, Settings(**settings), tuning=tuning or old.tuning)
    cluster.profile = old.profile
    library = cluster.library(curve.library.communicator.by_rank)
    return replace(curve, cluster=cluster, library=library)


def throttled(curve: Curve, factor: float, added_latency_us: float = 0) -> Curve:
    """NICs deliver less than they report, so NCCL makes the same choices as before."""
    cluster = copy(curve.cluster)
    kind = cluster.fabric.nic_kind
    network = cluster.profile.network[kind]
    cluster.profile = cluster.profile.with_values(
        {
            f"network.{kind}.efficiency": float(np.clip(network.efficiency * factor, 1e-5, 1)),
            f"network.{kind}.latency_us": min(network.latency_us + added_latency_us, 1e6),
        }
    )
    return replace(curve, cluster=cluster)


def through_host_memory(curve: Curve, fabric: Fabric | None = None) -> Curve:
    """NCCL uses neither LL128 nor PXN where a NIC cannot reach GPU memory."""
    tuning = curve.cluster.tuning
    protocols = {
        collective: frozenset(tuning.protocols.get(collective, Protocol)) - {Protocol.LL128}
        for collective in Collective
    }
    return rebuilt(curve, fabric, replace(tuning, protocols=protocols, pxn=False, sharp=False))


def over_sockets(curve: Curve) -> Curve:
    """One interface a server, at a NIC's full speed; `throttled` adds what the kernel costs."""
    members = curve.library.communicator.members
    return through_host_memory(curve, with_nics(curve.cluster.fabric, members, 1))


def without_nvls(curve: Curve) -> Curve:
    return rebuilt(curve, tuning=replace(curve.cluster.tuning, nvls=False))
