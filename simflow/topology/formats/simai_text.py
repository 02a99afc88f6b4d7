"""What SimAI's two text formats share: lines, whole numbers, and telling data from other text."""

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

from simflow.errors import InputError, quoted

MAX_NOISE_LINES = 10_000
"""How many lines of titles or log output may stand before the data, and how many after it."""
# A topology's switch ids share one line, which can take 16 million characters.
_MAX_LINE_CHARACTERS = 1 << 25

_CONTENT = re.compile(r"^[^\S\n]*+(?!#|(?:```+|~~~+)\w*[^\S\n]*$)(\S.*)", re.MULTILINE)
_COMMENT = re.compile(r"\s#")
_FIELD = re.compile(r"\S+")
_NUMBER = re.compile(
    r"[+-]?(?:\d{1,30}(?:\.\d{0,400})?|\.\d{1,400})(?:[eE][+-]?\d{1,3})?", re.ASCII
)
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.000")
_ANY_SEPARATOR = re.compile(r"[\s,;|\"']+")
_SPEED = re.compile(r"[\d.]{0,40}[a-z]{0,2}(?:bps|b/s)", re.IGNORECASE)
_DELAY = re.compile(r"[\d.]{1,40}[munpµμ]?s", re.IGNORECASE)


class Line(NamedTuple):
    number: int
    fields: list[str]
    offset: int
    """Where it starts in the text."""

    @property
    def text(self) -> str:
        return " ".join(self.fields)

    @property
    def loose_fields(self) -> list[str]:
        """The first fields under any separator, for guessing what a damaged line was."""
        return _ANY_SEPARATOR.split(" ".join(self.fields[:20])[:1000].strip(",;|\"' "))[:20]


def content_lines(text: str, first_number: int = 1) -> Iterator[Line]:
    """The lines of `text`, less blank ones, `#` comments and Markdown code fences."""
    number, offset = first_number, 0
    for match in _CONTENT.finditer(text):
        number += text.count("\n", offset, match.start())
        offset = match.start()
        if match.end() - offset > _MAX_LINE_CHARACTERS:
            raise InputError("this line is too long for a SimAI file", line=number)
        yield Line(number, _COMMENT.split(match[1], maxsplit=1)[0].split(), offset)


def cut(text: str, line: Line, count: int) -> tuple[Line, Line]:
    """The first `count` fields of a line of `text`, and its other fields."""
    (first_other,) = islice(_FIELD.finditer(text, line.offset), count, count + 1)
    others = Line(line.number, line.fields[count:], first_other.start())
    return line._replace(fields=line.fields[:count]), others


def is_number(field: str) -> bool:
    return _NUMBER.fullmatch(field) is not None


def parse_whole(field: str, what: str, least: int, most: int) -> int:
    """A whole number, which scripts and spreadsheets may have written as `4096.0` or `1e6`."""
    if _DOTTED_THOUSANDS.fullmatch(field):
        raise InputError(
            f"{what} {quoted(field)} is ambiguous",
            f"Write {field[:-4]} or {field.replace('.', '')}",
        )
    if not is_number(field) or (number := Decimal(field)) != number.to_integral_value():
        raise InputError(
            f"{what} is {quoted(field)}, which is not a whole number",
            "Write it in digits, with no unit or separators",
        )
    if not least <= number <= most:
        raise InputError(f"{what} is {quoted(field)}", f"It must be from {least} to {most}")
    return int(number)


def resembles_topology_header(line: Line) -> bool:
    """True also for a damaged header, so that it is reported and not skipped as a title."""
    return sum(map(is_number, line.loose_fields[:5])) >= 4 and not _has_speed(line)


def resembles_link(line: Line) -> bool:
    """True also for a damaged link, so that it is reported and not skipped as log output."""
    fields = line.loose_fields
    signs = sum(map(is_number, fields[:2])) + _has_speed(line) + any(map(_DELAY.fullmatch, fields))
    return signs >= 2 or (len(fields) == 5 and is_number(fields[0]) and is_number(fields[4]))


def resembles_workload_header(line: Line) -> bool:
    text = " ".join(line.fields[:40]).lower()
    return text.startswith("hybrid_") or "model_parallel_npu_group" in text


def _has_speed(line: Line) -> bool:
    return any(map(_SPEED.fullmatch, line.loose_fields))


def count_mismatch(
    things: str, declared: int, found: int, line: int, first_noise: Line | None = None
) -> InputError:
    """The error for a wrong count. Text after the data is named, as it may be what is missing."""
    cause = f"the number of {things} is wrong: {declared} declared and {found} found"
    if found > declared:
        return InputError(cause, f"Correct the count, or remove the extra {things}", line=line)
    if first_noise is not None:
        cause += f"; line {first_noise.number}, {quoted(first_noise.text)}, is not one of them"
    return InputError(cause, f"Correct the count, or add the missing {things}", line=line)
