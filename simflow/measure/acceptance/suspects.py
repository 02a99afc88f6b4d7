"""From many hosts' runs to the parts at fault, and to the next test where they cannot tell."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import median

from simflow.measure.acceptance.cover import LEAST_SCATTERED, Cover, Explanation, Standing, cover_of
from simflow.measure.acceptance.peers import (
    CLEARLY_SLOWER,
    HostGroups,
    Peers,
    by_reach,
    host_groups,
    peers_of,
)
from simflow.measure.acceptance.site import NicPlace, Part, Reach, SiteMap
from simflow.measure.acceptance.trials import RunKind, Trial, Trials
from simflow.measure.logs.reading import Crash
from simflow.measure.runs import JudgedRun
from simflow.results.acceptance import NextTest, Suspect
from simflow.results.measured import SuspectHost
from simflow.topology.host_list import compressed, natural_order
from simflow.topology.naming import listed
from simflow.units import counted, first_few

_MOST_TIED_HOSTS = 4
_MOST_NAMED = 3
_RUNS_OF = {
    "host": "its {}",
    "nic": "its {}",
    "cable": "the {} traced over it",
    "switch": "the {} through it",
    "uplinks": "the {} over its uplinks",
}
_BETWEEN_GROUPS = Part("cable", ("the links between the groups of hosts",))
_ON_SPINES = (
    "Run simflow topo on a fresh ibnetdiscover, and read the spines' counters with ibqueryerrors. "
    "Then scan again with adaptive routing off and ibtracert at hand, so that each log has its "
    "route"
)


@dataclass
class Isolation:
    """What the runs say together."""

    site: SiteMap | None
    trials: list[Trial]
    nic_places: dict[Part, NicPlace]
    peers: dict[RunKind, list[Peers]] = field(default_factory=dict)
    groups: HostGroups | None = None
    suspects: list[Suspect] = field(default_factory=list)
    next_tests: list[NextTest] = field(default_factory=list)
    suspect_hosts: list[SuspectHost] = field(default_factory=list)
    """With those that the runs cannot tell from each other."""
    slow: set[Trial] = field(default_factory=set)
    """Beside their peers, or else beside the simulation."""
    behind_peers: dict[JudgedRun, float] = field(default_factory=dict)
    """A run's share of its peers' bandwidth, where that is low and some part explains it."""
    blamed_on: dict[JudgedRun, Part] = field(default_factory=dict)


def isolate(runs: Sequence[JudgedRun], crashes: Sequence[Crash], site: SiteMap | None) -> Isolation:
    maker = Trials(site)
    found = Isolation(site, maker.of(runs, crashes), maker.nic_places)
    _Inquiry(found).conduct()
    return found


class _Inquiry:
    """Goes from the smallest tests to the largest, so that what one finds explains the next."""

    def __init__(self, found: Isolation) -> None:
        self._found, self._explained = found, set[Trial]()
        self._with_part: dict[Part, list[Trial]] = defaultdict(list)
        for trial in found.trials:
            for part in sorted(trial.parts, key=lambda part: part[:2]):
                self._with_part[part].append(trial)
        self._doubted: list[str] = []
        self._one_offs: dict[Trial, None] = {}

    def conduct(self) -> None:
        kinds = defaultdict(list)
        for trial in self._found.trials:
            # Small sizes pass on a slow host too, so they clear none.
            if trial.kind and (trial.run is None or trial.run.yardstick.reaches_plateau):
                kinds[trial.kind].append(trial)
        for kind in sorted(kinds, key=lambda kind: kind[:2]):
            if len({(frozenset(trial.hosts), trial.nics) for trial in kinds[kind]}) > 1:
                self._among_peers(kind, kinds[kind])
        self._beside_simulation()
        self._count_hosts()
        if left := [trial.path for trial in self._one_offs if trial not in self._explained]:
            why = (
                f"{counted(len(left), 'run')} ({first_few(left, _MOST_NAMED)}) fell behind, "
                "although the same parts are fast in other runs."
            )
            test = (
                "Run them again. If they stay slow, the fault is on the route between those hosts."
            )
            self._found.next_tests.append(NextTest(between=[], why=why, test=test))

    def _among_peers(self, kind: RunKind, trials: list[Trial]) -> None:
        found, everyone = self._found, peers_of(trials)
        groups = host_groups(everyone) if everyone and kind.hosts == 2 else None
        found.groups = found.groups or groups
        is_mapped = len({trial.reach for trial in trials}) > 1
        levels = found.peers[kind] = by_reach(trials, None if is_mapped else groups)
        # A run clears a part only if it was fast enough to have shown the fault.
        pools = {
            sum(other.typical_gbs >= CLEARLY_SLOWER * each.typical_gbs for other in levels)
            for each in levels
        }
        for count in sorted(pools):
            standings = [
                Standing(
                    trial,
                    index,
                    peers.expected_gbs(trial),
                    peers.is_slow(trial),
                    peers.is_fast(trial),
                )
                for index, peers in enumerate(levels[:count])
                for trial in peers.trials
            ]
            cover = self._cover(standings, f"other {kind.collective} runs reach", False)
        for index, peers in enumerate(levels):
            for trial in peers.trials:
                if trial.run and peers.is_slow(trial) and trial in self._explained:
                    found.behind_peers[trial.run] = trial.gbs / peers.typical_gbs
            left = sum(each.peers == index and each.trial.gbs > 0 for each in cover.unexplained)
            is_far = peers.trials[0].reach > Reach.LEAF
            if index in cover.scattered or (is_far and left >= LEAST_SCATTERED):
                self._note_scatter(kind, peers)
            elif is_far:
                self._note_slow_layer(peers, levels)
        if groups and not is_mapped:
            between = [trial for peers in levels[1:] for trial in peers.trials]
            for trial in between:
                if trial.run and trial not in self._explained:
                    found.blamed_on[trial.run] = _BETWEEN_GROUPS
            self._explained.update(between)

    def _cover(self, standings: list[Standing], source: str, only_hosts: bool) -> Cover:
        self._found.slow.update(each.trial for each in standings if each.is_slow)
        standings = [each for each in standings if each.trial not in self._explained]
        cover = cover_of(standings, only_hosts) if standings else Cover([], [], set())
        for explanation in cover.explanations:
            self._accept(explanation, source)
        for each in cover.unexplained:
            if each.trial.run and each.peers not in cover.scattered and not only_hosts:
                self._one_offs[each.trial] = None
        return cover

    def _beside_simulation(self) -> None:
        """Runs of different sizes and counts of hosts have no peers, but may still share a host."""
        alike: dict[Hashable, list[tuple[Trial, JudgedRun]]] = defaultdict(list)
        for trial in self._found.trials:
            if trial.kind and trial.run and not (trial.run.measurement.planned and trial.nics):
                device = trial.run.measurement.device_name
                alike[trial.kind.collective, len(trial.hosts) > 1, device].append(
                    (trial, trial.run)
                )
        for runs in alike.values():
            fast = {
                trial: run.judgement.fraction_of_expected
                for trial, run in runs
                if run.judgement.verdict == "healthy" and run.yardstick.reaches_plateau
            }
            limit = CLEARLY_SLOWER * median(fast.values()) if fast else 0
            standings = [
                Standing(
                    trial,
                    0,
                    trial.gbs / run.judgement.fraction_of_expected,
                    trial not in fast,
                    trial in fast,
                )
                for trial, run in runs
                if trial in fast
                or (run.judgement.verdict == "slow" and run.judgement.fraction_of_expected < limit)
            ]
            self._cover(standings, "the simulation gives", True)

    def _accept(self, explanation: Explanation, source: str) -> None:
        found, runs = self._found, explanation.runs
        hosts = [part.host for part in explanation.parts if part.kind == "host" and part.host]
        # A host stands for its NICs, and a leaf for its uplinks.
        parts = [part for part in explanation.parts if part.kind != "nic" or part.host not in hosts]
        names = list(dict.fromkeys(name for part in parts for name in part.names))
        slow = [each for each in runs if each.is_slow]
        if len(names) == 1 and (parts[0].host or len(runs) > 1):
            part = parts[0]
            kind = "switch" if part.kind == "uplinks" else part.kind
            evidence = f"{_figures(runs, _RUNS_OF[part.kind], source)} {self._advice(part)}".strip()
            found.suspects.append(
                Suspect(kind=kind, name=names[0], evidence=evidence, host=part.host)
            )
            trials = self._with_part[part]
            if part.kind == "nic":
                whole = self._with_part[Part("host", (part.host or "",), part.host)]
                trials = trials + [
                    trial for trial in whole if not trial.nics and len(trial.hosts) > 1
                ]
            for trial in trials:
                if trial.run and trial not in self._explained:
                    found.blamed_on[trial.run] = part
            self._explained.update(trials)
        else:
            names.sort(key=natural_order)
            why = (
                f"Any one of {listed(names)} could be at fault. "
                f"{_figures(runs, 'their {}', source)}"
            )
            test = self._test_between(parts, hosts, bool(slow and slow[0].trial.nics))
            found.next_tests.append(NextTest(between=names, why=why, test=test))
            self._explained.update(each.trial for each in runs)
        self._doubted += hosts if len(hosts) <= _MOST_TIED_HOSTS else []

    def _advice(self, part: Part) -> str:
        site, place = self._found.site, self._found.nic_places.get(part)
        if part.kind != "nic":
            return ""
        is_known = (
            site
            and site.fabric.cables.ports is not None
            and not (site.fabric.names and site.fabric.names.cables_are_assumed)
        )
        to = f" to {site.leaf_port(place)}" if site and place and is_known else ""
        return f"Swap its cable{to} to tell the cable from the NIC."

    def _test_between(self, parts: list[Part], hosts: list[str], is_of_nics: bool) -> str:
        if not any(part.host for part in parts):
            if is_of_nics or all(len(part.names) > 1 for part in parts):
                return f"{_ON_SPINES}."
            return "Run simflow scan with --topo, which tests each NIC and each leaf on its own."
        if not hosts:
            return "Test each of these NICs with a NIC of a healthy host on its own leaf."
        healthy = (
            host
            for host, trials in (
                (part.host, trials)
                for part, trials in self._with_part.items()
                if part.kind == "host"
            )
            if host and any(trial.run for trial in trials) and self._found.slow.isdisjoint(trials)
        )
        partners = [host for host, _ in zip(healthy, range(2), strict=False)]
        both = shlex.quote(",".join(compressed(sorted(hosts, key=natural_order) + partners)))
        return f"Pair each with a healthy host: simflow scan --hosts {both} -o retest"

    def _note_scatter(self, kind: RunKind, peers: Peers) -> None:
        rest = [trial for trial in peers.trials if trial.run and trial not in self._explained]
        if not (slow := [trial for trial in rest if peers.is_slow(trial)]):
            return
        why = (
            f"{len(slow):,} of {counted(len(rest), 'run')} ({kind}) reach about "
            f"{median(trial.gbs for trial in slow):.3g} GB/s where the others reach "
            f"{peers.typical_gbs:.3g}, and they share no host or leaf. That is how a slow spine "
            "looks, "
            "or routes that collide."
        )
        test = "Run them again: collisions move between runs, and a fault stays. "
        test += _ON_SPINES if self._found.site else "With --topo, simflow can tell leaves apart"
        self._found.next_tests.append(NextTest(between=_spines(slow), why=why, test=f"{test}."))
        self._explained.update(slow)

    def _note_slow_layer(self, peers: Peers, levels: list[Peers]) -> None:
        site, near = (
            self._found.site,
            [each for each in levels if each.trials[0].reach is Reach.LEAF],
        )
        if (
            site
            and near
            and peers.typical_gbs < CLEARLY_SLOWER * site.uplink_share * near[0].typical_gbs
        ):
            why = (
                f"Between leaves, even the fast runs reach {peers.typical_gbs:.3g} GB/s, against "
                f"{near[0].typical_gbs:.3g} on one leaf. The uplinks should carry "
                f"{site.uplink_share:.0%} of that, so look at what all those runs share."
            )
            shared = frozenset.intersection(*(trial.parts for trial in peers.trials))
            between = sorted({name for part in shared for name in part.names}, key=natural_order)
            self._found.next_tests.append(NextTest(between=between, why=why, test=f"{_ON_SPINES}."))
            self._explained.update(peers.trials)

    def _count_hosts(self) -> None:
        found = self._found
        told = [
            t
            for t in found.trials
            if t in found.slow or (t.run and t.run.yardstick.reaches_plateau)
        ]
        runs = Counter(host for trial in told for host in trial.hosts)
        slow = Counter(
            host
            for trial in told
            if trial in found.slow
            or (
                trial.run and trial.run.judgement.verdict == "slow" and trial.run in found.blamed_on
            )
            for host in trial.hosts
        )
        found.suspect_hosts = [
            SuspectHost(host=host, slow_runs=slow[host], runs=runs[host])
            for host in sorted(set(self._doubted), key=lambda host: (-slow[host], runs[host], host))
        ]


def _spines(trials: Sequence[Trial]) -> list[str]:
    names = {
        name
        for trial in trials
        for part in trial.parts
        if len(part.names) > 1
        for name in part.names
    }
    return sorted(names, key=natural_order)


def _figures(runs: Sequence[Standing], whose: str, source: str) -> str:
    finished = [each for each in runs if each.trial.run]
    slow, failed = [each for each in finished if each.is_slow], len(runs) - len(finished)
    said = [f"{failed:,} crashed or hung"] * bool(failed)
    if shown := slow or ([] if failed else finished):
        gbs = median(each.trial.gbs for each in shown)
        typical_gbs = median(each.typical_gbs for each in shown)
        said.append(f"{len(shown):,} ran at about {gbs:.3g} GB/s, where {source} {typical_gbs:.3g}")
    worst = min(runs, key=lambda each: each.trial.gbs / each.typical_gbs)
    return (
        f"Of {whose.format(counted(len(runs), 'run'))}, {', and '.join(said)}. See "
        f"{worst.trial.path}."
    )
