import re

import pytest

import simflow
from tests.conftest import ROOT

STUDIES = (ROOT / "docs/studies.md").read_text().split("\n## ")[1:]


def test_the_api_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "measurements").symlink_to(ROOT / "measurements")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    exec("\n".join(blocks), {})
    assert "NIC link" in capsys.readouterr().out


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs/api.md").read_text()
    for name in simflow.__all__:
        assert getattr(simflow, name).__name__ == name
        assert f"`{name}" in page


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize("study", STUDIES, ids=lambda text: text.partition("\n")[0])
def test_a_worked_study_gives_the_figures_on_its_page(study, tmp_path):
    cases = simflow.sweep(ROOT / re.search(r"simflow sweep (\S+)", study)[1], tmp_path).to_frame()
    assert set(cases.status) == {"ok"}
    shown = set(re.findall(r"\| (\d+\.\d+) ", study))
    for figure in cases.filter(["step_time_s", "busbw_gbs"]).sum(axis=1):
        assert shown & {f"{figure:.1f}", f"{figure:.2f}"}
