import pytest

from tests.measure.nccl_logs import Log, read_all, read_one

LOG = Log()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("node0:1:1 [0] NCCL INFO NCCL_ALGO set by environment to Ring", {"NCCL_ALGO": "Ring"}),
        (
            "node0:1:1 [0] NCCL INFO NCCL_CROSS_NIC set by environment to 1.",
            {"NCCL_CROSS_NIC": "1"},
        ),
        ("+ export NCCL_IB_HCA=mlx5_0,mlx5_1", {"NCCL_IB_HCA": "mlx5_0,mlx5_1"}),
        ('declare -x NCCL_PROTO="LL, Simple"', {"NCCL_PROTO": "LL, Simple"}),
        ("mpirun -x NCCL_DEBUG -x NCCL_ALGO=Tree -x OFI_NCCL_X=1 ./a.out", {"NCCL_ALGO": "Tree"}),
        ("srun --export=ALL,NCCL_ALGO=Tree,PATH=/bin ./a.out", {"NCCL_ALGO": "Tree"}),
        ("$ NCCL_P2P_DISABLE=1 ./build/all_reduce_perf -g 8", {"NCCL_P2P_DISABLE": "1"}),
        ("0: NCCL_IB_DISABLE=1", {"NCCL_IB_DISABLE": "1"}),
        ("unhandled error (run with NCCL_DEBUG=INFO for details)", {}),
        ("node0:1:1 [0] NCCL INFO NET/OFI Setting NCCL_NET_FORCE_FLUSH=0", {}),
        ("# export NCCL_ALGO=Ring", {}),
        ("export NCCL_ALGO=$ALGO", {}),
        ("export NCCL_ALGO=Ring\nunset NCCL_ALGO", {}),
    ],
)
def test_variables_shown_as_set(tmp_path, line, expected):
    assert read_one(tmp_path, [line, *LOG.lines()]).nccl_settings == expected


def test_an_export_lasts_and_a_command_line_does_not(tmp_path):
    shell = ["export NCCL_ALGO=Ring", "mpirun -x NCCL_PROTO=LL all_reduce_perf"]
    first, second = read_all(tmp_path, shell + LOG.lines() + LOG.lines())
    assert first.nccl_settings == {"NCCL_ALGO": "Ring", "NCCL_PROTO": "LL"}
    assert second.nccl_settings == {"NCCL_ALGO": "Ring"}


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("agg iters: 1", "agg iters: 4", "aggregates 4"),
        ("warmup iters: 5", "warmup iters: 0", "no warm-up"),
        ("graph: 0", "graph: 0 unalign: 1", "unaligned"),
        ("      time", "   cputime", "CPU time"),
        ("# Using", "# Blocking Enabled: wait for completion\n# Using", "blocking"),
        ("# nThread", "./all_reduce_perf -b 8 -R 2\n# nThread", "registration"),
        ("# nThread", "./all_reduce_perf --average=3\n# nThread", "slowest rank"),
        ("# nThread", "./all_reduce_perf -z1\n# nThread", "blocking"),
    ],
)
def test_options_that_change_the_times_are_named(tmp_path, old, new, named):
    (warning,) = read_one(tmp_path, LOG.text().replace(old, new)).warnings
    assert named in warning
