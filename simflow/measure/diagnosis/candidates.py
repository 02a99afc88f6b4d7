"""The faults that could slow a given run, each over its physical range."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from simflow.measure.curve import Curve
from simflow.measure.diagnosis import faults
from simflow.measure.diagnosis.faults import rebuilt, throttled
from simflow.names import Algorithm, Intra, Routing
from simflow.topology.generate import fabric_of
from simflow.topology.links import Tier
from simflow.topology.options import design_of
from simflow.units import counted

_LEVEL_RATIO = 1.04
_SOCKET_LATENCIES_US = (8, 16, 32, 64, 128)


@dataclass(frozen=True, eq=False)
class Candidate:
    cause: str
    levels: tuple[float, ...] | range
    """The values of its one free parameter, in increasing order."""
    curve_at: Callable[[float], Curve]
    describe: Callable[[float], str]
    proportional: bool = True
    """Whether bandwidth grows in step with the level, so that not every level needs a try."""


def candidates_for(curve: Curve, network_is_known: bool) -> Iterator[Candidate]:
    """Of those that fit equally, the one that comes first ranks first."""
    communicator = curve.library.communicator
    if curve.algorithms() & {Algorithm.NVLS, Algorithm.NVLS_TREE}:
        yield Candidate(
            "nvls_off", (1,), lambda _: faults.without_nvls(curve), lambda _: "NVLS off"
        )
    if communicator.spans_domains and len(curve.cluster.router.links.nic):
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
    count = int(np.log(most / least) / np.log(_LEVEL_RATIO)) + 1
    return tuple(most / _LEVEL_RATIO**power for power in reversed(range(count)))


def _network(curve: Curve) -> Iterator[Candidate]:
    fabric, members = curve.cluster.fabric, curve.library.communicator.members
    nics, nic_gbps = nics_per_server(curve), curve.library.paths.nic_gbs * 8
    if nics > 1:
        yield Candidate(
            "fewer_nics",
            range(1, nics),
            lambda count: rebuilt(curve, faults.with_nics(fabric, members, int(count))),
            lambda count: f"{count:.0f} of {nics} NICs a server",
        )

    def nics_at(factor: float) -> str:
        return f"NICs at {factor * nic_gbps:.0f} of {nic_gbps:.0f} Gbps"

    factors = _levels(0.05, 0.9)
    # NCCL plans for a slow port, but knows nothing of a slow path to it.
    yield Candidate("slow_links", factors, partial(throttled, curve), nics_at)
    yield Candidate(
        "slow_links",
        factors,
        lambda factor: rebuilt(curve, faults.with_slower_network(fabric, factor)),
        nics_at,
    )

    def slow(server: int) -> Candidate:
        return Candidate(
            "slow_server",
            factors,
            lambda factor: rebuilt(curve, faults.with_slower_server(fabric, server, factor)),
            lambda factor: f"one server's {nics_at(factor)}",
        )

    # A server's place in the trees sets its load. Not the first: NCCL's choices are read from it.
    servers = np.unique(members // fabric.gpus_per_server).tolist()[1:]
    yield from map(slow, dict.fromkeys(servers[:1] + servers[-1:]))
    staged, sockets = (
        cache(lambda: faults.through_host_memory(curve)),
        cache(lambda: faults.over_sockets(curve)),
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
            _levels(0.5, 100),
            lambda gbps: throttled(sockets(), gbps / nic_gbps, latency_us),
            lambda gbps: f"sockets at {gbps:.2g} Gbps a server and {latency_us} us more a hop",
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
            changed = faults.with_a_leaf_a_server(fabric, uplinks, nic_gbps)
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
    if not network_is_known:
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
            lambda factor: rebuilt(curve, faults.with_slower_nvlink(fabric, factor)),
            lambda factor: (
                f"NVLink at {factor * paths.inner_gbs:.0f} of {paths.inner_gbs:.0f} GB/s"
            ),
        )
    most_gbps = min(fabric.gpu_type.pcie, inner_gbps)
    yield Candidate(
        "pcie_path",
        _levels(most_gbps / 12, most_gbps),
        lambda gbps: rebuilt(curve, faults.with_pcie(fabric, gbps)),
        lambda gbps: f"GPUs joined by PCIe at {gbps / 8:.2g} GB/s",
    )
