from pathlib import Path

from tests.report.test_html import MARKUP, tab  # noqa: F401
from tests.study.sweeps import TINY, swept


def test_the_table_sorts_and_filters_and_markup_stays_text(tab, tmp_path):  # noqa: F811
    matrix = f"spec: {{{TINY}, gpus: 8, id: [plain, '{MARKUP}'], tp: [1, 3, 2]}}"
    result, rows = swept(tmp_path, matrix, html=True)
    tab.goto(Path(result.html).as_uri())

    def cases():
        return tab.locator("#cases tbody td:first-child").all_inner_texts()

    assert cases() == [row["case"] for row in rows]
    assert MARKUP in tab.locator("#cases tbody").text_content()
    assert tab.locator("img").count() == 0
    assert tab.locator(".scatterlayer .point").count() == result.ok == 4

    tab.get_by_role("button", name="peak_memory_gb").click()
    memory_gb = [float(rows[int(case) - 1]["peak_memory_gb"]) for case in cases()[:4]]
    assert memory_gb[0] < memory_gb[-1]
    assert memory_gb == sorted(memory_gb)

    tab.get_by_label("Filter").fill("status=invalid")
    assert sorted(cases()) == ["2", "5"]
