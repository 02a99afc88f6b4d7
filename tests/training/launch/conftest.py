import pytest

from simflow.training.launch.reading import launch_request


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads a script's text from a folder that is not the working directory."""
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")

    def request(text, arguments=None, deepspeed=None, **given):
        (tmp_path / "train.sh").write_bytes(text if isinstance(text, bytes) else text.encode())
        return launch_request(tmp_path / "train.sh", arguments, deepspeed, given)

    return request
