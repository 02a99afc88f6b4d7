"""The verdict on a whole scan, what it covered, and its heat maps."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from simflow.measure.acceptance.suspects import Isolation
from simflow.measure.acceptance.trials import RunKind, Trial
from simflow.results.acceptance import Coverage, HeatCell, HeatMap, SignOff
from simflow.results.measured import ComparedRun
from simflow.results.scan_plan import PlannedTest
from simflow.topology.host_list import natural_order, short_name
from simflow.topology.naming import listed
from simflow.units import counted

_MOST_KINDS_MAPPED = 3
_MOST_STRAYS = 0.003


def hosts_in_order(found: Isolation, roster: Iterable[str]) -> dict[str, str]:
    """Every known host, with the name of its group: by leaf, or else as the runs group them."""
    tested = {host for trial in found.trials for host in trial.hosts}
    if found.site and found.site.fabric.names:
        roster = [*found.site.fabric.names.hosts, *map(found.site.spelling, set(roster))]
    spelt = {short_name(host) for host in tested}
    hosts = sorted(
        tested | {host for host in set(roster) if short_name(host) not in spelt}, key=natural_order
    )
    group: dict[str, tuple[int, str]] = {}
    if site := found.site:
        names = dict[int, str]()
        for host in hosts:
            if (server := site.namer.server_named(host)) is not None and (
                nics := site.nics(server)
            ):
                number, leaf = site.leaf_group[server], next(iter(nics.values())).leaves[0]
                group[host] = number, names.setdefault(number, site.namer.switch(leaf))
    if found.groups and len(set(group.values())) < 2:
        numbered = enumerate(found.groups.groups, 1)
        group = {host: (number, f"group {number}") for number, own in numbered for host in own}
    places = {host: group.get(host, (len(hosts) + 1, "")) for host in hosts}
    return {host: places[host][1] for host in sorted(hosts, key=places.__getitem__)}


def site_warnings(found: Isolation, planned: Sequence[PlannedTest]) -> Iterator[str]:
    hosts = sorted({host for trial in found.trials for host in trial.hosts}, key=natural_order)
    if site := found.site:
        if absent := [host for host in hosts if site.namer.server_named(host) is None]:
            yield f"The fabric has no {listed(absent)}, so those runs cannot point to a switch."
    elif any(test.gpus for test in planned):
        yield "Give the --topo that the scan had, so that NICs and switches can be named."


def coverage_of(found: Isolation, hosts: Sequence[str]) -> Iterator[Coverage]:
    """The first is of hosts. Only a run that finished is a test."""
    finished = [trial for trial in found.trials if trial.run]
    crossed = {part for trial in finished for part in trial.parts}

    def covered(what: str, names: Iterable[str], tested: Iterable[str]) -> Coverage:
        every, done = list(dict.fromkeys(names)), set(tested)
        untested = [name for name in every if name not in done]
        return Coverage(
            part=what, tested=len(every) - len(untested), total=len(every), untested=untested
        )

    def named(kind: str) -> Iterator[str]:
        return (part.names[0] for part in crossed if part.kind == kind)

    yield covered("hosts", hosts, named("host"))
    if len(hosts) > 1:
        with_others = (host for trial in finished if len(trial.hosts) > 1 for host in trial.hosts)
        yield covered("hosts, over the network", hosts, with_others)
    if not (site := found.site):
        return
    servers = (site.namer.server_named(host) for host in hosts)
    nics = [nic for server in servers if server is not None for nic in site.nics(server).values()]
    if any(trial.nics for trial in found.trials):
        yield covered("NICs, each on its own", map(site.nic_name, nics), named("nic"))
    network = {leaf: site.network_of(nic) for nic in nics for leaf in nic.leaves}
    yield covered("leaves", map(site.namer.switch, sorted(network)), named("switch"))
    sizes = Counter(network.values())
    if joined := [
        leaf for leaf in sorted(network) if sizes[network[leaf]] > 1 and len({*site.leaf_group}) > 1
    ]:
        yield covered("leaves' uplinks", map(site.namer.switch, joined), named("uplinks"))


def sign_off_of(
    found: Isolation, hosts: dict[str, str], runs: Sequence[ComparedRun], failures: int
) -> SignOff:
    coverage, verdicts = list(coverage_of(found, list(hosts))), Counter(run.verdict for run in runs)
    groups = len(found.groups.groups) if found.groups and not found.site else 0
    cabling = found.site.cabling_findings() if found.site else []
    # Large runs beat the simulation wherever routing is adaptive.
    faster = sum(run.verdict == "faster" and run.servers <= 2 for run in runs)
    # Among thousands of runs, a few are slow by chance.
    slow = [run for run in runs if run.verdict == "slow"]
    are_strays = len(slow) <= _MOST_STRAYS * len(runs) and all(run.servers == 2 for run in slow)
    are_strays &= not found.suspects
    faults = [
        (len(found.suspects), "suspect part"),
        (failures, "failed log"),
        (len(cabling), "cabling finding"),
        (len(slow) * (not are_strays), "slow run"),
    ]
    doubts = [
        (len(slow) * are_strays, "stray slow run"),
        (len(found.next_tests), "open question"),
        (groups, "separate group"),
        (verdicts["unknown"] + faster, "undecided run"),
        (max(each.total - each.tested for each in coverage), "untested part"),
    ]
    said = ", ".join(counted(count, noun) for count, noun in faults + doubts if count)
    scope = f"{counted(len(runs), 'run')} on {counted(len(hosts), 'host')}"
    verdict: Literal["passed", "open", "failed"] = "passed"
    headline = f"PASSED: of {scope}, none is slow, and no part stands out."
    if any(count for count, _ in faults):
        verdict, headline = "failed", f"NOT ACCEPTED: {said}, from {scope}."
    elif said:
        verdict, headline = (
            "open",
            f"UNDECIDED: no part is shown to be at fault, but {scope} leave {said}.",
        )
    if any(run.healthy_if for run in runs):
        headline += (
            " Undecided runs are healthy on other hardware; give --nic and --nics-per-server."
        )
    kinds = [kind for kind in found.peers if kind.hosts == 2 and found.peers[kind]]
    kinds.sort(key=lambda kind: -sum(len(peers.trials) for peers in found.peers[kind]))
    return SignOff(
        verdict=verdict,
        headline=headline,
        hosts=len(hosts),
        coverage=coverage,
        cabling=cabling,
        heat_maps=[
            each for kind in kinds[:_MOST_KINDS_MAPPED] for each in _heat_maps(found, kind, hosts)
        ],
    )


def _heat_maps(found: Isolation, kind: RunKind, hosts: dict[str, str]) -> Iterator[HeatMap]:
    levels, names = found.peers[kind], list(hosts)
    place, typical_gbs = {host: index for index, host in enumerate(names)}, levels[0].typical_gbs
    starts = {name: index for index, name in reversed(list(enumerate(hosts.values())))}
    groups = sorted((index, name) for name, index in starts.items()) if len(starts) > 1 else []
    trials = sorted(
        (trial for peers in levels for trial in peers.trials), key=lambda trial: trial.gbs
    )

    def cell(row: int, column: int, trial: Trial) -> HeatCell:
        return HeatCell(row, column, trial.gbs, trial in found.slow)

    slowest = {}
    for trial in reversed(trials):
        one, other = (place[host] for host in trial.hosts)
        slowest[one, other], slowest[other, one] = cell(one, other, trial), cell(other, one, trial)
    which = ", the slowest of each pair's runs" if len(slowest) < 2 * len(trials) else ""
    yield HeatMap(
        f"Host by host: {kind}{which}", names, names, list(slowest.values()), typical_gbs, groups
    )
    fastest = {}
    for trial in trials:
        for nic in trial.nics:
            where = found.nic_places.get(nic)
            gpu = where.gpu if where else int(nic.names[0].rpartition(":")[2])
            fastest[gpu, place[nic.host or ""]] = trial
    if len(gpus := sorted({gpu for gpu, _ in fastest})) > 1:
        cells = [cell(gpus.index(gpu), host, trial) for (gpu, host), trial in fastest.items()]
        rows = [f"NIC of GPU {gpu}" for gpu in gpus]
        yield HeatMap(
            "NIC by host: the fastest run of each", rows, names, cells, typical_gbs, groups
        )
