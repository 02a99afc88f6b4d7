"""Names that the terminal's encoding cannot show."""

import io
import json
import sys

import pytest

NAME = "专家é😀"


@pytest.fixture(params=["ascii", "latin-1"])
def printed(request, cli, monkeypatch):
    def run(line):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), request.param))
            assert cli(line).code == 0
        return out.buffer.getvalue().decode(request.param)

    return run


def test_text_escapes_them_and_json_keeps_them(printed, tmp_path):
    assert "\\u4e13\\u5bb6" in printed(f"workload allreduce --dp 16 --size 1M -o {NAME}.txt")
    jobs = f"products: [{{name: {NAME}, workload: {NAME}.txt}}]"
    (tmp_path / "jobs.yaml").write_text(jobs, encoding="utf-8")
    assert "\\u4e13\\u5bb6" in printed("share jobs.yaml --gpus 16")
    assert json.loads(printed("share jobs.yaml --gpus 16 --json"))["jobs"][0]["name"] == NAME
