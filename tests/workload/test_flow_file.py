import io
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simflow.errors import InputError
from simflow.report.table import write_columns, write_csv
from simflow.workload import flow_file
from simflow.workload.flow_file import read_flows
from simflow.workload.flows import COLUMNS, FlowRows, checked_flows
from tests.damage import QUICK, damaged, result_or_clear_error

HEADER = "src,dst,bytes,start_us\n"
CLEAN = HEADER + "0,1,1024,0\n2,3,16777216,1234.5\n"
FLOWS = [[0, 1, 1024, 0], [2, 3, 16777216, 1234.5]]
quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("flows") / "flows.csv"

    def read(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        columns, lines = read_flows(path)
        return pd.DataFrame(columns, lines)

    return read


def as_rows(table):
    return FlowRows({name: table[name].to_numpy() for name in table}, table.index.to_numpy())


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.strip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",", "  ").replace("\n", " \n "),
        "Start (\u00b5s),SIZE,note,Destination,Source\n0,1K,a b,1,0\n1.2345ms,16 MiB,,3,2\n",
        "src;dst;bytes;start_us\n0;1;1.024;0\n2;3;16.777.216;1.234,5\n",
        "src;dst;bytes;start_us\n0;1;1024;0,0\n2;3;16777216;1,2345E+03\n",
        HEADER + '"0","1","1,024","0"\n2,3,"16,777,216",1234.5\n',
        HEADER + '0,1,1.024,0\n2,3,16777216,"1234,5"\n',
        HEADER + ",,(B),us\n0.0,1.0,1 024,0 # first, of two\n2,3,16777216,1234.5,# last\n",
        "Flows from src to dst in bytes\n8 GPUs, 2 servers\n# src,dst,bytes\n" + CLEAN,
        "|src|dst|bytes|start_us|\n|---|---|---|---|\n|0|1|1024|0|\n|2|3|16777216|1234.5|\n",
        '"src" "dst" "bytes" "start_us"\n"0" "1" "1024" "0"\n"2" "3" "16777216" "1234.5"\n',
        "```csv\n" + CLEAN + "```\n",
        ",src,dst,bytes,start_us,source\n0,0,1,1024,0,trace\n1,2,3,16777216,1234.5\n",
        "#,src,dst,bytes,start_us\n1,0,1,1024,0\n2,2,3,16777216,1234.5\n",
        "# dst src bytes start_us\n1 0 1.024e+03 0\n3\t2 16777216 1234.5\n",
        "0,1,1024,0\n2,3,16M,1234.5\n",
        'src, note, dst, bytes, start_us\n0, "a, \u00e9", 1, "1024", 0\n2, , 3, 16777216, 1234.5\n',
        "src dst note bytes start_us\n0 1 \u00e0\u2026 1024 0\n2 3 x 16777216 1234.5\n",
        "src,dst,size,start\n,,KiB,ms\n0,1,1,0\n2,3,16384,1.2345\n",
        "src;dst;size;start\nid;id;[MiB];(s)\n0;1;1K;0\n2;3;1,6e1;1234,5us\n",
        "src,dst,size,start\n,,K,us\n0,1,1,0\nsrc,dst,size,start\n,,K,us\n2,3,16384,1234.5\n",
        "|src|dst|size|start|\n|-|-|-|-|\n|||K|ns|\n|0|1|1|0|\n|2|3|16384|1234500|\n",
        "Incast\n# a note\n0;1;1024;0\n2;3;16777216;1234,5\n",
        "0 1 1,024 0 # first\n2 3 16,777,216 1234.5\n",
    ],
)
def test_spellings_of_one_table(read, text):
    table = read(text)
    assert tuple(table.columns) == COLUMNS
    assert table.to_numpy().tolist() == FLOWS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files(read, encoding):
    assert read(CLEAN.replace("\n", "\r\n"), encoding).to_numpy().tolist() == FLOWS


@pytest.mark.parametrize("header", ["", "src,dst,bytes\n"])
def test_start_us_is_optional(read, header):
    table = read(header + "0,1,1.024\n")
    assert table.to_dict("list") == {"src": [0], "dst": [1], "bytes": [1.024]}
    assert checked_flows(table, 2).start_us.tolist() == [0]


def test_the_index_is_the_line_number(read):
    header = "src,dst,bytes,note\n"
    table = read(f'Title\n{header}0,1,1,\n\n0,1,2,"a\nb"\n0,1,3,\n# c\n,,\n{header}0,1,4,\n0,9,5')
    assert table["bytes"].to_dict() == {3: 1, 5: 2, 7: 3, 11: 4, 12: 5}
    with pytest.raises(InputError, match="line 12: dst is '9'"):
        checked_flows(as_rows(table), 8, "flows.csv")


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        *[(CLEAN + f"0,1,{c},0\n", 4, "not a number") for c in ("nan", "inf", "True", "#REF!")],
        (CLEAN + "0,1,16Q,0\n", 4, "'16Q' is not a size"),
        (CLEAN + "1K,1,8,0\n", 4, "src is '1K'"),
        (CLEAN + "#N/A,1,8,0\n", 4, "src is '#N/A'"),
        (CLEAN + "0,1,8\n", 4, "start_us is missing"),
        (CLEAN + "0,1,1,024,0\n", 4, "more cells"),
        (CLEAN + "Total,,16778240,\n", 4, "src is 'Total'"),
        (CLEAN + '0,1,"8,0\n0,1,8,0\n', 4, "never closed"),
        (CLEAN + "dst,src,bytes,start_us\n", 4, "other columns"),
        (HEADER + '0,1,"1,024",0\n', 2, "could mean 1.024 or 1024"),
        (HEADER + "#N/A,#N/A,#N/A,#N/A\n", 2, "src is '#N/A'"),
        (HEADER, 1, "no flows"),
        ("src;dst;bytes\n0;1;1.024\n", 2, "could mean"),
        ("src dst bytes finish_us\n0 8 2\n", 2, "fewer than 4 cells"),
        ('src,dst,bytes,note\n0,1,8,"a\n2,3,8,b"\n', 2, "takes in later flows"),
        ("id,src,dst,bytes\n#1,0,1,8\n", 2, "a flow or a comment"),
        ("0,1,8,0\n" + CLEAN, 1, "above the header"),
        ("src,dst,size_mb\n0,1,8\n", 1, "no bytes column"),
        ("a,b,c\n0,1,8\n", 1, "no src column"),
        ("src,dst,bytes,Bytes\n0,1,8,8\n", 1, "two bytes columns"),
        *[(f"src,dst,bytes,{c}\n0,1,8,1\n", 1, "unclear") for c in ("start_ms", "strat_us", "t")],
        ("0,x,8\n0,1,8\n", 1, "neither a header nor a flow"),
        ("0,,\n0,1,8\n", 1, "neither a header nor a flow"),
        ("0,1,8,\n0,1,8,5\n", 2, "more cells than the first flow"),
        ("0,1,8,0,5\n", 1, "5 columns and no header"),
    ],
)
def test_errors_name_the_line_and_the_cause(read, text, line, message):
    with pytest.raises(InputError, match=rf"flows\.csv, line {line}: .*{message}") as error:
        read(text)
    assert error.value.fix


@pytest.mark.parametrize(
    ("text", "line", "cause", "fix"),
    [
        (HEADER + ",,B,ms\n0,1,8,0\n", 2, "this row says ms", "Name the column start if"),
        (HEADER + ",,MiB,us\n0,1,8,0\n", 2, "this row says MiB", "Name the column size if"),
        ("src,dst,size\n,,Mb\n0,1,8\n", 2, "not a clear unit", "convert the column to bytes"),
        ("src,dst,size\n,,packets\n0,1,8\n", 2, "not a clear unit", "convert the column"),
        ("src,dst,size,start\n,,,cycles\n0,1,8,0\n", 2, "not a clear unit", "to microseconds"),
        ("src,dst,size\n0,1,8\n,,MiB\n0,1,8\n", 3, "other units", "Convert all rows"),
        ("src,dst,size\n,,MiB\n0,1,8\n,,B\n0,1,8\n", 4, "other units", "Convert all rows"),
        ("src,dst,Size (MiB)\n0,1,8\n", 1, "no bytes column", "give their units in a row"),
    ],
)
def test_advice_about_units_keeps_the_meaning(read, text, line, cause, fix):
    with pytest.raises(InputError, match=f"line {line}: .*{cause}") as error:
        read(text)
    assert fix in error.value.fix


@pytest.mark.parametrize("text", ["", "\n\n", "# nothing\n", "Dear reader\n"])
def test_a_file_without_flows(read, text):
    with pytest.raises(InputError, match="holds no flows"):
        read(text)


def test_numbers_beyond_a_float_are_left_to_the_range_check(read):
    table = read(f"src,dst,bytes\n0,1,{'9' * 5000}\n0,1,1e999\n0,1,-1e999\n")
    assert table["bytes"].tolist() == [float("inf"), float("inf"), float("-inf")]


def test_a_late_change_of_decimal_mark_is_refused(read):
    rows = flow_file.CELLS_THAT_SETTLE_THE_DECIMAL_MARK
    with pytest.raises(InputError, match=f"line {rows + 2}: .*decimal mark"):
        read(HEADER + "0,1,1.024,0\n" * rows + '0,1,8,"2,5"\n')


def test_too_many_lines(read, monkeypatch):
    monkeypatch.setattr(flow_file, "MAX_FLOW_FILE_LINES", 2)
    with pytest.raises(InputError, match="limit of 2 lines"):
        read(CLEAN)


@pytest.mark.parametrize("row", ["0,1,8,2.5", "0;1;8;2,5", "0\t1\t8\t2.5", "0  1  8  2.5"])
def test_plain_rows_are_not_read_by_the_cell(read, monkeypatch, row):
    monkeypatch.setattr(flow_file, "_plain_cell", lambda *cell: pytest.fail(f"read {cell}"))
    table = read(HEADER.replace(",", row[1]) + f"{row}\n" * 2500)
    assert table.index.tolist() == list(range(2, 2502))
    assert table.drop_duplicates().to_numpy().tolist() == [[0, 1, 8, 2.5]]


gpus = st.integers(0, 1 << 20)
flows = st.tuples(gpus, gpus, st.floats(0, 2**50), st.floats(0, 1e12))


@quick
@given(rows=st.lists(flows, min_size=1, max_size=6), name=st.text('a #,;".1', max_size=6))
def test_an_export_reads_back_exactly(read, rows, name):
    file = io.StringIO()
    write_csv(
        pd.DataFrame(rows, columns=COLUMNS).assign(finish_us=1.5, name=name, phase="wg"), file
    )
    table = read(file.getvalue())
    assert list(table.itertuples(index=False, name=None)) == rows
    assert table.index.tolist() == list(range(2, len(rows) + 2))


@quick
@given(rows=st.lists(flows, min_size=1, max_size=6), name=st.text('a =,"\n', max_size=4))
def test_columns_are_written_as_pandas_writes_them(rows, name):
    table = pd.DataFrame(rows, columns=["src", "dst", "start_us", "finish_us"])
    table["link"] = f"{name}x"
    by_pandas, own = io.StringIO(), io.StringIO()
    write_csv(table, by_pandas)
    write_columns({name: table[name].to_numpy() for name in table}, own)
    assert own.getvalue() == by_pandas.getvalue()


@pytest.mark.parametrize("exponent", range(-8, 19))
def test_numbers_of_any_size_are_written_as_python_writes_them(exponent):
    values = np.r_[0, 1, np.random.default_rng(0).uniform(1, 10, 500)] * 10.0**exponent
    write_columns({"time": values}, file := io.StringIO())
    assert file.getvalue().split() == ["time", *map(repr, values.tolist())]


@quick
@given(
    header=st.sampled_from([HEADER, ""]),
    delimiter=st.sampled_from(",;\t "),
    edits=st.lists(
        st.tuples(
            st.integers(0, 70), st.integers(0, 3), st.text('019.,;\t "#-eM\n\u0663', max_size=3)
        ),
        max_size=3,
    ),
)
def test_damage_gives_an_input_error_or_a_result(read, header, delimiter, edits):
    text = (header + "0,1,1024,0\n2,3,4096,12.5\n4,5,8,1e-3\n").replace(",", delimiter)
    for position, removed, inserted in edits:
        text = text[:position] + inserted + text[position + removed :]
    text += "\n" + "6,7,8,9\n".replace(",", delimiter)
    with suppress(InputError):
        table = read(text)
        assert table.notna().all(axis=None)
        assert table.index[-1] == text.count("\n")
        checked_flows(as_rows(table), 8, "flows.csv")


@QUICK
@given(damaged(CLEAN + "4,5,1K,2ms\n"))
def test_damaged_bytes_give_a_clear_error_or_flows_in_range(tmp_path_factory, data):
    def read(path):
        return checked_flows(read_flows(path), 8, str(path))

    if flows := result_or_clear_error(read, tmp_path_factory.getbasetemp() / "flows.csv", data):
        assert {*flows.source, *flows.destination} <= set(range(8))
        assert min(*flows.size_bytes, *flows.start_us) >= 0
