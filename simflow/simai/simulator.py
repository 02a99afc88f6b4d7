"""The stand-in for SimAI_simulator. Of SimAI.conf, a flow model can use only a few keys."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simflow.analysis.traffic import check_exportable
from simflow.analysis.workload import run_result
from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.engine.simulate import Simulation, retimed, simulate
from simflow.errors import InputError, located, quoted
from simflow.files import read_text
from simflow.hardware.profiles import SIMAI_PROFILE
from simflow.names import folded
from simflow.results.collectives import RunResult
from simflow.simai.end_to_end import EndToEnd, end_to_end
from simflow.topology.fabric import Fabric
from simflow.topology.formats.simai_text import (
    Line,
    content_lines,
    is_number,
    parse_whole,
    resembles_topology_header,
    resembles_workload_header,
)
from simflow.units import format_time
from simflow.workload.simai.graph import CompiledWorkload, compile_workload
from simflow.workload.simai.layers import Workload

MAX_CONF_MIB = 1
MAX_PAYLOAD_BYTES = 1 << 30

_PAYLOAD_KEY = "PACKET_PAYLOAD_SIZE"
# A warning names only the first few keys of a subject, so those that matter most come first.
_KEYS_NAMED = 3
_TIMING_KEYS = {
    "congestion control": (
        "CC_MODE ENABLE_QCN KMIN_MAP KMAX_MAP PMAX_MAP RATE_AI RATE_HAI MIN_RATE RP_TIMER "
        "RATE_DECREASE_INTERVAL ALPHA_RESUME_INTERVAL EWMA_GAIN CLAMP_TARGET_RATE "
        "FAST_RECOVERY_TIMES DCTCP_RATE_AI FAST_REACT U_TARGET MI_THRESH INT_MULTI MULTI_RATE "
        "SAMPLE_FEEDBACK PINT_LOG_BASE PINT_PROB RATE_BOUND"
    ),
    "buffers and PFC": "BUFFER_SIZE USE_DYNAMIC_PFC_THRESHOLD PAUSE_TIME",
    "windows and ACKs": (
        "HAS_WIN VAR_WIN L2_ACK_INTERVAL GLOBAL_T L2_CHUNK_SIZE L2_BACK_TO_ZERO ACK_HIGH_PRIO"
    ),
}
_OUTPUT_KEYS = (
    "FCT_OUTPUT_FILE PFC_OUTPUT_FILE TRACE_OUTPUT_FILE SEND_OUTPUT_FILE QLEN_MON_FILE BW_MON_FILE "
    "RATE_MON_FILE CNP_MON_FILE"
)
# Switched off by zeros, as in the stock file.
_FAULT_KEYS = {
    "LINK_DOWN": "no link fails during a run. Remove the link from the topology instead",
    "ERROR_RATE_PER_LINK": "packet loss is not modelled, so a lossy network would be slower",
}
# These steer ns-3's traces and clock, or give way to the command line and the topology.
_IDLE_KEYS = (
    "FLOW_FILE TRACE_FILE TOPOLOGY_FILE DATA_RATE LINK_DELAY SIMULATOR_STOP_TIME ENABLE_TRACE "
    "MON_START MON_END QLEN_MON_START QLEN_MON_END QP_MON_INTERVAL QLEN_MON_INTERVAL "
    "BW_MON_INTERVAL"
)
_KNOWN_KEYS = {
    folded(key): key
    for keys in (_PAYLOAD_KEY, *_TIMING_KEYS.values(), _OUTPUT_KEYS, *_FAULT_KEYS, _IDLE_KEYS)
    for key in keys.split()
}
_SEPARATOR = re.compile(r"[\s=:\"]+")
_KEY_FORM = re.compile(r"[A-Za-z]\w{1,63}", re.ASCII)
RESULT_FILE = "ncclFlowModel_EndToEnd.csv"
_STOCK_CONF = "SimAI.conf"
_NOTABLE = 1.05


@dataclass(frozen=True)
class Conf:
    payload_bytes: int | None
    """The data in one packet, or None if the file does not set it."""
    warnings: tuple[str, ...]


class _Entry(NamedTuple):
    key: str
    values: list[str]
    line: int


def read_conf(path: Path) -> Conf:
    """The payload size in a SimAI.conf, and warnings about the keys that have no effect.

    Raises InputError for a bad payload size or another kind of file, never for an unknown key.
    """
    with located(path):
        lines = list(content_lines(read_text(path, MAX_CONF_MIB)))
        entries = _parse_entries(lines)
        if not any(folded(entry.key) in _KNOWN_KEYS for entry in entries):
            _refuse_other_files(lines, len(entries))
        payloads = [_parse_payload(entry) for entry in entries if entry.key == _PAYLOAD_KEY]
    # As in SimAI, the last value of a repeated key counts.
    by_key = {entry.key: entry for entry in entries}
    warnings = [_ignored_keys_warning(list(by_key))]
    warnings += [_fault_warning(by_key[key]) for key in _FAULT_KEYS if key in by_key]
    if not payloads:
        warnings.append(_misspelt_payload_warning(lines))
    elif len(set(payloads)) > 1:
        warnings.append(f"The conf sets {_PAYLOAD_KEY} again. The last, {payloads[-1]}, is used.")
    return Conf(payloads[-1] if payloads else None, tuple(filter(None, warnings)))


def _parse_entries(lines: list[Line]) -> list[_Entry]:
    """Keys with their values. SimAI reads words, so keys may share a line and values may wrap."""
    entries: list[_Entry] = []
    for line in lines:
        words = [word for word in _SEPARATOR.split(line.text) if word]
        if not words:
            continue
        if folded(words[0]) not in _KNOWN_KEYS:
            if _starts_with_unknown_key(line, words):
                entries.append(_Entry(words.pop(0), [], line.number))
            elif not (entries and _continues_values(words)):
                continue
        for word in words:
            if key := _KNOWN_KEYS.get(folded(word)):
                entries.append(_Entry(key, [], line.number))
            else:
                entries[-1].values.append(word)
    return entries


def _starts_with_unknown_key(line: Line, words: list[str]) -> bool:
    """False for a title or other prose."""
    if len(words) < 2 or not _KEY_FORM.fullmatch(words[0]):
        return False
    if words[0].isupper():
        return "_" in words[0] or len(words) == 2 or is_number(words[1])
    return len(line.fields) == 2 and is_number(line.fields[1])


def _continues_values(words: list[str]) -> bool:
    """False for a heading such as `2. Buffers`."""
    return is_number(words[0]) and all(
        is_number(word) or folded(word) in _KNOWN_KEYS for word in words[1:2]
    )


def _refuse_other_files(lines: list[Line], entries: int) -> None:
    head = lines[:20]
    if any(map(resembles_workload_header, head)):
        found = "a SimAI workload, not a SimAI.conf"
    elif any(len(line.fields) == 6 and resembles_topology_header(line) for line in head):
        found = "a SimAI topology, not a SimAI.conf"
    elif 2 * entries < len(lines):
        found = "not a SimAI.conf"
    else:
        return
    raise InputError(
        f"this is {found}", f"Give -c a file of lines like {_PAYLOAD_KEY} 9000, or leave -c out"
    )


def _parse_payload(entry: _Entry) -> int:
    with located(None, entry.line):
        if len(entry.values) != 1:
            given = f"is {quoted(' '.join(entry.values))}" if entry.values else "has no value"
            raise InputError(
                f"{_PAYLOAD_KEY} {given}", f"Give it one number of bytes, like {_PAYLOAD_KEY} 9000"
            )
        return parse_whole(entry.values[0], _PAYLOAD_KEY, 1, MAX_PAYLOAD_BYTES)


def _ignored_keys_warning(keys: list[str]) -> str:
    def among(listed: str) -> list[str]:
        return [key for key in listed.split() if key in keys]

    subjects = [
        f"{subject} ({_first_few(found)})"
        for subject, listed in _TIMING_KEYS.items()
        if (found := among(listed))
    ]
    sentences = []
    if subjects:
        sentences.append(f"A flow model cannot honour the conf's keys for {'; '.join(subjects)}.")
    if outputs := among(_OUTPUT_KEYS):
        sentences.append(f"The conf's output files ({_first_few(outputs)}) are not written.")
    if unknown := [key for key in keys if folded(key) not in _KNOWN_KEYS]:
        sentences.append(f"The conf's unknown keys ({_first_few(unknown)}) are ignored.")
    return " ".join(sentences)


def _first_few(keys: Sequence[str]) -> str:
    if len(keys) <= _KEYS_NAMED + 1:
        return ", ".join(keys)
    return f"{', '.join(keys[:_KEYS_NAMED])} and {len(keys) - _KEYS_NAMED:,} more"


def _fault_warning(entry: _Entry) -> str:
    if all(is_number(value) and float(value) == 0 for value in entry.values):
        return ""
    given = quoted(" ".join(entry.values))
    return f"The conf's {entry.key} {given} is ignored: {_FAULT_KEYS[entry.key]}."


def _misspelt_payload_warning(lines: list[Line]) -> str:
    """For a file that seems to set the payload size, on a line that was not understood."""
    by_start = {folded(line.text)[: len(_PAYLOAD_KEY) + 4]: line for line in lines[:1000]}
    nearest = difflib.get_close_matches(folded(_PAYLOAD_KEY), by_start, n=1, cutoff=0.7)
    if not nearest:
        return ""
    line = by_start[nearest[0]]
    return (
        f"Line {line.number} of the conf, {quoted(line.text)}, does not set the payload size. "
        f"Write it like {_PAYLOAD_KEY} 9000."
    )


class Answer(NamedTuple):
    result: RunResult
    table: EndToEnd


def run_simulator(
    workload: Workload,
    fabric: Fabric,
    variables: Mapping[str, str],
    conf_file: Path | None = None,
    record_traffic: bool = False,
    on_progress: OnProgress = ignore_progress,
) -> Answer:
    """The result has each collective's slowest group, and the table has rank 0's times."""
    from_conf, warnings = _conf_values(conf_file)
    settings = Settings(profile=SIMAI_PROFILE, simai={**variables, **from_conf})
    cluster = Cluster(fabric, settings, on_progress)
    compiled = compile_workload(workload, cluster)
    if record_traffic:
        check_exportable(compiled.graph, cluster)
    simulation = simulate(compiled.graph, cluster)
    result = run_result(compiled, simulation, record_traffic)
    table = _rank_0_table(compiled, simulation)
    if result.total_us > _NOTABLE * table.total_us:
        warnings.append(
            f"{RESULT_FILE} has rank 0's times, as SimAI's does: {format_time(table.total_us)} in "
            f"all. Other GPUs are slower, and the whole job takes {format_time(result.total_us)}."
        )
    return Answer(result.model_copy(update={"warnings": [*result.warnings, *warnings]}), table)


def _conf_values(path: Path | None) -> tuple[dict[str, str], list[str]]:
    if path is None:
        return {}, []
    # Commands copied from SimAI's documents name the file in its own source tree.
    if path.name == _STOCK_CONF and not path.exists():
        return {}, [f"There is no {path}, so the values of the stock {_STOCK_CONF} were used."]
    conf = read_conf(path)
    values = {"PACKET_PAYLOAD_SIZE": str(conf.payload_bytes)} if conf.payload_bytes else {}
    return values, list(conf.warnings)


def _rank_0_table(compiled: CompiledWorkload, simulation: Simulation) -> EndToEnd:
    graph = compiled.graph
    shares = [
        (each.lead_us[0] + each.timing.first_gpu_us) / (each.lead_us[0] + each.alone_us[0])
        if each
        else 1
        for each in simulation.transfers
    ]
    share = np.where(graph.tasks.part == 0, graph.per_task(shares, 1.0), 1.0)
    timeline = retimed(graph, simulation.timeline.time_us * share)
    return end_to_end(
        compiled, timeline, graph.wait_us(timeline) + timeline.time_us + graph.tasks.tail_us
    )
