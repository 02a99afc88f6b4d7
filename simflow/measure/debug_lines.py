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
# Three cells in a row, or a heading: more than a launcher's prefix.
_TABLE_TEXT = re.compile(r"\s(?:(?<=\d\s)\s*+[\d.]++\s++\w|device\s|busbw\s|nGpus\s)")
_SETTING = re.compile(r"\b(NCCL_\w++) set by environment to (.*)")


class DebugLine(NamedTuple):
    info: InfoLine
    pid: int | None
    before: str
    """The part of the table that the message interrupts."""
    after: str
    """The part of the table that interrupts the message."""


def split_debug_line(line: str, known_hosts: Container[str]) -> DebugLine | None:
    level = _LEVEL.search(line)
    if level is None:
        return None
    message, after = line[level.end() :], ""
    if "  " in message and (glued := _GLUED_COMMENT.search(message) or ROW_START.search(message)):
        message, after = message[: glued.start()], message[glued.start() :]
    process = _PROCESS.search(line, 0, level.start())
    head = line[: (process or level).start()]
    host = head[len(head.rstrip(_HOST_CHARACTERS)) :][-_LONGEST_HOST:] if process else ""
    before = ""
    if _TABLE_TEXT.search(head):
        host = _without_cell(host, known_hosts)
        before = head.removesuffix(host)
    info = InfoLine(host, message.strip(), level[1] == "WARN")
    return DebugLine(info, int(process[1]) if process else None, before, after)


def _without_cell(word: str, known_hosts: Container[str]) -> str:
    """The host's name in a word that may start with a cell, as `-1node7` does."""
    for cut in range(len(word)):
        if word[cut:] in known_hosts:
            return word[cut:]
    cell = _GLUED_CELL.match(word)
    return word[cell.end() :] if cell else word


def environment_setting(message: str) -> dict[str, str]:
    """The variable that a message reports as set, if it reports one."""
    match = _SETTING.search(message)
    return {match[1]: match[2].removesuffix(".")} if match else {}
