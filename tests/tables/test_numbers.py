import pytest

from simflow.errors import InputError
from simflow.tables import find_decimal_mark, plain_number, split_number


@pytest.mark.parametrize(
    ("cell", "mark", "expected"),
    [
        ("1,234.5", None, ("1234.5", "")),
        ("1.234,5 MiB", None, ("1234.5", "MiB")),
        ("16'777'216", None, ("16777216", "")),
        ("1,234", ".", ("1234", "")),
        ("1,234e3", ",", ("1.234", "e3")),
    ],
)
def test_numbers(cell, mark, expected):
    readings, unit = split_number(cell)
    assert (plain_number(cell, readings, mark), unit) == expected


def test_an_ambiguous_number_is_refused():
    with pytest.raises(InputError, match=r"could mean 1\.234 or 1234"):
        plain_number("1,234", split_number("1,234")[0], None)


@pytest.mark.parametrize(
    ("cells", "delimiter", "mark"),
    [
        (["1.234"], ",", "."),
        (["1.234"], ";", None),
        (["1.234", "2,5"], ";", ","),
        (["2.5", "2,5"], ";", None),
    ],
)
def test_decimal_mark(cells, delimiter, mark):
    assert find_decimal_mark(cells, delimiter) == mark
