"""Chooses the tests of a scan. No NIC is in two tests of one round."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from simflow.errors import InputError
from simflow.measure.acceptance.site import NicPlace, SiteMap
from simflow.names import Collective
from simflow.results.scan_plan import SCAN_LOGS, PlannedTest, ScanStage

MAX_SCANNED_SERVERS = 4096
MAX_TESTS = 90_000  # With a margin, what `compare` reads from one folder.
_ALL_PAIRS_UP_TO, _USUAL_ROUNDS = 16, 8
_MOST_PARTNERS_TRIED = 64

_Test = tuple[tuple[int, ...], tuple[int, ...]]
"""Its servers, and their GPUs unless it takes all."""
_Round = tuple[ScanStage, list[_Test]]


def planned_tests(
    hosts: Sequence[str], site: SiteMap | None, rounds: int | None
) -> list[PlannedTest]:
    """`rounds` of pairs count only where the cabling is not known."""
    if (count := len(hosts)) > MAX_SCANNED_SERVERS:
        cause = f"a scan of {count:,} servers is over the limit of {MAX_SCANNED_SERVERS:,}"
        raise InputError(cause, "Scan a part at a time, with --hosts")
    stages: list[_Round] = [(ScanStage.SERVERS, [((server,), ()) for server in range(count)])]
    stages += _rounds_on(site) if site else _rounds_of_pairs(count, rounds)
    if count > 2 or (site and count > 1):
        stages.append((ScanStage.WHOLE, [(tuple(range(count)), ())]))
    planned = []
    for number, (stage, tests) in enumerate((each for each in stages if each[1]), 1):
        # Every GPU talks to every other in an all-to-all, which shows what a ring on rails hides.
        collective = Collective.ALLTOALL if stage is ScanStage.PAIRS else Collective.ALLREDUCE
        share = site.uplink_share if site and stage is ScanStage.ACROSS_LEAVES else 1.0
        for index, (servers, gpus) in enumerate(tests, 1):
            log, names = f"{SCAN_LOGS}/r{number}-{index:05}.log", tuple(hosts[s] for s in servers)
            planned.append(PlannedTest(number, stage, log, collective, names, gpus, share))
    return planned


def _rounds_of_pairs(count: int, rounds: int | None) -> Iterator[_Round]:
    """The circle method: one place stays, and the others turn. An odd count leaves one idle."""
    turns = count - 1 + count % 2
    rounds = min(rounds or (turns if count <= _ALL_PAIRS_UP_TO else _USUAL_ROUNDS), turns)
    if rounds * (count // 2) > MAX_TESTS:
        cause = f"{rounds:,} rounds are over the limit of {MAX_TESTS:,} tests"
        raise InputError(cause, "Give fewer --rounds")
    # Neighbours in a host list share leaves, so the turns are drawn at random, to mix near and far.
    for turn in sorted(random.Random(0).sample(range(turns), rounds)):
        pairs = [(turn, turns)] * (turns < count)
        pairs += [
            ((turn + step) % turns, (turn - step) % turns) for step in range(1, turns // 2 + 1)
        ]
        yield ScanStage.PAIRS, [(pair, ()) for pair in sorted((min(p), max(p)) for p in pairs)]


def _rounds_on(site: SiteMap) -> Iterator[_Round]:
    servers = range(site.fabric.servers)
    # A line holds one NIC of each server on a leaf.
    lines: dict[Hashable, list[NicPlace]] = defaultdict(list)
    for server in servers:
        nth = Counter[int]()
        for nic in site.nics(server).values():
            lines[nic.leaves[0], nth[nic.leaves[0]]].append(nic)
            nth[nic.leaves[0]] += 1
    # Each NIC meets both its neighbours: a bad one is slow twice, and its partners once.
    for first in (0, 1):
        tests: list[_Test] = []
        for line in lines.values():
            ring = line[first:] + line[:first] * (len(line) > 2)
            tests += map(_between, ring[::2], ring[1::2])
        yield ScanStage.INSIDE_LEAVES, tests
    yield ScanStage.ACROSS_LEAVES, list(_across_leaves(site, list(lines.values())))
    groups = defaultdict(list)
    for server in servers:
        groups[site.leaf_group[server]].append(server)
    if len(groups) > 1:
        yield ScanStage.LEAVES, [(tuple(own), ()) for own in groups.values() if len(own) > 1]


def _between(one: NicPlace, other: NicPlace) -> _Test:
    return (one.server, other.server), (one.gpu, other.gpu)


def _across_leaves(site: SiteMap, lines: Sequence[Sequence[NicPlace]]) -> Iterator[_Test]:
    """All NICs at once, which loads every uplink, and each leaf with many others.

    Partners have the same place in their lines where they can, since routes that are fixed by the
    destination's port then do not collide.
    """
    has_rails_unknown = site.fabric.names and site.fabric.names.cables_are_assumed
    pools, met = defaultdict(list), Counter[frozenset[int]]()
    for line in lines:
        for place, nic in enumerate(line):
            pools[site.network_of(nic), nic.gpu if has_rails_unknown else 0].append((place, nic))
    for pool in pools.values():
        if len({nic.leaves for _, nic in pool}) == 1:
            continue
        random.Random(0).shuffle(pool)
        pool.sort(key=lambda each: each[0])
        left = Counter(nic.server for _, nic in pool)
        while pool:
            _, nic = pool.pop()
            offers = []
            for index in range(len(pool) - 1, -1, -1):
                place, other = pool[index]
                if other.server != nic.server and other.leaves != nic.leaves:
                    leaves = frozenset((nic.leaves[0], other.leaves[0]))
                    # Servers with most NICs left go first, or one would be left with itself.
                    offers.append((-place, -left[other.server], met[leaves], index, leaves))
                    if len(offers) == _MOST_PARTNERS_TRIED:
                        break
            if offers:
                *_, index, leaves = min(offers)
                met[leaves] += 1
                left.subtract((nic.server, pool[index][1].server))
                yield _between(*sorted((nic, pool.pop(index)[1])))
