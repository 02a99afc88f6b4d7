import numpy as np
import pandas as pd
import pytest

import simflow
from simflow.analysis.flows import flow_summary
from simflow.api.flows import flow_table
from simflow.engine.settings import ignore_progress
from simflow.report.congestion_text import packets_summary
from simflow.results.flow_table import FlowTable
from tests.fabrics import wired
from tests.report.test_html import MARKUP, close_to, html, show, tab, texts  # noqa: F401

PACKETS = simflow.Settings(engine="packets")
BYTES_PER_US_PER_GBPS = 125


def simulated(rows, fabric, settings=PACKETS):
    flows = pd.DataFrame(rows, columns=["src", "dst", "bytes", "start_us"])
    return flow_table(flows, fabric, settings, ignore_progress)


@pytest.fixture(scope="module")
def incast():
    """GPUs 2 to 5 send to GPU 0. Pauses reach the trunk, which GPU 6 needs to send to GPU 1."""
    links = [(gpu, 7 if gpu < 2 else 8, 100, 1) for gpu in range(7)] + [(7, 8, 800, 1)]
    settings = simflow.Settings(
        engine="packets", cc="none", congestion={"HAS_WIN": 0, "BUFFER_SIZE": 2}
    )
    rows = [*((gpu, 0, 2e6, 0) for gpu in range(2, 6)), (6, 1, 2e6, 50)]
    return simulated(rows, wired(7, 0, 2, links, gpus_per_server=1), settings)


def area(curve):
    return np.diff(curve.edges_us) @ curve.values


def test_the_curves_hold_every_byte_and_every_pause(incast):
    history = incast.congestion.history
    for rates, size_bytes in [(history.delivered, 10e6), *((f.rates, 2e6) for f in history.flows)]:
        assert [area(curve) * BYTES_PER_US_PER_GBPS for curve in rates] == close_to(
            [size_bytes] * 2
        )
    links = {each.link: each for each in incast.congestion.links}
    assert len(history.paused_share) == len(history.flows) == 4
    for name, curve in history.paused_share.items():
        assert area(curve) == pytest.approx(links[name].paused_us)
    for name, curve in history.queue_bytes.items():
        assert max(curve.values) == links[name].peak_queue_bytes


def test_the_victim_and_the_queue_that_caused_the_pauses_come_first(incast):
    history = incast.congestion.history
    assert [flow.is_victim for flow in history.flows] == [True, False, False, False]
    assert history.flows[0].name == "flow 5, GPU 6 to 1"
    assert "switch 7 to GPU 0" in next(iter(history.queue_bytes))
    # Alone on its NICs, 2 MB at 100 Gbps take 160 us.
    fair = history.flows[0].rates.fair_share_gbps
    assert (fair.edges_us[0], fair.edges_us[-1]) == pytest.approx((50, 210), rel=0.02)


@pytest.mark.parametrize("size_bytes", [3e6, 7e6, 30e6])
def test_a_steady_flow_has_a_steady_curve(size_bytes):
    result = simulated([(0, 8, size_bytes, 1000)], simflow.build_fabric(16))
    curve = result.congestion.history.delivered.gbps
    assert curve.values[1:-1] == pytest.approx([400] * (len(curve.values) - 2), rel=0.04)
    assert len(curve.values) >= 6
    assert curve.edges_us[0] >= 1000


def test_the_page_gives_the_answer_and_plots_on_one_axis_on_a_phone(incast, show):  # noqa: F811
    report, history = incast.congestion, incast.congestion.history
    victim = report.victims[0].model_copy(update={"held_at": MARKUP})
    queues = {MARKUP: next(iter(history.queue_bytes.values()))}
    changed = {"victims": [victim], "history": history._replace(queue_bytes=queues)}
    marked = incast.model_copy(update={"congestion": report.model_copy(update=changed)})
    page = show(flow_summary(marked), width=380)
    assert texts(page, "#congestion .answer") == [
        packets_summary(incast, report).replace(" us", " µs")
    ]
    plots = page.evaluate(
        """() => [...document.querySelectorAll("#congestion .plot")].map(plot => {
            draw(plot);
            const { range, _offset, _length } = plot._fullLayout.xaxis;
            return { axis: [...range, _offset, _length], y: plot.data.map(trace => trace.y) };
        })"""
    )
    assert len(plots) == 1 + 4 + 1 + 4
    assert len({tuple(plot["axis"]) for plot in plots}) == 1
    for y, curve in zip(plots[0]["y"], history.delivered, strict=True):
        assert y[1:-1] == close_to(curve.values)
    paused = next(iter(history.paused_share.values()))
    assert plots[6]["y"][0][1:-1] == close_to(100 * share for share in paused.values)
    assert MARKUP in texts(page, ".lane figcaption")
    assert MARKUP in texts(page, "#victims td")
    assert texts(page, "#worst td")[:3] == ["5", "6", "1"]
    assert texts(page, "img") == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_the_summary_of_flows_that_share_fairly():
    # Two flows of 50 MB share a NIC of 400 Gbps for 2 ms. The third has its own for 0.5 ms.
    rows = [(8, 0, 50e6, 0), (16, 0, 50e6, 0), (9, 1, 25e6, 100), (3, 3, 1, 0)]
    summary = flow_summary(simulated(rows, simflow.build_fabric(24), simflow.Settings()))
    shared, alone = summary.limits
    assert "to GPU 0" in shared.link
    assert shared[1:] == pytest.approx((2, 100e6, 4000, 200, 2000), rel=0.01)
    assert alone[1:] == pytest.approx((1, 25e6, 500, 400, 600), rel=0.01)
    assert summary.reached_us["finish_us"] == pytest.approx([0, 600, 2000, 2000], rel=0.01)
    assert [(flow.number, flow.gbps) for flow in summary.worst][-1] == (4, None)
    page = html(summary)
    assert f"was limited by {shared.link}" in page
    assert 'id="congestion"' not in page


def test_many_flows_make_a_small_page_that_keeps_the_one_outlier(incast):
    count, rng = 200_000, np.random.default_rng(0)
    fair_us = rng.uniform(1, 1000, count)
    finish_us = fair_us * rng.uniform(1, 3, count)
    finish_us[777] = fair_us[777] + 4000
    columns = dict.fromkeys(("src", "dst", "start_us"), np.zeros(count, int)) | {
        "bytes": rng.integers(1, 1 << 30, count),
        "finish_us": finish_us,
        "bottleneck": rng.integers(0, 5000, count).astype(str),
        "fair_share_finish_us": fair_us,
    }
    summary = flow_summary(FlowTable(**dict(incast) | {"flows": columns}))
    dots = summary.dots["finish_us"]
    assert sum(dots.flows) == count
    assert dots.number[np.argmax(dots.y)] == 778
    assert len(html(summary)) - len(html(flow_summary(incast))) < 1_200_000


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("flows {root}/workloads/incast_flows.csv --gpus 64", "covers the whole run"),
        ("flows inside.csv --gpus 16", "Nothing crossed the network"),
        ("bench allreduce --gpus 16 --size 64K --size 1M", "each of the 2 sizes, in turn"),
        ("run work.txt", "covers the whole workload"),
        ("share jobs.yaml --gpus 32", "covers all jobs together"),
        ("train {job} --pp 2", "covers the whole step, compute included"),
        ("train {job} --zero 3", "not the whole step"),
    ],
)
def test_each_page_says_what_its_time_axis_covers(cli, tmp_path, command, words):
    (tmp_path / "inside.csv").write_text("src,dst,bytes\n0,1,1000\n2,2,5\n")
    (tmp_path / "jobs.yaml").write_text(
        "products: [{name: [a, b], collective: allreduce, size: 1M, gpus: 16}]"
    )
    cli("workload alltoall --dp 16 --size 1M -o work.txt")
    job = "--layers 2 --hidden 256 --heads 4 --vocab 1024 --seq 128 --gpus 16 --global-batch 64"
    assert cli(f"{command.replace('{job}', job)} --engine packets --html page.html").code == 0
    page = (tmp_path / "page.html").read_text()
    assert words in page
    assert "* plotly.js v" in page


def test_a_connection_and_its_fair_share_send_at_the_same_times():
    """Collectives of one size share their connections, though they have different names."""
    result = simflow.train(
        model="gpt3-125m", seq=1024, gpus=16, global_batch=64, zero=3, settings=PACKETS
    )
    assert result.congestion.history.flows
    for flow in result.congestion.history.flows:
        packets, fair = flow.rates
        assert fair.edges_us[-1] == pytest.approx(packets.edges_us[-1], rel=0.02)


def test_the_page_does_not_replace_the_flows(cli, tmp_path):
    (tmp_path / "flows.csv").write_text(rows := "src,dst,bytes\n0,8,1000\n")
    assert cli("flows flows.csv --gpus 16 --html flows.csv").code == 2
    assert (tmp_path / "flows.csv").read_text() == rows
