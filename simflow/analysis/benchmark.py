"""Turns a simulated benchmark into its result."""

from collections.abc import Iterable

import numpy as np

from simflow.analysis.bottlenecks import Explainer
from simflow.analysis.confidence import simulation_notes
from simflow.analysis.traffic import hot_links, loads_of, traffic_of
from simflow.collectives.communicator import Communicator
from simflow.engine.settings import variables_of
from simflow.engine.simulate import Simulation
from simflow.names import Phase
from simflow.results.collectives import BenchResult, BenchRow, OpResult
from simflow.units import counted, format_size
from simflow.workload.benchmark import CompiledBenchmark


def bench_result(
    benchmark: CompiledBenchmark, simulation: Simulation, record_traffic: bool = False
) -> BenchResult:
    cluster, placed, ranks = simulation.cluster, benchmark.placed, benchmark.ranks
    fabric, first, rows = cluster.fabric, simulation.graph.communications[0], size_rows(simulation)
    sizes, uses = [row.bytes for row in rows], np.zeros(len(rows))
    largest = int(np.argmax(sizes))
    uses[largest] = 1 / (rows[largest].time_us or 1)
    notes = [*fabric.warnings, *placed.notes, *simulation_notes(simulation, rows)]
    notes += _notes(simulation.libraries[first.members].communicator, sizes, benchmark.unit_bytes)
    return BenchResult(
        collective=first.collective,
        gpus=ranks.size,
        gpu_type=fabric.gpu_type.name,
        gpus_per_server=fabric.gpus_per_server,
        servers=int(np.count_nonzero(np.bincount(placed.gpus // fabric.gpus_per_server))),
        gpus_per_thread=cluster.tuning.gpus_per_thread,
        group_size=ranks.shape[1],
        group_of_rank=(np.argsort(ranks, axis=None) // ranks.shape[1]).tolist(),
        gpu_of_rank=placed.gpus.tolist(),
        nccl=variables_of(cluster.settings)
        | ({"NCCL_COLLNET_ENABLE": "1"} if cluster.tuning.sharp else {}),
        rows=[BenchRow(**row.model_dump(include=set(BenchRow.model_fields))) for row in rows],
        hot_links=hot_links(cluster, loads_of(simulation, uses, str(first.collective))),
        traffic=traffic_of(simulation, _named(simulation)) if record_traffic else None,
        warnings=notes,
        notes=notes,
    )


def size_rows(simulation: Simulation) -> list[OpResult]:
    """For a graph from `sizes_in_turn`."""
    explainer = Explainer(simulation.cluster)
    return [explainer.result(simulation, *each) for each in _named(simulation)]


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
