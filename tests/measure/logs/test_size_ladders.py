from dataclasses import replace

import pytest

from tests.measure.nccl_logs import MIB, Log, read_all, read_one, times

LOG = Log()


def one_run_a_size(log):
    return "".join(replace(log, requested=(size,)).text() for size in log.requested)


def test_cycles_keep_the_best_time(tmp_path):
    slow = replace(LOG, latency_us=50).rows()
    run = read_one(tmp_path, LOG.heading() + slow + LOG.rows() + slow)
    assert times(run) == LOG.expected()
    assert "best time" in run.assumptions[-1]


def test_each_type_and_reduction_is_a_sweep(tmp_path):
    half = replace(LOG, data_type="half", latency_us=30)
    maximum = [row.replace("sum", "max") for row in LOG.rows()]
    runs = read_all(tmp_path, LOG.heading() + half.rows() + LOG.rows() + maximum)
    labels = [(run.data_type, run.reduction) for run in runs]
    assert labels == [("half", "sum"), ("float", "sum"), ("float", "max")]
    assert [times(run) for run in runs] == [half.expected(), LOG.expected(), LOG.expected()]


def test_bare_tables_from_different_runs_stay_apart(tmp_path):
    runs = read_all(tmp_path, LOG.rows() + Log(ranks=16).rows() + Log("reducescatter").rows())
    found = [(run.collective, run.gpus) for run in runs]
    assert found == [("allreduce", 8), ("allreduce", 16), ("reducescatter", 8)]


def test_one_invocation_a_size_is_one_sweep(tmp_path):
    run = read_one(tmp_path, one_run_a_size(LOG))
    assert times(run) == LOG.expected()
    assert "3 consecutive runs" in run.assumptions[0]


def test_a_loop_that_starts_again_is_another_sweep(tmp_path):
    runs = read_all(tmp_path, one_run_a_size(LOG) * 2)
    assert [times(run) for run in runs] == [LOG.expected()] * 2


@pytest.mark.parametrize(
    "second",
    [
        Log("allgather", requested=(2 * MIB,)).text(),
        Log(ranks=16, requested=(2 * MIB,)).text(),
        Log(requested=(2 * MIB,)).text().replace("node0", "node9"),
        "export NCCL_ALGO=Tree\n" + Log(requested=(2 * MIB,)).text(),
    ],
    ids=["collective", "ranks", "host", "setting"],
)
def test_unlike_invocations_stay_apart(tmp_path, second):
    first = "export NCCL_ALGO=Ring\n" + Log(requested=(MIB,)).text()
    assert len(read_all(tmp_path, first + second)) == 2
