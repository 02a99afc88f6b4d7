"""What tests of the same hosts, and the same test on other hosts, say of each other."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from simflow.measure.acceptance.suspects import Isolation
from simflow.measure.diagnosis.candidates import throttled
from simflow.measure.diagnosis.clues import Clues, named
from simflow.measure.diagnosis.yardstick import judged_part
from simflow.measure.logs.measurement import Measurement
from simflow.measure.runs import JudgedRun
from simflow.names import Algorithm
from simflow.topology.host_list import short_name
from simflow.units import counted

_INSIDE_CAUSES = {"slow_nvlink", "pcie_path", "no_nvswitch"}
_NIC_CAUSES = {
    *("fewer_nics", "slow_links", "slow_server", "no_gpudirect", "tcp_fallback"),
    *("pcie_acs", "vm_topology", "cpu_binding"),
}


class Systems:
    def __init__(self, runs: Sequence[JudgedRun], isolation: Isolation) -> None:
        self._hosts = {run: frozenset(run.measurement.host_of_rank) for run in runs}
        # By a run's first host: the runs inside a larger one are then found from its hosts.
        self._starting_at: dict[Hashable, list[JudgedRun]] = defaultdict(list)
        self._best_with: dict[Hashable, dict[Hashable, JudgedRun]] = defaultdict(dict)
        for run in runs:
            self._starting_at[self._place(run, min(self._hosts[run], default=None))].append(run)
            for host in self._hosts[run]:
                _keep_best(self._best_with[self._place(run, host), len(self._hosts[run])], run)
        self.behind_peers, self.blamed_on = isolation.behind_peers, isolation.blamed_on
        self._suspects = {short_name(each.host): each for each in isolation.suspect_hosts}

    @staticmethod
    def _place(run: JudgedRun, host: str | None) -> Hashable:
        """Tables name no hosts, so the runs of one file count as one system."""
        return run.setup.fabric.gpu_type.name, host or run.measurement.path, host is None

    def alongside(self, run: JudgedRun) -> list[JudgedRun]:
        """The best run of each kind that shares a host with this one, and has as many."""
        best: dict[Hashable, JudgedRun] = {}
        for host in sorted(self._hosts[run]):
            for other in self._best_with[self._place(run, host), len(self._hosts[run])].values():
                _keep_best(best, other)
        return list(best.values())

    def witnesses(self, run: JudgedRun) -> list[JudgedRun]:
        """Runs on some or all of this run's hosts: the best of each kind, and maybe itself."""
        hosts, best = self._hosts[run], dict[Hashable, JudgedRun]()
        for host in sorted(hosts) or [None]:  # type: ignore[list-item]
            for other in self._starting_at[self._place(run, host)]:
                is_inside = self._hosts[other] <= hosts and other.setup.servers <= run.setup.servers
                if is_inside and _may_witness(other.measurement, run.measurement):
                    _keep_best(best, other)
        return list(best.values())

    def suspects_in(self, run: JudgedRun) -> Iterator[str]:
        for host in sorted({*map(short_name, self._hosts[run])} & self._suspects.keys()):
            suspect = self._suspects[host]
            yield (
                f"{suspect.host} is slow in {suspect.slow_runs} of its "
                f"{counted(suspect.runs, 'run')}, "
                "while other hosts are faster."
            )

    def add_clues(self, run: JudgedRun, clues: Clues) -> None:
        """From the suspect hosts, and from the healthy tests of this run's hosts."""
        if run.curve.library.communicator.spans_domains and (suspects := [*self.suspects_in(run)]):
            clues.shown["slow_server"] += suspects
        for other in self.witnesses(run):
            # The same test again says only that something changed in between.
            is_same = other.curve.key[:2] == run.curve.key[:2]
            if (
                other.judgement.verdict == "healthy"
                and other.yardstick.reaches_plateau
                and not is_same
            ):
                self._learn(run, other, clues)

    def _learn(self, run: JudgedRun, healthy: JudgedRun, clues: Clues) -> None:
        curve, hosts = healthy.curve, sorted(self._hosts[healthy])
        where = named(hosts) if hosts else counted(curve.members.gpus.size, "GPU")
        test = f"{curve.collective} on {where}"

        def clear(causes: set[str], parts: str) -> None:
            clues.clear(causes)
            clues.notes.setdefault(parts, f"The {test} is healthy, which rules out {parts}.")

        is_inside = not curve.library.communicator.spans_domains
        if is_inside and healthy.setup.servers < run.setup.servers:
            if curve.library.paths.ranks_per_server > 1:
                nvls = {"nvls_off"} if Algorithm.NVLS in curve.algorithms() else set()
                clear(_INSIDE_CAUSES | nvls, "the links inside a server")
        elif healthy.setup.members.size == run.setup.members.size:
            is_alike = curve.cluster.tuning.algorithms == run.curve.cluster.tuning.algorithms
            if curve.collective is run.curve.collective and not is_alike:
                algorithms = " and ".join(sorted(judged_part(curve).algorithms()))
                clues.shown["algorithm_choice"].append(f"With {algorithms}, the {test} is healthy.")
            if _fills_the_nics(healthy):
                clear(_NIC_CAUSES, "the NICs and their paths")


def _keep_best(best: dict[Hashable, JudgedRun], run: JudgedRun) -> None:
    rival = best.setdefault(key := run.curve.key[:2], run)
    if run.judgement.fraction_of_expected > rival.judgement.fraction_of_expected:
        best[key] = run


def _may_witness(other: Measurement, run: Measurement) -> bool:
    """A test of one NIC on each host says nothing of a test of other NICs."""
    are_of_nics = other.gpus == run.gpus == len({*run.host_of_rank})
    are_apart = are_of_nics and {*other.device_of_rank} != {*run.device_of_rank}
    return other.nccl_version == run.nccl_version and not are_apart


def _fills_the_nics(run: JudgedRun) -> bool:
    """Whether NICs at half their speed would have made the run slow."""
    halved_us = throttled(judged_part(run.curve), 0.5).simulated_us()
    return bool((run.yardstick.expected_us / halved_us).max() < 0.6)
