"""An all-to-all's pairs as a few *blocks*, in each of which a GPU has one NIC for all its peers.

A block is a list of sources and a list of destinations, so it stands for their product. A healthy
rail fabric has one for each rail. The NICs are those that `between_given_nics` ends up with.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError
from simflow.routing.routes import ranges
from simflow_native.all_pairs import END, GroupServers
from simflow_native.connections import Nics
from simflow_native.distances import offsets
from simflow_native.jit import Flags, Ints, Longs, Records, records
from simflow_native.leaf_pairs import RECEIVERS, SENDERS, PairBlocks

Numbers = NDArray[np.integer]


@dataclass(frozen=True, eq=False)
class Attachment:
    """How GPUs reach the network."""

    nics: Nics
    domain: Ints
    """Per GPU."""
    head: Ints
    """Per link."""
    network: Ints
    """Per node: equal for the switches that are joined."""
    no_route: Callable[[int, int], InputError]

    def lanes(self, gpus: Numbers) -> Longs:
        return self.nics.first_nic[gpus + 1] - self.nics.first_nic[gpus]

    def network_of(self, nics: Ints) -> Ints:
        return self.network[self.head[nics]]

    def reach_of(self, gpus: Numbers) -> Longs:
        """Equal for those whose NVLink domains have NICs on the same networks."""
        network = self.network_of(self.nics.nic)
        if not len(network) or not np.ptp(network):
            return np.zeros(len(gpus), np.int64)
        domain = self.domain.repeat(np.diff(self.nics.first_nic)).astype(np.int64)
        domain, network = np.divmod(np.unique(domain << 32 | network), 1 << 32)
        tokens = np.random.default_rng(0).integers(1 << 62, size=len(self.network))
        reach = np.zeros(len(self.domain), np.int64)
        np.add.at(reach, domain, tokens[network])
        return reach[self.domain[gpus]]

    def first_nic_that(self, gpus: Numbers, suits: Callable[[Longs, Ints], Flags]) -> Ints:
        """Round each GPU's domain from itself; -1 if none. `suits` gets indices and their NICs."""
        found, at = np.full(len(gpus), -1, np.int32), gpus.copy()
        waiting = np.arange(len(gpus))
        while len(waiting):
            for lane in range(self.lanes(at[waiting]).max()):
                asked = waiting[(self.lanes(at[waiting]) > lane) & (found[waiting] < 0)]
                nic = self.nics.nic[self.nics.first_nic[at[asked]] + lane]
                found[asked] = np.where(suits(asked, nic), nic, -1)
            at[waiting] = self.nics.next_in_domain[at[waiting]]
            waiting = waiting[(found[waiting] < 0) & (at[waiting] != gpus[waiting])]
        return found

    def nic_on(self, network: Ints, gpus: Numbers) -> Ints:
        return self.first_nic_that(gpus, lambda at, nic: self.network_of(nic) == network[at])


class _Crowds(NamedTuple):
    """A crowd is the members of a group that reach the same networks: as a rule, all of them."""

    gpu: Ints
    """In order of group, crowd and NVLink domain."""
    first: Longs
    """Per crowd."""
    group: Longs
    ranks: int
    in_domain: Longs
    """Per member: the range of those that share its group and domain."""


class _Ports(NamedTuple):
    """For each crowd, every lane of every member of its group: where its traffic arrives."""

    crowd: Longs
    member: Longs
    lane: Longs
    nic: Ints
    is_moved: Flags
    """The crowd cannot reach the lane's own NIC, so this is another of the domain."""


class _Kinds(NamedTuple):
    """All that decides a source's NIC, and a pair's hash and load. A block has one kind."""

    crowd: Longs
    place: Ints
    """The destination's, in its server."""
    lane: Longs
    lanes: Longs
    network: Ints
    is_moved: Flags
    borrows: Flags


def pair_blocks(fabric: Attachment, members: Ints, sender: Ints) -> tuple[GroupServers, PairBlocks]:
    """For the arguments of `Router.route_all_pairs`. Latencies are left to `set_latencies`."""
    members = np.take_along_axis(members, fabric.domain[members].argsort(kind="stable"), axis=1)
    domains = fabric.domain[members]
    crowds = _crowds(fabric, members, np.flatnonzero(domains[:, 0] != domains[:, -1]))
    ports, kinds, first_port = _in_blocks(fabric, crowds, _ports(fabric, crowds), sender)
    size, group = np.diff(crowds.first)[kinds.crowd], crowds.group[kinds.crowd]
    first_source, block = np.r_[0, np.cumsum(size)], _owners(first_port)

    # Pairs inside an NVLink domain are taken out of the product.
    is_own = _owners(crowds.first)[ports.member] == ports.crowd
    shift = first_source[block] - crowds.first[ports.crowd]
    neighbours = (crowds.in_domain[ports.member] + shift[:, None]) * is_own[:, None]
    opened, closed = (np.bincount(each, minlength=first_source[-1] + 1) for each in neighbours.T)
    peers = np.diff(first_port).repeat(size) - np.cumsum(opened - closed)[:-1]
    sources = _sources(fabric, crowds, kinds, _owners(first_source), sender)
    sources["load"] = peers / kinds.lanes.repeat(size)
    destinations = records(END, len(block), gpu=crowds.gpu[ports.member], nic=ports.nic)
    destinations["load"] = (size[block] - np.diff(neighbours)[:, 0]) / kinds.lanes[block]
    destinations["domain"] = fabric.domain[destinations["gpu"]]

    key = _owners(first_source).astype(np.int64) << 32 | fabric.head[sources["nic"]]
    by_leaf = np.argsort(key, kind="stable")
    sources, first = sources.take(by_leaf), _runs(key[by_leaf])
    senders_by_domain = np.empty(len(sources), np.int32)
    senders_by_domain[by_leaf] = _owners(first)
    first_senders = np.searchsorted(first, first_source)
    senders = _under_leaves(fabric, SENDERS, sources, first)

    receivers = _under_leaves(fabric, RECEIVERS, destinations, _runs(block, fabric.head[ports.nic]))
    own = block[receivers["first"]]
    receivers["group"], receivers["lane"] = group[own], kinds.lane[own]
    receivers["load"] = 1 / kinds.lanes[own]
    receivers["first_senders"], receivers["end_senders"] = first_senders.take([own, own + 1])
    receivers = receivers.take(np.lexsort((receivers["leaf"], receivers["group"])))

    first_end = np.array([first_source, first_port]).take(offsets(group, len(members)), axis=1)
    return (
        GroupServers(members, domains, sources, destinations, first_end, np.zeros(len(members))),
        PairBlocks(sources, destinations, senders, receivers, senders_by_domain, neighbours),
    )


def set_latencies(blocks: PairBlocks) -> None:
    """Those under each leaf, once the sources and destinations have theirs."""
    for runs, ends in ((blocks.senders, blocks.sources), (blocks.receivers, blocks.destinations)):
        order = np.argsort(runs["first"], kind="stable")
        runs["latency"][order] = np.maximum.reduceat(ends["latency"], runs["first"][order])


def _crowds(fabric: Attachment, members: Ints, groups: Longs) -> _Crowds:
    """Of `groups`, which span NVLink domains."""
    gpu, group = members[groups].ravel(), groups.repeat(members.shape[1])
    for at in np.flatnonzero(fabric.lanes(gpu) == 0)[:1]:
        peers = members[group[at]]
        raise fabric.no_route(peers[fabric.domain[peers] != fabric.domain[gpu[at]]][0], gpu[at])
    reach = fabric.reach_of(gpu)
    order = np.lexsort((reach, group))
    gpu, first = gpu[order], _runs(group, reach[order])
    segments = _runs(group, fabric.domain[gpu])
    in_domain = np.c_[segments[:-1], segments[1:]].repeat(np.diff(segments), axis=0)
    return _Crowds(gpu, first, group[first[:-1]], members.shape[1], in_domain)


def _ports(fabric: Attachment, crowds: _Crowds) -> _Ports:
    first = crowds.first[:-1]
    member = (first - first % crowds.ranks)[:, None] + np.arange(crowds.ranks)
    lanes = fabric.lanes(crowds.gpu[member.ravel()])
    member, lane = member.ravel().repeat(lanes), ranges(np.zeros_like(lanes), lanes)
    crowd = np.arange(len(first)).repeat(crowds.ranks).repeat(lanes)
    source, gpu = crowds.gpu[first[crowd]], crowds.gpu[member]
    nic = fabric.nics.nic[fabric.nics.first_nic[gpu] + lane]
    is_moved = fabric.nic_on(fabric.network_of(nic), source) < 0
    source, gpu = source[is_moved], gpu[is_moved]
    nic[is_moved] = fabric.first_nic_that(
        gpu, lambda at, other: fabric.nic_on(fabric.network_of(other), source[at]) >= 0
    )
    for at in np.flatnonzero(nic[is_moved] < 0)[:1]:
        raise fabric.no_route(source[at], gpu[at])
    return _Ports(crowd, member, lane, nic, is_moved)


def _in_blocks(
    fabric: Attachment, crowds: _Crowds, ports: _Ports, sender: Ints
) -> tuple[_Ports, _Kinds, Longs]:
    """The ports in order of block and leaf, each block's kind, and where its ports begin."""
    gpu = crowds.gpu[ports.member]
    kinds = _Kinds(
        ports.crowd,
        gpu % (sender.shape[1] if (sender != sender[:, :1]).any() else 1),
        ports.lane,
        fabric.lanes(gpu),
        fabric.network_of(ports.nic),
        ports.is_moved,
        fabric.nics.borrows[gpu],
    )
    order = np.lexsort((fabric.head[ports.nic], *kinds[::-1]))
    first = _runs(*(each[order] for each in kinds))
    return (
        _Ports._make(each[order] for each in ports),
        _Kinds._make(each[order[first[:-1]]] for each in kinds),
        first,
    )


def _sources(
    fabric: Attachment, crowds: _Crowds, kinds: _Kinds, block: Ints, sender: Ints
) -> Records:
    """Each block's crowd in turn, with no loads."""
    gpu = crowds.gpu[ranges(crowds.first[kinds.crowd], np.diff(crowds.first)[kinds.crowd])]
    via, network = sender[gpu, kinds.place[block]], kinds.network[block]
    nic = fabric.nics.nic[fabric.nics.first_nic[via] + kinds.lane[block] % fabric.lanes(via)]
    is_astray = kinds.is_moved[block] | (fabric.network_of(nic) != network)
    nic[is_astray] = fabric.nic_on(network[is_astray], gpu[is_astray])
    pxn = ~(is_astray | kinds.borrows[block] | fabric.nics.borrows[via])
    return records(END, len(gpu), gpu=gpu, nic=nic, domain=fabric.domain[gpu], pxn=pxn)


def _under_leaves(fabric: Attachment, dtype: np.dtype[Any], ends: Records, first: Longs) -> Records:
    leaf = fabric.head[ends["nic"][first[:-1]]]
    return records(dtype, len(leaf), first=first[:-1], end=first[1:], leaf=leaf)


def _runs(*columns: NDArray[Any]) -> Longs:
    """Where each run of equal rows begins, and where the last ends."""
    begins = np.ones(len(columns[0]) + 1, np.bool_)
    begins[1:-1] = np.any([each[1:] != each[:-1] for each in columns], axis=0)
    return np.flatnonzero(begins)


def _owners(first: Longs) -> Ints:
    """Per item: its run."""
    return np.arange(len(first) - 1, dtype=np.int32).repeat(np.diff(first))
