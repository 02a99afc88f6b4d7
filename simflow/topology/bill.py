"""A fabric's bill of materials: switches, NICs, optics and cables, with their cost and power."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from simflow.hardware.prices import Prices, built_in_prices, nominal_gbps
from simflow.topology.fabric import Fabric, NodeKind
from simflow.topology.links import Links, Tier
from simflow.units import counted

COPPER_REACH_GPUS = 72
"""A rack or two."""

Part = Literal["switches", "NICs", "optics", "cables"]


class BillItem(BaseModel, frozen=True, defer_build=True):
    part: Part
    description: str
    count: int
    unit_usd: float
    cost_usd: float
    power_kw: float
    is_quoted: bool
    """Whether the price is the user's. The built-in ones are rough."""


class Bill(BaseModel, frozen=True, defer_build=True):
    """Of the network. Servers, with their GPUs and NVLink, are not in it."""

    switches: int
    nics: int
    cables: int
    """Links outside servers."""
    copper_cables: int
    optics: int
    """Modules to buy. One may serve several links."""
    twin_port_optics: int
    cost_usd: float
    power_kw: float
    items: list[BillItem]
    notes: list[str]


@dataclass(frozen=True)
class _Line:
    part: Part
    description: str
    count: int
    key: str
    """Of its price, without the unit."""
    gbps: float
    units: float = 1
    """Of that price, in one."""


def bill_of(fabric: Fabric, links: Links, prices: Prices) -> Bill:
    lines = [line for line in _Counter(fabric, links, prices).lines() if line.count]
    items, scaled = [], set()
    for line in lines:
        usd = prices.link(f"{line.key}_usd", line.gbps)
        watts = 0 if line.part == "cables" else prices.link(f"{line.key}_w", line.gbps).value
        scaled |= {line.gbps} if usd.scaled_from_gbps else set()
        items.append(
            BillItem(
                part=line.part,
                description=line.description,
                count=line.count,
                unit_usd=usd.value * line.units,
                cost_usd=usd.value * line.units * line.count,
                power_kw=watts * line.units * line.count / 1e3,
                is_quoted=usd.is_quoted,
            )
        )

    def total(*names: str) -> int:
        return sum(line.count for line in lines if line.part in names or line.key in names)

    unused = []
    if prices.quotes.link and lines and not any(item.is_quoted for item in items):
        tables = " and ".join(dict.fromkeys(f"[link.{line.gbps:g}]" for line in lines))
        unused.append(f"No price of --prices applies: this fabric's parts are under {tables}.")
    return Bill(
        switches=total("switches"),
        nics=total("NICs"),
        cables=total("cables"),
        copper_cables=total("copper"),
        optics=total("optics"),
        twin_port_optics=total("twin_optic"),
        cost_usd=sum(item.cost_usd for item in items),
        power_kw=sum(item.power_kw for item in items),
        items=items,
        notes=[*unused, *_notes(fabric, items, sorted(scaled))],
    )


def is_copper(fabric: Fabric, links: Links, nics: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Per NIC: its switch's servers are few enough to stand within reach of it."""
    switch = links.head[links.nic].astype(np.int64)
    pairs = np.sort(switch * fabric.servers + links.nic_user // fabric.gpus_per_server)
    distinct = pairs[np.diff(pairs, prepend=-1) > 0]
    gpus_served = np.bincount(distinct // fabric.servers) * fabric.gpus_per_server
    return gpus_served[links.head[nics]] <= COPPER_REACH_GPUS


class _Counter:
    """Where a NIC is split into ports, each is a lane of parts that have the NIC's whole speed."""

    def __init__(self, fabric: Fabric, links: Links, prices: Prices) -> None:
        self._fabric, self._links, self._prices = fabric, links, prices
        self._nics = np.flatnonzero(np.bincount(links.nic))
        self._uplinks = np.flatnonzero(links.tier == Tier.UPLINK)
        self._split = fabric.parts.ports_per_nic if fabric.parts else 1
        self._port_gbps = float(links.gbps[self._nics].max(initial=0))

    def lines(self) -> Iterator[_Line]:
        links, nics, uplinks = self._links, self._nics, self._uplinks
        speeds, code = np.unique(links.gbps[np.r_[nics, uplinks]], return_inverse=True)
        lanes = [self._split if gbps == self._port_gbps else 1 for gbps in speeds.tolist()]
        kinds = [(nominal_gbps(gbps * own), own) for gbps, own in zip(speeds, lanes, strict=True)]
        distinct = sorted(set(kinds))
        kind = np.array([distinct.index(each) for each in kinds], np.int64)[code]
        yield from self._switches(np.r_[nics, uplinks], kind, distinct)
        on_copper = is_copper(self._fabric, links, nics)
        commonest = np.bincount(kind[len(nics) :], minlength=1).argmax()
        names = self._fabric.names
        inside = names.inventory.links_inside_a_chassis if names and names.inventory else 0
        for index, (gbps, own_lanes) in enumerate(distinct):
            of_nics, of_uplinks = np.split(kind == index, [len(nics)])
            copper, optical = nics[of_nics & on_copper], nics[of_nics & ~on_copper]
            yield from self._of_speed(
                gbps,
                own_lanes,
                len(copper),
                optical,
                uplinks[of_uplinks],
                inside * (index == commonest),
            )

    def _switches(
        self, ends: NDArray[np.intp], kind: NDArray[np.int64], kinds: list[tuple[float, int]]
    ) -> Iterator[_Line]:
        """A switch has the speed of its fastest port. If no option gives its size, it is as large
        as the fullest of that speed."""
        fabric, switch = self._fabric, self._links.head[ends]
        is_switch = fabric.node_kind == NodeKind.SWITCH
        gbps = np.array([gbps / lanes for gbps, lanes in kinds])[kind]
        used_gbps, fastest = np.bincount(switch, gbps, len(is_switch)), np.full(len(is_switch), -1)
        np.maximum.at(fastest, switch, kind)
        for index in np.unique(fastest[is_switch & (fastest >= 0)]).tolist():
            (speed, lanes), own = kinds[index], is_switch & (fastest == index)
            ports = 4 * int(np.ceil(used_gbps[own].max() * lanes / speed / 4 - 1e-9))
            ports = (fabric.parts and fabric.parts.switch_ports) or ports
            description = f"switch, {ports:,} x {speed / lanes:g}G"
            yield _Line("switches", description, int(own.sum()), "switch", speed, ports / lanes)

    def _of_speed(
        self,
        gbps: float,
        lanes: int,
        copper: int,
        optical_nics: NDArray[np.intp],
        uplinks: NDArray[np.intp],
        inside_chassis: int,
    ) -> Iterator[_Line]:
        """`uplinks` has each cable both ways."""
        speed, lane = f"{gbps:g}G", f"{gbps / lanes:g}G"
        yield _Line("NICs", f"NIC, {speed}", (copper + len(optical_nics)) // lanes, "nic", gbps)
        is_twin = bool(self._prices.link("twin_port", gbps).value)
        served = lanes * (1 + is_twin)
        ends = np.bincount(self._links.head[np.r_[optical_nics, uplinks]])
        in_switches = max(0, int((-(-ends // served)).sum()) - 2 * inside_chassis // served)
        single = -(-len(optical_nics) // lanes) + in_switches * (not is_twin)
        yield _Line("optics", f"optic, {speed}", single, "optic", gbps)
        twins = in_switches * is_twin
        yield _Line("optics", f"twin-port optic, 2 x {speed}", twins, "twin_optic", gbps)
        between = max(0, len(uplinks) // 2 - inside_chassis)
        for description, count, key in (
            (f"copper cable to a NIC, {lane}", copper, "copper"),
            (f"fibre to a NIC, {lane}", len(optical_nics), "nic_fibre"),
            (f"fibre between switches, {lane}", between, "switch_fibre"),
        ):
            yield _Line("cables", description, count, key, gbps, 1 / lanes)


def _notes(fabric: Fabric, items: list[BillItem], scaled_gbps: list[float]) -> Iterator[str]:
    rough = dict.fromkeys(item.part for item in items if item.cost_usd and not item.is_quoted)
    if rough:
        which = f" of {', '.join(rough)}" * any(item.is_quoted for item in items)
        yield (
            f"The prices{which} are rough figures of {built_in_prices().date}, and may be off by "
            "half. --prices takes your quotes."
        )
    if any(not (item.cost_usd or item.is_quoted) for item in items):
        yield "Fibre has no built-in price, so it is left out."
    if scaled_gbps:
        speeds = " and ".join(f"{gbps:g}G" for gbps in scaled_gbps)
        yield f"Parts of {speeds} have no price, so they take the nearest speed's, in proportion."
    if items and not (fabric.parts and fabric.parts.switch_ports):
        yield (
            "The switches' size is not given, so each is priced as the fullest of its speed"
            f"{', and each port of a server as a NIC' * (fabric.parts is None)}."
        )
    if fabric.names and (dump := fabric.names.inventory):
        chassis = f", and prices {counted(dump.switch_chassis, 'chassis', 'chassis')} chip by chip"
        yield f"The bill leaves out hosts that were set aside{chassis * bool(dump.switch_chassis)}."
