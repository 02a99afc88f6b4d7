"""The packet engine behind each command, beside `steps`, and against SimAI's recorded results."""

import csv

import numpy as np
import pytest

import simflow
from simflow.engine.cluster import Cluster
from simflow.engine.simulate import simulate
from simflow.errors import InputError
from simflow.names import Collective
from simflow.workload.benchmark import compile_benchmark
from tests.conftest import ROOT

RECORDED = ROOT / "measurements/congestion"
FABRICS = {
    "rail": {"gpus": 32},
    "two tiers": {"gpus": 32, "family": "non-rail", "switch_ports": 16},
    "shared NICs": {"gpus": 16, "gpu_type": "A100", "nics_per_server": 4},
    "two leaves a NIC": {"gpus": 16, "dual_tor": True},
    "rail-only": {"gpus": 16, "family": "rail-only"},
}
PACKETS = simflow.Settings(engine="packets")


@pytest.mark.parametrize("collective", ["allreduce", "allgather", "alltoall", "broadcast"])
@pytest.mark.parametrize("name", FABRICS)
def test_without_congestion_it_agrees_with_steps(name, collective):
    fabric = simflow.build_fabric(**FABRICS[name])
    steps, packets = (
        simflow.bench(
            collective, fabric, ["8K", "16M"], simflow.Settings(engine=each, routing="adaptive")
        )
        for each in ("steps", "packets")
    )
    expected_us = [row.time_us for row in steps.rows]
    assert [row.time_us for row in packets.rows] == pytest.approx(expected_us, rel=0.01)
    assert (packets.pauses, packets.drops, steps.pauses) == (0, 0, None)


@pytest.mark.parametrize("queue_pairs", [1, 4])
def test_packets_take_the_paths_that_flows_do(queue_pairs):
    fabric = simflow.build_fabric(32, family="non-rail", switch_ports=16)
    nccl = {"NCCL_IB_QPS_PER_CONNECTION": str(queue_pairs)}
    cluster = Cluster(fabric, PACKETS.replace(seed=3, algo="ring", nccl=nccl))
    run = simulate(compile_benchmark(Collective.ALLGATHER, ["64M"], cluster).graph, cluster)
    (transfer,), ports = run.transfers, run.packets.ports
    expected = np.zeros(len(cluster.links.gbps))
    expected[transfer.loaded.fabric_link] = transfer.loaded.link_load * transfer.hop_bytes
    expected = expected[ports.link] / transfer.schedule.costs.network.efficiency
    sent = run.packets.samples.sent_bytes.sum(axis=0)
    assert sent == pytest.approx(expected, abs=0.02 * expected.max())  # Answers go back too.
    assert len(np.unique(expected)) > 3  # The hash loads the uplinks unevenly.


def test_a_slow_nvlink_holds_back_what_it_relays():
    settings = {"degrade_link": "0-16=0.02"}
    steps, packets = (
        simflow.bench(
            "alltoall", simflow.build_fabric(16), ["64M"], simflow.Settings(engine=each, **settings)
        )
        for each in ("steps", "packets")
    )
    assert packets.rows[0].time_us == pytest.approx(steps.rows[0].time_us, rel=0.02)
    assert "NVLink" in packets.rows[0].bottleneck


def test_nvlink_needs_no_packets():
    result = simflow.bench("allreduce", simflow.build_fabric(8), ["1G"], PACKETS)
    assert (result.engine_cpu_s, result.pauses, result.congestion) == (0, 0, None)


def test_reduction_in_switches_is_refused():
    settings = PACKETS.replace(algo="collnet-chain")
    with pytest.raises(InputError, match="SHARP"):
        simflow.bench("allreduce", simflow.build_fabric(32), ["1M"], settings)


def test_too_large_a_case_is_refused_before_any_packet():
    with pytest.raises(InputError, match="Use the flow engine"):
        simflow.bench("alltoall", simflow.build_fabric(1024), ["16G"], PACKETS)


def test_a_training_step_agrees_with_the_flow_engine():
    job = {"layers": 4, "hidden": 1024, "heads": 8, "seq": 1024, "vocab": 1024, "gpus": 32}
    job |= {"tp": 8, "pp": 2, "micro_batches": 4, "dp_overlap": True}
    fairly, packets = simflow.train(**job), simflow.train(settings=PACKETS, **job)
    assert packets.step_time_s == pytest.approx(fairly.step_time_s, rel=0.02)
    assert packets.congestion.fair_share_us == pytest.approx(1e6 * fairly.step_time_s)


@pytest.mark.parametrize(
    "line",
    [
        "flows {root}/workloads/incast_flows.csv --gpus 64",
        "bench alltoall --gpus 16 --size 16M",
        "run {root}/workloads/moe_overlap_32g.txt",
        "train --layers 2 --hidden 512 --heads 8 --seq 512 --vocab 512 --gpus 16",
        "share jobs.yaml --gpus 32",
    ],
)
def test_each_command_counts_and_explains(cli, tmp_path, line):
    job = "{name: [a, b], collective: allreduce, size: 8M, gpus: 16}"
    (tmp_path / "jobs.yaml").write_text(f"products: [{job}]")
    line += " --engine packets --cc dctcp"
    result = cli(f"{line} --json").json
    assert result["engine_cpu_s"] > 0 == result["drops"] == result["pauses"] <= result["marks"]
    assert "Packets with DCTCP take" in cli(line).out


def test_the_flow_engine_says_that_it_ignores_the_packet_engines_options(cli):
    line = (
        "flows {root}/workloads/incast_flows.csv --gpus 64 --cc hpcc --congestion link_down=1,2,3"
    )
    first, second = cli(f"{line} --json").json["warnings"]
    assert "LINK_DOWN" in first
    assert "CC_MODE. They count under --engine packets" in second


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--congestion RP_TIMER", "Write it like RP_TIMER=55"),
        ("--congestion RP_TIMR=5", "Did you mean RP_TIMER?"),
        ("--congestion RP_TIMER=0", "RP_TIMER is '0'"),
        ("--congestion CC_MODE=10", "HPCC-PINT is not modelled"),
        ("--congestion KMIN_MAP=9999", "KMAX_MAP only 3200"),
        ("--cc reno", "--cc is 'reno'"),
        ("--conf none.conf", "none.conf: cannot read it"),
    ],
)
def test_a_bad_option_is_one_error(cli, option, words):
    outcome = cli(f"flows {{root}}/workloads/incast_flows.csv --gpus 64 --engine packets {option}")
    assert outcome.code == 2
    assert words in " ".join(outcome.err.split())


def recorded(topology, flows, conf):
    fabric = simflow.read_topology(RECORDED / "topologies" / topology)
    settings = PACKETS.replace(conf=RECORDED / f"confs/{conf}.conf")
    return simflow.run_flows(RECORDED / f"flows/{flows}.csv", fabric, settings)


def test_simais_recorded_results():
    errors = []
    with (RECORDED / "results.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            result = recorded(row["topology"], row["flows"], row["conf"])
            mean_us = (result.flows.finish_us - result.flows.start_us).mean()
            ours = {"total_us": result.total_us, "mean_duration_us": mean_us}
            nearest = (
                np.clip(us, float(row[f"{k}_min"]), float(row[f"{k}_max"]))
                for k, us in ours.items()
            )
            errors.append(np.abs(np.divide([*ours.values()], [*nearest]) - 1).max())
            assert result.drops == 0
    assert np.median(errors) < 0.005
    assert np.mean(np.array(errors) < 0.1) > 0.85


def test_pfc_alone_slows_the_victim_twelvefold_and_dcqcn_spares_it():
    paused, spared = (recorded("one_spine_400g", "victim", conf) for conf in ("pfc_only", "dcqcn"))
    (victim,) = paused.congestion.victims
    assert (victim.src, victim.dst, round(victim.slowdown)) == (30, 9, 12)
    last = spared.flows.iloc[-1]
    assert last.finish_us < 1.05 * last.fair_share_finish_us
    assert spared.congestion.victims == []
