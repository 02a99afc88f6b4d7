import pytest

from simflow.errors import InputError
from simflow.names import Collective, Family, Group, NicKind


@pytest.mark.parametrize(
    "name", ["allreduce", "All-Reduce", " ALL_REDUCE ", "all_reduce_perf", "all_reduce_perf_mpi"]
)
def test_spellings_of_a_collective(name):
    assert Collective.parse(name) is Collective.ALLREDUCE


def test_spellings_of_other_names():
    assert (Group.parse("DP_EP"), Family.parse("nonrail")) == (Group.DP_EP, Family.NON_RAIL)


def test_an_unknown_name_gets_the_nearest_and_the_list():
    with pytest.raises(InputError, match=r"Did you mean allgather\? Choose from allreduce, "):
        Collective.parse("algather")
    with pytest.raises(InputError, match=r"unknown nic kind 'zzz'\. Choose from ib, roce"):
        NicKind.parse("zzz")


def test_bus_factors_are_those_of_nccl_tests():
    assert {str(collective): collective.bus_factor(8) for collective in Collective} == {
        "allreduce": 1.75,
        "allgather": 0.875,
        "reducescatter": 0.875,
        "alltoall": 0.875,
        "broadcast": 1,
        "reduce": 1,
        "sendrecv": 1,
    }
