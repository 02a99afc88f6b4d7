import math
import random

import networkx as nx
import pandas as pd
import pytest

import simflow
from tests.fabrics import random_fabric, without
from tests.reference import even_split, last_byte_times


def flows_of(*rows):
    return pd.DataFrame(rows, columns=["src", "dst", "bytes", "start_us"])


def reference_finish_times(fabric, rows):
    graph = nx.Graph(simflow.to_networkx(fabric))
    edges = list(graph.to_directed().edges)
    streams, latencies = [], []
    for source, destination, _, _ in rows:
        kind = "nvswitch" if source // 2 == destination // 2 else "switch"
        through = [node for node in graph if graph.nodes[node]["kind"] == kind]
        usable = graph.subgraph([source, destination, *through])
        shares = even_split(usable, source, destination)
        streams.append(({edges.index(edge): share for edge, share in shares.items()}, 1, math.inf))
        paths = nx.all_shortest_paths(usable, source, destination)
        latencies.append(max(nx.path_weight(graph, path, "latency_us") for path in paths))
    capacity = [graph.edges[edge]["gbps"] * 125 for edge in edges]
    _, _, sizes, starts = zip(*rows, strict=True)
    ends = last_byte_times(capacity, streams, sizes, starts)
    return [end + latency for end, latency in zip(ends, latencies, strict=True)]


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize(("routing", "extra_links"), [("ecmp", 0), ("adaptive", 8)])
def test_flows_agree_with_plain_max_min_on_random_fabrics(seed, routing, extra_links):
    fabric, rng = random_fabric(seed, extra_links), random.Random(seed)
    rows = [
        (*rng.sample(range(fabric.gpus), 2), rng.randint(1, 1 << 22), rng.uniform(0, 500))
        for _ in range(30)
    ]
    result = simflow.run_flows(flows_of(*rows), fabric, simflow.Settings(routing=routing))
    expected = reference_finish_times(fabric, rows)
    assert result.flows["finish_us"].tolist() == pytest.approx(expected, rel=1e-9)


def test_an_incast_shares_the_receivers_nic_and_names_it():
    # 50,000 bytes a microsecond over two flows, and two links of 0.5 us.
    flows = flows_of((8, 0, 1e6, 0), (16, 0, 1e6, 0))
    result = simflow.run_flows(flows, simflow.build_fabric(24))
    assert result.flows["finish_us"].tolist() == pytest.approx([41, 41])
    assert set(result.flows["bottleneck"]) == {"NIC link 0-27 (switch 27 to GPU 0, 400Gbps)"}


def test_gpus_that_share_a_nic_get_all_of_it_alone_and_half_together():
    fabric = simflow.build_fabric(16, nics_per_server=4)
    alone = simflow.run_flows(flows_of((1, 9, 1e6, 0)), fabric)
    together = simflow.run_flows(flows_of((0, 12, 1e6, 0), (1, 9, 1e6, 0)), fabric)
    assert (alone.total_us, together.total_us) == pytest.approx((21, 41))


def test_empty_flows_take_only_latency_and_flows_to_self_nothing():
    result = simflow.run_flows(flows_of((0, 8, 0, 2), (3, 3, 99, 5)), simflow.build_fabric(16))
    assert result.flows["finish_us"].tolist() == [3, 5]
    assert "itself" in result.warnings[0]


def test_ecmp_collides_by_seed_where_adaptive_routing_does_not():
    fabric = simflow.build_fabric(64, switch_ports=16, family="non-rail")
    flows = flows_of(*((gpu, (gpu + 8) % 64, 1e6, 0) for gpu in range(64)))

    def finishes(**settings):
        return simflow.run_flows(flows, fabric, simflow.Settings(**settings)).flows["finish_us"]

    assert finishes(routing="adaptive").tolist() == pytest.approx([22] * 64)
    assert finishes(seed=1).min() == pytest.approx(22)
    assert finishes(seed=1).max() >= 42
    assert finishes(seed=1).equals(finishes(seed=1))
    assert not finishes(seed=1).equals(finishes(seed=2))


def test_flows_never_pass_through_a_gpu():
    rail_only = without(simflow.build_fabric(32, switch_ports=8), lambda a, b: a >= 32)
    assert simflow.run_flows(flows_of((0, 8, 1e6, 0)), rail_only).total_us == pytest.approx(21)
    with pytest.raises(simflow.InputError, match="GPU 9 can reach GPU 0 only through another GPU"):
        simflow.run_flows(flows_of((0, 9, 1e6, 0)), rail_only)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ((0, 16, 1, 0), "dst is '16'. The fabric's GPUs are 0-15"),
        ((0.5, 1, 1, 0), "src is '0.5'"),
        ((0, 1, -1, 0), "bytes is '-1'"),
        ((0, 1, 1, math.nan), "start_us is 'nan'"),
    ],
)
def test_a_bad_flow_is_named(row, cause):
    with pytest.raises(simflow.InputError, match=cause):
        simflow.run_flows(flows_of((0, 1, 1, 0), row), simflow.build_fabric(16))
