"""Puts together each run's rows, verdict, causes and findings."""

from collections.abc import Hashable
from functools import cache, partial
from statistics import median

from simflow.analysis.benchmark import size_rows
from simflow.analysis.notes import simulation_notes
from simflow.engine.settings import OnProgress
from simflow.engine.simulate import simulate
from simflow.hardware.gpus import Architecture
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


def comparison_of(logs: Logs, judge: Judge, on_progress: OnProgress) -> Comparison:
    judged = judge.runs(logs.measurements, on_progress)
    diagnosis, runs = _Diagnosis(judge, judged), []
    failures, warnings = list(logs.failures), []
    for run in judged:
        ops, notes = diagnosis.simulated(run.curve)
        runs.append(diagnosis.compared(run, _rows(run.curve, ops)))
        path, missing_nic = run.measurement.path, diagnosis.clues(run).missing_nic
        failures += [f"{path}: wrong results."] * run.measurement.wrong_results
        failures += [f"{path}: {missing_nic}"] * bool(missing_nic)
        warnings += [*run.setup.fabric.warnings, *run.curve.cluster.notes, *run.curve.notes, *notes]
        warnings += [f"{path}: {note}" for note in run.measurement.warnings]
        on_progress("Diagnosing", len(runs) / len(judged))
    return Comparison(
        runs=runs,
        suspect_hosts=diagnosis.systems.suspects,
        failures=list(dict.fromkeys(failures)),
        warnings=list(dict.fromkeys(logs.failures + warnings)),
    )


def _rows(curve: Curve, ops: list[OpResult]) -> list[ComparedSize]:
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
            bottleneck=op.bottleneck,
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


class _Diagnosis:
    """Keeps what runs share, and what one run needs of another."""

    def __init__(self, judge: Judge, runs: list[JudgedRun]) -> None:
        self.systems, self._readings = Systems(runs), Readings(judge)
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
        self.systems.add_clues(run, clues := clues_in(run))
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
        others = [
            other
            for other in self.systems.witnesses(run)
            if other.judgement.verdict == "slow" and other.curve.key[:2] != run.curve.key[:2]
        ]
        tests = [self._examined(each) for each in (run, *others)]
        causes = rank_causes(tests, partial(advice_for, test=test, on_amd=on_amd))
        is_helpful = decision.verdict == "slow" or causes[0].cause != "unexplained"
        return causes if is_helpful else []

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
        names = [cause.cause for cause in causes]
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
