import pytest

from simflow.errors import InputError
from simflow.names import Collective, Group, Phase
from simflow.workload.simai.file import read_workload, write_workload
from simflow.workload.simai.generate import collective_workload, default_workload_name
from simflow.workload.simai.layers import GroupCollective, RowPhase, Workload, WorkloadRow


def test_a_row_a_size_in_the_order_given():
    workload = collective_workload("All_Reduce", dp=4, tp=2, sizes=["16M", 1000, "1GB", 0, "1536K"])
    assert (workload.gpus, workload.tp, workload.ep, workload.warnings) == (8, 2, 1, ())
    assert [layer.name.removeprefix("allreduce_") for layer in workload.layers] == [
        "16MiB",
        "1000B",
        "1000000000B",
        "0B",
        "1536KiB",
    ]
    sent = GroupCollective(Collective.ALLREDUCE, Group.DP, 16 << 20)
    assert workload.layers[0] == WorkloadRow("allreduce_16MiB", weight_gradient=RowPhase(0, sent))


@pytest.mark.parametrize(
    ("sizes", "mib"),
    [(None, [1, 4, 16, 64, 256, 1024]), ([], [1, 4, 16, 64, 256, 1024]), ("16M", [16])],
)
def test_sizes(sizes, mib):
    layers = collective_workload("allgather", tp=8, sizes=sizes).layers
    assert [layer.forward.communication.size_bytes for layer in layers] == [m << 20 for m in mib]


@pytest.mark.parametrize(
    ("collective", "options", "group", "column", "gpus"),
    [
        ("allreduce", {"tp": 8}, "tp", "fwd", 8),
        ("allreduce", {"tp": 8, "dp": 2}, "dp", "wg", 16),
        ("allreduce", {"tp": 8, "dp": 2, "group": "TP"}, "tp", "fwd", 16),
        ("allreduce", {"ep": 4}, "ep", "fwd", 4),
        ("allreduce", {"dp": 8, "ep": 4}, "dp", "wg", 8),
        ("allreduce", {"dp": 8, "ep": 4, "group": "dp_ep"}, "dp-ep", "wg", 8),
        ("alltoall", {"dp": 8, "ep": 4}, "dp", "wg", 8),
        ("alltoall", {"dp": 8}, "dp", "wg", 8),
    ],
)
def test_the_group_is_in_the_column_that_simai_needs(
    tmp_path, collective, options, group, column, gpus
):
    workload = collective_workload(collective, **options)
    assert workload.gpus == gpus
    assert workload.layers[0].phases[Phase(column)].communication.group == group
    assert write_workload(workload, tmp_path / "w") == ()
    assert read_workload(tmp_path / "w") == workload


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "tp group has one rank"),
        ({"tp": 8, "dp": 1}, "dp group has one rank"),
        ({"dp": 8, "group": "ep"}, "ep group has one rank"),
        ({"ep": 4, "group": "dp-ep"}, "dp-ep group has one rank"),
        ({"dp": 8, "ep": 4}, "--ep 4 does not change the dp group"),
    ],
)
def test_warnings(options, words):
    (warning,) = collective_workload("allreduce", **options).warnings
    assert words in warning


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dp": 0}, "dp is 0"),
        ({"tp": -1}, "tp is -1"),
        ({"ep": 0}, "ep is 0"),
        ({"tp": 2, "dp": 1 << 20}, "2,097,152 GPUs, over the limit of 1,048,576"),
        ({"dp": 8, "ep": 3}, "ep 3 does not divide dp 8. Use --ep 2 or 4, or --dp 6 or 9."),
        ({"dp": 2, "ep": 8}, "Use --ep 2, or --dp 8."),
        ({"group": "pp"}, "cannot run on the pp group"),
        ({"group": "cluster"}, "unknown group 'cluster'. Choose from tp, dp, ep, dp-ep."),
        ({"sizes": ["big"]}, "'big' is not a size"),
    ],
)
def test_errors(options, words):
    with pytest.raises(InputError) as raised:
        collective_workload("allreduce", **options)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("workload", "name"),
    [
        (collective_workload("allreduce", dp=2048), "allreduce_dp_tp1_dp2048.txt"),
        (
            collective_workload("alltoall", tp=2, dp=8, ep=4, group="ep"),
            "alltoall_ep_tp2_dp8_ep4.txt",
        ),
        (Workload((WorkloadRow("idle"),), gpus=None), "workload_tp1.txt"),
    ],
)
def test_default_name(workload, name):
    assert default_workload_name(workload) == name
