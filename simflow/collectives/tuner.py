"""NCCL's choice of algorithm and protocol, by its own estimate of latency + size / bandwidth.

The constants are NCCL's (graph/tuning.cc). They are not ours to fit: a prediction must
choose what NCCL would, even where that is not the fastest. Hosts are taken to be AMD under Ampere
and Intel otherwise, as in NVIDIA's own servers.
"""

from collections.abc import Iterator
from typing import NamedTuple

from simflow.collectives.paths import Paths
from simflow.collectives.plugins import Choice
from simflow.collectives.tuning import Tuning
from simflow.hardware.gpus import Architecture
from simflow.names import Algorithm, Collective, DataType, Protocol, Reduction

_LL, _LL128, _SIMPLE = Protocol


class _Latencies(NamedTuple):
    start_us: float
    nvlink_us: float
    pcie_us: float
    network_us: float


_RING_LATENCIES = {
    _LL: _Latencies(6.6, 0.6, 1, 2.7),
    _LL128: _Latencies(14, 1.9, 2.5, 4),
    _SIMPLE: _Latencies(8.4, 3.4, 5.7, 14),
}
_TREE_LATENCIES = {
    _LL: _Latencies(6.8, 0.6, 1, 5),
    _LL128: _Latencies(14, 1.25, 1.9, 8.5),
    _SIMPLE: _Latencies(8.4, 4, 4, 14),
}


class _Caps(NamedTuple):
    """GB/s. Triples are for one server, two, and more."""

    ring_ll128: float
    tree: tuple[float, float, float]
    tree_ll128: tuple[float, float, float]
    nvls_tree: tuple[float, float, float]
    all_ll: tuple[float, float, float]
    nvls_efficiency: float


_AMPERE_CAPS = _Caps(20, (24, 23.6, 17.8), (20, 20, 20), (0, 0, 0), (87.7, 22.5, 19), 0)
_CAPS = {
    Architecture.VOLTA: _Caps(20, (26.5, 18.5, 10), (20, 20, 20), (0, 0, 0), (39, 39, 20.4), 0),
    Architecture.HOPPER: _Caps(
        36.7, (38.7, 41.4, 36), (36.7, 36.7, 29), (0, 57.7, 45.5), (141, 39, 20.4), 0.85
    ),
    Architecture.BLACKWELL: _Caps(
        40, (70, 42.8, 24), (55.6, 31.67, 20), (0, 96, 80), (282, 39, 20.4), 0.74
    ),
}
# Tenths of a tree's bandwidth that it reaches, at sizes 2**6 to 2**29.
_TREE_TENTHS = {
    _LL: (10, 10, 10, 10, 9, 8, 7, 7, 7, 7, 6, 5, 4, 4, 5, 6, 7, 8, 9, 10, 10, 10, 10, 10),
    _LL128: (10, 10, 10, 10, 10, 9, 8, 8, 8, 7, 6, 6, 6, 6, 6, 6, 8, 9, 9, 9, 9, 10, 10, 10),
    _SIMPLE: (9, 9, 9, 9, 9, 9, 9, 8, 7, 6, 6, 5, 5, 5, 5, 6, 7, 8, 7, 7, 8, 9, 9, 9),
}


_MOST_NVLS_RANKS = 32  # In a server, for an allgather or a reducescatter.
_FP8 = (DataType.F8E4M3, DataType.F8E5M2)


def switch_can_reduce(data_type: DataType, reduction: Reduction) -> bool:
    """Whether an NVSwitch can."""
    if data_type in (DataType.FLOAT, DataType.DOUBLE):
        return reduction is Reduction.SUM
    is_simple = reduction in (Reduction.SUM, Reduction.MIN, Reduction.MAX)
    return is_simple and data_type.element_bytes > 1


def possible_choices(paths: Paths, collective: Collective, tuning: Tuning) -> Iterator[Choice]:
    """What this hardware can run, before any restriction to named algorithms or protocols."""
    allreduce = collective is Collective.ALLREDUCE
    reduces_or_gathers = allreduce or collective.splits_buffer
    across, local = paths.servers > 1, paths.ranks_per_server
    nvls, sharp = tuning.nvls and paths.heads > 0, tuning.sharp and across
    if collective.reduces:
        nvls &= switch_can_reduce(tuning.data_type, tuning.reduction)
        sharp &= tuning.reduction in (Reduction.SUM, Reduction.MIN, Reduction.MAX)
    nvls &= allreduce or local <= _MOST_NVLS_RANKS
    pat = tuning.pat and not (collective.reduces and tuning.reduction is Reduction.AVG)
    runs = {
        Algorithm.TREE: allreduce,
        Algorithm.RING: True,
        Algorithm.COLLNET_DIRECT: sharp and reduces_or_gathers and local <= 8,
        Algorithm.COLLNET_CHAIN: sharp and allreduce and local <= 8,
        Algorithm.NVLS: nvls and reduces_or_gathers and (sharp or not across),
        Algorithm.NVLS_TREE: nvls and tuning.nvls_tree and allreduce and across and paths.heads > 1,
        Algorithm.PAT: pat and collective.splits_buffer and paths.one_per_server,
    }
    for algorithm in filter(runs.__getitem__, Algorithm):
        for protocol in Protocol if algorithm in (Algorithm.TREE, Algorithm.RING) else [_SIMPLE]:
            if protocol is not _LL128 or paths.has_nvlink:
                yield Choice(algorithm, protocol)


def estimate_us(
    paths: Paths, tuning: Tuning, collective: Collective, size_bytes: int, choice: Choice
) -> float:
    algorithm, protocol = choice
    caps = _caps(paths, tuning)
    plugin_us = paths.plugin.latency_us * (2 if protocol is _SIMPLE else 1)
    if algorithm is Algorithm.RING:
        latency_us, gbs = _ring(paths, caps, collective, size_bytes, protocol, plugin_us)
        if collective.reduces and tuning.data_type in _FP8 and paths.ranks > 8:
            latency_us, gbs = latency_us * 1024, gbs / 1024  # Long chains of sums lose precision.
    elif algorithm is Algorithm.TREE:
        latency_us, gbs = _tree(paths, tuning, caps, protocol, plugin_us)
        gbs *= _tree_fraction(protocol, size_bytes, 28)
    elif algorithm is Algorithm.PAT:
        latency_us = 8 + (4 + plugin_us / 3.5) * paths.tree_depth + 2.8 * paths.ranks
        gbs = 0.75 * _tree_total_gbs(paths)
    elif algorithm in (Algorithm.NVLS, Algorithm.NVLS_TREE):
        latency_us, gbs = _nvls(paths, tuning, caps, collective, algorithm, plugin_us)
        is_corrected = paths.architecture is Architecture.BLACKWELL and not paths.arm_host
        if algorithm is Algorithm.NVLS_TREE and is_corrected and not tuning.before(2, 28):
            gbs *= _tree_fraction(protocol, size_bytes, 29)
    else:
        latency_us, gbs = _collnet(paths, collective, algorithm)
    return latency_us + size_bytes / (1000 * gbs)


def _caps(paths: Paths, tuning: Tuning) -> _Caps:
    caps = _CAPS.get(paths.architecture, _AMPERE_CAPS)
    if paths.architecture is not Architecture.BLACKWELL or not tuning.before(2, 28):
        return caps
    hopper = _CAPS[Architecture.HOPPER]
    tree, tree_ll128 = ((2 * a, 2 * b, 2 * c) for a, b, c in (hopper.tree, hopper.tree_ll128))
    return caps._replace(ring_ll128=2 * hopper.ring_ll128, tree=tree, tree_ll128=tree_ll128)


def _ring(
    paths: Paths,
    caps: _Caps,
    collective: Collective,
    size_bytes: int,
    protocol: Protocol,
    plugin_us: float,
) -> tuple[float, float]:
    ranks, servers, latencies = paths.ranks, paths.servers, _RING_LATENCIES[protocol]
    inner_us = latencies.nvlink_us if paths.has_nvlink else latencies.pcie_us
    outer_us = (_TREE_LATENCIES[protocol] if ranks == servers else latencies).network_us + plugin_us
    total_gbs = paths.count * paths.ring_gbs
    if protocol is _LL:
        total_gbs = min(total_gbs / 2, caps.all_ll[min(servers, 3) - 1])
    elif protocol is _LL128:
        total_gbs = min(0.92 * total_gbs, paths.count * caps.ring_ll128)
    if collective.is_rooted:
        return latencies.start_us + (ranks - 1) * inner_us, total_gbs
    if servers > 1:
        host_us = (1 if paths.since_hopper else 2) * (3 if protocol is _SIMPLE else 1)
        inner_us = max(inner_us, host_us)
    laps = 2 if collective is Collective.ALLREDUCE else 1
    latency_us = latencies.start_us + laps * (
        (ranks - servers) * inner_us + (servers - 1) * outer_us
    )
    if (
        laps == 2
        and protocol is _SIMPLE
        and servers > 1
        and size_bytes >= 64 * paths.channels * ranks
    ):
        latency_us *= 1.4
    return latency_us, total_gbs * ranks / (laps * (ranks - 1))


def _tree_total_gbs(paths: Paths) -> float:
    return paths.count * (paths.tree_inner_gbs if paths.servers <= 2 else paths.ring_gbs)


def _tree(
    paths: Paths, tuning: Tuning, caps: _Caps, protocol: Protocol, plugin_us: float
) -> tuple[float, float]:
    latencies, scale = _TREE_LATENCIES[protocol], min(paths.servers, 3) - 1
    if protocol is _SIMPLE and tuning.before(2, 23):
        latencies = _Latencies(0, 28, 28, 28)
    inner_us = latencies.nvlink_us if paths.has_nvlink else latencies.pcie_us
    way_us = (paths.ranks_per_server - 1) * inner_us + paths.tree_depth * (
        latencies.network_us + plugin_us
    )
    total_gbs = min(0.92 * _tree_total_gbs(paths), paths.count * caps.tree[scale])
    if protocol is _LL:
        total_gbs = min(total_gbs / 3.8, caps.all_ll[scale])
    elif protocol is _LL128:
        share = 15 / 16 if scale else 7 / 9
        total_gbs = min(share * total_gbs, paths.count * caps.tree_ll128[scale])
    if paths.ranks_per_server == 1 or (paths.since_hopper and scale):
        total_gbs *= 0.85  # One GPU holds all of the server's tree links.
    return latencies.start_us + 2 * way_us, total_gbs / 2


def _tree_fraction(protocol: Protocol, size_bytes: int, last_power: int) -> float:
    power = size_bytes.bit_length() - 1
    return _TREE_TENTHS[protocol][power - 6] / 10 if 6 <= power <= last_power else 1


def _nvls(
    paths: Paths,
    tuning: Tuning,
    caps: _Caps,
    collective: Collective,
    algorithm: Algorithm,
    plugin_us: float,
) -> tuple[float, float]:
    heads, local, outer_gbs = paths.heads, paths.ranks_per_server, paths.head_outer_gbs
    allreduce, in_tree = collective is Collective.ALLREDUCE, algorithm is Algorithm.NVLS_TREE
    latency_us = 43.0 if paths.servers > 1 else 25.0
    if in_tree:
        hop_us = (14 if tuning.before(2, 28) else 20.9) + plugin_us
        latency_us = 25 + 2 * hop_us * paths.tree_depth
    if tuning.before(2, 28):
        outer_gbs /= 2 if in_tree and paths.servers > 2 else 1
        return latency_us, heads * min(paths.head_inner_gbs, outer_gbs) * 5 / 6
    head_gbs = caps.nvls_efficiency * paths.head_inner_gbs * max(heads - 1, 0.5) / heads
    head_gbs *= 2 if allreduce else (local - 1) / local
    if in_tree:
        cap_gbs = caps.nvls_tree[min(paths.servers, 3) - 1]
        outer_gbs = min(outer_gbs * (2 if paths.servers == 2 else 1), cap_gbs)
    total_gbs = heads * min(head_gbs, outer_gbs)
    return latency_us, total_gbs / collective.bus_factor(paths.ranks) if allreduce else total_gbs


def _collnet(paths: Paths, collective: Collective, algorithm: Algorithm) -> tuple[float, float]:
    local, total_gbs = paths.ranks_per_server, paths.count * paths.tree_inner_gbs
    if algorithm is Algorithm.COLLNET_CHAIN:
        return 14 if local == 1 else 30 + 5.6 * (local - 1), total_gbs / 2
    latency_us = 14 if local == 1 else 38.4 + 0.8 * (local - 1)
    if collective is Collective.ALLREDUCE:
        return latency_us, total_gbs / (1 + local / paths.count) * (
            0.85 if paths.since_hopper else 1
        )
    return latency_us, local * min(paths.tree_inner_gbs, 0.9 * paths.ring_gbs)
