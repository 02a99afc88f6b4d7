"""Reruns the commands in the manual's `console` blocks, and rewrites the output that they show.

    python docs/refresh.py

A line that starts with `$ ` is a Bash command, and lines that start with `> ` continue it. What
follows is its stdout, where a line `...` stands for any number of lines. The commands of a page run
in order, in one temporary folder that has a copy of the repository's example files.

Each excerpt is rewritten from the new line most like its first to the one most like its last, so
read the diff afterwards, and the sentences that quote figures.
"""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from difflib import SequenceMatcher
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SKIP = "...\n"

_BLOCK = re.compile(r"(?<=```console\n).*?(?=^```)", re.DOTALL | re.MULTILINE)
_COMMAND = re.compile(r"^(\$ .*\n(?:> .*\n)*)((?:(?!\$ ).*\n)*)", re.MULTILINE)
_SIMFLOW = f'simflow() {{ {shlex.quote(sys.executable)} -m simflow "$@"; }}\n'


def pages_with_commands() -> list[Path]:
    return [page for page in sorted(ROOT.glob("docs/*.md")) if _BLOCK.search(page.read_text())]


def refreshed(page: str) -> str:
    """The page's text with today's output. It is unchanged only if all that it shows is right."""
    with tempfile.TemporaryDirectory() as folder:
        for examples in ("measurements", "topologies", "workloads"):
            shutil.copytree(ROOT / examples, Path(folder, examples))

        def rerun(found: re.Match[str]) -> str:
            command, shown = found.groups()
            return command + excerpts_like(shown, _output_of(command, folder))

        return _BLOCK.sub(lambda block: _COMMAND.sub(rerun, block[0]), page)


def _output_of(command: str, folder: str) -> str:
    script = _SIMFLOW + re.sub(r"(?m)^[$>] ", "", command)
    done = subprocess.run(
        ["bash", "-c", script], cwd=folder, capture_output=True, text=True, timeout=150
    )
    if done.returncode:
        raise RuntimeError(f"{command}exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def excerpts_like(shown: str, output: str) -> str:
    """The parts of `output` that correspond to those of `shown`, with the same `...` between."""
    lines = [line.rstrip() + "\n" for line in output.splitlines()]
    old_excerpts = re.split(f"(?m)^{re.escape(SKIP)}", shown)
    excerpts, end = [], 0
    for index, excerpt in enumerate(old_excerpts):
        old = excerpt.splitlines()
        if not old and len(old_excerpts) > 1:
            excerpts.append("")
            continue
        start = _most_like(old[0], lines, end) if index else 0
        is_last = index == len(old_excerpts) - 1
        end = len(lines) if is_last else _most_like(old[-1], lines, start) + 1
        excerpts.append("".join(lines[start:end]))
    return SKIP.join(excerpts)


def _most_like(wanted: str, lines: list[str], start: int) -> int:
    def likeness(index: int) -> float:
        return SequenceMatcher(None, wanted.split(), lines[index].split()).ratio()

    return max(range(start, len(lines)), key=likeness, default=start)


if __name__ == "__main__":
    for path in pages_with_commands():
        path.write_text(refreshed(path.read_text()))
