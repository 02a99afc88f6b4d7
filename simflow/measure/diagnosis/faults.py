"""What each fault does to a simulated run: to its fabric, its settings or its constants."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simflow.collectives.tuning import Tuning
from simflow.engine.cluster import Cluster
from simflow.engine.settings import Settings
from simflow.measure.curve import Curve
from simflow.names import Collective, Intra, Protocol
from simflow.topology.fabric import Cables, Fabric, NodeKind
from simflow.topology.generate import NETWORK_LATENCY_US
from simflow.topology.links import Tier, links_of


def with_slower_network(fabric: Fabric, factor: float) -> Fabric:
    return _scaled(fabric, _tiers(fabric) != Tier.INTRA, factor)


def with_slower_nvlink(fabric: Fabric, factor: float) -> Fabric:
    return _scaled(fabric, _tiers(fabric) == Tier.INTRA, factor)


def with_slower_server(fabric: Fabric, server: int, factor: float) -> Fabric:
    """Only that server's NICs are slower."""
    is_own = fabric.cables.ends.min(1) // fabric.gpus_per_server == server
    return _scaled(fabric, _is_nic(fabric) & is_own, factor)


def with_pcie(fabric: Fabric, gbps: float) -> Fabric:
    """Each GPU sends at that speed in all to the others in its server."""
    inside = (_tiers(fabric) == Tier.INTRA) & (fabric.cables.ends == 0).any(1)
    slower = with_slower_nvlink(fabric, gbps / (fabric.cables.gbps[inside].sum() or gbps))
    return replace(slower, intra=Intra.PCIE, nvlink_domain=None)


def with_nics(fabric: Fabric, members: NDArray[np.int32], count: int) -> Fabric:
    """Each server keeps that many of its members' NICs, evenly spaced."""
    links, cables = links_of(fabric), fabric.cables
    used = np.isin(links.nic_user, members)
    nics, first = np.unique(links.nic[used], return_index=True)
    by_gpu = np.argsort(first)
    server = links.nic_user[used][first[by_gpu]] // fabric.gpus_per_server
    index = np.arange(len(server)) - np.searchsorted(server, server)
    lost = nics[by_gpu][index * count % np.bincount(server)[server] >= count]
    # `links.nic` has an entry for each cable from a GPU to the network, in the order of the GPUs.
    nic_cables = np.flatnonzero(_is_nic(fabric))
    nic_cables = nic_cables[np.argsort(cables.ends[nic_cables].min(1), kind="stable")]
    kept = np.delete(np.arange(len(cables)), nic_cables[np.isin(links.nic, lost)])
    columns = (cables.ends, cables.gbps, cables.latency_us, cables.error_rate)
    return replace(fabric, cables=Cables(*(column[kept] for column in columns)))  # type: ignore[arg-type]


def with_a_leaf_a_server(fabric: Fabric, uplinks: int, uplink_gbps: float) -> Fabric:
    """New switches take over all NICs, so that all traffic between servers crosses a spine."""
    cables, is_nic = fabric.cables, _is_nic(fabric)
    first_leaf, ends = len(fabric.node_kind), np.sort(cables.ends, axis=1)
    ends[is_nic, 1] = first_leaf + ends[is_nic, 0] // fabric.gpus_per_server
    leaf, spine = np.indices((fabric.servers, uplinks)).reshape(2, -1) + first_leaf
    kept, added = _tiers(fabric) != Tier.UPLINK, np.ones(len(leaf))
    switches = np.full(fabric.servers + uplinks, NodeKind.SWITCH, np.int8)
    return replace(
        fabric,
        node_kind=np.r_[fabric.node_kind, switches],
        cables=Cables(
            np.r_[ends[kept], np.c_[leaf, spine + fabric.servers]].astype(np.int32),
            np.r_[cables.gbps[kept], added * uplink_gbps],
            np.r_[cables.latency_us[kept], added * NETWORK_LATENCY_US],
            np.r_[cables.error_rate[kept], added * 0],
        ),
    )


def _tiers(fabric: Fabric) -> NDArray[np.int8]:
    return links_of(fabric).tier[::2]


def _is_nic(fabric: Fabric) -> NDArray[np.bool_]:
    return np.isin(_tiers(fabric), (Tier.NIC, Tier.FOLDED))


def _scaled(fabric: Fabric, chosen: NDArray[np.bool_], factor: float) -> Fabric:
    gbps = np.where(chosen, factor, 1) * fabric.cables.gbps
    return replace(fabric, cables=replace(fabric.cables, gbps=gbps))


def rebuilt(
    curve: Curve, fabric: Fabric | None = None, tuning: Tuning | None = None, **settings: Any
) -> Curve:
    """The same run on another fabric, or under other NCCL settings or routing."""
    old = curve.cluster
    kept = {name: getattr(old.settings, name) for name in ("routing", "seed", "engine")}
    fabric, tuning = fabric or old.fabric, tuning or old.tuning
    cluster = Cluster(fabric, Settings(**kept | settings), tuning=tuning, profile=old.profile)
    return replace(curve, cluster=cluster)


def throttled(curve: Curve, factor: float, added_latency_us: float = 0) -> Curve:
    """NICs deliver less than they report, so NCCL makes the same choices as before."""
    cluster = curve.cluster
    kind = cluster.fabric.nic_kind
    network = cluster.profile.network[kind]
    profile = cluster.profile.with_values(
        {
            f"network.{kind}.efficiency": float(np.clip(network.efficiency * factor, 1e-5, 1)),
            f"network.{kind}.latency_us": min(network.latency_us + added_latency_us, 1e6),
        }
    )
    return replace(curve, cluster=cluster.with_profile(profile))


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
