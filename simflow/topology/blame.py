"""Which faults are behind a busy link or a missing route."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from simflow.errors import CutFabricError, InputError
from simflow.topology import connectivity
from simflow.topology.connectivity import islands
from simflow.topology.fabric import Fabric, NodeKind
from simflow.topology.faults import DamagedFabric
from simflow.topology.links import Links, Tier, describe_link, links_of
from simflow.topology.naming import Namer
from simflow.units import first_few

_Flags = NDArray[np.bool_]
_MOST_NAMED = 3


class Blame:
    """Describes links. On a healthy fabric it adds nothing to `describe_link`."""

    def __init__(self, fabric: Fabric, links: Links) -> None:
        self._fabric, self._links = fabric, links
        self._lost = _Lost(fabric) if isinstance(fabric, DamagedFabric) else None

    def link(self, link: int, senders: NDArray[np.integer] | None = None) -> str:
        """`senders` are the GPUs of a collective that spans servers and is busiest there."""
        text = describe_link(self._fabric, self._links, link)
        return text + self._causes(self._lost, link, senders) if self._lost else text

    def _causes(self, lost: "_Lost", link: int, senders: NDArray[np.integer] | None) -> str:
        fabric, tier = lost.fabric, self._links.tier[link]
        ends = self._links.head[[link, link]]  # A PCIe link has no cable, and is at one GPU.
        if tier != Tier.PCIE:
            cable, ends = fabric.kept[link // 2], fabric.cables.ends[link // 2]
            if slowing := [f.name for f in fabric.faults if f.factor and cable in f.cables]:
                return f", slowed by {_listed(slowing)}"
        if tier == Tier.UPLINK:
            beside = lost.among_switches & (lost.at(ends[0]) | lost.at(ends[1]))
            if beside.any():
                return f", which takes traffic from {lost.named(beside)}"
            # A path that avoids a failed link also changes at its far end.
            one, other = map(self._neighbours, ends)
            across = one[lost.low] & other[lost.high] | other[lost.low] & one[lost.high]
            if across.any():
                return f", which may take traffic from {lost.named(across)}"
        else:
            server = lost.low // fabric.gpus_per_server == ends.min() // fabric.gpus_per_server
            needs_nics = tier != Tier.INTRA or senders is not None
            if (beside := server & (lost.is_nic & needs_nics | lost.is_intra)).any():
                return f", a detour for {lost.named(beside)}"
        # Rings are as many as the NICs of the poorest NVLink domain, so all servers use fewer.
        if senders is None:
            return ""
        idle = (lost.is_nic | lost.is_intra & self._is_cut_off[lost.low]) & np.isin(
            lost.low, senders
        )
        return f", in a group with fewer NICs because of {lost.named(idle)}" if idle.any() else ""

    @cached_property
    def _is_cut_off(self) -> _Flags:
        """Per node: whether it has no link left inside its server."""
        inside = self._links.head[self._links.tier == Tier.INTRA]
        return np.isin(np.arange(len(self._fabric.node_kind)), inside, invert=True)

    def _neighbours(self, switch: int) -> _Flags:
        """Per node: whether it is a switch that is linked to this one."""
        (tail, head), is_linked = self._uplinks, np.zeros(len(self._fabric.node_kind), np.bool_)
        is_linked[head[slice(*np.searchsorted(tail, [switch, switch + 1]))]] = True
        return is_linked

    @cached_property
    def _uplinks(self) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Their tails, in order, and their heads."""
        head, own = self._links.head, np.flatnonzero(self._links.tier == Tier.UPLINK)
        own = own[np.argsort(head[own ^ 1], kind="stable")]
        return head[own ^ 1].astype(np.int64), head[own]


class _Lost:
    """The cables that failed."""

    def __init__(self, fabric: DamagedFabric) -> None:
        self.fabric = fabric
        self._faults = [each for each in fabric.faults if not each.factor]
        cables = np.concatenate([np.empty(0, np.int64), *(each.cables for each in self._faults)])
        self._fault = np.arange(len(self._faults)).repeat([len(f.cables) for f in self._faults])
        self._cables = cables
        self.low, self.high = np.sort(fabric.healthy.cables.ends[cables], axis=1).T
        to_network = fabric.node_kind[self.high] == NodeKind.SWITCH
        self.among_switches: _Flags = self.low >= fabric.gpus
        self.is_nic: _Flags = to_network & ~self.among_switches
        self.is_intra: _Flags = ~to_network & ~self.among_switches

    def at(self, node: int) -> _Flags:
        touching: _Flags = (self.low == node) | (self.high == node)
        return touching

    def named(self, chosen: _Flags) -> str:
        """`failed link 3-40 (--fail-nic 3)`."""
        links = [
            *dict.fromkeys(map(Namer(self.fabric.healthy).cable, self._cables[chosen].tolist()))
        ]
        flags = _listed([self._faults[each].name for each in np.unique(self._fault[chosen])])
        return f"failed link{'s' * (len(links) > 1)} {_listed(links)} ({flags})"


def _listed(names: list[str]) -> str:
    return first_few(names, _MOST_NAMED)


def check_whole(fabric: Fabric) -> None:
    links = links_of(fabric)
    if (island := islands(fabric, links)[: fabric.gpus]).any():
        raise no_route(fabric, links, 0, int(np.argmax(island > 0)))


def no_route(fabric: Fabric, links: Links, one: int, other: int) -> InputError:
    """The error for two GPUs that have no route, with the faults that part them."""
    if not isinstance(fabric, DamagedFabric):
        return connectivity.no_route(fabric, links, one, other)
    was = links_of(fabric.healthy)
    if len(set(islands(fabric.healthy, was)[[one, other]])) > 1:
        return connectivity.no_route(fabric.healthy, was, one, other)
    island, name = islands(fabric, links), Namer(fabric)
    if island[one] != island[other]:
        inside = min(island == island[one], island == island[other], key=np.count_nonzero)
        few, many = (name.gpus(np.flatnonzero(side[: fabric.gpus])) for side in (inside, ~inside))
    else:  # Only a relay over NVLink joins them, and this traffic has none.
        island = islands(fabric, links, through_gpus=False)
        reach = {gpu: _reach(links, island, gpu) for gpu in (one, other)}
        one, other = sorted(reach, key=lambda gpu: int(reach[gpu].sum()))
        inside, few, many = reach[one], name.gpu(one), f"{name.gpu(other)} (GPUs do not forward)"
    lost = _Lost(fabric)
    if not (across := inside[lost.low] != inside[lost.high]).any():
        return connectivity.no_route(fabric, links, one, other)
    return CutFabricError(
        f"the fabric is cut: {few} cannot reach {many}, because of {lost.named(across)}",
        "Remove a fault, or place the job on other servers",
        fabric.path,
    )


def _reach(links: Links, island: NDArray[np.int32], gpu: int) -> _Flags:
    """Per node: whether it is the GPU, or a switch that it reaches with no relay."""
    own = np.r_[links.head[links.tail == gpu], links.head[links.nic[links.nic_user == gpu]], gpu]
    return np.isin(island, island[own])
