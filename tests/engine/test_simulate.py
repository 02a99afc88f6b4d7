"""Task graphs that no pipeline describes, on every backend."""

import gc
import random
import weakref
from dataclasses import replace

import numpy as np
import pytest

import simflow
from simflow.engine.cluster import Cluster
from simflow.engine.simulate import BACKENDS, collective_time_us, retimed, simulate
from simflow.errors import InputError
from simflow.graph.joining import repeated, union
from simflow.graph.tasks import NONE, Communication, Members, TaskGraph, task_table
from simflow.hardware.profiles import load_profile
from simflow.names import Collective

pytestmark = pytest.mark.parametrize("backend", BACKENDS.values(), ids=list(BACKENDS))

MB = 1_000_000
US_PER_MB = 20  # On a link of 400 Gbps.
# With these, a library adds nothing to the links' own time.
FREE = {"efficiency": 1, "network_factor": 1, "channel_factor": 1e4, "network_channel_gbs": 1e4}
FREE |= dict.fromkeys(("launch_us", "start_us", "step_us", "hop_us", "network_hop_us"), 0)
FREE |= dict.fromkeys(("fence_hop_us", "latency_us", "rendezvous_us", "message_us"), 0)
FREE |= dict.fromkeys(("launch_us_per_gpu", "launch_us_per_peer", "launch_us_per_channel"), 0)
FREE |= {"start_us_per_channel": 0, "transfer_setup_us": 0, "late_us": 0}


def ideal_cluster(gpus=4):
    """Servers of one GPU under one switch, with no latency and no cost of the library."""
    fabric = simflow.build_fabric(gpus, gpus_per_server=1, nics_per_server=1, nic=400)
    cables = replace(fabric.cables, latency_us=np.zeros_like(fabric.cables.latency_us))
    profile = load_profile("nccl")
    free = {key: FREE[name] for key in profile.values() if (name := key.split(".")[-1]) in FREE}
    settings = simflow.Settings()
    return Cluster(replace(fabric, cables=cables), settings, profile=profile.with_values(free))


def near(expected, backend, **tolerance):
    """Packets have headers too, and a switch forwards only whole ones."""
    if backend is BACKENDS["packets"]:
        return pytest.approx(expected, rel=0.015, abs=1)
    return pytest.approx(expected, **tolerance or {"abs": 0.1})


def group(*gpus, **options):
    return Members(np.array([gpus], np.int32), **options)


def send(source, destination, megabytes):
    pair = group(source, destination, one_way=True)
    return Communication(Collective.SENDRECV, pair, megabytes * MB)


def graph_of(rows, communications=(), dependencies=()):
    """From a dict of columns for each task."""
    blank = task_table(1)._asdict()
    columns = {name: [row.get(name, blank[name][0]) for row in rows] for name in blank}
    edges = np.array(dependencies, np.int64).reshape(-1, 2).T
    return TaskGraph(task_table(len(rows), **columns), communications, edges)


def test_an_uneven_graph_with_a_late_rank_matches_a_hand_solution(backend):
    """Each rank has its own program, and a link carries 1 MB in 20 us.

    Rank 2 is released at 5,000 and computes until 7,000, so the all-to-all of ranks 0 to 2 starts
    then. Each sends 2 x 100 MB through its NIC, which takes 4,000, until 11,000.

    Rank 0 then updates for 500 and computes for 1,000, until 12,500. Rank 1 has computed on a
    second queue until 12,000, and its send to rank 3 waits for that. Rank 3 has long been waiting
    for it, so its 50 MB take from 12,000 to 13,000, and rank 3 computes until 13,300.
    """
    exchange = Communication(Collective.ALLTOALL, group(0, 1, 2), 300 * MB)
    rows = [
        {"program": 0, "duration_us": 1000},
        {"program": 0, "communication": 0, "tail_us": 500},
        {"program": 0, "duration_us": 1000},
        {"program": 1, "communication": 0},
        {"program": 1, "queue": 1, "duration_us": 12_000},
        {"program": 1, "communication": 1},
        {"program": 2, "duration_us": 2000, "release_us": 5000},
        {"program": 2, "communication": 0},
        {"program": 3, "communication": 1},
        {"program": 3, "duration_us": 300},
    ]
    graph = graph_of(rows, [exchange, send(1, 3, 50)], dependencies=[(4, 5)])
    timeline = simulate(graph, ideal_cluster(), backend).timeline
    starts = [0, 7000, 11_500, 7000, 0, 12_000, 5000, 7000, 12_000, 13_000]
    ends = [1000, 11_500, 12_500, 11_000, 12_000, 13_000, 7000, 11_000, 13_000, 13_300]
    assert timeline.start_us == near(starts, backend)
    assert timeline.end_us == near(ends, backend)
    assert retimed(graph, timeline.time_us).end_us == near(ends, backend)


def test_transfers_of_different_programs_share_a_link(backend):
    """Both go to GPU 0. The first sends 50 MB alone, and then each has half the link, so its other
    50 MB end at 1,000 + 2,000. The second has 50 MB left then, which take 1,000."""
    rows = [{"communication": 0}, {"program": 1, "communication": 1, "release_us": 1000}]
    graph = graph_of(rows, [send(1, 0, 100), send(2, 0, 100)])
    end_us = simulate(graph, ideal_cluster(), backend).timeline.end_us
    assert end_us == near([3000, 4000], backend)


def test_each_programs_calls_of_a_collective_are_matched_in_order(backend):
    rows = [
        *[{"program": 0, "communication": 0}] * 2,
        *[{"program": 1, "duration_us": 700}, {"program": 1, "communication": 0}] * 2,
    ]
    timeline = simulate(graph_of(rows, [send(0, 1, 50)]), ideal_cluster(), backend).timeline
    assert timeline.start_us[[0, 1, 3, 5]] == near([700, 2400, 700, 2400], backend)


def test_a_collective_that_sends_nothing_is_a_barrier(backend):
    rows = [{"communication": 0}, {"program": 1, "communication": 0, "release_us": 9}]
    timeline = simulate(graph_of(rows, [send(0, 1, 0)]), ideal_cluster(), backend).timeline
    assert timeline.end_us.tolist() == [9, 9]


def test_an_all_to_all_with_a_size_for_each_pair_waits_for_its_busiest_link(backend):
    """GPU 0 receives 100 + 60 MB, and no other link carries more than 110."""
    megabytes = np.array([[[0, 10, 0], [100, 0, 10], [60, 20, 0]]])
    sent = Communication(Collective.ALLTOALL, group(0, 1, 2), 110 * MB, megabytes * float(MB))
    time_us = collective_time_us(sent, ideal_cluster(), backend)
    assert time_us == near([160 * US_PER_MB], backend, rel=1e-3)


@pytest.mark.parametrize("profile", ["nccl", "simai"])
def test_equal_sizes_for_each_pair_are_the_plain_collective(backend, profile):
    fabric, members = simflow.build_fabric(16), group(*range(16))
    plain = Communication(Collective.SENDRECV, members, 64 * MB)
    listed = replace(plain, pair_bytes=np.full((1, 16), 64.0 * MB))
    expected = collective_time_us(plain, Cluster(fabric, simflow.Settings()), backend)
    cluster = Cluster(fabric, simflow.Settings(profile=profile))  # SimAI leaves them to NCCL.
    assert collective_time_us(listed, cluster, backend) == pytest.approx(expected)


def test_bare_flows_run_beside_the_librarys(backend):
    flow = replace(send(2, 0, 50), pair_bytes=np.array([[50.0 * MB]]), is_bare=True)
    rows = [{"communication": 0}, {"program": 1, "communication": 1}, {"program": 1}]
    simulation = simulate(graph_of(rows, [send(1, 3, 100), flow]), ideal_cluster(), backend)
    assert simulation.timeline.end_us == near([2000, 1000, 1000], backend)
    assert (simulation.tightest_link != NONE).tolist() == [False, True, False]


def test_a_queue_can_take_its_newest_task_first(backend):
    stacked = {"queue": 1, "newest_first": True, "duration_us": 10}
    rows = [stacked | {"release_us": release} for release in (1, 2, 3)]
    timeline = simulate(graph_of(rows), ideal_cluster(), backend).timeline
    assert timeline.start_us.tolist() == [1, 21, 11]


def test_a_union_keeps_its_graphs_apart_but_for_the_links(backend):
    one, other = (
        graph_of([{"communication": 0}, {"duration_us": 100}], [send(gpu, 0, 50)]) for gpu in (1, 2)
    )
    apart = graph_of([{"communication": 0}], [send(0, 3, 50)])
    timeline = simulate(union([repeated(one, 2), other, apart]), ideal_cluster(), backend).timeline
    expected = [2000, 2100, 2100, 3100, 3200, 3200, 2000, 2100, 1000]
    if backend is BACKENDS["packets"]:  # Its acknowledgements wait in the queue to GPU 0.
        assert timeline.end_us[-1] > expected.pop()
    assert timeline.end_us[: len(expected)] == near(expected, backend)


@pytest.mark.parametrize(
    ("rows", "dependencies", "message"),
    [
        ([{}, {}], [(1, 0)], "in a cycle"),
        (
            [{"communication": c, "program": p} for p, c in ((0, 0), (0, 1), (1, 1), (1, 0))],
            [],
            "cycle",
        ),
        ([{"communication": 0, "program": p} for p in (0, 1, 1)], [], "1 and 2 times"),
        ([{"communication": 0, "program": p, "newest_first": True} for p in (0, 1)], [], "newest"),
    ],
)
def test_a_graph_that_would_hang_is_refused(backend, rows, dependencies, message):
    graph = graph_of(rows, [send(0, 1, 1), send(1, 0, 1)], dependencies)
    with pytest.raises(InputError, match=message):
        simulate(graph, ideal_cluster(), backend)


def plain_ends(rows, dependencies, time_of):
    """Raises every start to what it waits for, until none moves."""
    start, end = [row["release_us"] for row in rows], [0.0] * len(rows)
    for _ in range(2 * len(rows)):
        calls = {}
        for task, row in enumerate(rows):
            own = [each for each in range(task) if rows[each]["program"] == row["program"]]
            before = [each for each in own if rows[each]["queue"] == row["queue"] != NONE]
            before += [first for first, second in dependencies if second == task]
            start[task] = max([start[task], *(end[each] for each in before)])
            if (sent := row["communication"]) != NONE:
                turn = sum(rows[each]["communication"] == sent for each in own)
                calls.setdefault((sent, turn), []).append(task)
        for tasks in calls.values():
            for task in tasks:
                start[task] = max(start[each] for each in tasks)
        end = [at + time_of(row) + row["tail_us"] for at, row in zip(start, rows, strict=True)]
    return end


@pytest.mark.parametrize("seed", range(15))
def test_random_graphs_agree_with_a_plain_relaxation(backend, seed):
    """Transfers that could meet on a link are kept in order, so each has its time alone."""
    rng, pairs = random.Random(seed), [(0, 1), (1, 0), (2, 3), (3, 2)]
    rows, dependencies, latest = [], [], {}
    while len(rows) < 40:
        sent = rng.choice([NONE, NONE, *range(len(pairs))])
        dependencies += (
            [(rng.randrange(len(rows)), len(rows))] if rng.random() < 0.5 < len(rows) else []
        )
        dependencies += [(latest[sent], len(rows))] if sent in latest else []
        latest |= {} if sent == NONE else {sent: len(rows)}
        for program in [rng.randrange(4)] if sent == NONE else pairs[sent]:
            row = {"program": program, "queue": rng.choice([NONE, 0, 1]), "communication": sent}
            row["duration_us"] = rng.uniform(0, 300) * (sent == NONE)
            row["release_us"] = rng.choice([0, 0, rng.uniform(0, 2000)])
            rows.append(row | {"tail_us": rng.choice([0, 40])})
    graph = graph_of(rows, [send(*pair, 10) for pair in pairs], dependencies)
    expected = plain_ends(
        rows, dependencies, lambda row: row["duration_us"] + 200 * (row["communication"] != NONE)
    )
    assert simulate(graph, ideal_cluster(), backend).timeline.end_us == near(
        expected, backend, abs=0.5
    )


def test_a_cluster_is_freed_with_its_last_reference(backend):
    cluster = ideal_cluster()
    simulate(graph_of([{"communication": 0}], [send(0, 1, 1)]), cluster, backend)
    gc.disable()
    try:
        alive, cluster = weakref.ref(cluster.router), None
        assert alive() is None
    finally:
        gc.enable()
