"""Where a fabric's servers and NICs are, and which parts a test between them crosses."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from simflow.topology.cabling.audit import MAX_AUDITED_GPUS, Audit
from simflow.topology.cabling.parts import usual_count
from simflow.topology.cabling.rails import leaf_groups, rails_of
from simflow.topology.connectivity import SPINE_TIER, nvlink_domains, regions_of
from simflow.topology.fabric import Fabric
from simflow.topology.links import Tier, links_of
from simflow.topology.naming import Namer, chassis_of


class Part(NamedTuple):
    """Something that may be at fault."""

    kind: Literal["host", "nic", "cable", "switch", "uplinks"]
    names: tuple[str, ...]
    """Several where no test can choose among them, as with the spines above a leaf."""
    host: str | None = None


class Reach(IntEnum):
    """How far apart a test's hosts are. Only tests of equal reach are each other's peers."""

    NVLINK = 0
    LEAF = 1
    POD = 2
    FABRIC = 3


class NicPlace(NamedTuple):
    """A GPU's way into the network."""

    server: int
    gpu: int
    """Its index in the server."""
    leaves: tuple[int, ...]
    cable: int


class SiteMap:
    def __init__(self, fabric: Fabric) -> None:
        self.fabric, self.namer, self._links = fabric, Namer(fabric), links_of(fabric)
        self._rails, self._regions = rails_of(fabric, self._links), regions_of(fabric, self._links)
        self._nics: dict[int, dict[int, NicPlace]] = {}

    def spelling(self, host: str) -> str:
        """The fabric's, if it knows the host."""
        server = self.namer.server_named(host)
        return host if server is None else self.namer.host(server)

    def nics(self, server: int) -> dict[int, NicPlace]:
        """By the first GPU that uses each."""
        if server not in self._nics:
            own = self._nics[server] = {}
            rails = self._rails
            columns = rails.gpu.tolist(), rails.leaf[server].tolist(), rails.cable[server].tolist()
            for gpu, leaf, cable in zip(*columns, strict=True):
                if leaf >= 0:
                    first = own.get(gpu, NicPlace(server, gpu, (), cable))
                    own[gpu] = first._replace(leaves=(*first.leaves, leaf))
        return self._nics[server]

    def nic_of(self, server: int, gpu: int) -> NicPlace | None:
        owners = self._rails.gpu[self._rails.gpu <= gpu]
        is_there = len(owners) and gpu < self.fabric.gpus_per_server
        return self.nics(server).get(int(owners[-1])) if is_there else None

    def nic_name(self, nic: NicPlace) -> str:
        ports, node = self.fabric.cables.ports, nic.server * self.fabric.gpus_per_server + nic.gpu
        return self.namer.port(node, "" if ports is None else str(ports[nic.cable, 0]))

    def leaf_port(self, nic: NicPlace) -> str:
        ports = self.fabric.cables.ports
        return self.namer.port(nic.leaves[0], "" if ports is None else str(ports[nic.cable, 1]))

    def network_of(self, nic: NicPlace) -> int:
        return int(self._regions.network[nic.leaves[0]])

    @cached_property
    def leaf_group(self) -> list[int]:
        """Per server. The servers of a group share their leaves."""
        return (
            leaf_groups(self._rails).tolist()
            if self._rails.leaf.size
            else [0] * self.fabric.servers
        )

    def cabling_findings(self) -> list[str]:
        """No test shows a NIC that is not there."""
        if self.fabric.path is None or self.fabric.gpus > MAX_AUDITED_GPUS:
            return []
        audit = Audit(self.fabric, self._links, self._regions, self._rails)
        return [defect.summary for defect in audit.defects()]

    @cached_property
    def nvlink_domain(self) -> list[int]:
        """Per server."""
        return list(nvlink_domains(self.fabric, self._links)[:: self.fabric.gpus_per_server])

    @cached_property
    def uplink_share(self) -> float:
        """What the design leaves each NIC of the fullest leaf, when all of them send up at once."""
        links, is_leaf = self._links, self._regions.tier == 1
        up, down = (
            np.bincount(links.tail, links.gbps * (links.tier == tier), len(is_leaf))[is_leaf]
            for tier in (Tier.UPLINK, Tier.NIC)
        )
        if not up.any():
            return 1.0
        is_assumed = self.fabric.names and self.fabric.names.cables_are_assumed
        designed = up.max() if is_assumed else usual_count(up.tolist())
        return round(min(float(designed / down.max()), 1.0), 3) or 1.0

    @cached_property
    def _spines(self) -> dict[int, tuple[str, ...]]:
        """By pod."""
        names = defaultdict[int, Counter[str]](Counter)
        for node in np.flatnonzero(self._regions.tier == SPINE_TIER).tolist():
            names[self._regions.pod[node]][chassis_of(self.namer.switch(node))] += 1
        return {pod: tuple(own) for pod, own in names.items()}

    def shape_of(self, gpus: Sequence[int]) -> Hashable:
        """Equal for runs whose ranks, NICs' speeds and distances are the same."""
        size, gbps = self.fabric.gpus_per_server, self._links.gbps[::2]
        servers = list(dict.fromkeys(gpu // size for gpu in gpus))
        if len(servers) == len(gpus):
            nics = [list(filter(None, [self.nic_of(*divmod(gpu, size))])) for gpu in gpus]
            ranks = []
        else:
            nics = [list(self.nics(server).values()) for server in servers]
            ranks = [(servers.index(gpu // size), gpu % size) for gpu in gpus]
        pod, domain = self._regions.pod, self.nvlink_domain
        paths = zip(*nics, strict=False)
        return (
            *ranks,
            *(
                tuple((nic.gpu * (len(own) > 1), len(nic.leaves), gbps[nic.cable]) for nic in own)
                for own in nics
            ),
            *(
                (len({nic.leaves for nic in path}), len({pod[nic.leaves[0]] for nic in path}))
                for path in paths
            ),
            len({domain[server] for server in servers}),
        )

    def crossed(self, paths: Sequence[Sequence[NicPlace]]) -> tuple[Reach, set[Part]]:
        """Each path is the NICs that talk to each other: one rail, or the two of a pair."""
        reach, parts = Reach.LEAF, set[Part]()
        for nics in paths:
            leaves = {leaf for nic in nics for leaf in nic.leaves}
            parts.update(self._parts("switch", leaves))
            if len({nic.leaves for nic in nics}) > 1:
                pods = {int(self._regions.pod[leaf]) for leaf in leaves}
                reach = max(reach, Reach.POD if len(pods) == 1 else Reach.FABRIC)
                parts.update(self._parts("uplinks", leaves))
                spines = [self._spines[pod] for pod in pods if pod in self._spines]
                parts.update(Part("switch", names) for names in spines)
                parts.update(Part("uplinks", names) for names in spines if len(pods) > 1)
        return reach, parts

    def _parts(self, kind: Literal["switch", "uplinks"], leaves: set[int]) -> Iterator[Part]:
        return (Part(kind, (self.namer.switch(leaf),)) for leaf in leaves)
