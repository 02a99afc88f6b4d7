"""Simulated beside measured, with a diagnosis."""

from collections.abc import Hashable, Sequence
from os import PathLike
from statistics import median
from typing import NamedTuple, Unpack

from simflow.engine.bench import simulate_sizes
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError, located
from simflow.files import StrPath
from simflow.measure.curve import Curve, curve_of
from simflow.measure.diagnosis.causes import rank_causes
from simflow.measure.diagnosis.clues import clues_in
from simflow.measure.diagnosis.findings import findings_of
from simflow.measure.diagnosis.hosts import Trial, suspect_hosts
from simflow.measure.diagnosis.search import Search
from simflow.measure.diagnosis.verdict import Judgement, judge, reaches_plateau
from simflow.measure.measurement import Measurement
from simflow.measure.reading import read_measurements
from simflow.measure.setup import Setup, setup_of
from simflow.names import Collective
from simflow.results.comparison import ComparedRun, ComparedSize, Comparison, SuspectHost
from simflow.topology.fabric import Fabric
from simflow.topology.options import FabricOptions
from simflow.units import bandwidth_gbs, counted


class _Judged(NamedTuple):
    measurement: Measurement
    setup: Setup
    curve: Curve
    judgement: Judgement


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
    """Simulate and diagnose each run in some nccl-tests logs, JSON files or `bytes,time_us` tables.

    Without `fabric`, each run gets one built from what its log states. `collective`, `gpus` and
    the options of `build_fabric` fill in or override that.
    """
    if fabric and any(value is not None for value in options.values()):
        raise InputError("both a fabric and options to build one were given", "Give only one")
    kind = None if collective is None else Collective.parse(collective)
    paths = [logs] if isinstance(logs, str | PathLike) else logs
    measurements = [each for path in paths for each in read_measurements(path, kind)]
    judged: list[_Judged] = []
    curves: dict[Hashable, Curve] = {}
    for measurement in measurements:
        with located(measurement.path, measurement.line):
            setup = setup_of(measurement, fabric, gpus, options)
            curve = curve_of(measurement, setup, settings or Settings(), curves)
        judged.append(_Judged(measurement, setup, curve, judge(curve)))
        on_progress("Simulating", len(judged) / len(measurements))
    suspects = suspect_hosts([_trial(each) for each in judged])
    runs: list[ComparedRun] = []
    warnings: list[str] = []
    searches: dict[Hashable, Search] = {}
    for each in judged:
        rows, notes = _rows(each.measurement, each.setup, each.curve)
        runs.append(_diagnosed(each, rows, suspects, searches))
        warnings += [*each.setup.fabric.warnings, *notes]
        warnings += [f"{each.measurement.path}: {note}" for note in each.measurement.warnings]
        on_progress("Diagnosing", len(runs) / len(judged))
    return Comparison(runs=runs, suspect_hosts=suspects, warnings=list(dict.fromkeys(warnings)))


def _trial(run: _Judged) -> Trial:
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
    timeline = simulate_sizes(curve.cluster, curve.library, setup.collective, curve.sizes.tolist())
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
            tiers=simulated.tiers,
        )
        for measured, simulated in zip(
            measurement.sizes, timeline.collectives.values(), strict=True
        )
    ]
    return rows, timeline.warnings


def _diagnosed(
    run: _Judged,
    rows: list[ComparedSize],
    suspects: list[SuspectHost],
    searches: dict[Hashable, Search],
) -> ComparedRun:
    measurement, setup, curve, judgement = run
    clues, causes = clues_in(measurement, curve), []
    if judgement.verdict == "slow":
        for suspect in suspects if curve.library.communicator.spans_domains else ():
            if suspect.host in measurement.host_of_rank:
                clues.shown["slow_server"].append(
                    f"{suspect.host} is slow in {suspect.slow_runs} of its "
                    f"{counted(suspect.runs, 'run')}, while other hosts are healthy."
                )
        key = (curve.library, curve.collective, curve.sizes.tobytes())
        if key not in searches:
            searches[key] = Search(curve, network_is_known=setup.options is None)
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
