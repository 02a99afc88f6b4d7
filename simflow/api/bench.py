"""Simulates nccl-tests: one collective over all GPUs, at each of some sizes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from simflow.analysis.hot_links import hot_links, loads_of
from simflow.analysis.seeds import over_seeds
from simflow.collectives.communicator import Communicator
from simflow.collectives.library import Library
from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, ignore_progress, variables_of
from simflow.engine.simulate import Simulation
from simflow.errors import InputError
from simflow.names import Collective, Group, Phase
from simflow.results.collectives import BenchResult, BenchRow, OpResult
from simflow.results.traffic import OpTraffic
from simflow.topology.fabric import Fabric
from simflow.units import (
    BENCH_ELEMENT_BYTES,
    BENCH_SIZE_RANGE,
    MAX_LADDER_SIZES,
    counted,
    format_size,
    parse_size,
    size_ladder,
)
from simflow.workload.benchmark import split_ranks
from simflow.workload.graph import OpGraph
from simflow.workload.simai.layers import GroupCollective

_SHARE_ALIGNMENT_BYTES = 16


def bench(
    collective: str,
    fabric: Fabric,
    sizes: Sequence[int | str] | None = None,
    settings: Settings | None = None,
    *,
    seeds: int | None = None,
    record_traffic: bool = False,
    on_progress: OnProgress = ignore_progress,
) -> BenchResult:
    """What nccl-tests would measure on all the GPUs of `fabric`.

    Sizes default to 8 B to 8 GiB, and are rounded down as nccl-tests rounds them.
    `record_traffic` keeps what the result's `flows` and `traffic_matrix` need. `seeds` repeats
    the benchmark over that many seeds.
    """
    kind = Collective.parse(collective)
    if sizes is None:
        sizes = size_ladder(*BENCH_SIZE_RANGE)
    if isinstance(sizes, str) or not 0 < len(sizes) <= MAX_LADDER_SIZES:
        raise InputError(f"sizes must be a list of 1 to {MAX_LADDER_SIZES:,} sizes")
    cluster = Cluster(fabric, settings or Settings(), on_progress)
    return over_seeds(cluster, seeds, lambda on: bench_on(on, kind, sizes, record_traffic))


def bench_on(
    cluster: Cluster, kind: Collective, sizes: Sequence[int | str], record_traffic: bool = False
) -> BenchResult:
    return bench_run(cluster, kind, sizes, record_traffic)[0]


def bench_run(
    cluster: Cluster, kind: Collective, sizes: Sequence[int | str], record_traffic: bool = False
) -> tuple[BenchResult, Simulation]:
    fabric, gpus = cluster.fabric, cluster.job_gpus
    placed = cluster.placed(gpus)
    gpus_per_thread = cluster.tuning.gpus_per_thread
    if fabric.gpus_per_server % gpus_per_thread:
        raise InputError(
            f"a thread cannot drive {gpus_per_thread} GPUs in servers of {fabric.gpus_per_server}",
            f"Make --gpus-per-thread a divisor of {fabric.gpus_per_server}",
        )
    members = split_ranks(gpus, cluster.settings.nccl, gpus_per_thread)
    library = cluster.kept_library("all GPUs", lambda: cluster.library(placed.gpus[members]))
    unit = _SHARE_ALIGNMENT_BYTES * members.shape[1] if kind.splits_buffer else BENCH_ELEMENT_BYTES
    rounded = [parse_size(size) // unit * unit for size in sizes]
    if reason := library.cannot_run(kind):
        raise InputError(f"the forced algorithm or protocol cannot run {kind}: {reason}")
    outcome = simulate_sizes(cluster, library, kind, rounded, record_traffic)
    fields = set(BenchRow.model_fields)
    largest, uses = int(np.argmax(rounded)), np.zeros(len(rounded))
    uses[largest] = 1 / (outcome.rows[largest].time_us or 1)
    result = BenchResult(
        collective=kind,
        gpus=gpus,
        gpu_type=fabric.gpu_type.name,
        gpus_per_server=fabric.gpus_per_server,
        servers=int(np.count_nonzero(np.bincount(placed.gpus // fabric.gpus_per_server))),
        gpus_per_thread=gpus_per_thread,
        group_size=members.shape[1],
        group_of_rank=(np.argsort(members, axis=None) // members.shape[1]).tolist(),
        gpu_of_rank=placed.gpus.tolist(),
        nccl=variables_of(cluster.settings)
        | ({"NCCL_COLLNET_ENABLE": "1"} if cluster.tuning.sharp else {}),
        rows=[BenchRow(**op.model_dump(include=fields)) for op in outcome.rows],
        hot_links=hot_links(cluster, loads_of(outcome.simulation, uses, str(kind))),
        traffic=outcome.traffic,
        warnings=[
            *fabric.warnings,
            *placed.notes,
            *outcome.warnings,
            *_notes(library.communicator, rounded, unit),
        ],
    )
    return result, outcome.simulation


class SizesOutcome(NamedTuple):
    rows: list[OpResult]
    traffic: list[OpTraffic] | None
    warnings: list[str]
    simulation: Simulation


def simulate_sizes(
    cluster: Cluster,
    library: Library,
    collective: Collective,
    sizes: Sequence[int],
    record_traffic: bool = False,
) -> SizesOutcome:
    """One collective at each size, one after another."""
    graph = OpGraph.in_turn([GroupCollective(collective, Group.DP, size) for size in sizes])
    simulation = Simulation(cluster, graph, {Group.DP: library}, record_traffic)
    ops = [(op, f"{collective}_{size}", Phase.FORWARD) for op, size in enumerate(sizes)]
    rows = [simulation.result(*op) for op in ops]
    traffic = [each for op in ops for each in simulation.traffic(*op)] if record_traffic else None
    return SizesOutcome(rows, traffic, simulation.warnings(rows), simulation)


def _notes(communicator: Communicator, sizes: list[int], unit: int) -> Iterable[str]:
    if not communicator.spans_domains:
        place = (
            "server" if communicator.servers_spanned == 1 else "domain of NVLinks or direct links"
        )
        cause = f"The group's {communicator.ranks} ranks are inside one {place}"
        yield (
            f"{cause if communicator.ranks > 1 else 'The group has one rank'}, so the network "
            f"carried nothing. To test the network, use more GPUs than that holds."
        )
    if empty := sizes.count(0):
        yield (
            f"As in nccl-tests, sizes are rounded down to a multiple of {format_size(unit)}, which "
            f"leaves {counted(empty, 'row')} with nothing to send."
        )
