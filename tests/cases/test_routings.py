"""Static and balanced routing through the commands, under every engine."""

import pytest

import simflow

FABRIC = simflow.build_fabric(32, switch_ports=16, family="non-rail")
SLOW_UPLINK = {"{}-{}".format(*FABRIC.cables.ends[-1]): 0.1}  # One of a leaf's 8.


def bench(collective, size="1G", fabric=FABRIC, **settings):
    return simflow.bench(collective, fabric, [size], simflow.Settings(**settings))


@pytest.mark.parametrize("collective", ["allgather", "alltoall"])
def test_balanced_routing_keeps_the_capacity_that_is_left_and_a_note_says_so(collective):
    healthy = bench(collective, routing="balanced").rows[0].busbw_gbs
    balanced, even = (
        bench(collective, routing=routing, degrade_link=SLOW_UPLINK)
        for routing in ("balanced", "adaptive")
    )
    busbw_gbs = balanced.rows[0].busbw_gbs
    assert 0.98 * 7.1 / 8 < busbw_gbs / healthy <= 1
    assert even.rows[0].busbw_gbs < 0.15 * healthy
    assert f"with --routing balanced, its busbw would be {busbw_gbs:.1f} GB/s" in even.warnings[-1]
    assert not any("--routing" in note for note in balanced.warnings)


def test_collisions_of_static_routes_are_named():
    fabric = simflow.build_fabric(512, switch_ports=32)
    static, spread = (
        bench("allgather", "8G", fabric, routing=routing, placement="random")
        for routing in ("static", "adaptive")
    )
    assert static.warnings[-1].startswith("Collisions of static routes cost")
    assert static.warnings[-1].endswith(f"{spread.rows[0].busbw_gbs:.1f} GB/s.")


@pytest.mark.parametrize("routing", ["static", "balanced"])
@pytest.mark.parametrize("collective", ["allreduce", "alltoall"])
def test_streams_agree_with_steps(collective, routing):
    streams, steps = (
        bench(collective, "4G", routing=routing, engine=engine).rows[0].time_us
        for engine in ("streams", "steps")
    )
    assert streams == pytest.approx(steps, rel=0.07)


@pytest.mark.parametrize(
    ("routing", "faults", "count"),
    [("static", {}, 32), ("balanced", {}, 32), ("balanced", SLOW_UPLINK, 4)],
)
def test_packets_agree_with_steps_where_nothing_is_congested(routing, faults, count, tmp_path):
    """Each leaf sends to the one before. An even split of 4 flows would fill the slow link."""
    path = tmp_path / "flows.csv"
    rows = (f"{gpu},{(gpu - 8) % 32},8000000,0\n" for gpu in range(count))
    path.write_text("src,dst,bytes,start_us\n" + "".join(rows))

    def finish_us(**settings):
        result = simflow.run_flows(path, FABRIC, simflow.Settings(routing=routing, **settings))
        return result.flows["finish_us"].max()

    steps, packets = (finish_us(engine=each, degrade_link=faults) for each in ("steps", "packets"))
    assert steps == pytest.approx(8e6 / 50e3, rel=0.05)
    assert 1 < packets / steps < 1.04  # Headers, and the last acknowledgement's way back.
