import pytest

from simflow.errors import InputError
from simflow.names import Group
from simflow.workload.groups import ParallelLayout
from simflow.workload.simai.layers import ROW_GROUPS

TP, EP, DP, PP = 2, 3, 6, 2


def simai_group(group, rank):
    stage_start, t, d = rank - rank % (TP * DP), rank % TP, rank % (TP * DP) // TP
    ranks = {
        Group.TP: [TP * d + j for j in range(TP)],
        Group.DP: [t + TP * j for j in range(DP)],
        Group.EP: [t + TP * (EP * (d // EP) + j) for j in range(EP)],
        Group.DP_EP: [t + TP * (d % EP + EP * j) for j in range(DP // EP)],
    }
    return tuple(stage_start + member for member in ranks[group])


@pytest.mark.parametrize("group", ROW_GROUPS)
def test_groups_are_simais_within_each_stage(group):
    gpus = TP * DP * PP
    members = ParallelLayout(gpus, TP, EP, PP).members(group)
    assert sorted(map(tuple, members)) == sorted({simai_group(group, rank) for rank in range(gpus)})


def test_layouts_that_do_not_divide():
    with pytest.raises(InputError, match=r"TP x PP = 6 does not divide 16 GPUs.*12 or 18"):
        ParallelLayout(16, tp=6)
    with pytest.raises(InputError, match=r"EP = 3 does not divide DP = 16 / 2 = 8.*2 or 4"):
        ParallelLayout(16, tp=2, ep=3)
