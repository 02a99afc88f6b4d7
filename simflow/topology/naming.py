"""How messages name a fabric's parts, and which parts a user's name stands for."""

from collections import defaultdict
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError, quoted
from simflow.topology.fabric import Fabric, NodeKind
from simflow.topology.host_list import compressed, short_name
from simflow.units import first_few

_MOST_RANGES_SHOWN = 6
_Ids = NDArray[np.integer]


def name_ids(ids: _Ids, noun: str, plural: str) -> str:
    """`GPU 3`, or `GPUs 0-7, 16`, for sorted ids."""
    breaks = np.flatnonzero(np.diff(ids) != 1)
    firsts, lasts = ids[np.r_[0, breaks + 1]], ids[np.r_[breaks, -1]]
    shown = zip(firsts[:_MOST_RANGES_SHOWN], lasts, strict=False)
    text = ", ".join(f"{first}" if first == last else f"{first}-{last}" for first, last in shown)
    if len(firsts) > _MOST_RANGES_SHOWN:
        text += f", ... ({len(ids):,} in all)"
    return f"{noun if len(ids) == 1 else plural} {text}"


def listed(names: Iterable[str]) -> str:
    """`node[01-04], spare and 3 more`."""
    return first_few(compressed(names), _MOST_RANGES_SHOWN)


class Namer:
    """By name where the fabric has names, and else by id."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric, self._names, self._size = fabric, fabric.names, fabric.gpus_per_server

    def host(self, server: int) -> str:
        return self._names.hosts[server] if self._names else f"server{server}"

    def servers(self, servers: _Ids) -> str:
        if not self._names:
            return name_ids(servers, "server", "servers")
        return listed(map(self.host, servers.tolist()))

    def gpus(self, gpus: _Ids) -> str:
        """For sorted ids."""
        if not self._names:
            return name_ids(gpus, "GPU", "GPUs")
        servers, counts = np.unique(gpus // self._size, return_counts=True)
        parts = compressed(map(self.host, servers[counts == self._size].tolist()))
        for server in servers[counts < self._size].tolist():
            own = gpus[gpus // self._size == server] % self._size
            parts.append(f"{name_ids(own, 'GPU', 'GPUs')} of {self.host(server)}")
        return first_few(parts, _MOST_RANGES_SHOWN)

    def gpu(self, gpu: int) -> str:
        """`GPU 11`, or `GPU 3 of node02`."""
        if not self._names:
            return f"GPU {gpu}"
        return f"GPU {gpu % self._size} of {self.host(gpu // self._size)}"

    def switch(self, node: int) -> str:
        return self._switch_names.get(node) or f"switch {node}"

    def cable(self, cable: int) -> str:
        """As a fault names it: `3-40`, or `node02:mlx5_3-leaf1:17`."""
        ends, ports = self._fabric.cables.ends[cable].tolist(), self._fabric.cables.ports
        if ports is None or not ports[cable].any():
            return f"{min(ends)}-{max(ends)}"
        return "-".join(map(self.port, ends, ports[cable].tolist()))

    def port(self, node: int, label: str) -> str:
        if self._fabric.node_kind[node] == NodeKind.GPU:
            return f"{self.host(node // self._size)}:{label or node % self._size}"
        return f"{self.switch(node)}:{label}" if label else self.switch(node)

    def server_named(self, host: str) -> int | None:
        return self._servers.get(host.lower(), self._servers.get(short_name(host)))

    def knows(self, name: str) -> bool:
        """Whether it is a host or a switch, or starts with one and a colon."""
        owner = name.partition(":")[0]
        return bool(self._names) and (
            owner.lower() in self._switches or self.server_named(owner) is not None
        )

    def find(self, name: str) -> tuple[list[int], str | None]:
        """The nodes of a switch, a chassis, a host or `host:3`, and any port that it names."""
        if not self._names:
            fix = "Give a node's id, or name the servers with --hosts"
            raise InputError(f"the fabric has no names, so {quoted(name)} is unknown", fix)
        for owner, _, port in ((name, "", ""), name.rpartition(":")):
            if switches := self._switches.get(owner.lower()):
                return switches, port or None
            if (server := self.server_named(owner)) is not None and ":" not in owner:
                gpus = list(range(server * self._size, (server + 1) * self._size))
                index = port.lower().removeprefix("gpu")
                if index.isdecimal() and len(index) < 9 and int(index) < self._size:
                    return [gpus[int(index)]], None
                return gpus, port or None
        known = [*self._names.hosts, *self._names.switches]
        close = get_close_matches(name.partition(":")[0][:100], known, 1) or known[:1]
        raise InputError(f"no host or switch is named {quoted(name)}", f"One is {quoted(close[0])}")

    @cached_property
    def _switch_names(self) -> dict[int, str]:
        if not self._names:
            return {}
        nodes = np.flatnonzero(self._fabric.node_kind == NodeKind.SWITCH).tolist()
        return dict(zip(nodes, self._names.switches, strict=False))

    @cached_property
    def _switches(self) -> dict[str, list[int]]:
        nodes = defaultdict(list)
        for node, name in self._switch_names.items():
            for key in {name.lower(), chassis_of(name).lower()}:
                nodes[key].append(node)
        return nodes

    @cached_property
    def _servers(self) -> dict[str, int]:
        hosts = list(enumerate(map(self.host, range(self._fabric.servers))))
        by_short_name = {short_name(host): server for server, host in hosts}
        exact = {host.lower(): server for server, host in hosts}
        return by_short_name | exact if len(by_short_name) == len(hosts) else exact


def chassis_of(switch: str) -> str:
    """The chips of a modular switch are named as `core1/L20/U2`."""
    return switch.partition("/")[0]
