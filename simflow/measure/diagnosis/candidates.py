"""The faults that could slow a given run: what each does to its simulation, and over what range."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simflow.collectives.tuning import Tuning
from simflow.engine.cluster import Cluster
from simflow.engine.settings import Settings
from simflow.measure.curve import Curve, NicCurve
from simflow.names import Algorithm, Collective, Intra, Protocol, Routing
from simflow.topology.fabric import Cables, Fabric, NodeKind
from simflow.topology.generate import NETWORK_LATENCY_US, fabric_of
from simflow.topology.links import Tier, links_of
from simflow.topology.options import design_of
from simflow.units import counted

LEVEL_RATIO = 1.04
_MOST_SOCKET_GBPS = 250
_PORT_SPEEDS = (0.125, 0.25, 0.5)  # Of a port that came up at a lower rate, or with fewer lanes.
# What is left of a NIC's speed, around the figures in public reports. A tree on two servers
# doubles the expected bandwidth, so the ranges reach down to half of those figures.
_SPEED_LEFT = {
    "pcie_acs": (0.2, 0.65),
    "vm_topology": (0.1, 0.85),
    "cpu_binding": (0.35, 0.9),
    "flow_control": (0.01, 0.9),
}
_SOCKET_LATENCIES_US = (8, 16, 32, 64, 128)


def with_slower_network(fabric: Fabric, factor: float) -> Fabric:
    return _scaled(fabric, _tiers(fabric) != Tier.INTRA, factor)


def with_slower_nvlink(fabric: Fabric, factor: float) -> Fabric:
    return _scaled(fabric, _tiers(fabric) == Tier.INTRA, factor)


def with_slower_server(fabric: Fabric, server: int, factor: float) -> Fabric:
    """Only that server's NICs are slower."""
    is_own = fabric.cables.ends.min(1) // fabric.gpus_per_server == server
    return _scaled(fabric, _is_nic(fabric) & is_own, factor)


def with_a_slow_nic(fabric: Fabric, gpu: int, factor: float) -> Fabric:
    return _scaled(fabric, _is_nic(fabric) & (fabric.cables.ends.min(1) == gpu), factor)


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
    return replace(fabric, cables=cables.take(kept))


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
        names=None,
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
    names = ("routing", "seed", "engine", "cc", "conf", "congestion")
    kept = {name: getattr(old.settings, name) for name in names}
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


def held_back(curve: Curve, factor: float) -> Curve:
    """The library gets only that share of every link, as after a fault in one of its releases."""
    slower, gpu = throttled(curve, factor).cluster, curve.library.paths.architecture
    keys = (f"gpu.{gpu}.{name}_efficiency" for name in ("nvlink", "nvls"))
    profile = slower.profile.with_values({key: slower.profile.value(key) * factor for key in keys})
    return replace(curve, cluster=slower.with_profile(profile))


def with_algorithm(curve: Curve, algorithm: Algorithm) -> Curve:
    allowed = {curve.collective: frozenset([algorithm])}
    return rebuilt(curve, tuning=replace(curve.cluster.tuning, algorithms=allowed))


def without_nvls(curve: Curve) -> Curve:
    return rebuilt(curve, tuning=replace(curve.cluster.tuning, nvls=False))


@dataclass(frozen=True, eq=False)
class Candidate:
    cause: str
    levels: tuple[float, ...] | range
    """The values of its one free parameter, in increasing order."""
    curve_at: Callable[[float], Curve]
    describe: Callable[[float], str]
    proportional: bool = True
    """Whether bandwidth grows in step with the level, so that not every level needs a try."""
    share: float = 1
    """Of the cause's cases, where it has several candidates."""


def candidates_for(curve: Curve, network_is_known: bool) -> Iterator[Candidate]:
    """Of those that fit equally, the one that comes first ranks first."""
    communicator = curve.library.communicator
    if isinstance(curve, NicCurve):
        yield from _slow_nics(curve)
        return
    yield from _algorithms(curve)
    if curve.algorithms() & {Algorithm.NVLS, Algorithm.NVLS_TREE}:
        yield Candidate("nvls_off", (1,), lambda _: without_nvls(curve), lambda _: "NVLS off")
    if communicator.spans_domains and len(curve.cluster.router.links.nic):
        yield from _slow_nics(curve)
        yield from _network(curve)
        yield from _collisions(curve, network_is_known)
    if communicator.segment_size.max() > 1:
        yield from _inside_servers(curve)


def nics_per_server(curve: Curve) -> int:
    """Those that the run's ranks can use, on the server that has fewest."""
    links, members = curve.cluster.router.links, curve.library.communicator.members
    used = np.isin(links.nic_user, members)
    users = links.nic_user[used][np.unique(links.nic[used], return_index=True)[1]]
    counts = np.unique(users // curve.cluster.fabric.gpus_per_server, return_counts=True)[1]
    return int(min(counts, default=0))


def _levels(least: float, most: float) -> tuple[float, ...]:
    """On one grid, so that causes with the same effect share their simulations."""
    first, last = (round(np.log(each) / np.log(LEVEL_RATIO)) for each in (least, most))
    return tuple(LEVEL_RATIO**power for power in range(min(first, last), last + 1))


def _algorithms(curve: Curve) -> Iterator[Candidate]:
    is_forced = curve.collective in curve.cluster.tuning.algorithms
    yield Candidate(
        "algorithm_choice",
        _levels(0.1, 0.8 if is_forced else 0.35),
        partial(held_back, curve),
        lambda factor: f"NCCL's kernels at {factor:.0%} of their speed",
        # The regressions that were reported are all between servers.
        share=1 if is_forced else 0.5 if curve.library.communicator.servers_spanned > 1 else 0.05,
    )
    if curve.collective is Collective.ALLREDUCE and not is_forced:
        others = (Algorithm.RING, Algorithm.TREE)
        yield Candidate(
            "algorithm_choice",
            range(len(others)),
            lambda index: with_algorithm(curve, others[int(index)]),
            lambda index: f"a {others[int(index)]} at every size (--algo {others[int(index)]})",
            proportional=False,
            share=0.5,
        )


def _nics_at(curve: Curve, factor: float) -> str:
    nic_gbps = curve.library.paths.nic_gbs * 8
    return f"NICs at {factor * nic_gbps:.0f} of {nic_gbps:.0f} Gbps"


def _slow_nics(curve: Curve) -> Iterator[Candidate]:
    """NCCL plans for a slow port, but knows nothing of a slow path to it."""
    unaware, nics_at = partial(throttled, curve), partial(_nics_at, curve)
    for cause, (least, most) in _SPEED_LEFT.items():
        yield Candidate(cause, _levels(least, most), unaware, nics_at)

    def aware(factor: float) -> Curve:
        return rebuilt(curve, with_slower_network(curve.cluster.fabric, factor))

    yield Candidate("slow_links", _PORT_SPEEDS, aware, nics_at, proportional=False, share=0.5)
    for curve_at in (aware, unaware):
        yield Candidate("slow_links", _levels(0.05, 0.9), curve_at, nics_at, share=0.25)


def _network(curve: Curve) -> Iterator[Candidate]:
    fabric, members = curve.cluster.fabric, curve.library.communicator.members
    nics, nic_gbps = nics_per_server(curve), curve.library.paths.nic_gbs * 8
    if nics > 1:
        yield Candidate(
            "fewer_nics",
            range(1, nics),
            lambda count: rebuilt(curve, with_nics(fabric, members, int(count))),
            lambda count: f"{count:.0f} of {nics} NICs a server",
        )

    factors, nics_at = _levels(0.05, 0.9), partial(_nics_at, curve)

    def slow(server: int) -> Candidate:
        return Candidate(
            "slow_server",
            factors,
            lambda factor: rebuilt(curve, with_slower_server(fabric, server, factor)),
            lambda factor: f"one server's {nics_at(factor)}",
        )

    # A server's place in the trees sets its load. Not the first: NCCL's choices are read from it.
    servers = np.unique(members // fabric.gpus_per_server).tolist()[1:]
    yield from map(slow, dict.fromkeys(servers[:1] + servers[-1:]))
    if len(curve.members.gpus) > 1:  # Among groups, one NIC slows only its own.
        yield Candidate(
            "slow_links",
            _PORT_SPEEDS,
            lambda factor: rebuilt(curve, with_a_slow_nic(fabric, int(members.max()), factor)),
            lambda factor: f"one of the {nics_at(factor)}",
            proportional=False,
        )
    staged, sockets = (
        cache(lambda: through_host_memory(curve)),
        cache(lambda: over_sockets(curve)),
    )
    yield Candidate(
        "no_gpudirect",
        _levels(0.1, 0.75),
        lambda factor: throttled(staged(), factor),
        lambda factor: f"{nics_at(factor)} through host memory",
    )

    def over_tcp(latency_us: float) -> Candidate:
        return Candidate(
            "tcp_fallback",
            _levels(0.5, min(_MOST_SOCKET_GBPS, nic_gbps)),
            lambda gbps: throttled(sockets(), gbps / nic_gbps, latency_us),
            lambda gbps: f"sockets at {gbps:.3g} Gbps a server and {latency_us} us more a hop",
            share=1 / len(_SOCKET_LATENCIES_US),
        )

    yield from map(over_tcp, _SOCKET_LATENCIES_US)


def _collisions(curve: Curve, network_is_known: bool) -> Iterator[Candidate]:
    fabric, nics = curve.cluster.fabric, nics_per_server(curve)
    # The more leaves there are, the less the worst collision depends on the hash.
    seeds = range(min(max(64 // curve.library.communicator.servers_spanned, 1), 8))

    def hashed(uplinks: int | None) -> Candidate:
        changed, where = fabric, "other ECMP hashes"
        if uplinks:
            nic_gbps = curve.library.paths.nic_gbs * 8
            changed = with_a_leaf_a_server(fabric, uplinks, nic_gbps)
            where = f"ECMP and each server under its own leaf with {counted(uplinks, 'uplink')}"
        return Candidate(
            "ecmp_collisions",
            seeds,
            lambda seed: rebuilt(curve, changed, routing=Routing.ECMP, seed=seed),
            lambda _: where,
            proportional=False,
        )

    if (curve.cluster.router.links.tier == Tier.UPLINK).any():
        yield hashed(None)
    # Two servers are nearly always under the same leaves.
    if not network_is_known and curve.library.communicator.servers_spanned > 2:
        yield from map(hashed, {nics, max(nics // 2, 1)})


def _inside_servers(curve: Curve) -> Iterator[Candidate]:
    fabric, paths = curve.cluster.fabric, curve.library.paths
    inner_gbps = paths.inner_gbs * 8
    if curve.library.communicator.servers_spanned > paths.servers and fabric.nvlink_domain:
        yield Candidate(
            "no_multi_node_nvlink",
            (1,),
            lambda _: rebuilt(curve, replace(fabric, nvlink_domain=None)),
            lambda _: "NVLink only inside each server",
        )
    if fabric.intra is Intra.SWITCH and fabric.servers == 1 and fabric.gpus <= 4:
        design = design_of(fabric.gpus, {"intra": Intra.MESH, "gpus_per_server": 4})
        mesh = replace(design, gpu_type=fabric.gpu_type, intra_link_gbps=inner_gbps / 3)
        yield Candidate(
            "no_nvswitch",
            (1,),
            lambda _: rebuilt(curve, fabric_of(mesh)),
            lambda _: "a board of 4 directly wired GPUs",
        )
    if paths.has_nvlink:
        yield Candidate(
            "slow_nvlink",
            _levels(0.1, 0.9),
            lambda factor: rebuilt(curve, with_slower_nvlink(fabric, factor)),
            lambda factor: (
                f"links between GPUs at {factor * paths.inner_gbs:.0f} of {paths.inner_gbs:.0f} "
                "GB/s"
            ),
        )
    most_gbps = min(fabric.gpu_type.pcie, inner_gbps)
    yield Candidate(
        "pcie_path",
        _levels(most_gbps / 12, most_gbps),
        lambda gbps: rebuilt(curve, with_pcie(fabric, gbps)),
        lambda gbps: f"GPUs joined by PCIe at {gbps / 8:.2g} GB/s",
    )
    if not paths.has_nvlink:
        yield Candidate(
            "pcie_acs",
            _levels(0.2, 0.65),
            lambda factor: rebuilt(curve, with_slower_nvlink(fabric, factor)),
            lambda factor: f"PCIe at {factor:.0%} of its speed",
        )
    if not curve.library.communicator.spans_domains:  # Only a log's own lines admit this one.
        yield Candidate(
            "tcp_fallback",
            _levels(0.5, _MOST_SOCKET_GBPS),
            lambda gbps: rebuilt(curve, with_pcie(fabric, gbps)),
            lambda gbps: f"GPUs joined by sockets at {gbps / 8:.2g} GB/s",
        )
