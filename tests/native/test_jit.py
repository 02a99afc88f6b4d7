import pytest

from simflow_native import jit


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
