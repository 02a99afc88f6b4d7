import pytest

from tests.measure.nccl_logs import Log, read_one

SPLIT = Log(ranks=2, groups=8)


def test_a_large_count_is_told_roughly(tmp_path):
    run = read_one(tmp_path, Log(ranks=1024).rows())
    assert run.gpus == 1024
    assert "only roughly" in run.assumptions[-1]


def test_debug_lines_settle_a_rough_count(tmp_path):
    info = "node0:1:1 [0] NCCL INFO comm 0x1 rank 0 nranks 1016 cudaDev 0 - Init COMPLETE"
    assert read_one(tmp_path, [info, *Log(ranks=1016).rows()]).gpus == 1016


def test_small_rows_tell_no_count(tmp_path):
    run = read_one(tmp_path, Log(requested=(8, 16)).rows())
    assert (run.collective, run.gpus) == ("allreduce", None)


def test_one_damaged_bandwidth_does_not_move_the_count(tmp_path):
    text = "\n".join(Log().rows())
    assert "261.77" in text
    assert read_one(tmp_path, text.replace("261.77", "281.77")).gpus == 8


@pytest.mark.parametrize("collective", ["allreduce", "allgather"])
def test_the_table_is_trusted_over_rank_lines(tmp_path, collective):
    run = read_one(tmp_path, Log().heading() + Log(collective, 32).rows())
    assert (run.gpus, run.host_of_rank) == (32, ())
    assert "show 8 ranks" in run.warnings[0]
    assert "the table is trusted" in run.warnings[0]


@pytest.mark.parametrize(("collective", "last"), [("allreduce", 0), ("broadcast", 1)])
def test_a_shortened_rank_list(tmp_path, collective, last):
    log = Log(collective, 32)
    listed = [*log.rank_lines()[:3], "# ...", *log.rank_lines()[-1:] * last]
    run = read_one(tmp_path, listed + log.rows())
    assert (run.gpus, run.host_of_rank, run.warnings) == (32, (), ())
    assert run.device_name == "NVIDIA H100 80GB HBM3"


def test_groups_from_rank_lines(tmp_path):
    run = read_one(tmp_path, SPLIT.text())
    assert (run.gpus, run.groups, run.warnings) == (16, 8, ())
    assert run.group_of_rank == tuple(range(8)) * 2


@pytest.mark.parametrize(
    "setting", ["NCCL_TESTS_SPLIT_MASK=7", 'NCCL_TESTS_SPLIT="MOD 8"', "NCCL_TESTS_SPLIT='&0b111'"]
)
def test_groups_from_a_setting(tmp_path, setting):
    run = read_one(tmp_path, [f"export {setting}", *SPLIT.rows()])
    assert (run.gpus, run.groups, run.group_of_rank) == (16, 8, tuple(range(8)) * 2)


def test_a_setting_groups_rank_lines_that_have_no_group(tmp_path):
    log = Log(ranks=8, groups=2, era=2019)
    run = read_one(tmp_path, ['export NCCL_TESTS_SPLIT="OR 0x7"', *log.lines()])
    assert run.group_of_rank == (0,) * 8 + (1,) * 8


def test_an_unknown_number_of_groups_is_read_as_one(tmp_path):
    run = read_one(tmp_path, ['export NCCL_TESTS_SPLIT="DIV 8"', *Log().rows()])
    assert (run.gpus, run.groups) == (8, 1)
    assert "read as one group" in run.warnings[0]


def test_a_build_without_mpi(tmp_path):
    log = Log(ranks=1)
    other_process = [line.replace("100", "200") for line in log.rank_lines()]
    rows = [row for row in log.rows() for _ in range(2)]
    run = read_one(tmp_path, log.heading() + other_process + rows)
    assert (run.collective, run.gpus) == ("allreduce", 1)
    assert "without MPI" in run.failure
