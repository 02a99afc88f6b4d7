import re

import simflow
from tests.conftest import ROOT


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
