import time
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simflow.errors import InputError
from simflow.measure.logs.measurement import InfoLine
from tests.measure.nccl_logs import INFO, MIB, PROGRAMS, Log, read_all, read_one, times

PREFIXES = [
    "",
    "    ",
    "[1,0]<stdout>:",
    " 0: ",
    "[0] ",
    "(head, rank=0, pid=3808) [1,0]<stdout>:",
    "[STAT]:",
    "2026-01-02T10:20:30.123456Z ",
    "launcher-1  | ",
    "\x1b[36m(worker, pid=7)\x1b[0m ",
]
LOG = Log()


def test_a_containers_name_may_break_in_after_the_data_type(tmp_path):
    log, name = Log(collective="allgather", era=2017), "launcher-1  | "
    rows = [
        name + start + name + "".join(rest) for start, *rest in map(log.row_parts, log.requested)
    ]
    assert times(read_one(tmp_path, rows)) == log.expected()


def test_reads_what_a_recent_log_states(tmp_path):
    log = Log(ranks=16, era=2025)
    run = read_one(tmp_path, log.text().replace("graph: 0", "graph: 10"))
    assert (run.collective, run.gpus, run.groups, run.line) == ("allreduce", 16, 1, 1)
    # 20 us + 1 MiB / 150 GB/s, and 3% less in place.
    assert times(run)[0] == (MIB, 26.99, 26.18)
    assert run.host_of_rank == ("node0",) * 8 + ("node1",) * 8
    assert (run.device_name, run.nccl_version) == ("NVIDIA H100 80GB HBM3", "2.29.2")
    assert (run.gpus_per_thread, run.threads_per_process, run.cuda_graph) == (1, 1, True)
    assert run.assumptions == run.warnings == ()


@settings(derandomize=True, max_examples=250, deadline=None, database=None)
@given(
    log=st.builds(
        Log,
        collective=st.sampled_from(list(PROGRAMS)),
        ranks=st.sampled_from([2, 3, 8, 10, 16, 72]),
        era=st.sampled_from([2017, 2019, 2022, 2025]),
        requested=st.just((0, 4096, MIB, 1024 * MIB)),
        latency_us=st.floats(5, 3000),
        rate_gbs=st.floats(100, 400),
        data_type=st.sampled_from(["float", "half", "double", "int8"]),
        spread=st.booleans(),
        timestamps=st.booleans(),
    ),
    prefix=st.sampled_from(PREFIXES),
    kept=st.tuples(*[st.booleans()] * 5),
    breaks=st.lists(st.sampled_from(["", "prefix", "info"]), min_size=8, max_size=8),
)
def test_what_is_written_reads_back(tmp_path_factory, log, prefix, kept, breaks):
    has_header, has_ranks, has_columns, has_footer, has_hashes = kept
    lines = log.header() * has_header + log.rank_lines() * has_ranks + log.columns() * has_columns
    lines = [line if has_hashes else line.lstrip("#") for line in lines]
    noise = {"": "", "prefix": prefix, "info": f"{INFO}\n{prefix}"}
    for index, requested in enumerate(log.requested):
        start, first, second = log.row_parts(requested)
        lines += [start + noise[breaks[2 * index]] + first + noise[breaks[2 * index + 1]] + second]
        lines += [INFO]
    lines += log.footer() * has_footer
    run = read_one(tmp_path_factory.getbasetemp(), [prefix + line for line in lines])
    assert times(run) == log.expected()
    assert run.collective == log.collective
    is_countable = has_ranks or log.collective not in ("broadcast", "reduce", "sendrecv")
    assert run.gpus == (log.ranks if is_countable else None)
    assert len(run.info_lines) == len(log.requested) + breaks.count("info")
    assert not run.wrong_results
    assert len(run.warnings) == (not is_countable)


@pytest.mark.parametrize("log", [LOG, Log(era=2019), Log("reduce", spread=True, timestamps=True)])
@pytest.mark.parametrize("has_heading", [True, False])
def test_a_row_cut_anywhere_gives_no_wrong_number(tmp_path, log, has_heading):
    *whole, last = log.rows()
    above = "\n".join(log.heading() * has_heading + whole)
    for end in range(3, len(last) + 1):
        run = read_one(tmp_path, f"{above}\n{last[:end]}")
        if times(run) != log.expected():
            assert times(run) == log.expected()[:-1]
            (warning,) = (warning for warning in run.warnings if "cut off" in warning)
            assert ("The 1 GiB row" if end > 12 else "The row after 16 MiB") in warning


def test_debug_text_inside_a_row_is_kept_apart(tmp_path):
    start, first, second = LOG.row_parts(MIB)
    warning = "node0:100:100 [0] misc/ibvwrap.cc:94 NCCL WARN Call failed"
    run = read_one(tmp_path, [*LOG.heading(), start + INFO, first + warning, second])
    assert times(run) == LOG.expected()[:1]
    assert run.info_lines == (
        InfoLine("node0", "Connected all rings"),
        InfoLine("node0", "Call failed", is_warning=True),
    )


def test_a_host_that_starts_with_a_digit_is_parted_from_the_row(tmp_path):
    start, *rest = LOG.row_parts(MIB)
    text = "\n".join([*LOG.heading(), start + INFO, "".join(rest)]).replace("node0", "3f4a")
    run = read_one(tmp_path, text)
    assert (times(run), run.info_lines[0].host) == (LOG.expected()[:1], "3f4a")


def test_a_number_split_by_debug_text_is_joined(tmp_path):
    run = read_one(tmp_path, LOG.text().replace("7178.3", f"71{INFO}\n78.3"))
    assert times(run) == LOG.expected()


def test_a_size_that_lost_digits_is_left_out(tmp_path):
    run = read_one(tmp_path, LOG.text().replace("16777216", f"167{INFO}\n77216"))
    assert times(run) == LOG.expected()[::2]
    assert "damaged" in run.warnings[0]


def test_a_row_glued_to_the_end_of_debug_text_is_read(tmp_path):
    run = read_one(tmp_path, [*LOG.heading(), *(INFO + row for row in LOG.rows())])
    assert times(run) == LOG.expected()


def test_stray_lines_between_rows_change_nothing(tmp_path):
    first, *others = LOG.rows()
    run = read_one(tmp_path, [*LOG.heading(), first, "  ...", "42", *others, *LOG.footer()])
    assert (times(run), run.warnings) == (LOG.expected(), ())


def test_a_fork_without_in_place_columns(tmp_path):
    log = Log(era=2019, in_place=False)
    run = read_one(tmp_path, log.text().replace("nGpus 1", "nGpus 1 nStreams 4"))
    assert (times(run), run.warnings) == (log.expected(), ())


def test_times_in_exponent_form(tmp_path):
    run = read_one(tmp_path, Log(era=2025, rate_gbs=0.09).text())
    assert times(run)[-1] == (1024 * MIB, 1.2e7, 1.2e7)
    assert run.warnings == ()


@pytest.mark.parametrize("bad", ["nan", "-nan", "inf", "0.00", "-26.99", "1e999"])
def test_a_time_that_is_not_positive_and_finite_is_left_out(tmp_path, bad):
    run = read_one(tmp_path, LOG.text().replace("26.99", bad))
    assert times(run)[0] == (MIB, None, 26.18)
    assert "A time at 1 MiB" in run.warnings[0]


def test_a_time_that_contradicts_algbw_is_kept_and_named(tmp_path):
    run = read_one(tmp_path, LOG.text().replace("26.99", "99.99"))
    assert times(run)[0] == (MIB, 99.99, 26.18)
    assert run.warnings == ("At 1 MiB, algbw is not size / time; the time is used.",)


@pytest.mark.parametrize(
    ("old", "new"), [("0 OK", "3 FAILED"), ("      0\n", "  8.05306e+08\n")], ids=["footer", "row"]
)
def test_wrong_results(tmp_path, old, new):
    assert read_one(tmp_path, LOG.text().replace(old, new)).wrong_results


def test_several_runs_in_a_file(tmp_path):
    logs = [LOG, Log("allgather", 16, era=2025), Log("broadcast", 4, era=2019)]
    runs = read_all(tmp_path, "".join(log.text() for log in logs))
    assert [(run.collective, run.gpus) for run in runs] == [(g.collective, g.ranks) for g in logs]
    assert runs[1].line == len(LOG.lines()) + 1


def test_debug_lines_after_the_footer_stay_with_their_process(tmp_path):
    other = "node0:999:999 [0] NCCL INFO Bootstrap"
    first, second = read_all(tmp_path, [*LOG.lines(), INFO, other, *LOG.lines()])
    assert [line.message for line in first.info_lines] == ["Connected all rings"]
    assert [line.message for line in second.info_lines] == ["Bootstrap"]


def test_a_run_that_died_is_named_and_lends_nothing_to_the_next(tmp_path):
    run = read_one(tmp_path, Log(ranks=16).heading() + LOG.lines())
    assert (run.gpus, run.warnings) == (8, ("The run at line 1 printed no rows.",))


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (LOG.heading(), "printed no rows"),
        (replace(LOG, requested=(0, 1)).lines(), "only rows of size 0"),
        ([*LOG.heading(), LOG.row_parts(MIB)[0]], "1 MiB row .* is cut off"),
    ],
)
def test_a_log_with_no_whole_row_is_an_error(tmp_path, lines, cause):
    with pytest.raises(InputError, match=rf"out\.txt, line 1: .*{cause}"):
        read_all(tmp_path, lines)


def test_many_debug_lines_read_quickly(tmp_path):
    lines = [*LOG.heading(), *LOG.rows(), *[INFO] * 100_000]
    started = time.process_time()
    run = read_one(tmp_path, [f"(head, rank=0) [1,0]<stdout>:{line}" for line in lines])
    assert time.process_time() - started < 5
    assert len(run.info_lines) == 100_000
