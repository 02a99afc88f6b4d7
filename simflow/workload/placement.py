"""Which GPU each rank of a job runs on, and which replica its slow GPUs hold back the most."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import lcm
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.engine.cluster import Cluster
from simflow.errors import InputError, quoted
from simflow.graph.tasks import Communication, Members
from simflow.names import Group, Policy
from simflow.notes import Note, NoteKind
from simflow.topology.fabric import Fabric, NodeKind
from simflow.topology.faults import DamagedFabric, healthy
from simflow.topology.formats.host_file import Hosts, number_of
from simflow.topology.naming import Namer
from simflow.units import counted, first_few
from simflow.workload.groups import ParallelLayout
from simflow.workload.simai.layers import GroupCollective
from simflow_native.jit import Flags, Floats, Ints, Longs

_MOST_TRIED = 16
_MOST_NAMED = 3


class Placed(NamedTuple):
    gpus: Ints
    """By rank."""
    servers: str
    """Such as `servers 0-3, 8`."""
    notes: list[str]


@dataclass(frozen=True, eq=False)
class PlacedLayout:
    """A layout's ranks on GPUs. It turns a kind of group into a communication's members."""

    layout: ParallelLayout
    gpus: NDArray[np.int32]
    """By rank."""
    domain: Ints | None = None
    """By GPU: its NVLink domain."""
    _members: dict[tuple[Group, int, bool], Members] = field(default_factory=dict)

    def members(self, group: Group, programs: int, near: bool = False) -> Members:
        """For a graph with a program for each stage, or one for all. Each program's groups are a
        part, and its sends are two: forward, and then backward.

        The library plans one way for all parts, so sends that are `near` have members of their
        own. In both, a part of the other kind is never run, and holds a copy of one that is.
        """
        if (key := (group, programs, near)) not in self._members:
            gpus = self.gpus[self.layout.members(group)]
            if group is Group.PP and (is_near := self.near_sends(programs)).any():
                is_own, by_part = is_near == near, gpus.reshape(len(is_near), -1)
                gpus = np.where(is_own[:, None], by_part, by_part[is_own.argmax()]).reshape(-1, 2)
            self._members[key] = Members(
                gpus,
                name=group,
                parts={Group.PP: 2 * programs, Group.EMBEDDING: 1}.get(group, programs),
                one_way=group is Group.PP,
                allows_nvls=group is Group.TP,
            )
        return self._members[key]

    def near_sends(self, programs: int) -> Flags:
        """Per part of the sends: whether it stays in NVLink domains, while another does not."""
        if self.domain is None:
            return np.zeros(2 * programs, np.bool_)
        ends = self.domain[self.gpus[self.layout.members(Group.PP)]].reshape(2 * programs, -1, 2)
        is_near: Flags = (ends[..., 0] == ends[..., 1]).all(axis=1)
        return is_near & ~is_near.all()

    def communication(
        self, sent: GroupCollective, programs: int, near: bool = False
    ) -> Communication:
        members = self.members(sent.group, programs, near)
        return Communication(sent.collective, members, sent.size_bytes)


def place(cluster: Cluster, gpus: int | None = None) -> Placed:
    """Where a job runs. One with no size of its own takes all of the fabric or the host file."""
    settings = cluster.settings
    allocator = Allocator(cluster.fabric, settings.seed)
    gpus = gpus or settings.job_gpus or allocator.offered_gpus(settings.placement)
    return allocator.take(settings.placement, gpus)


class Allocator:
    """Hands out whole servers, as a scheduler does. Ranks fill them in order."""

    def __init__(self, fabric: Fabric, seed: int) -> None:
        self._fabric, self._namer = healthy(fabric), Namer(fabric)
        self._failed_gpus = fabric.failed_gpus if isinstance(fabric, DamagedFabric) else ()
        self._seed, self._size = seed, fabric.gpus_per_server
        self._slots = (fabric.gpus - np.arange(fabric.servers) * self._size).clip(0, self._size)
        self._is_failed = np.zeros(fabric.servers, np.bool_)
        self._is_failed[[gpu // self._size for gpu in self._failed_gpus]] = True
        self._is_taken = np.zeros(fabric.servers, np.bool_)
        self._notes: list[str] = []

    def offered_gpus(self, placement: Policy | Hosts) -> int:
        """The size of a job that takes everything, if nothing had failed."""
        slots = self._listed(placement)[1] if isinstance(placement, Hosts) else self._slots
        return int(slots.sum())

    def take(self, placement: Policy | Hosts, gpus: int) -> Placed:
        self._notes = []
        servers, slots = self._offer(placement)
        is_free = ~(self._is_failed | self._is_taken)[servers]
        if (free := int(slots[is_free].sum())) < gpus:
            raise self._too_few(placement, servers, gpus, free)
        servers, slots = servers[is_free], slots[is_free]
        within = np.arange(self._size)
        taken = (servers[:, None] * self._size + within)[within < slots[:, None]][:gpus]
        used = np.flatnonzero(np.bincount(taken // self._size))
        self._is_taken[used], named = True, self._namer.servers(used)
        if placement is not Policy.PACKED or self._failed_gpus:
            how = f"by {placement.path}" if isinstance(placement, Hosts) else placement.value
            self._notes.append(Note(f"The job is placed on {named} ({how}).", NoteKind.PLACEMENT))
        return Placed(taken.astype(np.int32), named, self._notes)

    def _too_few(
        self, placement: Policy | Hosts, servers: Longs, gpus: int, free: int
    ) -> InputError:
        path = placement.path if isinstance(placement, Hosts) else None
        cause = f"the job needs {counted(gpus, 'GPU')}, but the {'file' if path else 'fabric'} has"
        reasons = ["other jobs have the rest"] * bool(self._is_taken[servers].any())
        if len(failed := np.sort(servers[self._is_failed[servers]])):
            reasons.append(f"--fail-gpu takes out {self._namer.servers(failed)}")
        cause += f" {free:,} free: {', and '.join(reasons)}" if reasons else f" {free:,}"
        more = "List more hosts" if path else "Use a larger fabric"
        smaller = "" if self._is_taken.any() or not free else f" (--job-gpus {free})"
        return InputError(cause, f"{more}, or a smaller job{smaller}", path)

    def _offer(self, placement: Policy | Hosts) -> tuple[Longs, Longs]:
        """Servers in the order of use, and how many GPUs of each."""
        if isinstance(placement, Hosts):
            return self._listed(placement)
        servers = np.arange(len(self._slots))
        if placement is not Policy.PACKED:
            # Servers that share NVLink stay together, since a job's inner groups rely on it.
            each = max((self._fabric.nvlink_domain or 1) // self._size, 1)
            if placement is Policy.RANDOM:
                turn = np.random.default_rng([self._seed, 1]).random(len(servers[::each]))
            else:
                turn = self._turns_over_leaves(self._first_leaves()[::each])
            servers = np.argsort(turn[servers // each], kind="stable")
        return servers, self._slots[servers]

    def _first_leaves(self) -> Longs:
        fabric = self._fabric
        low, high = fabric.cables.ends.min(axis=1), fabric.cables.ends.max(axis=1)
        is_nic = (low < fabric.gpus) & (fabric.node_kind[high] == NodeKind.SWITCH)
        leaf = np.full(len(self._slots), len(fabric.node_kind))
        np.minimum.at(leaf, low[is_nic] // self._size, high[is_nic])
        return leaf

    def _turns_over_leaves(self, leaf: Longs) -> NDArray[np.float64]:
        """One from each leaf in turn. Bit-reversed order makes even the first few cross pods."""
        group = np.unique(leaf, return_inverse=True)[1]
        if not group.any():
            self._notes.append("All servers are under the same leaves, so spread is as packed.")
        order = np.argsort(group, kind="stable")
        turn = np.empty(len(leaf))
        turn[order] = np.arange(len(leaf)) - np.searchsorted(group[order], group[order])
        for bit in range(int(group.max()).bit_length()):
            turn += (group >> bit & 1) / (2 << bit)
        return turn

    def _servers_of(self, given: Hosts) -> list[int]:
        """By name. A fabric with no names goes by the numbers in them, or else by their order."""
        if self._fabric.names:
            found = [self._namer.server_named(host.name) for host in given.hosts]
            for host, server in zip(given.hosts, found, strict=True):
                if server is None and not host.name.isdecimal():
                    cause, fix = (
                        f"no server is named {quoted(host.name)}",
                        f"One is {self._namer.host(0)}",
                    )
                    raise InputError(cause, fix, given.path, host.line)
            servers = [
                number_of(host.name) or 0 if own is None else own
                for host, own in zip(given.hosts, found, strict=True)
            ]
            if len(set(servers)) < len(servers):
                raise InputError("it lists a server under two names", "List each once", given.path)
            return servers
        numbers = [each for host in given.hosts if (each := number_of(host.name)) is not None]
        if len(set(numbers)) < len(given.hosts):
            self._notes.append(
                f"The fabric has no names, and those in {given.path} do not number its servers, so "
                "they are taken as its first servers in order. --hosts names the servers."
            )
            return list(range(len(given.hosts)))
        if from_one := min(numbers) > 0 and max(numbers) == len(self._slots):
            self._notes.append(
                f"{given.path} has a host {max(numbers)}, so its hosts count from 1."
            )
        return [number - from_one for number in numbers]

    def _listed(self, given: Hosts) -> tuple[Longs, Longs]:
        count, servers = len(self._slots), np.array(self._servers_of(given))
        for host, server in zip(given.hosts, servers.tolist(), strict=True):
            if server >= count:
                cause, fix = (
                    f"there is no server {server}",
                    f"The fabric has 0-{count - 1}; --hosts names them",
                )
                raise InputError(cause, fix, given.path, host.line)
            if (host.slots or 0) > self._slots[server]:
                cause = f"{self._namer.servers(np.array([server]))} is given {host.slots} slots"
                raise InputError(cause, f"It has {self._slots[server]} GPUs", given.path, host.line)
        slots = np.array([host.slots or 0 for host in given.hosts])
        return servers, np.where(slots, slots, self._slots[servers])


def slow_gpus_text(cluster: Cluster, among: Ints) -> str:
    """`slow GPU 3 (--slow-gpu 3=0.5)`, slowest first. Empty if there is none."""
    if (speed := cluster.gpu_speed) is None or not len(slow := np.unique(among[speed[among] < 1])):
        return ""
    named = slow[np.argsort(speed[slow], kind="stable")].tolist()
    port = Namer(cluster.fabric).port
    names = [port(gpu, "") if cluster.fabric.names else gpu for gpu in named]
    shown = zip(names, named[:_MOST_NAMED], strict=False)
    flags = ", ".join(f"--slow-gpu {name}={speed[gpu]:g}" for name, gpu in shown)
    return f"slow GPU{'s' * (len(slow) > 1)} {first_few(names, _MOST_NAMED)} ({flags})"


def replica_sets(layout: ParallelLayout) -> int:
    """How many sets of a stage's ranks meet only for DP's collectives."""
    return layout.gpus // layout.pp // lcm(layout.tp * layout.cp, layout.size(Group.TP_EP))


def gpus_by_replica(layout: ParallelLayout, placed: Ints) -> Ints:
    """Shaped (stages, replica sets, GPUs that work together)."""
    by_stage = layout.members(Group.PP)[: layout.gpus, 0]
    return placed[by_stage].reshape(layout.pp, replica_sets(layout), -1)


class Pace(NamedTuple):
    speed: Floats | None
    """Per stage. None if no GPU of the job is slow."""
    notes: list[str]


def slowest_pace(
    cluster: Cluster, ranks: PlacedLayout, in_lockstep: bool, time_us: Callable[[Floats], float]
) -> Pace:
    """The speeds of the pipeline that ends last, which the others then wait for.

    Slow GPUs of different replicas do not add up, so each replica's are timed on their own.
    Replicas `in_lockstep` wait for each other in every pass, and so act as one pipeline.
    """
    speed, layout, placed = cluster.gpu_speed, ranks.layout, ranks.gpus
    if speed is None or speed[placed].min() == 1:
        return Pace(None, [] if speed is None else ["No slow GPU is part of the job."])
    gpus = gpus_by_replica(layout, placed)
    gpus = gpus.reshape(layout.pp, 1, -1) if in_lockstep else gpus
    paces, replica = np.unique(speed[gpus].min(axis=2).T, axis=0, return_index=True)
    left = np.lexsort((-(1 / paces).sum(axis=1), paces.min(axis=1)))
    tried: list[int] = []
    while len(left) and len(tried) < _MOST_TRIED:
        tried.append(left[0])
        left = left[(paces[left] < paces[left[0]]).any(axis=1)]  # The others cannot end later.
    worst = max(tried, key=lambda each: time_us(paces[each])) if tried[1:] else tried[0]
    notes = [f"Compute is held back by {slow_gpus_text(cluster, gpus[:, replica[worst]].ravel())}."]
    if len(left):
        text = (
            f"Of the replicas with slow GPUs, only the {_MOST_TRIED} with the slowest were timed, "
            "so the step may take a little longer."
        )
        notes.append(Note(text, NoteKind.APPROXIMATION))
    return Pace(paces[worst], notes)
