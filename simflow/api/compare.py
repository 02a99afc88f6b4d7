"""`simflow.compare`."""

from collections.abc import Hashable, Sequence
from statistics import median
from typing import Unpack

from simflow.analysis.benchmark import size_rows
from simflow.analysis.notes import simulation_notes
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.engine.simulate import simulate
from simflow.files import StrPath
from simflow.measure.curve import Curve
from simflow.measure.diagnosis.causes import FaultSearch, rank_causes
from simflow.measure.diagnosis.clues import clues_in
from simflow.measure.diagnosis.findings import findings_of
from simflow.measure.diagnosis.verdict import Trial, reaches_plateau, suspect_hosts
from simflow.measure.logs.measurement import Measurement
from simflow.measure.runs import JudgedRun, judged_runs
from simflow.measure.setup import Setup
from simflow.results.measured import ComparedRun, ComparedSize, Comparison, SuspectHost
from simflow.topology.fabric import Fabric
from simflow.topology.options import FabricOptions
from simflow.units import bandwidth_gbs, counted
from simflow.workload.benchmark import sizes_in_turn


def compare(
    logs: StrPath | Sequence[StrPath],
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    collective: str | None = None,
    gpus: int | None = None,
    on_progress: OnProgress = ignore_progress,
    **options: Unpack[FabricOptions],
) -> Comparison:
    """Set measured runs beside their simulations, with a verdict and likely causes for each.

    Parameters
    ----------
    logs : Files or folders of nccl-tests text or JSON, or of `bytes,time_us` tables.
    fabric : By default, each run gets one that is built from what its log states.
    settings, on_progress : As for `bench`.
    collective, gpus, **options : These fill in or override what a log states. The options are
        those of `build_fabric`.

    Returns
    -------
    A `runs` entry for each run, and the hosts that the slow runs have in common.

    Raises
    ------
    InputError
        If a log cannot be read, or leaves out something that no argument gives.

    Examples
    --------
    >>> import pathlib, simflow
    >>> _ = pathlib.Path("run.csv").write_text("bytes,time_us\\n1G,40000\\n4G,160000")
    >>> simflow.compare("run.csv", collective="allreduce", gpus=8).runs[0].verdict
    'slow'
    """
    judged = judged_runs(logs, fabric, settings, collective, gpus, options, on_progress)
    suspects = suspect_hosts([_trial(each) for each in judged])
    runs: list[ComparedRun] = []
    warnings: list[str] = []
    searches: dict[Hashable, FaultSearch] = {}
    for each in judged:
        rows, notes = _rows(each.measurement, each.setup, each.curve)
        runs.append(_diagnosed(each, rows, suspects, searches))
        warnings += [*each.setup.fabric.warnings, *notes]
        warnings += [f"{each.measurement.path}: {note}" for note in each.measurement.warnings]
        on_progress("Diagnosing", len(runs) / len(judged))
    measurements = [each.measurement for each in judged]
    crashes = [crash for each in measurements for crash in each.crashes]
    wrong = [f"{each.path}: wrong results." for each in measurements if each.wrong_results]
    return Comparison(
        runs=runs,
        suspect_hosts=suspects,
        failures=crashes + wrong,
        warnings=list(dict.fromkeys(crashes + warnings)),
    )


def _trial(run: JudgedRun) -> Trial:
    curve, is_slow = run.curve, run.judgement.verdict == "slow"
    communicator = curve.library.communicator
    # Small sizes pass on a slow host too, so they clear none.
    tells = is_slow or reaches_plateau(curve)
    hosts = frozenset(run.measurement.host_of_rank if tells else ())
    return Trial(hosts, is_slow, (curve.collective, communicator.servers_spanned > 1))


def _rows(
    measurement: Measurement, setup: Setup, curve: Curve
) -> tuple[list[ComparedSize], list[str]]:
    communicator = curve.library.communicator
    graph = sizes_in_turn(curve.collective, curve.members, curve.sizes.tolist())
    ops = size_rows(simulation := simulate(graph, curve.cluster))
    factor = setup.collective.bus_factor(communicator.ranks)
    rows = [
        ComparedSize(
            bytes=measured.size_bytes,
            measured_us=measured.time_us,
            simulated_us=simulated.time_us,
            measured_busbw_gbs=factor * bandwidth_gbs(measured.size_bytes, measured.time_us),
            simulated_busbw_gbs=simulated.busbw_gbs,
            error=simulated.time_us / measured.time_us - 1,
            algorithm=simulated.algorithm,
            protocol=simulated.protocol,
            bottleneck=simulated.bottleneck,
            bound_us=simulated.bound_us,
            expected_error=simulated.expected_error,
            expected_error_p90=simulated.expected_error_p90,
            tiers=simulated.tiers,
        )
        for measured, simulated in zip(measurement.sizes, ops, strict=True)
    ]
    return rows, [*curve.cluster.notes, *curve.notes, *simulation_notes(simulation, ops)]


def _diagnosed(
    run: JudgedRun,
    rows: list[ComparedSize],
    suspects: list[SuspectHost],
    searches: dict[Hashable, FaultSearch],
) -> ComparedRun:
    measurement, setup, curve, judgement = run
    clues, causes = clues_in(measurement, curve), []
    if judgement.verdict == "slow" and not curve.cluster.simai:  # Causes are faults of NCCL's.
        for suspect in suspects if curve.library.communicator.spans_domains else ():
            if suspect.host in measurement.host_of_rank:
                clues.shown["slow_server"].append(
                    f"{suspect.host} is slow in {suspect.slow_runs} of its "
                    f"{counted(suspect.runs, 'run')}, while other hosts are healthy."
                )
        key = (curve.library, curve.collective, curve.sizes.tobytes())
        if key not in searches:
            searches[key] = FaultSearch(curve, network_is_known=setup.options is None)
        causes = rank_causes(curve, searches[key], clues)
    return ComparedRun(
        path=measurement.path,
        line=measurement.line,
        collective=setup.collective,
        gpus=setup.members.size,
        group_size=curve.library.communicator.ranks,
        servers=setup.servers,
        gpu_type=setup.fabric.gpu_type.name,
        hosts=list(dict.fromkeys(measurement.host_of_rank)),
        verdict=judgement.verdict,
        fraction_of_expected=judgement.fraction_of_expected,
        causes=causes,
        findings=list(findings_of(measurement, setup, curve, rows, judgement, clues)),
        median_abs_error=median(abs(row.error) for row in rows),
        assumptions=list(setup.assumptions),
        rows=rows,
        reaches_plateau=reaches_plateau(curve),
    )
