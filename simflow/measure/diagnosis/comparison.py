"""Puts together each run's rows, verdict, causes and findings."""

from collections.abc import Hashable, Sequence
from functools import cache, partial
from statistics import median

from simflow.analysis.benchmark import size_rows
from simflow.analysis.notes import simulation_notes
from simflow.engine.settings import OnProgress
from simflow.engine.simulate import simulate
from simflow.hardware.gpus import Architecture
from simflow.measure.acceptance.baseline import changes_since
from simflow.measure.acceptance.sign_off import hosts_in_order, sign_off_of, site_warnings
from simflow.measure.acceptance.site import Part
from simflow.measure.acceptance.suspects import Isolation, isolate
from simflow.measure.curve import Curve, NicCurve
from simflow.measure.diagnosis.advice import advice_for, checks_for
from simflow.measure.diagnosis.causes import Examination, FaultSearch, examine, rank_causes
from simflow.measure.diagnosis.clues import Clues, clues_in
from simflow.measure.diagnosis.findings import findings_of
from simflow.measure.diagnosis.readings import Readings
from simflow.measure.diagnosis.systems import Systems
from simflow.measure.diagnosis.verdict import Decision, decide
from simflow.measure.logs.reading import Logs
from simflow.measure.runs import Judge, JudgedRun
from simflow.results.collectives import OpResult
from simflow.results.measured import Cause, ComparedRun, ComparedSize, Comparison
from simflow.units import bandwidth_gbs
from simflow.workload.benchmark import sizes_in_turn


def comparison_of(
    logs: Logs,
    judge: Judge,
    on_progress: OnProgress,
    roster: Sequence[str] = (),
    baseline: Logs | None = None,
) -> Comparison:
    """`roster` has hosts that should have been tested, beside those of the fabric and the plan."""
    judged = judge.runs(logs.measurements, on_progress)
    found = isolate(judged, logs.crashes, judge.site)
    diagnosis, runs = _Diagnosis(judge, judged, found), []
    failures, warnings = list(logs.failures), dict.fromkeys(logs.failures)
    for run in judged:
        ops, notes = diagnosis.simulated(run.curve)
        runs.append(diagnosis.compared(run, _rows(run, ops)))
        path, missing_nic = run.measurement.path, diagnosis.clues(run).missing_nic
        failures += [f"{path}: wrong results."] * run.measurement.wrong_results
        failures += [f"{path}: {missing_nic}"] * bool(missing_nic)
        notes = [*run.setup.fabric.warnings, *run.curve.cluster.notes, *run.curve.notes, *notes]
        warnings |= dict.fromkeys(notes + [f"{path}: {note}" for note in run.measurement.warnings])
        on_progress("Diagnosing", len(runs) / len(judged))
    failures = list(dict.fromkeys(failures))
    hosts = hosts_in_order(
        found, [*roster, *(host for test in logs.planned for host in test.hosts)]
    )
    warnings |= dict.fromkeys(site_warnings(found, logs.planned))
    sign_off = sign_off_of(found, hosts, runs, len(failures)) if found.trials else None
    is_scan = logs.planned or roster or len({trial.hosts for trial in found.trials}) > 2
    changes = None
    if baseline:
        before = isolate(
            judge.runs(baseline.measurements, on_progress), baseline.crashes, judge.site
        )
        changes = changes_since(before, found)
    groups = found.groups
    return Comparison(
        runs=runs,
        suspect_hosts=found.suspect_hosts,
        failures=failures,
        warnings=list(warnings),
        suspects=found.suspects,
        next_tests=found.next_tests,
        host_groups=groups.groups if groups else [],
        host_groups_evidence=groups.evidence if groups else None,
        untested_hosts=sign_off.coverage[0].untested if sign_off else [],
        changes=changes,
        sign_off=sign_off if is_scan else None,
    )


def _rows(run: JudgedRun, ops: list[OpResult]) -> list[ComparedSize]:
    curve, whose = run.curve, f"on the hosts of {run.stand_in}, " if run.stand_in else ""
    factor = curve.collective.bus_factor(curve.library.communicator.ranks)
    return [
        ComparedSize(
            bytes=size,
            measured_us=measured_us,
            simulated_us=op.time_us,
            measured_busbw_gbs=factor * bandwidth_gbs(size, measured_us),
            simulated_busbw_gbs=op.busbw_gbs,
            error=op.time_us / measured_us - 1,
            algorithm=op.algorithm,
            protocol=op.protocol,
            bottleneck=whose + op.bottleneck,
            bound_us=op.bound_us,
            expected_error=op.expected_error,
            expected_error_p90=op.expected_error_p90,
            tiers=op.tiers,
        )
        for size, measured_us, op in zip(
            curve.sizes.tolist(), curve.measured_us.tolist(), ops, strict=True
        )
    ]


def _as_perftest(op: OpResult, time_us: float) -> OpResult:
    """A send between the same two NICs, without what NCCL adds."""
    changes = {"time_us": time_us, "busbw_gbs": bandwidth_gbs(op.bytes, time_us), "tiers": []}
    labels = {"algorithm": "rdma", "protocol": "none", "bottleneck": "the NIC's line rate"}
    return op.model_copy(
        update=changes | labels | {"expected_error": None, "expected_error_p90": None}
    )


def _suspect_cause(part: Part) -> Cause:
    name = f"the uplinks of {part.names[0]}" if part.kind == "uplinks" else part.names[0]
    return Cause(
        cause="suspect_part",
        summary=f"The other runs point to {name}.",
        evidence=["It is what this run shares with the other slow ones."],
        check="Repair it, and scan again with --baseline.",
        misfit=None,
        alike=[],
    )


class _Diagnosis:
    """Keeps what runs share, and what one run needs of another."""

    def __init__(self, judge: Judge, runs: list[JudgedRun], isolation: Isolation) -> None:
        self.systems, self._readings = Systems(runs, isolation), Readings(judge)
        self._network_is_known = judge.fabric is not None
        self._searches: dict[Hashable, FaultSearch] = {}
        self._simulated: dict[Hashable, tuple[list[OpResult], list[str]]] = {}
        self.clues, self._examined = cache(self._clues), cache(self._examine)

    def simulated(self, curve: Curve) -> tuple[list[OpResult], list[str]]:
        if curve.key not in self._simulated:
            graph = sizes_in_turn(curve.collective, curve.members, curve.sizes.tolist())
            ops = size_rows(simulation := simulate(graph, curve.cluster))
            if isinstance(curve, NicCurve):
                return list(map(_as_perftest, ops, curve.simulated_us().tolist())), []
            self._simulated[curve.key] = ops, list(simulation_notes(simulation, ops))
        return self._simulated[curve.key]

    def _clues(self, run: JudgedRun) -> Clues:
        clues = clues_in(run)
        if run.judgement.verdict != "healthy":
            self.systems.add_clues(run, clues)
        return clues

    def _search(self, curve: Curve) -> FaultSearch:
        if (key := (curve.key, curve.cluster)) not in self._searches:
            self._searches[key] = FaultSearch(curve, self._network_is_known)
        return self._searches[key]

    def _examine(self, run: JudgedRun) -> Examination:
        return examine(run.curve, self.clues(run), self._search)

    def _causes(self, run: JudgedRun, decision: Decision, test: str, on_amd: bool) -> list[Cause]:
        measurement = run.measurement
        is_open = (
            "gpu_type" in run.setup.assumed or measurement.other_collective or measurement.failure
        )
        is_low = run.judgement.fraction_of_expected < run.yardstick.healthy_from
        # Causes are faults of NCCL's, and not of SimAI's.
        if run.curve.cluster.simai or not (decision.verdict == "slow" or (is_low and not is_open)):
            return []
        part, shown = self.systems.blamed_on.get(run), []
        if part and part.kind != "host":
            shown.append(_suspect_cause(part))
            if part.kind != "nic":
                return shown
        others = [
            other
            for other in self.systems.witnesses(run)
            if other.judgement.verdict == "slow" and other.curve.key[:2] != run.curve.key[:2]
        ]
        tests = [self._examined(each) for each in (run, *others)]
        causes = rank_causes(tests, partial(advice_for, test=test, on_amd=on_amd))
        is_helpful = decision.verdict == "slow" or causes[0].cause != "unexplained"
        return shown + causes * is_helpful

    def compared(self, run: JudgedRun, rows: list[ComparedSize]) -> ComparedRun:
        measurement, setup, clues = run.measurement, run.setup, self.clues(run)
        gpu, decision = setup.fabric.gpu_type, decide(run, clues, self._readings, self.systems)
        test = (
            "ib_write_bw"
            if measurement.nic_under_test
            else f"{setup.collective.program} -b 1G -e 8G -f 2"
        )
        on_amd = gpu.architecture is Architecture.CDNA
        causes = self._causes(run, decision, test, on_amd)
        names = [cause.cause for cause in causes if cause.cause != "suspect_part"]
        return ComparedRun(
            path=measurement.path,
            line=measurement.line,
            collective=setup.collective,
            gpus=setup.members.size,
            group_size=run.curve.library.communicator.ranks,
            servers=setup.servers,
            gpu_type="unknown" if "gpu_type" in setup.assumed else gpu.name,
            nic_under_test=measurement.nic_under_test,
            hosts=list(dict.fromkeys(measurement.host_of_rank)),
            verdict=decision.verdict,
            headline=decision.headline,
            healthy_if=[reading.flags for reading in decision.healthy_if],
            fraction_of_expected=run.judgement.fraction_of_expected,
            causes=causes,
            checks=list(checks_for(names, clues.shown, decision.open_options, test, on_amd)),
            findings=list(findings_of(run, decision.verdict, rows, clues)),
            median_abs_error=median(abs(row.error) for row in rows),
            assumptions=list(setup.assumptions),
            rows=rows,
            reaches_plateau=run.yardstick.reaches_plateau,
        )
