import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simflow.errors import InputError
from simflow.names import Collective
from tests.measure.nccl_logs import MIB, read_all, read_one, times


@pytest.mark.parametrize(
    "text",
    [
        "bytes,time_us\n1024,12.5\n16777216,1234.5\n",
        "Time_US\tnote\tBYTES\n1234.5\tx\t16M\n12.5\t\t1 KiB",
        "Cluster A;;\n\nbytes;time_us;\n1.024;12,5;\n;;\n16.777.216;1.234,5;\n",
        '"bytes", "time (\u00b5s)"\n"1,024", "12.5"\n"16,777,216", "1,234.5"\n',
        "```csv\nbytes,time_us\n(B),[us]\n1024,12.5\n16777216,1234.5\n```\n",
        "bytes;time_us\n1 024;12,5\n16'777'216;1 234,5\n",
        "bytes,time_us\n0,0\n1024.0,1.25e1\nbytes,time_us\n16777216,1.2345ms\n",
        'bytes,time_us,note\n1024,12.5,"two\nlines"\n# it\'s "odd\n16777216,1234.5,\n',
        "bytes\tcount\ttype\ttime_us\n1024\t256\tfloat\t12.5\n16777216\t4\tfloat\t1234.5\n",
    ],
)
def test_spellings_of_one_table(tmp_path, text):
    run = read_one(tmp_path, text)
    assert times(run) == [(1024, 12.5, None), (16 * MIB, 1234.5, None)]
    assert (run.collective, run.gpus, run.warnings) == (None, None, ())


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    rows=st.dictionaries(st.integers(1, 1 << 40), st.integers(1, 10**10), min_size=1, max_size=6),
    marks=st.sampled_from([",.", ".,", " ,", "'."]),
    grouping=st.sampled_from(["", ","]),
    delimiter=st.sampled_from(",;\t"),
)
def test_what_is_written_reads_back(tmp_path_factory, rows, marks, grouping, delimiter):
    lines = [f"bytes{delimiter}time_us"]
    for size, hundredths in rows.items():
        cells = f"{size:{grouping}}", f"{hundredths / 100:{grouping}.2f}"
        lines.append(delimiter.join(f'"{c.translate(str.maketrans(",.", marks))}"' for c in cells))
    run = read_one(tmp_path_factory.getbasetemp(), lines)
    assert times(run) == [(size, rows[size] / 100, None) for size in sorted(rows)]


@pytest.mark.parametrize(
    ("rows", "expected_us"),
    [("8;1,234\n16;2,5", 1.234), ("8;1,234\n16;2.5", 1234), ("8;1.234\n16;2,5", 1234)],
)
def test_other_rows_settle_an_ambiguous_number(tmp_path, rows, expected_us):
    assert read_one(tmp_path, f"bytes;time_us\n{rows}").sizes[0].time_us == expected_us


def test_either_time_may_be_blank(tmp_path):
    run = read_one(tmp_path, "bytes,time_us,time_inplace_us\n8,2,1\n16,,3\n32,4,N/A\n")
    assert times(run) == [(8, 2, 1), (16, None, 3), (32, 4, None)]


def test_comments_state_the_run_and_the_fabric(tmp_path):
    comments = '# Collective: all_reduce\n"# gpus: 16",\n# gpu-type: H100,\n# source: a paper\n'
    run = read_one(tmp_path, comments + "bytes,time_us\n8,2\n# nics_per_server: 4\n")
    assert (run.collective, run.gpus) == ("allreduce", 16)
    assert run.fabric_options == {"gpu_type": "H100", "nics_per_server": "4"}


def test_columns_and_restated_comments_split_the_file(tmp_path):
    text = "# gpus: 8\ncollective,bytes,time_us\nreduce,8,1\nalltoall,8,2\nreduce,16,3\n"
    runs = read_all(tmp_path, text + "scatter,8,5\n# gpus: 16\nreduce,8,4\n")
    found = [(run.collective, run.gpus, len(run.sizes)) for run in runs]
    assert found == [("reduce", 8, 2), ("alltoall", 8, 1), ("reduce", 16, 1)]
    assert "scatter" in runs[0].warnings[0]


def test_the_option_overrides_the_file(tmp_path):
    run = read_one(tmp_path, "# collective: reduce\nbytes,time_us\n8,2\n", Collective.BROADCAST)
    assert run.collective == "broadcast"
    assert "the file names reduce" in run.warnings[0]


def test_a_repeated_size_keeps_its_best_time(tmp_path):
    run = read_one(tmp_path, "bytes,time_us\n8,3\n8,2\n8,4\n")
    assert times(run) == [(8, 2, None)]
    assert "Sizes repeat" in run.warnings[0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        *[(f"8,{t}", f"'{t}' is not a valid time") for t in ("nan", "inf", "0", "-1", "1e999")],
        ('8,"1,234"', "'1,234' could mean 1.234 or 1234"),
        ("8,12,5", "more cells than the header"),
        ("8", "has no time"),
        ("8.5,1", "not a whole number"),
        ("-8,1", "out of range"),
        ("#REF!,1", "'#REF!' is not a size"),
        ("Total,1", "'Total' is not a size"),
        ('8,"1\n16,2', "quote is never closed"),
        ("# gpus: many\n8,1", "'many' is not a number of GPUs"),
        ("# collective: allreduse\n8,1", "Did you mean allreduce"),
        ("# gpu_type: ../mine.toml\n8,1", "not a name from the catalogue"),
    ],
)
def test_errors_name_the_line_and_the_value(tmp_path, rows, message):
    with pytest.raises(InputError, match=rf"out\.txt, line 2: .*{message}"):
        read_all(tmp_path, f"bytes,time_us\n{rows}\n")


@pytest.mark.parametrize(
    "text",
    [
        "size,busbw\n1G,100",
        "bytes;busbw (GB/s)\n1073741824;100,0",
        "bytes,busbw\nB,Gbps\n1073741824,800",
        "Results\n\n| Size | Bus BW |\n|---:|---:|\n| **1 GiB** | 100 GB/s |\n\nAny ideas?",
        "rank 0 ready\n  payload      busbw      algbw\n  -------  ---------  ------\n"
        "     1GiB  100.00GBps  53.33GBps\ndone",
        "Size (Bytes)    Duration    BusBW (Gbps)\n1073741824      20132.66 us  800.0",
    ],
)
def test_a_busbw_is_enough_in_any_layout(cli, tmp_path, text):
    (tmp_path / "table.txt").write_text(text)
    [run] = cli("compare table.txt --collective allreduce --gpus 16 --json").json["runs"]
    [row] = run["rows"]
    assert (row["bytes"], row["measured_busbw_gbs"]) == (1 << 30, pytest.approx(100))


def test_a_row_of_units_counts_for_more_than_a_columns_name(tmp_path):
    run = read_one(tmp_path, "bytes,time_us\nB,ms\n8,0.02")
    assert run.sizes[0].time_us == pytest.approx(20)
    assert "named for us, but its row of units says ms" in run.warnings[0]


@pytest.mark.parametrize(("second_size", "runs"), [("1G", 2), ("2G", 1)])
def test_labels_part_runs_only_where_sizes_repeat(tmp_path, second_size, runs):
    text = f"site,settings,bytes,busbw\na,Ring,1G,9\nb,Ring,{second_size},8"
    found = read_all(tmp_path, text)
    assert [run.nccl_settings for run in found] == [{"NCCL_ALGO": "Ring"}] * runs


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--busbw 100", "Add --size and --collective and --gpus"),
        ("--busbw 0 --size 1G --collective allreduce --gpus 8", "'0'"),
        ("--busbw 100gbps --size 1G --collective allreduce --gpus 8", "bits or bytes"),
        ("a.log --busbw 100", "both logs and --busbw"),
        ("", "nothing to compare"),
    ],
)
def test_a_figure_that_is_not_enough_is_refused(cli, options, cause):
    outcome = cli(f"compare {options}")
    assert (outcome.code, cause in outcome.err) == (2, True)
