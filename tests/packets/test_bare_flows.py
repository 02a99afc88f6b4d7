"""The packet engine on small fabrics: by hand, against a plain simulator, and by what is conserved.

The Makefile runs a few of these with the JIT off too.
"""

import random

import numpy as np
import pytest

import simflow
from simflow.analysis.congestion import packet_fields
from simflow.engine.backends import packets as backend
from simflow.engine.cluster import Cluster
from simflow.engine.packets import running
from simflow.engine.simulate import simulate
from simflow.errors import InputError
from simflow.workload.flows import FlowList, flows_graph
from tests.fabrics import random_fabric, wired
from tests.packets.plain_packets import PlainNetwork

PAYLOAD, WIRE = 9000, 9052
CONTROLS = ("none", "dcqcn", "hpcc", "timely", "dctcp")
# SimAI's rules for the buffer and the window, with nothing left to chance.
PLAIN = {"HEADROOM_FACTOR": 20, "WINDOW_PACKETS_PER_HOP": 1, "PMAX_MAP": 1}


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr(running, "_MOST_SAMPLES", 16)


def star(gpus, gbps=400, latency_us=0.5):
    return [(gpu, gpus, gbps, latency_us) for gpu in range(gpus)]


def two_leaves(gpus, spines, gbps=400):
    """Half of the GPUs on each of the leaves `gpus` and `gpus + 1`."""
    links = [(gpu, gpus + (2 * gpu >= gpus), 400, 0.5) for gpu in range(gpus)]
    return links + [
        (gpus + leaf, gpus + 2 + spine, gbps, 0.5) for leaf in (0, 1) for spine in range(spines)
    ]


def fabric_of(gpus, links):
    return wired(gpus, 0, max(max(link[:2]) for link in links) + 1 - gpus, links, 1)


def sent(fabric, rows, cc="none", routing="ecmp", seed=0, **keys):
    source, destination, size, start_us = np.array(rows, float).T
    flows = FlowList(source.astype(np.int32), destination.astype(np.int32), size, start_us)
    settings = simflow.Settings(
        engine="packets", cc=cc, routing=routing, seed=seed, congestion=keys
    )
    return simulate(flows_graph(flows), Cluster(fabric, settings))


@pytest.mark.parametrize(("size", "packets"), [(1, 1), (9000, 1), (9001, 2), (900_000, 100)])
def test_one_flow_by_hand(size, packets):
    # All its bytes and headers leave at 50 B/ns, and the switch stores the longest packet. The last
    # acknowledgement of 60 B is sent twice, and there are four delays.
    wire_ns = (size + 52 * packets + min(size, PAYLOAD) + 52) / 50
    finish_us = sent(fabric_of(2, star(2)), [(0, 1, size, 7)]).timeline.end_us[0]
    assert finish_us == pytest.approx(7 + (wire_ns + 2 * 60 / 50 + 4 * 500) / 1000, abs=0.002)


def test_a_window_lets_through_its_bytes_in_each_round_trip():
    # With no allowance for packets the window is 4 us * 50 B/ns = 200,000 B, or 23 packets. Their
    # round trip is the 4 us of delays, and a packet and an answer on two links.
    fabric, rtt_us = fabric_of(2, star(2, latency_us=1)), 4 + 2 * (WIRE + 60) / 50_000
    keys = {"HAS_WIN": 1, "WINDOW_PACKETS_PER_HOP": 0}
    short, long = (sent(fabric, [(0, 1, 23 * rounds * PAYLOAD, 0)], **keys) for rounds in (2, 12))
    assert long.timeline.total_us - short.timeline.total_us == pytest.approx(10 * rtt_us, abs=0.02)


def test_an_incast_queues_what_its_link_cannot_take():
    # Four send 50 packets each, and in that time 50 leave.
    run = sent(fabric_of(5, star(5)), [(gpu, 0, 50 * PAYLOAD, 0) for gpu in range(1, 5)])
    assert run.packets.samples.peak_queue_bytes.max() == pytest.approx(150 * WIRE, abs=WIRE)
    assert run.timeline.total_us == pytest.approx(2 + 201 * WIRE / 50_000, abs=0.01)
    assert {run.cluster.links.head[link] for link in run.tightest_link} == {0}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mode", ["pfc", "window", "dcqcn"])
def test_it_agrees_with_a_plain_simulator(mode, seed):
    rng, links = random.Random(seed), two_leaves(6, 1, gbps=200)
    rows = [
        (gpu, rng.choice([0, 0, 1]), rng.randint(300_000, 900_000), rng.randint(0, 9) + gpu / 7)
        for gpu in (2, 3, 4, 5, 5)
    ]
    buffer_mib, mark_kb, has_window = 4 if mode == "pfc" else 64, 100, mode == "window"
    keys = PLAIN | {"BUFFER_SIZE": buffer_mib, "HAS_WIN": int(has_window), "RP_TIMER": 10}
    keys |= {"KMIN_MAP": mark_kb, "KMAX_MAP": mark_kb, "RATE_AI": "4Gb/s", "RATE_HAI": "16Gb/s"}
    run = sent(fabric_of(6, links), rows, "dcqcn" if mode == "dcqcn" else "none", **keys)
    shared = dict.fromkeys((6, 7, 8), buffer_mib << 20)
    for *ends, gbps, latency_us in links:
        for switch in set(ends) & set(shared):
            shared[switch] -= 20 * gbps * 125 * latency_us + 4096
    dcqcn = (1000, 4000, 10_000, 1 / 256, 0.5, 2) if mode == "dcqcn" else None
    plain = PlainNetwork(links, 6, PAYLOAD, shared, 1000 * mark_kb, has_window, dcqcn)
    assert run.timeline.end_us == pytest.approx(plain.finish_us(rows), rel=0.02)
    assert run.packets.ports.marks.sum() == pytest.approx(plain.marks, rel=0.05, abs=2)
    assert run.packets.ports.pauses.sum() == pytest.approx(plain.pauses, rel=0.25)
    assert (plain.pauses > 0) == (mode == "pfc")


def random_rows(fabric, seed, count=8):
    rng = random.Random(seed)
    pairs = (rng.sample(range(fabric.gpus), 2) for _ in range(count))
    return [(*pair, rng.randint(1, 200_000), rng.uniform(0, 5)) for pair in pairs]


@pytest.mark.parametrize("routing", ["ecmp", "adaptive"])
@pytest.mark.parametrize(("seed", "cc"), list(enumerate(CONTROLS)))
def test_bytes_are_conserved_and_no_link_is_overdriven(seed, cc, routing):
    fabric = random_fabric(seed, extra_links=4)
    rows = random_rows(fabric, seed)
    run = sent(fabric, rows, cc, routing, KMIN_MAP=10, KMAX_MAP=40)
    remote_bytes = sum(size for one, other, size, _ in rows if one // 2 != other // 2)
    packets, samples = run.packets, run.packets.samples
    assert packets.sent_bytes == packets.delivered_bytes == remote_bytes
    assert (
        samples.received_bytes[:, -1].sum() == samples.received_bytes[:, :-1].sum() == remote_bytes
    )
    assert not packets.ports.drops.any()
    most_bytes = run.cluster.links.bytes_per_us[packets.ports.link] * run.timeline.total_us
    assert (samples.sent_bytes.sum(axis=0) <= most_bytes).all()


@pytest.mark.parametrize(("gbps", "latency_us"), [(10, 0.05), (100, 0.5), (800, 0.1), (1600, 3)])
def test_the_default_headroom_is_lossless_at_any_speed(gbps, latency_us):
    size = 40 * PAYLOAD + 4 * gbps * 125 * latency_us
    rows = [(gpu, 0, size, 0) for gpu in range(1, 4)] + [(0, 1, size, 0)]
    headroom_mib = 4 * (2 * gbps * 125 * latency_us + 4 * WIRE + 4096) / 2**20
    fabric = fabric_of(4, star(4, gbps, latency_us))
    ports = sent(fabric, rows, BUFFER_SIZE=headroom_mib + 0.2).packets.ports
    assert ports.pauses.sum() > 0 == ports.drops.sum()


def test_too_little_headroom_drops_and_says_how_much_is_needed():
    rows = [(gpu, 0, 60 * PAYLOAD, 0) for gpu in range(1, 4)]
    run = sent(fabric_of(4, star(4, 100)), rows, BUFFER_SIZE=0.5, HEADROOM_FACTOR=1)
    assert run.packets.ports.drops.sum() > 0
    assert run.packets.sent_bytes > run.packets.delivered_bytes == 180 * PAYLOAD
    assert "(HEADROOM_FACTOR 8)" in run.packets.notes[0]
    enough = sent(fabric_of(4, star(4, 100)), rows, BUFFER_SIZE=0.5, HEADROOM_FACTOR=8)
    assert not enough.packets.ports.drops.any()


@pytest.mark.parametrize("routing", ["ecmp", "adaptive"])
@pytest.mark.parametrize(
    "keys", [{"ERROR_RATE_PER_LINK": 0.02}, {"ENABLE_PFC": 0, "BUFFER_SIZE": 0.3}]
)
def test_what_is_lost_is_sent_again(keys, routing):
    links = two_leaves(4, 2)
    links[-1] = (*links[-1][:3], 2.0)  # A longer path, so that sprayed packets overtake.
    rows = [(0, 2, 400_000, 0), (1, 2, 400_000, 0), (3, 2, 400_000, 0)]
    run = sent(fabric_of(4, links), rows, "none", routing, RETRANSMIT_TIMEOUT=50, **keys)
    assert run.packets.ports.drops.sum() > 0
    assert run.packets.sent_bytes > run.packets.delivered_bytes == 1_200_000


def test_a_lost_last_packet_waits_for_the_timer():
    fabric, keys = fabric_of(2, star(2)), {"ERROR_RATE_PER_LINK": 0.2, "RETRANSMIT_TIMEOUT": 300}
    runs = [sent(fabric, [(0, 1, 100, 0)], seed=seed, **keys) for seed in range(8)]
    assert any(run.packets.timeouts for run in runs)
    for run in runs:
        assert run.timeline.total_us // 300 == run.packets.timeouts == run.packets.ports.drops.sum()


def test_a_hopeless_link_ends_in_an_error():
    with pytest.raises(InputError, match="timed out 64 times in a row"):
        sent(fabric_of(2, star(2)), [(0, 1, 100, 0)], ERROR_RATE_PER_LINK=0.99)


@pytest.mark.parametrize("routing", ["ecmp", "adaptive"])
def test_flows_leave_a_link_that_goes_down(routing):
    fabric, rows = fabric_of(8, two_leaves(8, 2)), [(gpu, 4 + gpu, 500_000, 0) for gpu in range(4)]
    run = sent(fabric, rows, "dcqcn", routing, LINK_DOWN="5 9 10", RETRANSMIT_TIMEOUT=20)
    links, ports = run.cluster.links, run.packets.ports
    assert run.packets.delivered_bytes == 2_000_000
    assert {(links.tail[each], links.head[each]) for each in ports.link[ports.drops > 0]} <= {
        (9, 10),
        (10, 9),
    }
    assert ports.drops.any()
    assert run.timeline.total_us > (2_000_000 - 5 * 50_000) / 50_000  # One spine is left.


@pytest.mark.parametrize(
    ("down", "words"), [("1 0 2", "no other path"), ("1 0 1", "which no network link joins")]
)
def test_a_link_that_cannot_go_down_is_an_error(down, words):
    with pytest.raises(InputError, match=words):
        sent(fabric_of(2, star(2)), [(0, 1, 100_000, 0)], LINK_DOWN=down)


def test_a_link_that_goes_down_too_late_gets_a_note():
    run = sent(fabric_of(2, star(2)), [(0, 1, 100_000, 0)], LINK_DOWN="900 0 2")
    assert "ended before" in run.packets.notes[0]


def test_sprayed_packets_take_each_path_in_turn_and_arrive_in_any_order():
    links = two_leaves(2, 4, gbps=100)
    links[-1] = (*links[-1][:3], 5.0)
    run = sent(fabric_of(2, links), [(0, 1, 200 * PAYLOAD, 0)], "none", "adaptive")
    upward = run.cluster.links.tail[run.packets.ports.link] == 2
    packets = run.packets.samples.sent_bytes.sum(axis=0)[upward] / WIRE
    assert sorted(packets)[1:] == pytest.approx([50] * 4, abs=2)
    assert run.packets.sent_bytes == 200 * PAYLOAD
    assert run.timeline.total_us == pytest.approx(200 * WIRE / 50_000 + 13, rel=0.06)


def test_a_deadlock_is_named_as_a_cycle():
    # Five switches in a ring, and from each a flow that goes two hops clockwise.
    links = [(gpu, 5 + gpu, 400, 0.5) for gpu in range(5)]
    links += [(5 + gpu, 5 + (gpu + 1) % 5, 100, 0.5) for gpu in range(5)]
    rows = [(gpu, (gpu + 2) % 5, 3_000_000, 0) for gpu in range(5)]
    with pytest.raises(InputError, match="PFC deadlock") as raised:
        sent(fabric_of(5, links), rows, BUFFER_SIZE=0.5)
    cycle = raised.value.cause.split("switches ")[1].split(".")[0].split(" -> ")
    assert len(cycle) == 6
    assert "".join(cycle) in "56789" * 3


def test_a_victim_is_named_and_the_flows_of_the_incast_are_not():
    rows = [(gpu, 0, 150 * PAYLOAD, 0) for gpu in (2, 3, 4, 5)] + [(6, 1, 60 * PAYLOAD, 20)]
    fabric = fabric_of(8, two_leaves(8, 1, gbps=1600))
    report = packet_fields([sent(fabric, rows, BUFFER_SIZE=1.2)])["congestion"]
    (victim,) = report.victims
    assert (victim.src, victim.dst) == (6, 1)
    assert "to GPU 0" in victim.congestion_at
    assert victim.slowdown > 2


def test_a_run_repeats_and_its_seed_chooses_the_marks():
    fabric, rows = fabric_of(4, star(4)), [(gpu, 0, 60 * PAYLOAD, 0) for gpu in range(1, 4)]
    keys = {"KMIN_MAP": 0, "KMAX_MAP": 1000, "PMAX_MAP": 0.5}
    first, again, other = (
        sent(fabric, rows, "dcqcn", seed=seed, **keys).timeline.end_us.tolist()
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_marks_rise_linearly_between_the_thresholds():
    # The queue grows to 600 packets and drains, so on average it is half way to KMAX.
    rows = [(gpu, 0, 300 * PAYLOAD, 0) for gpu in range(1, 4)]
    keys = {"KMIN_MAP": 0, "KMAX_MAP": 600 * WIRE / 1000, "PMAX_MAP": 0.8, "BUFFER_SIZE": 256}
    marks = sent(fabric_of(4, star(4)), rows, **keys).packets.ports.marks.sum()
    assert marks == pytest.approx(900 * 0.8 / 2, rel=0.12)


def test_hpcc_holds_a_link_at_its_target():
    keys = {"U_TARGET": 0.8, "RATE_AI": "1Mb/s", "WINDOW_PACKETS_PER_HOP": 1}
    fabric = fabric_of(2, star(2, latency_us=1))
    short, long = (sent(fabric, [(0, 1, n * PAYLOAD, 0)], "hpcc", **keys) for n in (200, 500))
    time_us = long.timeline.total_us - short.timeline.total_us
    assert 300 * (WIRE + 42) / time_us == pytest.approx(0.8 * 50_000, rel=0.03)


@pytest.mark.parametrize(
    ("cc", "keys"), [("dctcp", {"KMIN_MAP": 100, "KMAX_MAP": 100}), ("timely", {})]
)
def test_rate_control_shortens_a_long_queue(cc, keys):
    fabric = fabric_of(3, star(3, gbps=25))
    rows, keys = [(gpu, 0, 150 * PAYLOAD, 0) for gpu in (1, 2)], keys | {"HAS_WIN": 0}
    free, held = (sent(fabric, rows, each, **keys).packets.samples for each in ("none", cc))
    assert held.peak_queue_bytes.max() < free.peak_queue_bytes.max() / 2


def test_answers_that_overtake_do_not_wait_in_a_queue():
    rows = [(1, 0, 100 * PAYLOAD, 0), (2, 0, 100 * PAYLOAD, 0), (0, 3, 100, 15)]
    waits, overtakes = (
        sent(fabric_of(4, star(4)), rows, ACK_HIGH_PRIO=priority).timeline.time_us[2]
        for priority in (0, 1)
    )
    assert overtakes < 2.3 < 15 < waits


def test_the_tables_grow_with_the_packets_in_flight(monkeypatch):
    rows = [(gpu, 0, 40 * PAYLOAD, 0) for gpu in range(1, 4)]
    expected = sent(fabric_of(4, star(4)), rows, "hpcc").timeline.end_us.tolist()
    monkeypatch.setattr("simflow.engine.packets.network._FIRST_PACKETS", 2)
    monkeypatch.setattr(running, "_SPARE_PACKETS", 8)
    assert sent(fabric_of(4, star(4)), rows, "hpcc").timeline.end_us.tolist() == expected


def test_too_many_packets_are_refused_and_many_are_announced(monkeypatch, caplog):
    with pytest.raises(InputError, match=r"over the limit of 3 billion.*--engine streams"):
        sent(fabric_of(2, star(2)), [(0, 1, 1e13, 0)])
    monkeypatch.setattr(backend, "_CROSSINGS_PER_S", 1)
    sent(fabric_of(2, star(2)), [(0, 1, 10 * PAYLOAD, 0)])
    assert "roughly 40 s" in caplog.text
