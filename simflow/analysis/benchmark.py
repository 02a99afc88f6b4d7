"""Turns a simulated benchmark into its result."""

from collections.abc import Iterable

import numpy as np

from simflow.analysis.bottlenecks import Explainer
from simflow.analysis.congestion import packet_fields
from simflow.analysis.notes import simulation_notes
from simflow.analysis.traffic import hot_links, loads_of, traffic_of
from simflow.collectives.communicator import Communicator
from simflow.engine.settings import variables_of
from simflow.engine.simulate import Simulation
from simflow.names import Phase
from simflow.results.collectives import BenchResult, BenchRow, OpResult
from simflow.units import counted, format_size
from simflow.workload.benchmark import CompiledBenchmark, printed_time_us


def bench_result(
    benchmark: CompiledBenchmark, simulation: Simulation, record_traffic: bool = False
) -> BenchResult:
    cluster, placed, ranks = simulation.cluster, benchmark.placed, benchmark.ranks
    fabric, first, sizes = cluster.fabric, simulation.graph.communications[0], benchmark.sizes
    empty = {"bytes": 0, "algbw_gbs": 0.0, "busbw_gbs": 0.0}
    rows = [
        row if size else row.model_copy(update=empty)
        for row, size in zip(size_rows(simulation), sizes, strict=True)
    ]
    uses, tuning = np.zeros(len(rows)), cluster.tuning
    largest = int(np.argmax(sizes))
    uses[largest] = 1 / (max(rows[largest].time_us, _steady_us(simulation, largest)) or 1)
    notes = [*fabric.warnings, *placed.notes, *simulation_notes(simulation, rows)]
    notes += _notes(simulation.libraries[first.members].communicator, sizes, benchmark.unit_bytes)
    return BenchResult(
        collective=first.collective,
        gpus=ranks.size,
        gpu_type=fabric.gpu_type.name,
        gpus_per_server=fabric.gpus_per_server,
        servers=int(np.count_nonzero(np.bincount(placed.gpus // fabric.gpus_per_server))),
        gpus_per_thread=tuning.gpus_per_thread,
        datatype=tuning.data_type,
        op=tuning.reduction,
        average=tuning.average,
        iterations=tuning.iterations,
        nccl_version=cluster.settings.nccl_version,
        group_size=ranks.shape[1],
        group_of_rank=(np.argsort(ranks, axis=None) // ranks.shape[1]).tolist(),
        hosts=list(fabric.names.hosts) if fabric.names else [],
        gpu_of_rank=placed.gpus.tolist(),
        nccl=variables_of(cluster.settings)
        | ({"NCCL_COLLNET_ENABLE": "1"} if cluster.tuning.sharp else {}),
        rows=[BenchRow(**row.model_dump(include=set(BenchRow.model_fields))) for row in rows],
        hot_links=hot_links(cluster, loads_of(simulation, uses, str(first.collective))),
        traffic=traffic_of(simulation, _named(simulation)) if record_traffic else None,
        warnings=notes,
        notes=notes,
        **packet_fields([simulation]),
    )


def size_rows(simulation: Simulation) -> list[OpResult]:
    """For a graph from `sizes_in_turn`."""
    explainer = Explainer(simulation.cluster)
    calls = zip(simulation.timeline.time_us.tolist(), simulation.graph.communications, strict=True)
    return [
        explainer.result(simulation, *named, time_us=printed_time_us(*call, simulation.cluster))
        for named, call in zip(_named(simulation), calls, strict=True)
    ]


def _steady_us(simulation: Simulation, task: int) -> float:
    transfer = simulation.transfers[task]
    return float(transfer.timing.steady_us.max()) if transfer else 0.0


def _named(simulation: Simulation) -> list[tuple[int, str, Phase]]:
    return [
        (task, f"{each.collective}_{each.size_bytes}", Phase.FORWARD)
        for task, each in enumerate(simulation.graph.communications)
    ]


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
