from simflow.tables.header import (
    MAX_CHARACTERS_ABOVE_HEADER,
    MAX_LINES_ABOVE_HEADER,
    are_units,
    first_header,
    letters,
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
