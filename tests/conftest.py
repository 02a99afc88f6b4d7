import gc
import json
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from simflow.cli.main import main

ROOT = Path(__file__).resolve().parents[1]

# A shell starts a background job with SIGINT ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
    """Runs a command line in an empty folder. `{root}` stands for the checkout, and SimAI's
    variables may come first, as in a shell."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    for name in [name for name in os.environ if name.startswith(("AS_", "SIMAI_"))]:
        monkeypatch.delenv(name)

    def run(line):
        arguments = [word.replace("{root}", str(ROOT)) for word in line.split()]
        with monkeypatch.context() as patch:
            while arguments and arguments[0].startswith("AS_"):
                patch.setenv(*arguments.pop(0).split("=", 1))
            patch.setattr(sys, "argv", ["simflow", *arguments])
            with pytest.raises(SystemExit) as stopped:
                main()
        return Outcome(stopped.value.code, *capsys.readouterr())

    return run
