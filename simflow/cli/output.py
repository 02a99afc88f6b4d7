"""Results to stdout and files; notes and progress to stderr."""

import codecs
import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from simflow.files import atomic_write
from simflow.report.table import WIDTH, printable, wrapped, write_csv

if TYPE_CHECKING:
    import pandas as pd
    from pydantic import BaseModel
    from rich.progress import Progress

    from simflow import BenchResult, ReplayResult, RunResult, Settings, TrainResult
    from simflow.results.base import Result

Writer = Callable[[TextIO], None]

_QUIET_START_S = 1.5
_LOG_INTERVAL_S = 10.0


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def escape_unshowable_text() -> None:
    """Users' names may hold characters that the terminal's encoding lacks. stderr does this too."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def discard_stdout() -> None:
    """After a failed write, so that Python does not try it again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show(result: "BaseModel", warnings: Sequence[str], lines: Iterable[str] | None) -> None:
    """Print `lines`, or the result as JSON if there are none, and then the warnings."""
    print(_json(result) if lines is None else "\n".join(map(_fitted, lines)), flush=True)
    for warning in warnings:
        say(f"note: {warning}")


def _json(result: "BaseModel") -> str:
    """JSON is UTF-8. Any other stream gets JSON's own escapes, which are not Python's."""
    text = result.model_dump_json(indent=2)
    if text.isascii() or codecs.lookup(sys.stdout.encoding or "utf-8").name == "utf-8":
        return text
    return json.dumps(json.loads(text), indent=2)


def _fitted(line: str) -> str:
    """A long sentence goes on at its own indent, or as another comment."""
    if len(line) <= WIDTH:
        return line
    lead = line[: len(line) - len(line.lstrip("# "))]
    return "\n".join(lead + each for each in wrapped(line[len(lead) :], width=WIDTH - len(lead)))


def network_lines(
    result: "BenchResult | RunResult | TrainResult", settings: "Settings"
) -> list[str]:
    """The hottest links are printed only where faults or a placement make them the question."""
    from simflow.report.congestion_text import congestion_text
    from simflow.report.text import hot_links_text, seeds_text

    are_asked = settings.has_faults or "placement" in settings.model_fields_set
    hot_links = hot_links_text(result.hot_links if are_asked else [])
    return hot_links + congestion_text(result) + seeds_text(result.seeds)


def write_files(writers: Mapping[Path | None, Writer]) -> None:
    """Write those that have a path: all of them, or none."""
    with ExitStack() as stack:
        for path, write in writers.items():
            if path is not None:
                file = stack.enter_context(atomic_write(path))
                write(file)
                file.flush()  # A full disk must show before any file takes its place.


def csv_of(make_table: Callable[[], "pd.DataFrame"]) -> Writer:
    return lambda file: write_csv(make_table(), file)


def lines_of(lines: Iterable[str]) -> Writer:
    return lambda file: file.writelines(f"{line}\n" for line in lines)


def trace_of(result: "RunResult | TrainResult | ReplayResult") -> Writer:
    def write(file: TextIO) -> None:
        from simflow.report.trace_file import write_trace

        assert result.activity is not None
        write_trace(result.activity, file)

    return write


def html_of(result: "Result") -> Writer:
    def write(file: TextIO) -> None:
        from simflow.report.html.page import write_html

        write_html(result, file)

    return write


@contextmanager
def progress() -> Iterator[Callable[[str, float], None]]:
    """Report long work: with a bar on a terminal, and elsewhere with a line now and then."""
    on_terminal, bar = sys.stderr.isatty(), None
    due = time.monotonic() + (_QUIET_START_S if on_terminal else _LOG_INTERVAL_S)

    def report(activity: str, fraction: float) -> None:
        nonlocal bar, due
        if time.monotonic() < due:
            return
        if on_terminal:
            bar = bar or _started_bar()
            bar.update(bar.task_ids[0], description=activity, completed=min(fraction, 0.999))
        elif fraction < 1:
            say(f"{activity}: {fraction:.0%}")
            due = time.monotonic() + _LOG_INTERVAL_S

    try:
        yield report
    finally:
        if bar:
            bar.stop()


def _started_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True)
    bar.add_task("", total=1)
    bar.start()
    return bar
