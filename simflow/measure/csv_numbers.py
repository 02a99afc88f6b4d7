"""The sizes and times in the cells of a measured table."""

import re

from simflow.errors import InputError, quoted
from simflow.measure.limits import MAX_TIME_US, MIN_TIME_US, is_valid_time
from simflow.tables.numbers import plain_number, split_number
from simflow.units import parse_size, parse_time_us

_EXPONENT = re.compile(r"[eE][-+]?\d{1,3}", re.ASCII)


def read_size(cell: str, decimal_mark: str | None) -> int:
    readings, unit = split_number(cell)
    if not unit and readings:
        # Bytes are whole, which settles `1,024`.
        readings = {mark: size for mark, size in readings.items() if size == int(size)}
        if not readings:
            raise InputError(f"{quoted(cell)} is not a whole number of bytes", "Correct the size")
    return parse_size(plain_number(cell, readings, decimal_mark) + unit if readings else cell)


def is_rounded_size(cell: str) -> bool:
    """Whether a spreadsheet has shortened the size to a form like `1.07E+09`."""
    return _EXPONENT.fullmatch(split_number(cell)[1]) is not None


def read_time_us(cell: str, decimal_mark: str | None) -> float:
    readings, unit = split_number(cell)
    plain = plain_number(cell, readings, decimal_mark) + unit if readings else ""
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
