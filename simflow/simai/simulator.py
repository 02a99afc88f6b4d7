"""The stand-in for SimAI_simulator."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simflow.analysis.traffic import check_exportable
from simflow.analysis.workload import run_result
from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.engine.simulate import Simulation, retimed, simulate
from simflow.hardware.congestion import WRITTEN_KEYS
from simflow.hardware.profiles import SIMAI_PROFILE
from simflow.names import Engine
from simflow.results.collectives import RunResult
from simflow.simai.backlog import queueing_note
from simflow.simai.end_to_end import EndToEnd, end_to_end
from simflow.simai.packet_files import omissions
from simflow.topology.fabric import Fabric
from simflow.topology.formats.conf import Conf, read_conf
from simflow.units import format_time
from simflow.workload.simai.graph import CompiledWorkload, compile_workload
from simflow.workload.simai.layers import Workload

RESULT_FILE = "ncclFlowModel_EndToEnd.csv"
_STOCK_CONF = "SimAI.conf"
_NOTABLE = 1.05


class Answer(NamedTuple):
    result: RunResult
    table: EndToEnd
    simulation: Simulation


def run_simulator(
    workload: Workload,
    fabric: Fabric,
    variables: Mapping[str, str],
    conf: Conf | None = None,
    record_traffic: bool = False,
    on_progress: OnProgress = ignore_progress,
    engine: Engine = Engine.STREAMS,
    **options: Any,
) -> Answer:
    """The result has each collective's slowest group, and the table has rank 0's times.

    `options` are further fields of `Settings`.
    """
    if conf and engine is Engine.PACKETS:  # The command writes these files, so they get no note.
        conf = replace(conf, values={k: v for k, v in conf.values.items() if k not in WRITTEN_KEYS})
    settings = Settings(profile=SIMAI_PROFILE, simai=variables, conf=conf, engine=engine, **options)
    cluster = Cluster(fabric, settings, on_progress)
    compiled = compile_workload(workload, cluster)
    if record_traffic:
        check_exportable(compiled.graph, cluster)
    simulation = simulate(compiled.graph, cluster)
    result = run_result(compiled, simulation, record_traffic)
    table = _rank_0_table(compiled, simulation)
    warnings = [*(omissions if cluster.congestion else queueing_note)(simulation)]
    if result.total_us > _NOTABLE * table.total_us:
        warnings.append(
            f"{RESULT_FILE} has rank 0's times, as SimAI's does: {format_time(table.total_us)} in "
            f"all. Other GPUs are slower, and the whole job takes {format_time(result.total_us)}."
        )
    result = result.model_copy(update={"warnings": [*result.warnings, *warnings]})
    return Answer(result, table, simulation)


def found_conf(path: Path | None) -> tuple[Conf | None, list[str]]:
    # Commands copied from SimAI's documents name the file in its own source tree.
    if path and path.name == _STOCK_CONF and not path.exists():
        return None, [f"There is no {path}, so the values of the stock {_STOCK_CONF} were used."]
    return read_conf(path) if path else None, []


def _rank_0_table(compiled: CompiledWorkload, simulation: Simulation) -> EndToEnd:
    graph = compiled.graph
    shares = [
        (each.lead_us[0] + each.timing.first_gpu_us) / (each.lead_us[0] + each.alone_us[0])
        if each
        else 1
        for each in simulation.transfers
    ]
    share = np.where(graph.tasks.part == 0, graph.per_task(shares, 1.0), 1.0)
    time_us = simulation.timeline.time_us * share
    for task, end_us in simulation.packets.first_gpu_end_us.items() if simulation.packets else ():
        time_us[task] = max(end_us - simulation.timeline.start_us[task], 0.0)
    timeline = retimed(graph, time_us)
    return end_to_end(
        compiled, timeline, graph.wait_us(timeline) + timeline.time_us + graph.tasks.tail_us
    )
