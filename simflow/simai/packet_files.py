"""SimAI's flow file and PFC file: where they go, and their lines."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from simflow.engine.simulate import Simulation
from simflow.errors import InputError, quoted
from simflow.files import check_outputs
from simflow.hardware.congestion import WRITTEN_KEYS
from simflow.names import Algorithm
from simflow.routing.routes import earlier_flows
from simflow.topology.formats.conf import Conf
from simflow_native.jit import Floats, Longs

FLOW_KEY, PFC_KEY = WRITTEN_KEYS
_USUAL_NAMES = {FLOW_KEY: "fct.txt", PFC_KEY: "pfc.txt"}
_FIRST_LINES = {
    FLOW_KEY: re.compile(rb"([0-9a-f]{8} ){2}\d+( \d+){5}\r?\n"),
    PFC_KEY: re.compile(rb"\d+ \d+ [012] \d+ [01]\r?\n"),
}
_FIRST_ADDRESS, _FIRST_PORT, _DESTINATION_PORT = 0x0B000001, 10000, 100
_LINES_AT_ONCE = 1 << 16


def chosen_paths(
    conf: Conf | None, folder: Path, taken: Sequence[Path | None]
) -> tuple[dict[str, Path], list[str]]:
    """By key, and notes on those that the conf names. `taken` are the command's other files.

    A conf may come from anyone, so it can replace only an earlier file of the same kind.
    """
    paths, notes = dict[str, Path](), list[str]()
    for key, usual in _USUAL_NAMES.items():
        text, others = conf.values.get(key, "") if conf else "", [*taken, *paths.values()]
        if text == os.devnull:
            continue
        path, why = Path(text), ""
        if not text or (why := _obstacle(key, path, others)):
            path = folder / (usual if path.name in ("", "..") else path.name)
            if folder.is_dir() and (obstacle := _obstacle(key, path, others)):
                place = (conf.path, conf.lines.get(key)) if conf and text else ()
                fix = f"Give {key} another name in the conf, or give -o another folder"
                raise InputError(f"{key} cannot go to {path}: {obstacle}", fix, *place)
            if path in others:  # In a folder that is yet to be made.
                raise InputError(f"{key} is also another output, {path}", "Give it another name")
        if text:
            instead = f", and not to {quoted(text)}: {why}" if why else ""
            notes.append(f"{key} went to {path}{instead}.")
        paths[key] = path
    return paths, notes


def _obstacle(key: str, path: Path, taken: Sequence[Path | None]) -> str:
    try:
        check_outputs([path], taken)
        if path.exists() and not (path.is_file() and _is_earlier_output(key, path)):
            return "a file of another kind is there"
    except InputError as error:
        return error.cause.replace("an input", "another file")
    except OSError as error:
        return str(error.strerror).lower()
    needed = [path.resolve().parent, *[path] * path.exists()]
    return "" if all(os.access(each, os.W_OK) for each in needed) else "it cannot be written"


def _is_earlier_output(key: str, path: Path) -> bool:
    with path.open("rb") as file:
        first = file.readline(256)
    return not first or bool(_FIRST_LINES[key].fullmatch(first))


def file_lines(key: str, simulation: Simulation) -> Iterator[str]:
    return (_flow_lines if key == FLOW_KEY else _pfc_lines)(simulation)


def omissions(simulation: Simulation) -> Iterator[str]:
    """Notes on what the two files leave out."""
    if any(each and each.schedule.algorithm == Algorithm.NVLS for each in simulation.transfers):
        yield "NVLS does not go as packets, so the flow file leaves out its flows."
    # Every pause has its resume by the end of a run.
    if (run := simulation.packets) and len(run.frames) < (frames := 2 * run.ports.pauses.sum()):
        yield f"The PFC file is cut: it has the first {len(run.frames):,} of {frames:,} frames."


def _flow_lines(simulation: Simulation) -> Iterator[str]:
    """In the order in which the flows ended."""
    if not (run := simulation.packets) or not (log := run.flows):
        return
    source, destination = run.hops.source[log.hop], run.hops.destination[log.hop]
    start_ns, end_ns, earlier = _ns(log.start_us), _ns(log.end_us), np.empty_like(source)
    by_start = np.argsort(start_ns, kind="stable")
    earlier[by_start] = earlier_flows(source[by_start], destination[by_start])
    columns = (
        _FIRST_ADDRESS + (source << 8),
        _FIRST_ADDRESS + (destination << 8),
        (_FIRST_PORT + earlier) % (1 << 16),
        log.size_bytes,
        start_ns,
        end_ns - start_ns,
        _ns(log.ideal_us),
    )
    table = np.column_stack(columns)[np.argsort(end_ns, kind="stable")]
    yield from _formatted(f"%08x %08x %d {_DESTINATION_PORT} %d %d %d %d", table)


def _pfc_lines(simulation: Simulation) -> Iterator[str]:
    if not (run := simulation.packets):
        return
    fabric, link = simulation.cluster.fabric, run.ports.link[run.frames["port"]]
    node = fabric.cables.ends.ravel()  # By link: the one that sends on it, and is paused.
    interface = 1 + earlier_flows(node, node)
    columns = node[link], node[link] >= fabric.gpus, interface[link], run.frames["is_pause"]
    yield from _formatted("%d %d %d %d %d", np.column_stack([run.frames["time"], *columns]))


def _ns(time_us: Floats) -> Longs:
    return np.rint(1000 * time_us).astype(np.int64)


def _formatted(form: str, table: Longs) -> Iterator[str]:
    for first in range(0, len(table), _LINES_AT_ONCE):
        yield from (form % tuple(row) for row in table[first : first + _LINES_AT_ONCE].tolist())
