import numpy as np
import pandas as pd
import pytest

import simflow
from simflow import InputError, Settings
from simflow.engine.cluster import Cluster
from simflow.graph.tasks import Communication, Members
from simflow.names import Collective
from simflow.topology.faults import with_faults
from tests.fabrics import wired

MB = 1_000_000
# GPUs 0 and 1 are under leaf 4, and 2 and 3 under leaf 5. The spines are 6 and 7.
PAIRS = [(0, 4), (1, 4), (2, 5), (3, 5), (4, 6), (4, 7), (5, 6), (5, 7)]
DIAMOND = wired(4, 0, 4, [(a, b, 80, 0) for a, b in PAIRS], gpus_per_server=1)
# Four servers, each under one of the leaves 36-39. The spines are 40-47.
CLOS = simflow.build_fabric(32, switch_ports=16, family="non-rail")


def crossing(**faults):
    """Two flows of 1 MB over the spines. A link carries 1 MB in 100 us."""
    flows = pd.DataFrame({"src": [0, 1], "dst": [2, 3], "bytes": MB})
    return simflow.run_flows(flows, DIAMOND, Settings(routing="adaptive", **faults)).flows


@pytest.mark.parametrize(
    ("faults", "finish_us", "named"),
    [
        ({"fail_link": "4-6"}, [200, 200], "traffic from failed link 4-6 (--fail-link 4-6)"),
        ({"fail_switch": 7}, [200, 200], "(--fail-switch 7)"),
        # Half of each flow still takes the slow link, so it carries 1 MB.
        ({"degrade_link": "6-4=0.25"}, [400, 400], "slowed by --degrade-link 4-6=0.25"),
        ({"slow_switch": {7: 0.5}}, [200, 200], "slowed by --slow-switch 7=0.5"),
        ({"slow_nic": "2=20%"}, [500, 100], "slowed by --slow-nic 2=0.2"),
        ({"slow_nic": "0=0.5", "degrade_link": "0-4=0.5"}, [400, 100], "=0.5, --slow-nic 0=0.5"),
    ],
)
def test_shares_worked_out_by_hand(faults, finish_us, named):
    flows = crossing(**faults)
    assert flows.finish_us.tolist() == pytest.approx(finish_us)
    assert named in flows.bottleneck[0]


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        (
            {"fail_link": "4-6 4-7"},
            r"GPUs 0-1 cannot reach GPUs 2-3, because of failed links 4-6, 4-7",
        ),
        (
            {"fail_nic": 3, "fail_link": "4-6"},
            r"GPU 3 cannot reach GPUs 0-2, .* \(--fail-nic 3\)\.",
        ),
        ({"fail_fraction": 1}, r"cannot reach .*--fail-fraction 1 with --seed 0"),
        ({"fail_gpu": 3}, "a flow uses GPU 3"),
        ({"fail_link": "0-5"}, "no link between nodes 0 and 5. Node 0 is linked to node 4"),
        ({"fail_link": "0-99"}, "there is no node 99. The nodes are 0-7"),
        ({"fail_switch": 1}, "node 1 is a GPU. The fabric has switches 4-7"),
        ({"slow_gpu": "4=0.5"}, "there is no GPU 4"),
        ({"fail_link": "4"}, "cannot read '4'. Write it like 3-40"),
        ({"slow_nic": "1"}, "cannot read '1'"),
        ({"slow_nic": "1=0.5 1=0.6"}, "two factors"),
        *(({"slow_gpu": f"1={bad}"}, "speed that is left") for bad in ("0", "2", "nan", "x", "")),
        ({"fail_fraction": 5}, "less than or equal to 1"),
    ],
)
def test_errors_say_what_is_wrong(faults, message):
    with pytest.raises(InputError, match=message):
        crossing(**faults)


def test_a_bare_flow_cannot_borrow_a_nic():
    flows = pd.DataFrame({"src": [3], "dst": [8], "bytes": MB})
    with pytest.raises(InputError, match=r"GPU 3 cannot reach GPU 8 \(GPUs do not .*--fail-nic 3"):
        simflow.run_flows(flows, CLOS, Settings(fail_nic=3))


def test_every_spelling_gives_the_same_settings():
    spellings = ["3-40 4-41", "40 - 3, 4-41;3-40", ["3-40", "4-41"], [(3, 40), (4, 41)]]
    assert {Settings(fail_link=each).fail_link for each in spellings} == {((3, 40), (4, 41))}
    settings = Settings(degrade_link={(3, 40): 1 / 3}, slow_gpu=[(1, 0.5)], fail_nic="none")
    assert Settings(**settings.model_dump()).model_dump() == settings.replace().model_dump()
    assert (settings.degrade_link, settings.fail_nic) == (((3, 40, 1 / 3),), ())


def test_random_failures_are_seeded_nested_and_between_switches():
    def failed(fraction, seed):
        left = with_faults(CLOS, Settings(fail_fraction=fraction), seed).cables.ends
        return set(map(tuple, CLOS.cables.ends.tolist())) - set(map(tuple, left.tolist()))

    assert len(failed(0.25, 1)) == 8
    assert failed(0.25, 2) != failed(0.25, 1) == failed(0.25, 1) < failed(0.5, 1)
    assert min(map(min, failed(1, 0))) >= 36


def test_a_shared_nic_fails_and_slows_for_all_its_gpus():
    fabric = simflow.build_fabric(16, nics_per_server=2)
    flows = pd.DataFrame({"src": [1, 5], "dst": [9, 13], "bytes": 50 * MB})
    slow = simflow.run_flows(flows, fabric, Settings(slow_nic="3=0.5")).flows
    assert slow.finish_us.tolist() == pytest.approx([2001, 1001])
    with pytest.raises(InputError, match="--fail-nic 3"):
        simflow.run_flows(flows, fabric, Settings(fail_nic=3))


@pytest.mark.parametrize("routing", ["ecmp", "adaptive"])
@pytest.mark.parametrize("collective", [Collective.ALLGATHER, Collective.ALLTOALL])
def test_rerouted_bytes_are_conserved_and_avoid_failed_links(routing, collective):
    def between_nodes(**faults):
        cluster = Cluster(CLOS, Settings(routing=routing, algo="ring", **faults))
        members = Members(np.arange(32, dtype=np.int32)[None])
        transfer = cluster.transfer(Communication(collective, members, 1 << 30))
        links, link = cluster.router.links, transfer.loaded.fabric_link
        sent = np.zeros((len(CLOS.node_kind),) * 2)
        np.add.at(sent, (links.tail[link], links.head[link]), transfer.loaded.link_load)
        return sent * transfer.hop_bytes

    before = between_nodes()
    spine = 40 + int(before[36, 40:].argmax())
    other = 40 + (spine - 39) % 8
    after = between_nodes(fail_link=[(36, spine)], fail_switch=other)
    assert before[36, spine] > 0
    assert after[36, spine] == after[spine, 36] == after[:, other].sum() == 0
    assert after.sum(axis=0)[32:] == pytest.approx(after.sum(axis=1)[32:])
    assert after[36:40, 40:].sum() == pytest.approx(before[36:40, 40:].sum())
    assert after[:32] == pytest.approx(before[:32])


def row(collective, size="1G", **settings):
    return simflow.bench(collective, CLOS, [size], Settings(routing="adaptive", **settings)).rows[0]


def test_one_slow_nic_paces_a_ring_wherever_it_is():
    # One of eight rings sends 2 x 31/32 of its share through 25 GB/s.
    wire_us = 2 * 31 / 32 * (1 << 30) / 8 / 25_000
    for gpu in (0, 21):
        slow = row("allreduce", algo="ring", slow_nic={gpu: 0.5})
        assert wire_us < slow.time_us < 1.1 * wire_us
        assert f"slowed by --slow-nic {gpu}=0.5" in slow.bottleneck


def test_a_failed_nic_costs_a_ring_and_doubles_a_neighbours_load():
    ring, direct = row("allreduce", algo="ring", fail_nic=19), row("alltoall", fail_nic=19)
    seven_rings_us = 2 * 31 / 32 * (1 << 30) / 7 / 50_000
    assert seven_rings_us < ring.time_us < 1.1 * seven_rings_us
    assert "--fail-nic 19" in ring.bottleneck
    assert direct.time_us == pytest.approx(2 * row("alltoall").time_us, rel=0.02)
    assert "GPU 20" in direct.bottleneck
    assert "a detour for failed link 19-38" in direct.bottleneck


@pytest.mark.parametrize(
    "faults", [{"fail_link": "36-40"}, {"slow_nic": "9=0.3"}, {"slow_gpu": "9=0.2"}]
)
def test_streams_agree_with_steps(faults):
    streams, steps = (
        row("allreduce", algo="ring", engine=e, **faults) for e in ("streams", "steps")
    )
    assert streams.time_us == pytest.approx(steps.time_us, rel=0.03)
    assert next(iter(faults)).replace("_", "-") in streams.bottleneck


def test_topo_describes_and_writes_what_is_left(cli, tmp_path):
    fabric = "--gpus 32 --switch-ports 16 --family non-rail"
    faults = "--fail-link 36-40 --fail-switch 41 --slow-nic 3=0.5"
    assert cli(f"topo {fabric} {faults} --json").json["links"] == len(CLOS.cables) - 5
    assert not [*tmp_path.iterdir()]
    assert cli(f"topo {fabric} {faults} -o left").code == 0
    bench = "bench alltoall --size 1G --json"
    written, flagged = (
        cli(f"{bench} {each}").json for each in ("--topo left", f"{fabric} {faults}")
    )
    assert written["rows"][0]["time_us"] == flagged["rows"][0]["time_us"]
    cut = cli(f"topo {fabric} --fail-switch 37")
    assert cut.code == 2
    assert "GPUs 8-15 cannot reach GPUs 0-7, 16-31" in cut.err


def test_a_sweep_takes_faults_as_keys_and_as_options(cli, tmp_path):
    (tmp_path / "m.yaml").write_text(
        "spec: {collective: alltoall, size: 1G, slow_nic: [none, 3=0.5]}"
    )
    assert cli("sweep m.yaml -o out --gpus 16 --fail-nic 12 --json").json["ok"] == 2
    table = pd.read_csv(tmp_path / "out/results.csv")
    fabric = simflow.build_fabric(16)
    for slow, time_us in zip(["", "3=0.5"], table.time_us, strict=True):
        direct = simflow.bench("alltoall", fabric, ["1G"], Settings(fail_nic=12, slow_nic=slow))
        assert time_us == pytest.approx(direct.rows[0].time_us, rel=1e-5)


def at_1_gib(collective, fabric, **settings):
    return simflow.bench(collective, fabric, ["1G"], Settings(**settings))


@pytest.mark.parametrize("collective", ["allreduce", "allgather"])
@pytest.mark.parametrize("planes", [2, 4, 8])
def test_a_dead_port_costs_about_its_share_of_a_servers_ports(collective, planes):
    fabric = simflow.build_fabric(64, planes=planes)
    ports = [pair for pair in fabric.cables.ends.tolist() if pair[0] == 8 and pair[1] >= 72]
    whole = at_1_gib(collective, fabric, algo="ring").rows[0].busbw_gbs
    for port in (ports[0], ports[-1]):
        left = at_1_gib(collective, fabric, algo="ring", fail_link=[port]).rows[0].busbw_gbs
        assert left / whole == pytest.approx(1 - 1 / (8 * planes), abs=0.03)


def test_a_lost_nvswitch_is_named_in_any_server_and_an_idle_nic_is_not():
    lost = at_1_gib("allreduce", simflow.build_fabric(32), fail_switch=34)
    assert "(--fail-switch 34)" in lost.rows[0].bottleneck
    inside = at_1_gib("allreduce", simflow.build_fabric(72, gpu_type="GB200"), fail_nic=3)
    assert "fail" not in inside.rows[0].bottleneck


def test_a_lost_nic_costs_time_once_channels_are_like_for_like():
    fabric = simflow.build_fabric(256)
    lost = at_1_gib("allgather", fabric, fail_nic=9)
    assert "NCCL_MIN_NCHANNELS=28" in " ".join(lost.warnings)
    whole = at_1_gib("allgather", fabric, nccl={"NCCL_MIN_NCHANNELS": "28"})
    assert whole.rows[0].time_us < lost.rows[0].time_us


@pytest.mark.parametrize("family", ["rail", "rail-only"])
def test_rails_that_need_pxn_are_noted_when_it_is_off(family):
    fabric = simflow.build_fabric(256, family=family)
    notes = at_1_gib("alltoall", fabric, nccl={"NCCL_PXN_DISABLE": "1"}).warnings
    assert ("PXN is off" in " ".join(notes)) == (family == "rail-only")


def test_topo_takes_ratios_counts_working_switches_and_says_what_it_replaced(cli):
    first = cli("topo --gpus 1024 --json").json
    assert cli("topo --gpus 1024 --json").json["warnings"] == first["warnings"]
    second = cli("topo --gpus 1024 --oversubscription 4:1 --json").json
    assert (second["path"], second["oversubscription"]) == (first["path"], 4)
    assert "replaced a different" in second["warnings"][-1]
    left = cli("topo --gpus 1024 --fail-switch 1170 --json").json
    assert left["switches"] == sum(left["switches_per_tier"]) == first["switches"] - 1
    assert Settings(fail_fraction="2%") == Settings(fail_fraction=0.02)
    assert cli("topo --gpus 8 --oversubscription 4:0").code == 2


def test_a_pcie_link_may_be_the_busiest_of_a_damaged_fabric():
    fabric = simflow.build_fabric(64, nics_per_server=16, switch_ports=16)
    result = simflow.bench("allgather", fabric, ["2G"], Settings(fail_fraction=0.03, seed=1))
    assert "the PCIe link of GPU" in result.rows[0].bottleneck
