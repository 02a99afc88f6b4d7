"""Numbers as spreadsheets write them, with either decimal mark and with thousands separators."""

import re
from collections.abc import Iterable
from decimal import Decimal

from simflow.errors import InputError, quoted
from simflow.measure.limits import MAX_TIME_US, MIN_TIME_US, is_valid_time
from simflow.units import parse_size, parse_time_us

_QUANTITY = re.compile(r"\+?([\d.,' \u2019\u2009]{1,60}+)(.{0,20})", re.ASCII)
_SPACERS = re.compile("[' \u2019\u2009]")
_EXPONENT = re.compile(r"[eE][-+]?\d{1,3}", re.ASCII)
_OTHER_MARK = {".": ",", ",": "."}
_WITH_DECIMAL_MARK = {
    mark: re.compile(rf"(?:\d*|[1-9]\d{{0,2}}(?:[{other}_]\d{{3}})+)(?:[{mark}]\d*)?")
    for mark, other in _OTHER_MARK.items()
}


def _readings(cell: str) -> tuple[dict[str, Decimal], str]:
    """The cell's number under each decimal mark that fits it, and the text after the number."""
    match = _QUANTITY.fullmatch(cell)
    if match is None or not any(character.isdigit() for character in match[1]):
        return {}, ""
    digits = _SPACERS.sub("_", match[1].strip())
    return {
        mark: Decimal(digits.replace(_OTHER_MARK[mark], "").replace("_", "").replace(mark, "."))
        for mark, pattern in _WITH_DECIMAL_MARK.items()
        if pattern.fullmatch(digits)
    }, match[2]


def find_decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The mark that the unambiguous cells agree on. `1,234` alone could have either."""
    marks: set[str] = set()
    has_comma = False
    for cell in cells:
        has_comma |= "," in cell
        readings, _ = _readings(cell)
        if len(readings) == 1:
            marks.update(readings)
    if marks:
        return marks.pop() if len(marks) == 1 else None
    # Semicolons are what spreadsheets write where the decimal mark is a comma.
    return None if has_comma or delimiter == ";" else "."


def _plain(cell: str, readings: dict[str, Decimal], decimal_mark: str | None) -> str:
    if len(set(readings.values())) == 1:
        return f"{next(iter(readings.values())):f}"
    if decimal_mark is None:
        low, high = sorted(readings.values())
        raise InputError(
            f"{quoted(cell)} could mean {low} or {high}",
            "Write it with no thousands separator, and with other than three decimals",
        )
    return f"{readings[decimal_mark]:f}"


def read_size(cell: str, decimal_mark: str | None) -> int:
    readings, unit = _readings(cell)
    if not unit and readings:
        # Bytes are whole, which settles `1,024`.
        readings = {mark: size for mark, size in readings.items() if size == int(size)}
        if not readings:
            raise InputError(f"{quoted(cell)} is not a whole number of bytes", "Correct the size")
    return parse_size(_plain(cell, readings, decimal_mark) + unit if readings else cell)


def is_rounded_size(cell: str) -> bool:
    """Whether a spreadsheet has shortened the size to a form like `1.07E+09`."""
    return _EXPONENT.fullmatch(_readings(cell)[1]) is not None


def read_time_us(cell: str, decimal_mark: str | None) -> float:
    readings, unit = _readings(cell)
    plain = _plain(cell, readings, decimal_mark) + unit if readings else ""
    try:
        time_us = parse_time_us(plain)
    except InputError:
        time_us = 0.0
    if not is_valid_time(time_us):
        raise InputError(
            f"{quoted(cell)} is not a valid time",
            f"Give microseconds from {MIN_TIME_US:g} to {MAX_TIME_US:g}, or remove the row",
        )
    return time_us
