import re

import pytest

from simflow.errors import InputError
from simflow.tables import (
    MAX_CHARACTERS_ABOVE_HEADER,
    MAX_LINE_CHARACTERS,
    MAX_LINES_ABOVE_HEADER,
    SPACES,
    HeaderLine,
    RowReader,
    are_units,
    first_header,
    letters,
    split_line,
    top_lines,
)


def find(text):
    return first_header(top_lines(text), lambda cells: "timeus" in map(letters, cells))


def test_the_header_gives_its_line_and_delimiter():
    assert find('Run 1, cold\n\nsize;"Time (\u00b5s)"\n') == (3, ";")


def test_the_search_has_a_limit():
    assert find("\n" * (MAX_LINES_ABOVE_HEADER - 1) + "a,time_us") == (MAX_LINES_ABOVE_HEADER, ",")
    assert find("\n" * MAX_LINES_ABOVE_HEADER + "a,time_us") is None


def test_the_search_ends_early_in_a_wide_table():
    wide, lines = "a," * 5000 + "\n", MAX_CHARACTERS_ABOVE_HEADER // 10_000
    assert find(wide * lines + "a,time_us") == (lines + 1, ",")
    assert find(wide * (lines + 1) + "a,time_us") is None


def test_only_bytes_and_microseconds_are_units():
    assert are_units(["", "(B)", "[\u00b5s]"])
    assert not are_units(["B", "ms"])


def test_rows_have_their_first_line_and_comments_go_aside():
    comments = {}
    text = '# top\nTitle\na;b\n\n1; "x\ny"\n;\n# note\n#REF!;2'
    rows = list(RowReader(text, HeaderLine(3, ";"), comments.__setitem__))
    assert rows == [(3, ["a", "b"]), (5, ["1", "x\ny"]), (9, ["#REF!", "2"])]
    assert comments == {1: "# top", 8: "# note"}


def test_lines_taken_whole_are_counted():
    rows = RowReader("a\n1\n2\nb\n", HeaderLine(1, ","), print)
    seen = [(line, cells, rows.take(re.compile(r"(\d\n)+"))) for line, cells in rows]
    assert seen == [(1, ["a"], "1\n2\n"), (4, ["b"], "")]


def test_spaces_and_tabs_are_one_delimiter():
    assert split_line(' a \t b  "c d" ', SPACES) == ["a", "b", "c d"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('"1\n2\n', "never closed"),
        ('1,"', "never closed"),
        ("," * MAX_LINE_CHARACTERS + "1", "limit"),
    ],
    ids=["open quote", "open quote at the end", "long line"],
)
def test_errors_name_the_line(row, message):
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        list(RowReader(f"a,b\n# note\n{row}", HeaderLine(1, ","), print))
