"""Builds a fabric from a network's named parts, and from options for what is in its servers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from simflow.errors import InputError
from simflow.topology.cabling.parts import CabledNic, Cabling, commonest
from simflow.topology.fabric import Cables, Fabric, Names, NodeKind
from simflow.topology.formats.server_topo import ServerTopo
from simflow.topology.generate import NETWORK_LATENCY_US, fabric_around, servers_of
from simflow.topology.host_list import natural_order
from simflow.topology.options import Design
from simflow.topology.wiring import gpus_of_nic, intra_cables

_NUMBERED = re.compile(r"(?:mlx\d_|nic)(\d+)|hca-(\d+)", re.I)

Slotted = list[tuple[int, CabledNic]]
"""A server's NICs, each with its place in the usual server."""


def in_gpu_order(
    hosts: Mapping[str, list[CabledNic]], topo: ServerTopo | None
) -> dict[str, list[CabledNic]]:
    """By name, or as the server's topology pairs them with GPUs. That leaves out other NICs."""
    by_name = {
        host: sorted(own, key=lambda nic: natural_order(nic.label)) for host, own in hosts.items()
    }
    if topo is None:
        return by_name
    place = {name: index for index, name in enumerate(topo.nics)}
    by_number = {_number(name): place[name] for name in place}
    labels = {nic.label for own in hosts.values() for nic in own}
    known = {
        label: place.get(label, by_number.get(_number(label)))
        for label in labels
        if label in place or _number(label) is not None
    }
    # Names such as `ibp11s0f0` follow the bus, as the devices' numbers do.
    for own in by_name.values():
        for names in (topo.all_nics, sorted(topo.nics, key=natural_order)):
            if len(own) == len(names):
                known = {
                    nic.label: place.get(name) for nic, name in zip(own, names, strict=True)
                } | known
    paired = {
        host: sorted(
            (nic for nic in own if known.get(nic.label) is not None),
            key=lambda nic: known[nic.label] or 0,
        )
        for host, own in by_name.items()
    }
    if max(map(len, paired.values())) < len(topo.nics):
        raise InputError(
            f"no host has all the NICs of --server-topo ({', '.join(topo.nics)})",
            "Give the topology of one of these servers",
        )
    return paired


def _number(label: str) -> int | None:
    """`HCA-1` is `mlx5_0`."""
    found = _NUMBERED.fullmatch(label)
    return found and (int(found[1]) if found[1] else int(found[2]) - 1)


def slotted(hosts: Mapping[str, list[CabledNic]], usual: int) -> list[Slotted]:
    """A server that lacks a NIC gets a gap, which its names or else its leaves place."""
    whole = [own for own in hosts.values() if len(own) == usual]
    namings = Counter(tuple(nic.label for nic in own) for own in whole)
    slots_at = defaultdict(list)
    for own in whole:
        for slot, nic in enumerate(own):
            slots_at[nic.switch].append(slot)
    rail = {leaf: commonest(slots) for leaf, slots in slots_at.items()}

    def slots_of(own: list[CabledNic]) -> Sequence[int]:
        if len(own) >= usual:
            return [index % usual for index in range(len(own))]
        # A device that vanishes from the bus shifts the numbers of those after it.
        by_leaf = [rail.get(nic.switch, -1) for nic in own]
        if len(own) > 1 and min(by_leaf) >= 0 and by_leaf == sorted(set(by_leaf)):
            return by_leaf
        labels = {nic.label for nic in own}
        naming = next((each for each, _ in namings.most_common() if labels <= set(each)), None)
        if naming and len(labels) == len(own):
            return [naming.index(nic.label) for nic in own]
        return range(len(own))

    return [list(zip(slots_of(own), own, strict=True)) for own in hosts.values()]


def assembled(network: Cabling, design: Design, domains: Sequence[int] | None) -> Fabric:
    """`domains` gives each server's NVLink domain, where those span servers."""
    servers, gpus = servers_of(design), design.gpus
    inside, nvswitches = intra_cables(servers), design.servers * servers.nvswitches_each
    if domains is not None:
        most = max(Counter(domains).values())
        design = replace(design, nvlink_domain=most * design.gpus_per_server)
        if list(domains) != [server // most for server in range(design.servers)]:
            # Domains differ in size, so each gets one NVSwitch for all its GPUs.
            design, nvswitches = (
                replace(design, nvlink_domain=design.gpus_per_server),
                max(domains) + 1,
            )
            inside.ends[:, 1] = gpus + np.array(domains)[inside.ends[:, 1] - gpus]
    node = {name: gpus + nvswitches + index for index, name in enumerate(network.switches)}
    rows = [*_nic_rows(network, design, node)]
    rows += [(*map(node.get, trunk.switches), trunk.gbps, *trunk.ports) for trunk in network.trunks]  # type: ignore[misc]
    one, other, gbps, *labels = zip(*rows, strict=True)
    zeros = np.zeros(len(rows))
    outside = Cables(
        np.array([one, other], np.int32).T, np.array(gbps, float), zeros + NETWORK_LATENCY_US, zeros
    )
    ports = np.r_[np.full((len(inside), 2), ""), np.array(labels).T]
    kinds = np.repeat(np.array(list(NodeKind), np.int8), [gpus, nvswitches, len(node)])
    lids = {
        f"{host}:{nic.label}": nic.lid
        for host, own in network.hosts.items()
        for nic in own
        if nic.lid
    }
    names = Names(
        hosts=tuple(network.hosts),
        switches=tuple(network.switches),
        tiers=_tiers(network),
        cables_are_assumed=network.inventory is None,
        inventory=network.inventory,
        lids=lids,
    )
    cables = replace(Cables.concatenate([inside, outside]), ports=ports)
    return replace(fabric_around(design, kinds, cables, tuple(network.warnings)), names=names)


def _nic_rows(
    network: Cabling, design: Design, node: Mapping[str, int]
) -> Iterator[tuple[int, int, float, str, str]]:
    size, usual = design.gpus_per_server, design.nics_per_server
    users = [gpus_of_nic(slot, usual, size) for slot in range(usual)]
    for server, own in enumerate(slotted(network.hosts, usual)):
        for slot, nic in own:
            for gpu in users[slot]:
                gbps = nic.gbps / len(users[slot])
                yield server * size + gpu, node[nic.switch], gbps, nic.label, nic.port


def _tiers(network: Cabling) -> tuple[int, ...]:
    """By distance from the leaves. A stray host makes no spine a leaf, and an empty leaf is one."""
    peers: dict[str, set[str]] = {name: set() for name in network.switches}
    for one, other in (trunk.switches for trunk in network.trunks):
        peers[one].add(other)
        peers[other].add(one)
    load = {name: network.adapters_at.get(name, 0) for name in peers}
    leaves = {
        name
        for name in peers
        if load[name] and sum(load[peer] > 2 * load[name] for peer in peers[name]) < 2
    }
    if network.inventory:
        above = {frozenset(peers[leaf]) for leaf in leaves}
        spines = set().union(*above)
        for name in peers.keys() - leaves - spines:
            if any(2 * len(peers[name] & each) > len(peers[name] | each) for each in above):
                leaves.add(name)
    tier, queue = dict.fromkeys(leaves, 1), list(leaves)
    for name in queue:
        for peer in peers[name] - tier.keys():
            tier[peer] = tier[name] + 1
            queue.append(peer)
    return tuple(tier.get(name, -1) for name in network.switches)
