import doctest
import inspect
import re
from collections import Counter

import pytest

import simflow
from docs.refresh import excerpts_like, pages_with_commands, refreshed
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SOURCE_FOLDERS = "simflow|native|benchmarks|tests|docs|measurements|topologies|workloads"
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


FUNCTIONS = [name for name in simflow.__all__ if name.islower()]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_explains_its_parameters_and_its_example_runs(
    name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "measurements").symlink_to(ROOT / "measurements")
    function = getattr(simflow, name)
    text = inspect.getdoc(function)
    assert [each for each in inspect.signature(function).parameters if each not in text] == []
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > failed == 0


def test_no_two_classes_share_a_name():
    files = [*ROOT.glob("simflow/**/*.py"), *ROOT.glob("native/**/*.py")]
    names = Counter(re.findall(r"(?m)^class ([A-Z]\w*)", "\n".join(f.read_text() for f in files)))
    assert [name for name, count in names.items() if count > 1] == []


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_their_anchors_exist(page):
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose_of(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_paths_that_a_page_names_exist(page):
    paths = re.findall(rf"(?<![\w/.-])(?:{SOURCE_FOLDERS})/[\w/.-]*[\w/]", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    index = PAGES[0].read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in index] == []


@pytest.mark.parametrize("page", pages_with_commands(), ids=lambda page: page.name)
def test_commands_print_what_their_page_shows(page):
    text = page.read_text()
    assert refreshed(text) == text, "Run `python docs/refresh.py`, and check the prose."


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("", "title\ntime 2 s\nrate 5 GB/s\nend\n"),
        ("...\n", "...\n"),
        ("title\n...\nend\n", "title\n...\nend\n"),
        ("...\ntime 1 s\nrate 9 GB/s\n...\n", "...\ntime 2 s\nrate 5 GB/s\n...\n"),
        ("title\nrate 5 GB/s\n...\n", "title\ntime 2 s\nrate 5 GB/s\n...\n"),
        ("...\nrate 5 GB/s\n", "...\nrate 5 GB/s\nend\n"),
    ],
)
def test_a_refresh_corrects_the_output_and_keeps_its_gaps(shown, expected):
    assert excerpts_like(shown, "title\ntime 2 s\nrate 5 GB/s\nend\n") == expected


def test_a_refresh_stops_at_a_command_that_fails():
    with pytest.raises(RuntimeError, match="exited with 2"):
        refreshed("```console\n$ simflow bench --no-such-option\n```\n")


def test_the_worked_example_of_the_model_ends_at_the_simulated_figures():
    ring = simflow.Settings(algo="ring", proto="simple")
    (row,) = simflow.bench("allreduce", simflow.build_fabric(8), ["64M"], ring).rows
    page = (ROOT / "docs/model.md").read_text()
    assert f"| {row.time_us:.2f} µs |" in page
    assert f"| {row.busbw_gbs:.2f} GB/s |" in page


@pytest.mark.parametrize("study", STUDIES, ids=lambda text: text.partition("\n")[0])
def test_a_worked_study_gives_the_figures_on_its_page(study, tmp_path):
    cases = simflow.sweep(ROOT / re.search(r"simflow sweep (\S+)", study)[1], tmp_path).to_frame()
    assert set(cases.status) == {"ok"}
    shown = set(re.findall(r"\| (\d+\.\d+) ", study))
    for figure in cases.filter(["step_time_s", "busbw_gbs"]).sum(axis=1):
        assert shown & {f"{figure:.1f}", f"{figure:.2f}"}
