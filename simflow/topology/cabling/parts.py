"""A network's parts, as InfiniBand's tools list them, and which of them are GPU servers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from simflow.errors import InputError
from simflow.topology.fabric import Inventory
from simflow.topology.host_list import natural_order, short_name
from simflow.topology.naming import listed
from simflow.units import counted, format_speed

T = TypeVar("T", int, float)

_MANAGED = re.compile(r"\w{1,8};([^:]+):[^/]*(/.*/.*)?.*")
_NOT_A_HOST = re.compile(
    r"mt\d{4,5}|mellanox|nvidia|qlogic|connectx.*|bluefield.*|localhost(?:\..*)?|ubuntu|debian|linux"
    r"|\(none\)|hca-\d+|mlx\d_\d+",
    re.I,
)
_MANAGER = re.compile(r"(?<![a-z])(?:ufm|opensm)", re.I)


class Device(NamedTuple):
    is_switch: bool
    description: str
    chassis: str


class Port(NamedTuple):
    device: str
    number: int


class Wire(NamedTuple):
    one: Port
    other: Port
    gbps: float


@dataclass
class Parts:
    devices: dict[str, Device] = field(default_factory=dict)
    """By GUID."""
    wires: list[Wire] = field(default_factory=list)
    lids: dict[Port, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class CabledNic(NamedTuple):
    label: str
    switch: str
    port: str
    gbps: float
    lid: int = 0


class Trunk(NamedTuple):
    """A cable between two switches."""

    switches: tuple[str, str]
    ports: tuple[str, str]
    gbps: float


@dataclass
class Cabling:
    """By name."""

    hosts: dict[str, list[CabledNic]]
    switches: list[str]
    trunks: list[Trunk]
    adapters_at: Mapping[str, int]
    """Of each switch, with those that were set aside."""
    warnings: list[str]
    inventory: Inventory | None = None


def commonest(values: Iterable[T]) -> T:
    """Of two that are as common, the larger."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))


def usual_count(counts: Sequence[int]) -> int:
    """Parts go missing and do not appear, so it is the largest that a quarter reach."""
    return sorted(counts, reverse=True)[(len(counts) - 1) // 4]


def network_of(parts: Parts, chosen: Sequence[str] | None, nics: int | None) -> Cabling:
    """`chosen` are the GPU servers, if the user named them, and `nics` how many each has."""
    name = _switch_names(parts)
    hosts: dict[str, list[CabledNic]] = defaultdict(list)
    trunks, inside_chassis, adapters_at = [], 0, Counter[str]()
    unnamed, aggregation, adapters, speeds = set(), set(), set(), []
    for wire in parts.wires:
        low, high = sorted(wire[:2], key=lambda port: parts.devices[port.device].is_switch)
        near, far = parts.devices[low.device], parts.devices[high.device]
        if "aggregation node" in near.description.lower():
            aggregation.add(low.device)
            continue
        speeds.append(wire.gbps)
        if near.is_switch:
            ends = name[low.device], name[high.device]
            trunks.append(Trunk(ends, (str(low.number), str(high.number)), wire.gbps))
            inside_chassis += near.chassis == far.chassis
        elif far.is_switch:
            adapters.add(low.device)
            adapters_at[name[high.device]] += 1
            host, *rest = near.description.split() or ["localhost"]
            if _NOT_A_HOST.fullmatch(host):
                unnamed.add(low.device)
                continue
            label = (rest[0] if rest else "nic") + f"/{low.number}" * (low.number > 1)
            lid = parts.lids.get(low, 0)
            hosts[host].append(
                CabledNic(label, name[high.device], str(high.number), wire.gbps, lid)
            )
    if not hosts:
        fix = "Set each adapter's description to its host's name, as rdma-ndd does"
        raise InputError("no adapter on a switch has a host name", fix)
    managers = [host for host in hosts if _MANAGER.search(host) and not chosen]
    others = _not_servers({host: hosts[host] for host in hosts if host not in managers}, nics)
    kept = (
        _chosen(hosts, chosen)
        if chosen
        else sorted({*hosts} - {*managers, *others}, key=natural_order)
    )
    if not kept:
        raise InputError("it has only fabric managers", "Name the GPU servers with --hosts")
    others = sorted({*hosts} - {*kept, *managers}, key=natural_order)
    gbps = commonest(speeds)
    inventory = Inventory(
        switches=len(name),
        switch_chassis=len({parts.devices[device].chassis for device in name}),
        switches_with_hosts=len(adapters_at),
        hosts=len(hosts),
        adapters=len(adapters),
        adapters_without_host_name=len(unnamed),
        aggregation_nodes=len(aggregation),
        fabric_managers=len(managers),
        other_hosts=len(others),
        host_links=adapters_at.total(),
        switch_to_switch_links=len(trunks),
        links_inside_a_chassis=inside_chassis,
        switch_to_switch_cables=len(trunks) - inside_chassis,
        common_speed_gbps=gbps,
        links_below_common_speed=sum(each < gbps for each in speeds),
        links_above_common_speed=sum(each > gbps for each in speeds),
    )
    aside = {
        "adapter with no host name": ("adapters with no host name", len(unnamed), []),
        "aggregation node": ("aggregation nodes", len(aggregation), []),
        "fabric manager": ("fabric managers", len(managers), managers),
        "storage or other host": ("storage or other hosts", len(others), others),
    }
    said = [
        counted(count, noun, plural) + f" ({listed(names)})" * bool(names)
        for noun, (plural, count, names) in aside.items()
        if count
    ]
    warnings = [f"Set aside: {', '.join(said)}. --hosts names the GPU servers."] * bool(said)
    servers = _without_storage_nics({host: hosts[host] for host in kept}, warnings)
    switches = sorted(name.values(), key=natural_order)
    return Cabling(servers, switches, trunks, adapters_at, parts.warnings + warnings, inventory)


def switch_name(description: str) -> str:
    """`leaf1` from `MF0;leaf1:MQM9700/U1`."""
    found = _MANAGED.fullmatch(description)
    return "_".join((found[1] + (found[2] or "") if found else description).split())


def _switch_names(parts: Parts) -> dict[str, str]:
    """Unmanaged switches all say the same, and get their GUIDs."""
    devices = parts.devices.items()
    names = {guid: switch_name(device.description) for guid, device in devices if device.is_switch}
    counts = Counter(name.lower() for name in names.values())
    return {
        guid: name if name and counts[name.lower()] == 1 else guid for guid, name in names.items()
    }


def _not_servers(hosts: Mapping[str, list[CabledNic]], nics: int | None) -> list[str]:
    """Those with half the usual NICs or fewer. One that is named like a server has lost NICs."""
    if not hosts:
        return []
    # Weighed by NICs, since small hosts may outnumber the servers.
    usual = nics or commonest(len(own) for own in hosts.values() for _ in own)
    form = {host: re.sub("[0-9]+", "0", host.lower()) for host in hosts}
    like_servers = {form[host] for host, own in hosts.items() if 2 * len(own) > usual}
    return [host for host in hosts if like_servers and form[host] not in like_servers]


def _chosen(hosts: Mapping[str, list[CabledNic]], chosen: Sequence[str]) -> list[str]:
    known = {short_name(host): host for host in hosts} | {host.lower(): host for host in hosts}
    found = {host: known.get(host.lower()) or known.get(short_name(host)) for host in chosen}
    if absent := [host for host, own in found.items() if own is None]:
        fix = "If they are down or their adapters have no name, leave them out of --hosts"
        raise InputError(f"no adapter belongs to {listed(absent)}", fix)
    return list(dict.fromkeys(filter(None, found.values())))


def _without_storage_nics(
    hosts: dict[str, list[CabledNic]], warnings: list[str]
) -> dict[str, list[CabledNic]]:
    """A NIC that is slower than most on nearly every host is so by design."""
    speeds = defaultdict(list)
    for nic in (nic for own in hosts.values() for nic in own):
        speeds[nic.label].append(nic.gbps)
    gbps, least = (
        commonest(each for own in speeds.values() for each in own),
        max(len(hosts) * 0.9, 3),
    )
    slower = {label for label, own in speeds.items() if sum(each < gbps for each in own) >= least}
    if slower:
        warnings.append(
            f"Set aside {listed(sorted(slower, key=natural_order))} of each server as NICs for "
            f"storage, since they are slower than the other NICs' {format_speed(gbps)}."
        )
    return {host: [nic for nic in own if nic.label not in slower] for host, own in hosts.items()}
