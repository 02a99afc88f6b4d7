import subprocess
import sys

import pytest

from simflow_native import events, head_start, jit


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "package"
    folder.mkdir()
    (folder / "helper.py").write_text("one")
    monkeypatch.setattr(jit, "_PACKAGE", folder)
    monkeypatch.setattr(jit.numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    return folder


def test_a_change_to_any_source_file_moves_the_cache(package):
    before = jit._cache_folder.__wrapped__()
    (package / "helper.py").write_text("two")
    after = jit._cache_folder.__wrapped__()
    assert before != after
    assert before.parent == after.parent == package / "__pycache__"


def test_the_users_cache_serves_where_the_install_cannot_be_written(package, tmp_path):
    (package / "__pycache__").write_text("a file in the way stops even root")
    assert jit._cache_folder.__wrapped__().parent == tmp_path / "user" / "simflow"


@pytest.fixture
def second_process(tmp_path, monkeypatch):
    """Adds a mark to the file that is returned, in place of compiling."""
    program = "import os; open(os.environ['NUMBA_CACHE_DIR'] + '/marks', 'a').write('x')"
    monkeypatch.setattr(head_start, "_PROGRAM", program)
    monkeypatch.setattr(head_start, "_usable_cores", lambda: 2)
    (tmp_path / "kernels").mkdir()
    (tmp_path / "marks").touch()
    return tmp_path / "marks"


def test_only_one_process_is_started_for_a_cache_folder(second_process, tmp_path):
    for start in (head_start.HeadStart(), head_start.HeadStart()):
        start.begin(tmp_path / "kernels")
        start.wait()
    assert second_process.read_text() == "x"


@pytest.mark.parametrize(("cores", "python"), [(1, sys.executable), (2, "no/such/python")])
def test_a_head_start_may_not_be_possible(second_process, tmp_path, monkeypatch, cores, python):
    monkeypatch.setattr(head_start, "_usable_cores", lambda: cores)
    monkeypatch.setattr(sys, "executable", python)
    start = head_start.HeadStart()
    start.begin(tmp_path / "kernels")
    start.wait()
    assert not second_process.read_text()


def test_the_head_start_compiles_the_loop_that_simulations_use():
    events.compile_loop()
    if jit.numba.config.DISABLE_JIT:
        return
    program = (
        "import simflow; from simflow_native import events; events.compile_loop();"
        "simflow.bench('allreduce', simflow.build_fabric(16), sizes=[1 << 20]);"
        "assert len(events.advance.signatures) == 1"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
