import re

import pytest

from simflow.errors import InputError
from simflow.tables.rows import MAX_LINE_CHARACTERS, SPACES, Header, Rows, split_line


def test_rows_have_their_first_line_and_comments_go_aside():
    comments = []
    text = '# top\nTitle\na;b\n\n1; "x\ny"\n;\n# note\n#REF!;2'
    rows = list(Rows(text, Header(3, ";"), comments.append))
    assert rows == [(3, ["a", "b"]), (5, ["1", "x\ny"]), (9, ["#REF!", "2"])]
    assert comments == ["# top", "# note"]


def test_lines_taken_whole_are_counted():
    rows = Rows("a\n1\n2\nb\n", Header(1, ","), print)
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
        list(Rows(f"a,b\n# note\n{row}", Header(1, ","), print))
