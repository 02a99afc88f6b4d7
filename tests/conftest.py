import gc
import json
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from simflow.cli.main import main

ROOT = Path(__file__).resolve().parents[1]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command line in an empty folder. `{root}` stands for the checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gc, "freeze", lambda: None)

    def run(line):
        arguments = [word.replace("{root}", str(ROOT)) for word in line.split()]
        monkeypatch.setattr(sys, "argv", ["simflow", *arguments])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Outcome(stopped.value.code, *capsys.readouterr())

    return run
