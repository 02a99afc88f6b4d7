import io
import json
import math
import shutil

import pytest
from playwright.sync_api import sync_playwright

import simflow
from simflow.report.html.page import write_html
from simflow.report.html.timeline import pipeline_timeline
from simflow.results.acceptance import Suspect
from simflow.results.collectives import TierLoad
from simflow.results.measured import Cause
from simflow.results.training import Activity, Pass
from tests.report.results import (
    BOUND_BUSBW_GBS,
    BUS_FACTOR,
    SIZES,
    bench,
    bench_row,
    compared_run,
    compared_size,
    comparison,
    workload,
)

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = '</script><!--<img src=x><a href="x">&amp;</a><br>%{x}{{7}}'


@pytest.fixture(scope="module")
def tab():
    """One for all tests, since a new one is slow to start."""
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        pytest.skip(f"none of {', '.join(BROWSERS)} is on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=OFFLINE_FLAGS)
        yield browser.new_page(offline=True)


@pytest.fixture
def show(tab, tmp_path):
    """Opens a result's page. Any error in it, or any request for another file, fails the test."""
    path, problems, requests = tmp_path / "page.html", [], set()
    listeners = {
        "console": lambda line: line.type == "error" and problems.append(line.text),
        "pageerror": lambda error: problems.append(str(error)),
        "request": lambda request: requests.add(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def open_page(result, width=1400):
        path.write_text(html(result), encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 600})
        tab.goto(path.as_uri())
        return tab

    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert problems == []
    assert requests == {path.as_uri()}


def html(result):
    file = io.StringIO()
    write_html(result, file)
    return file.getvalue()


# Playwright's locators walk the whole page at each use, which takes seconds on a large one.
def drawn(page, index, within=""):
    return page.evaluate_handle(
        """async ([selector, index]) => {
            const plot = document.querySelectorAll(selector)[index];
            plot.scrollIntoView();
            for (let frame = 0; frame < 300; frame++) {
                if (plot.querySelector(".legendtext")) return plot;
                await new Promise(requestAnimationFrame);
            }
            throw new Error("the plot was not drawn");
        }""",
        [f"{within} .plot", index],
    )


def traces(plot):
    data = plot.evaluate("plot => JSON.stringify(plot.data)")
    return {trace["name"]: trace for trace in json.loads(data)}


def texts(scope, selector):
    return scope.evaluate(
        f"""plot => [...(plot ?? document).querySelectorAll({json.dumps(selector)})]
            .map(node => node.textContent)"""
    )


def hover_lines(plot):
    plot.evaluate("plot => Plotly.Fx.hover(plot, [{curveNumber: 0, pointNumber: 0}])")
    return texts(plot, ".hovertext .line")


def close_to(numbers):
    return pytest.approx(list(numbers), rel=1e-5)


def test_the_same_result_gives_the_same_bytes():
    for make in (lambda: comparison([compared_run()]), lambda: workload(5)):
        assert html(make()) == html(make())


def test_plotly_is_inlined_once_and_requests_are_forbidden():
    page = html(comparison([compared_run(1), compared_run(2)]))
    assert page.count("* plotly.js v") == 1
    assert "content=\"default-src 'none';" in page


def test_empty_results_say_so():
    assert "no collectives" in html(workload(0))
    assert "nothing to plot" in html(bench([bench_row(0)]))
    assert "No run has a result" in html(comparison([]))


def test_control_characters_and_undecodable_bytes_in_a_path_are_spelled_out():
    assert rb"a\x1b\udcff.log" in html(comparison([compared_run(path="a\x1b\udcff.log")])).encode()


def test_compare_gives_the_answer_and_then_the_curves(show):
    slow = compared_run(2, fraction=0.5)
    suspect = Suspect(kind="nic", name="node-005:3", evidence="It is slow.")
    page = show(comparison([compared_run(1), slow], [suspect], ["a warning"]))
    assert texts(page, "h1") == ["1 of 2 runs is slow"]
    assert texts(page, "#overview tbody tr:first-child td")[:3] == ["slow", "50%", slow.path]
    assert texts(page, ".suspects li") == ["NIC node-005:3: It is slow."]
    assert texts(page, ".warnings li") == ["a warning"]

    cause = slow.causes[0]
    said = [cause.summary, *cause.evidence, slow.checks[0].command, slow.checks[0].look_for]
    text = page.inner_text("#run-2")
    assert all(each in text for each in [*said, *slow.findings, *slow.assumptions])

    plots = [drawn(page, index, "#run-2") for index in range(4)]
    busbw, time, error, load = map(traces, plots)
    assert busbw["measured"]["x"] == SIZES
    assert busbw["measured"]["y"] == close_to(row.measured_busbw_gbs for row in slow.rows)
    assert busbw["simulated"]["y"] == close_to(row.simulated_busbw_gbs for row in slow.rows)
    assert busbw["bound"]["y"] == close_to(BOUND_BUSBW_GBS for _ in SIZES)
    for name in ("measured", "simulated", "bound"):
        assert time[name]["y"] == close_to(getattr(row, f"{name}_us") for row in slow.rows)
    assert error["error"]["y"] == close_to(100 * row.error for row in slow.rows)
    assert set(error["9 in 10 healthy runs"]["y"]) == {-40, -10, 10, 40, None}
    assert load["NIC"]["y"] == close_to(100 * row.tiers[1].peak_utilization for row in slow.rows)
    assert {"1 KiB", "1 MiB", "1 GiB"} <= set(texts(plots[0], ".xtick"))
    assert texts(plots[0], ".annotation") == ["tree ll", "tree ll128", "ring ll128", "ring simple"]


def test_bench_leaves_zeros_off_log_axes_and_fits_a_phone(show):
    rows = [bench_row(0), bench_row(8, time_us=0, bound_us=0), bench_row(16, bound_us=math.inf)]
    page = show(bench([*rows, bench_row(1 << 30)]), width=420)
    plot = drawn(page, 1)
    time = traces(plot)
    assert list(time) == ["simulated", "bound"]
    assert time["simulated"]["x"] == [8, 16, 1 << 30]
    assert time["simulated"]["y"][0] is time["bound"]["y"][0] is time["bound"]["y"][1] is None
    assert "1 ms" in texts(plot, ".ytick")
    page.click(".numbers summary")
    assert len(texts(page, ".numbers tbody tr")) == 4
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_run_shows_each_of_5000_collectives_with_names_as_text(show):
    result = workload(2500)
    result.ops[0] = result.ops[0].model_copy(update={"name": MARKUP})
    page = show(result)
    timeline = drawn(page, 0)
    assert hover_lines(timeline)[0] == texts(page, ".numbers td:first-child")[0] == MARKUP
    bars = traces(timeline)
    background = result.ops[1::2]
    waiting = [op for op in background if op.wait_us]
    assert bars["reducescatter"]["base"] == close_to(op.start_us / 1e3 for op in background)
    assert bars["reducescatter"]["x"] == close_to(op.time_us / 1e3 for op in background)
    assert bars["queued"]["base"] == close_to((op.start_us - op.wait_us) / 1e3 for op in waiting)
    assert bars["queued"]["x"] == close_to(op.wait_us / 1e3 for op in waiting)
    assert set(bars["allreduce"]["y"]) == {"tp ig"}
    busbw = traces(drawn(page, 1))
    assert busbw["simulated"]["x"] == [1 << n for n in range(20, 25)]
    assert busbw["bound"]["y"] == close_to([BOUND_BUSBW_GBS / BUS_FACTOR * 2 * 7 / 8] * 5)
    assert len(texts(page, ".numbers td:first-child")) == 5000
    assert texts(page, "img, a") == []


def test_one_of_200_runs_is_drawn_when_opened_and_its_markup_stays_text(show):
    tiers = [TierLoad(tier=MARKUP, bytes=1, peak_utilization=0.5)]
    row = bench_row(1024, algorithm=MARKUP, bottleneck=MARKUP, tiers=tiers)
    cause = Cause(
        cause=MARKUP, summary=MARKUP, evidence=[MARKUP], check=MARKUP, misfit=None, alike=[MARKUP]
    )
    fields = dict.fromkeys(("hosts", "findings", "assumptions"), (MARKUP,))
    run = compared_run(
        path=MARKUP, gpu_type=MARKUP, causes=[cause], rows=[compared_size(row, 1)], **fields
    )
    runs = [compared_run(n, sizes=SIZES[-1 - n % 3 :]) for n in range(1, 200)]
    suspect = Suspect(kind="host", name=MARKUP, evidence=MARKUP)
    page = show(comparison([*runs, run], [suspect], [MARKUP]))
    assert texts(page, ".js-plotly-plot") == []
    link = "a[href='#run-200']"
    page.evaluate("link => document.querySelector(link).click()", link)
    load = drawn(page, 3, "#run-200")
    assert len(texts(page, ".js-plotly-plot")) <= 4
    assert texts(load, ".xtick") == ["1 KiB"]

    for selector in (link, ".suspects b", ".warnings li", "#run-200 h2"):
        assert texts(page, selector) == [MARKUP]
    assert texts(load, ".legendtext") == [MARKUP]
    assert MARKUP.replace(" ", "") in texts(load, ".annotation")[0].replace(" ", "")
    assert hover_lines(load) == [f"1 KiB, {MARKUP} ll", f"{MARKUP}: 50.0%"]
    assert texts(page, "img, a:not([href^='#'])") == []


def test_a_training_step_shows_its_time_passes_and_memory_on_a_phone(show):
    job = {"model": "llama3-8b", "seq": 4096, "gpus": 8, "pp": 4, "schedule": "zb-2p"}
    result = simflow.train(**job, global_batch=16).model_copy(update={"warnings": [MARKUP]})
    page = show(result, width=420)
    pipeline = drawn(page, 1)
    passes = traces(pipeline)
    assert {len(bars["x"]) for bars in passes.values()} == {4 * 8}
    ends = [
        sum(bar) for bars in passes.values() for bar in zip(bars["base"], bars["x"], strict=True)
    ]
    assert max(ends) <= 1.00001 * pipeline.evaluate("plot => plot.layout.xaxis.range[1]")
    memory = traces(drawn(page, 2))
    stacked = zip(*(bars["y"] for bars in memory.values() if bars["type"] == "bar"), strict=True)
    assert [*map(sum, stacked)] == close_to(result.memory_per_stage_gb)
    assert memory["capacity"]["y"] == close_to([result.gpu_memory_gb] * 2)
    assert len(texts(page, ".options dd")) == len(result.job)
    assert texts(page, ".warnings li") == [MARKUP]
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_a_training_step_stands_beside_its_log(show, tmp_path):
    log = tmp_path / "<b>.log"
    log.write_text(" iteration 1/9 | elapsed time per iteration (ms): 90000.0 |")
    job = {"model": "gpt3-125m", "seq": 1024, "gpus": 8, "global_batch": 8, "gpu_type": "A100"}
    result = simflow.train(**job, log=log)
    page = show(result, width=420)
    assert texts(page, "#measured strong") == [result.measured.summary]
    assert texts(page, "#measured td")[:2] == ["step", "90.000 s"]
    assert texts(page, "#measured th")[-1].endswith("<b>.log")
    assert texts(page, "#measured li") == result.measured.next_checks
    assert "compute: GEMMs" in texts(page, ".numbers td")
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_a_timeline_of_too_many_passes_keeps_its_ends_and_says_so():
    passes = [Pass(0, "forward", number, number, 1) for number in range(25_000)]
    figure = pipeline_timeline(Activity(lambda: iter(passes), lambda: iter(()), 0), 25_000)
    starts_ms = figure["data"][0]["base"]
    assert (len(starts_ms), starts_ms[0], starts_ms[-1]) == (20_000, 0, 24.999)
    assert "only the first and last" in figure["remark"]


@pytest.mark.parametrize(
    "command",
    [
        "topo --gpus 16",
        "bench allreduce --gpus 16 --size 1M",
        "run {root}/workloads/moe_overlap_32g.txt",
        "compare {root}/measurements/h100_4x8_allreduce.csv",
        "train --model llama3-8b --gpus 8",
        "share {root}/workloads/shared_fabric.yaml --gpus 256",
        "sweep {root}/workloads/studies/routing.yaml",
    ],
)
def test_a_page_shows_the_version_and_its_command_as_text(cli, tmp_path, command):
    assert cli(f"{command} --html <b>.html").code == 0
    footer = (tmp_path / "<b>.html").read_text().partition("<footer>")[2].partition("</footer>")[0]
    assert f"simflow {simflow.__version__} with <code>simflow {command.split()[0]} " in footer
    assert "--html &#39;&lt;b&gt;.html&#39;" in footer
