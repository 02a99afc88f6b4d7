"""Numbers as spreadsheets write them, with either decimal mark and with thousands separators."""

import re
from collections.abc import Iterable
from decimal import Decimal

from simflow.errors import InputError, quoted

_QUANTITY = re.compile(r"\+?([\d.,' \u2019\u2009]{1,60}+)(.{0,20})", re.ASCII)
_SPACERS = re.compile("[' \u2019\u2009]")
_OTHER_MARK = {".": ",", ",": "."}
_WITH_DECIMAL_MARK = {
    mark: re.compile(rf"(?:\d*|[1-9]\d{{0,2}}(?:[{other}_]\d{{3}})+)(?:[{mark}]\d*)?")
    for mark, other in _OTHER_MARK.items()
}


def split_number(cell: str) -> tuple[dict[str, Decimal], str]:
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
        readings, _ = split_number(cell)
        if len(readings) == 1:
            marks.update(readings)
    if marks:
        return marks.pop() if len(marks) == 1 else None
    # Semicolons are what spreadsheets write where the decimal mark is a comma.
    return None if has_comma or delimiter == ";" else "."


def plain_number(cell: str, readings: dict[str, Decimal], decimal_mark: str | None) -> str:
    """The one reading that holds, with a decimal point and no separators."""
    if len(set(readings.values())) == 1:
        return f"{next(iter(readings.values())):f}"
    if decimal_mark is None:
        low, high = sorted(readings.values())
        raise InputError(
            f"{quoted(cell)} could mean {low} or {high}",
            "Write it with no thousands separator, and with other than three decimals",
        )
    return f"{readings[decimal_mark]:f}"
