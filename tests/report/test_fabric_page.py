import io
import random
from dataclasses import replace
from itertools import pairwise

import pytest

import simflow
from simflow.report.html.page import write_html
from tests.fabrics import of_wiring, random_fabric, wired, without
from tests.report.test_html import MARKUP, tab  # noqa: F401


def damaged():
    rng, whole = random.Random(0), simflow.build_fabric(400, switch_ports=16, family="non-rail")
    return without(whole, lambda a, b: a >= 400 and rng.random() < 0.05)


def chain(switches):
    nodes = [0, *range(2, 2 + switches), 1]
    links = [(a, b, 100, 1) for a, b in pairwise(nodes)]
    return wired(2, 0, switches, links, gpus_per_server=1)


FABRICS = {
    "one GPU": (lambda: wired(1, 0, 0, [], gpus_per_server=1), "1 server"),
    "one server": (lambda: simflow.build_fabric(8), "8 x 400Gbps = 3.2Tbps"),
    "rails": (lambda: simflow.build_fabric(2048, family="rail-only"), "16 spines in 8 separate"),
    "pods": (lambda: simflow.build_fabric(10240), "2 pods, each with 4,096 GPUs"),
    "sites": (lambda: simflow.build_fabric(512, sites=2), "To other sites: 32 x 400Gbps"),
    "damaged": (damaged, "other pods, together"),
    "chain": (lambda: chain(40), "34 switches above the third tier"),
    "any": (lambda: random_fabric(5, 4), "among them 6 cables"),
}


@pytest.mark.parametrize(("make", "words"), FABRICS.values(), ids=FABRICS)
def test_the_page_is_small_and_fits_a_phone(make, words, tab):  # noqa: F811
    write_html(simflow.summarize(replace(make(), path=MARKUP)), page := io.StringIO())
    assert len(page.getvalue()) < 100_000
    tab.set_viewport_size({"width": 360, "height": 700})
    tab.set_content(page.getvalue())
    assert words in tab.inner_text("figure")
    assert MARKUP in tab.inner_text("body")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize("name", ["pods", "damaged"])
def test_the_groups_add_up_to_the_fabric(name):
    summary = simflow.summarize(FABRICS[name][0]())
    (site,) = summary.outline
    blocks = [(1, site), *((pod.copies if pod.is_alike else 1, pod) for pod in site.pods)]
    layers = [(copies, layer) for copies, block in blocks for layer in block.layers]
    assert sum(copies * pod.gpus for copies, pod in blocks[1:]) == summary.gpus
    assert sum(copies * layer.switches for copies, layer in layers) == summary.switches
    assert sum(copies * layer.down.cables for copies, layer in layers) == summary.cables


def test_topo_draws_options_and_files_alike(cli, tmp_path):
    built = cli("topo --gpus 64 --pod-gpus 16 --sites 2 -o net --html built.html --json").json
    assert of_wiring(cli("topo --topo net --html read.html --json").json) == of_wiring(built)
    assert (built["pods"], built["site_latency_us"], built["bisection_gbps"]) == (4, 50, 1600)
    pages = [(tmp_path / name).read_text() for name in ("built.html", "read.html")]
    assert len({page.partition("<figure")[2].partition("<h2>Bill")[0] for page in pages}) == 1
    assert all("<h2>Bill of materials" in page for page in pages)
    assert "1.6Tbps each way, 12.5% of half" in cli("topo --topo net").out


@pytest.mark.parametrize("page", ["net", "missing/page.html"])
def test_nothing_is_written_if_the_page_cannot_be(page, cli, tmp_path):
    assert cli(f"topo --gpus 16 -o net --html {page}").code == 2
    assert list(tmp_path.iterdir()) == []
