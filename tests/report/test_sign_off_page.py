from itertools import combinations

import simflow
from tests.measure.acceptance.test_suspects import compared
from tests.report.test_html import html, show, tab, texts  # noqa: F401
from tests.sites import read_dump, small_site

HOSTILE = "<img/src=x>&amp;"


def test_the_page_leads_with_the_verdict_and_maps_each_pair(show, tmp_path):  # noqa: F811
    hosts = ["a", "b", "c", "d", "e", HOSTILE]
    rates = {pair: 30 if HOSTILE in pair else 80 for pair in combinations(hosts, 2)}
    result = compared(tmp_path, rates | {("a", "b"): 0}, hosts=[*hosts, "spare"])
    page = show(result, width=420)
    assert texts(page, "h1") == ["Not accepted: a scan of 7 hosts"]
    counts = dict(zip(texts(page, ".counts dt"), texts(page, ".counts dd"), strict=True))
    assert [counts[name] for name in ("Slow runs", "Crashes", "Untested hosts")] == ["5", "1", "1"]
    assert texts(page, ".suspects b") == [HOSTILE]
    cells = page.locator(".heat rect title").all_text_contents()
    assert len(cells) == 30
    assert {"a, b: failed", f"c, {HOSTILE}: 30 GB/s", "e, d: 80 GB/s"} <= set(cells)
    assert texts(page, "#coverage tbody tr:first-child td") == ["hosts", "6", "7", "spare"]
    assert texts(page, "img") == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
    assert len(html(result)) < 100_000


def test_the_fabrics_page_shows_rails_and_marks_findings(show, tmp_path):  # noqa: F811
    cables = [cable for cable in small_site().cables() if cable[0] != ("leaf02-1", 5)]
    page = show(simflow.summarize(read_dump(tmp_path, cables)))
    assert texts(page, ".leaf.net1 b") == [f"leaf0{group}-1" for group in range(1, 5)]
    assert texts(page, ".leaf.marked b") == ["leaf02-1"]
    assert texts(page, "#finding-1 td")[2:] == [
        "missing_uplink",
        "leaf02-1 has 3 of 4 uplinks: 1 of 2 to spine01.",
    ]
