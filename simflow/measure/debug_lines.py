"""NCCL's own `NCCL INFO` and `NCCL WARN` lines, which may start in the middle of a row."""

import re
import string
from collections.abc import Container
from typing import NamedTuple

from simflow.measure.measurement import InfoLine
from simflow.measure.text_rows import NUMBER_PATTERN, REDUCTION_PATTERN, ROW_START, TYPE_PATTERN

_LEVEL = re.compile(r"NCCL (INFO|WARN)\b ?")
_PROCESS = re.compile(r":(\d{1,10}):\d{1,10} \[-?\d{1,4}\] ")
_HOST_CHARACTERS = string.ascii_letters + string.digits + "._-+/"
_LONGEST_HOST = 300
_GLUED_CELL = re.compile(rf"-1|N/A|{NUMBER_PATTERN}|{TYPE_PATTERN}|{REDUCTION_PATTERN}")
_GLUED_COMMENT = re.compile(r"#\s++(?:Rank|nThread|size|Out of bounds|Collective test)\s")
_SETTING = re.compile(r"\b(NCCL_\w++) set by environment to (.*)")


class DebugLine(NamedTuple):
    info: InfoLine
    pid: int | None
    before: str
    """A launcher's prefix, or the part of the table that the message interrupts."""
    after: str
    """The part of the table that interrupts the message."""


def split_debug_line(line: str, known_hosts: Container[str], row_is_open: bool) -> DebugLine | None:
    level = _LEVEL.search(line)
    if level is None:
        return None
    message, after = line[level.end() :], ""
    if "  " in message and (glued := _GLUED_COMMENT.search(message) or ROW_START.search(message)):
        message, after = message[: glued.start()], message[glued.start() :]
    before, host, pid = line[: level.start()], "", None
    if process := _PROCESS.search(before):
        before, host = _split_host(before[: process.start()], known_hosts, row_is_open)
        pid = int(process[1])
    return DebugLine(InfoLine(host, message.strip(), level[1] == "WARN"), pid, before, after)


def _split_host(text: str, known_hosts: Container[str], row_is_open: bool) -> tuple[str, str]:
    """Part the host's name from a cell that it is glued to, as in `-1node7`."""
    before = text.rstrip(_HOST_CHARACTERS)
    word = text[len(before) :][:_LONGEST_HOST]
    if word in known_hosts or not before:
        return before, word
    if not (ROW_START.search(text) or (row_is_open and before[-1].isspace())):
        return before, word
    cut = next((cut for cut in range(1, len(word)) if word[cut:] in known_hosts), None)
    if cut is None:
        cell = _GLUED_CELL.match(word)
        cut = cell.end() if cell else 0
    return before + word[:cut], word[cut:]


def environment_setting(message: str) -> dict[str, str]:
    """The variable that a message reports as set, if it reports one."""
    match = _SETTING.search(message) if "set by environment" in message else None
    return {match[1]: match[2].removesuffix(".")} if match else {}
