import pytest

from simflow.errors import InputError
from simflow.names import Collective
from tests.measure.nccl_logs import Log, read_all, read_one

UNCHECKED_ALLTOALL = Log("alltoall", checks=False)


def test_an_inference_comes_with_its_evidence(tmp_path):
    assert read_one(tmp_path, Log().text()).assumptions == (
        "The log does not name its collective; busbw / algbw = 1.75 on 8 ranks identifies "
        "allreduce.",
    )


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (Log("allgather", era=2019, checks=False), "allgather"),
        (Log("alltoall", era=2019, checks=False), "alltoall"),
        (Log("sendrecv", checks=False), "sendrecv"),
        (Log("allreduce", checks=False), "allreduce"),
        (Log("reducescatter", checks=False), "reducescatter"),
    ],
)
def test_tables_that_are_clear_without_checks(tmp_path, log, expected):
    run = read_one(tmp_path, log.text(), name="broadcast.log")
    assert run.collective == expected
    assert "identifies" in run.assumptions[0]


@pytest.mark.parametrize(
    ("above", "name", "expected", "reason"),
    [
        ("", "out.txt", "allgather", "the figures are for"),
        ("", "h100-a2a.log", "alltoall", "file name"),
        ("", "all_to_all_16.log", "alltoall", "file name"),
        ("", "all_reduce.log", "allgather", "the figures are for"),
        ("srun ./alltoall_perf -c 0\n", "all_gather.log", "alltoall", "echoed command"),
    ],
)
def test_an_ambiguous_table_says_how_it_was_settled(tmp_path, above, name, expected, reason):
    run = read_one(tmp_path, above + UNCHECKED_ALLTOALL.text(), name=name)
    assert run.collective == expected
    assert reason in run.assumptions[0]
    assert "--collective" in run.assumptions[0]


def test_the_option_settles_an_ambiguous_table_silently(tmp_path):
    run = read_one(tmp_path, UNCHECKED_ALLTOALL.text(), Collective.ALLTOALL)
    assert (run.collective, run.assumptions, run.warnings) == ("alltoall", (), ())


@pytest.mark.parametrize("era", [2022, 2025])
def test_the_option_overrides_the_file_but_not_its_rank_count(tmp_path, era):
    log = Log(ranks=16, era=era)
    run = read_one(tmp_path, log.header() + log.rows(), Collective.ALLGATHER)
    assert (run.collective, run.gpus) == ("allgather", 16)
    assert run.warnings[0].startswith("--collective allgather is used, but")


def test_a_table_that_tells_nothing(tmp_path):
    run = read_one(tmp_path, ["8 2 float 30.00 0.00 0.00 N/A 30.00 0.00 0.00 N/A"])
    assert (run.collective, run.gpus) == (None, None)
    assert "--collective" in run.warnings[0]


@pytest.mark.parametrize("era", [2022, 2025])
@pytest.mark.parametrize("collective", ["scatter", "gather", "hypercube"])
def test_collectives_that_are_not_simulated(tmp_path, collective, era):
    text = Log(collective, era=era).text()
    with pytest.raises(InputError, match=f"does not simulate .*{collective}"):
        read_all(tmp_path, text)
    run = read_one(tmp_path, text + Log().text())
    assert run.collective == "allreduce"
    assert collective in run.warnings[0]
