"""Reads SimAI.conf into its keys and their words. `hardware.congestion` says what they mean."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.hardware.congestion import KNOWN_KEYS
from simflow.names import folded
from simflow.topology.formats.simai_text import (
    Line,
    content_lines,
    is_number,
    parse_whole,
    resembles_topology_header,
    resembles_workload_header,
)

MAX_CONF_MIB = 1
MAX_PAYLOAD_BYTES = 1 << 30
PAYLOAD_KEY = "PACKET_PAYLOAD_SIZE"

_SEPARATOR = re.compile(r"[\s=:\"]+")
_KEY_FORM = re.compile(r"[A-Za-z]\w{1,63}", re.ASCII)


@dataclass(frozen=True)
class Conf:
    values: Mapping[str, str]
    """By key. A key that is known is spelt as SimAI does."""
    warnings: tuple[str, ...] = ()
    path: str = field(default="", repr=False, compare=False)
    lines: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)


class _Entry(NamedTuple):
    key: str
    values: list[str]
    line: int


def read_conf(path: StrPath) -> Conf:
    """Raises InputError for a bad payload size or another kind of file, never for an unknown key.

    Only the packet engine needs the other values, so it checks those.
    """
    with located(path):
        lines = list(content_lines(read_text(path, MAX_CONF_MIB)))
        entries = _parse_entries(lines)
        if not any(folded(entry.key) in KNOWN_KEYS for entry in entries):
            _refuse_other_files(lines, len(entries))
        payloads = [_parse_payload(entry) for entry in entries if entry.key == PAYLOAD_KEY]
    # As in SimAI, the last value of a repeated key counts.
    values, warning = {entry.key: " ".join(entry.values) for entry in entries}, ""
    if not payloads:
        warning = _misspelt_payload_warning(lines)
    else:
        values[PAYLOAD_KEY] = str(payloads[-1])
        if len(set(payloads)) > 1:
            warning = f"The conf sets {PAYLOAD_KEY} again. The last, {payloads[-1]}, is used."
    numbers = {entry.key: entry.line for entry in entries}
    return Conf(values, (warning,) if warning else (), str(path), numbers)


def _parse_entries(lines: list[Line]) -> list[_Entry]:
    """Keys with their values. SimAI reads words, so keys may share a line and values may wrap."""
    entries: list[_Entry] = []
    for line in lines:
        words = [word for word in _SEPARATOR.split(line.text) if word]
        if not words:
            continue
        if folded(words[0]) not in KNOWN_KEYS:
            if _starts_with_unknown_key(line, words):
                entries.append(_Entry(words.pop(0), [], line.number))
            elif not (entries and _continues_values(entries[-1], words)):
                continue
        for word in words:
            if key := KNOWN_KEYS.get(folded(word)):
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


def _continues_values(entry: _Entry, words: list[str]) -> bool:
    """False for a heading such as `2. Buffers`."""
    if not entry.values and len(words) == 1:  # Such as a rate or a path, below its key.
        return True
    return is_number(words[0]) and all(
        is_number(word) or folded(word) in KNOWN_KEYS for word in words[1:2]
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
    raise InputError(f"this is {found}", f"Give a file of lines like {PAYLOAD_KEY} 9000, or none")


def _parse_payload(entry: _Entry) -> int:
    with located(None, entry.line):
        if len(entry.values) != 1:
            given = f"is {quoted(' '.join(entry.values))}" if entry.values else "has no value"
            raise InputError(
                f"{PAYLOAD_KEY} {given}", f"Give it one number of bytes, like {PAYLOAD_KEY} 9000"
            )
        return parse_whole(entry.values[0], PAYLOAD_KEY, 1, MAX_PAYLOAD_BYTES)


def _misspelt_payload_warning(lines: list[Line]) -> str:
    """For a file that seems to set the payload size, on a line that was not understood."""
    by_start = {folded(line.text)[: len(PAYLOAD_KEY) + 4]: line for line in lines[:1000]}
    nearest = difflib.get_close_matches(folded(PAYLOAD_KEY), by_start, n=1, cutoff=0.7)
    if not nearest:
        return ""
    line = by_start[nearest[0]]
    return (
        f"Line {line.number} of the conf, {quoted(line.text)}, does not set the payload size. "
        f"Write it like {PAYLOAD_KEY} 9000."
    )
