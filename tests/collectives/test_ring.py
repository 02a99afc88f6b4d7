from collections import Counter

import numpy as np
import pytest

import simflow
from simflow.collectives.communicator import Communicator
from simflow.collectives.ring import (
    lay_out_chains,
    lay_out_rings,
    ring_counts,
    segments_of,
    visit_servers,
)
from simflow.graph.tasks import Members
from simflow.names import Routing
from simflow.topology.links import Tier
from tests.fabrics import router_of


def communicator_of(gpus, members=None, **options):
    router = router_of(simflow.build_fabric(gpus, **options), Routing.ECMP, 0, True)
    members = np.arange(gpus)[None] if members is None else members
    return Communicator(router, Members(np.array(members, np.int32)))


def rings_of(communicator):
    return lay_out_rings(communicator, ring_counts(communicator).max(), cross_nic=2)


def link_loads(communicator, tier):
    routes = rings_of(communicator).routes
    links = communicator.router.links
    return np.bincount(routes.link, routes.load, len(links.head))[links.tier == tier]


@pytest.mark.parametrize("seed", range(40))
def test_every_ring_visits_each_member_of_its_group_once(seed):
    rng = np.random.default_rng(seed)
    size, groups = int(rng.integers(1, 9)), int(rng.integers(1, 4))
    gpus = size * 6
    members = rng.permutation(gpus)[: groups * rng.integers(2, gpus // groups + 1)].reshape(
        groups, -1
    )
    options = {"nics_per_server": int(rng.integers(1, 17)), "intra": ["switch", "mesh"][seed % 2]}
    communicator = communicator_of(gpus, members, gpus_per_server=size, **options)
    connections = rings_of(communicator).pairs
    sources = connections.source.reshape(-1, members.shape[1])
    assert (connections.destination == np.roll(sources, -1, axis=1).ravel()).all()
    assert (
        np.sort(sources) == np.sort(members).repeat(ring_counts(communicator).max(), axis=0)
    ).all()


def plain_visit(communicator, segment, ring, cross_nic):
    """A segment's GPUs in order, and the NICs by which the ring comes and goes."""
    nics, group = communicator.nics, communicator.group_of_segment[segment]
    gpus = communicator.members[communicator.segment_of_member == segment].tolist()
    rings, mesh = ring_counts(communicator)[group], communicator.in_full_mesh[segment]
    ring, size = ring % rings, len(gpus)

    def path(start, size):
        steps = [(turn + 1) // 2 * (-1) ** (turn + 1) if mesh else turn for turn in range(size)]
        return [gpus[(start + step) % size] for step in steps]

    if communicator.segments_in_group[group] == 1:
        order = [*path(ring, size - 1), gpus[-1]] if mesh and size > 1 else path(ring, size)
        return order[:: -1 if ring >= (max(size - 1, 1) if mesh else 1) else 1], -1, -1
    count = nics.count[segment]
    spacing = max(count // rings, 1)
    owners = nics.owners[segment] // spacing
    shift = ((owners + 1) // 2 if mesh else -1) if cross_nic and owners > 1 else 0
    ends = [nics.first[segment] + each % rings * spacing % count for each in (ring, ring + shift)]
    entry, exit_ = nics.position[ends]
    order = path(entry, size)
    if entry != exit_:
        place = order.index(gpus[exit_])
        order[place], order[-1] = order[-1], order[place]
    way = -1 if cross_nic == 2 and (segment - communicator.first_segment[group]) % 2 else 1
    return order[::way], *nics.nic[ends][::way]


@pytest.mark.parametrize("seed", range(60))
def test_the_order_of_visits_is_that_of_a_plain_reference(seed):
    rng = np.random.default_rng(seed)
    size, groups, cross_nic = int(rng.integers(1, 9)), int(rng.integers(1, 4)), seed % 3
    gpus = size * 6
    order = rng.permutation(gpus) if seed % 4 < 2 else np.arange(gpus)
    members = order[: groups * rng.integers(2, gpus // groups + 1)].reshape(groups, -1)
    options = {"nics_per_server": int(rng.integers(1, 17)), "intra": ["switch", "mesh"][seed % 2]}
    communicator = communicator_of(gpus, members, gpus_per_server=size, **options)
    visits = visit_servers(segments_of(communicator), range(3, 20), cross_nic)
    for row, ring in enumerate(range(3, 20)):
        gpu, nic_in, nic_out = (each[:, row].ravel() for each in visits)
        for segment, first in enumerate(communicator.first_member):
            end = first + communicator.segment_size[segment]
            found = gpu[first:end].tolist(), nic_in[first], nic_out[end - 1]
            assert found == plain_visit(communicator, segment, ring, cross_nic)


@pytest.mark.parametrize("nics", [1, 2, 3, 4, 8, 16])
@pytest.mark.parametrize("intra", ["switch", "mesh"])
def test_each_nic_carries_one_ring_each_way(nics, intra):
    communicator = communicator_of(40, nics_per_server=nics, intra=intra)
    assert link_loads(communicator, Tier.NIC).tolist() == [1] * (2 * 5 * nics)


@pytest.mark.parametrize("intra", ["switch", "mesh"])
def test_rings_stay_on_their_rails(intra):
    assert not link_loads(communicator_of(64, switch_ports=16, intra=intra), Tier.UPLINK).any()


@pytest.mark.parametrize("gpus", range(2, 10))
def test_rings_in_a_mesh_load_every_link_alike(gpus):
    communicator = communicator_of(gpus, gpus_per_server=gpus, intra="mesh")
    assert len(set(link_loads(communicator, Tier.INTRA))) == 1


def test_a_group_uses_only_the_nics_of_its_own_gpus():
    assert ring_counts(communicator_of(32, np.arange(32).reshape(-1, 4).T)).tolist() == [2] * 4


@pytest.mark.parametrize("to_root", [False, True])
def test_chains_start_or_end_at_rank_0(to_root):
    communicator = communicator_of(24, [np.roll(np.arange(24), 5)])
    chains = lay_out_chains(communicator, 8, True, to_root).pairs
    once = Counter(chains.source if to_root else chains.destination)
    assert once == {gpu: 8 for gpu in range(24) if gpu != 19}
