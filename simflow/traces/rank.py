"""One rank of a trace, in a form that any format can fill."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.names import Collective, folded
from simflow_native.jit import Flags, Floats, Ints, Longs

BARRIER_BYTES = 4
_COLLECTIVES = {
    "allreduce": Collective.ALLREDUCE,
    "barrier": Collective.ALLREDUCE,
    "reducescatter": Collective.REDUCESCATTER,
    "allgather": Collective.ALLGATHER,
    "alltoall": Collective.ALLTOALL,
    "broadcast": Collective.BROADCAST,
    "reduce": Collective.REDUCE,
    "send": Collective.SENDRECV,
    "recv": Collective.SENDRECV,
}


class OpKind(IntEnum):
    COMPUTE = 0
    COPY = 1
    NCCL = 2
    HOST = 3
    """Only where a Chakra graph lists the host's work as nodes."""


class Call(NamedTuple):
    """What one rank knows of a collective, a send or a receive."""

    collective: Collective | None
    """None if it is not known, or not modelled."""
    name: str
    group: str
    size_bytes: int | None = None
    """The whole buffer, as nccl-tests counts it."""
    members: tuple[int, ...] | None = None
    """For a send or a receive, the sender and then the receiver. None if they are not recorded."""
    group_size: int | None = None
    is_shard: bool = False
    """The size is one rank's share, since the group's size was not known."""
    split_bytes: tuple[int, ...] = ()
    """What an uneven all-to-all sends to each member."""
    description: str = ""
    is_shift: bool = False
    """A sendrecv in which each member sends to the next."""

    @property
    def is_pair(self) -> bool:
        return self.collective is Collective.SENDRECV and not self.is_shift


def collective_named(name: str) -> Collective | None:
    """From any of PyTorch's spellings, such as `_allgather_base` and `nccl:all_reduce`."""
    return next((kind for word, kind in _COLLECTIVES.items() if word in folded(name)), None)


class Calls(NamedTuple):
    """In the order of their launch. A coalesced kernel has several."""

    kinds: Sequence[Call]
    kind: Ints
    op: Longs
    number: Longs
    """Its place among the calls of its group, if the trace counts them, and otherwise -1."""


def calls_of(listed: Sequence[tuple[Call, int, int]]) -> Calls:
    kinds: dict[Call, int] = {}
    rows = [(kinds.setdefault(call, len(kinds)), op, number) for call, op, number in listed]
    table = np.array(rows, np.int64).reshape(-1, 3)
    kind, op, number = table[np.argsort(table[:, 1], kind="stable")].T
    return Calls([*kinds], kind.astype(np.int32), op, number)


LONG_LAG_US = 50
"""An op that could run begins sooner than this, unless something unseen holds the GPU."""


class Program(NamedTuple):
    """A rank's GPU work, in the order of its launch, with all measured waiting taken out.

    The host's clock counts only its own work, from the rank's first launch. It stops at each
    *sync*, until some ops have ended.
    """

    time_us: Floats
    lag_us: Floats
    """From when an op could start until it does."""
    stream: Ints
    kind: NDArray[np.int8]
    name: Ints
    launch_us: Floats
    """On the host's clock."""
    syncs_before: Ints
    edges: Longs
    """Op edges[1, i] waits for op edges[0, i], on another stream."""
    sync_us: Floats
    sync_edges: Longs
    """Sync sync_edges[1, i] waits for op sync_edges[0, i]."""
    held_until_us: Floats
    """Per stream: the end of the work that was queued before the trace began."""

    @property
    def is_gpu_work(self) -> Flags:
        """Per op: a kernel or a copy, and no call."""
        return np.isin(self.kind, (OpKind.COMPUTE, OpKind.COPY))


@dataclass(eq=False)
class RankTrace:
    path: str
    rank: int | None
    world_size: int | None
    program: Program
    names: Sequence[str]
    calls: Calls
    start_us: Floats | None = None
    """Per op, from the first launch. None where the file has only a graph."""
    origin_ns: int | None = None
    """When that launch was, on the host's clock. None if `start_us` is only reconstructed."""
    exposed_us: float | None = None
    nccl_us: float = 0.0
    """These two are of the whole file."""
    steps: int = 0
    device: str | None = None
    devices: int = 0
    nccl_version: str | None = None
    notes: list[str] = field(default_factory=list)


def indices_by(key: Longs, count: int) -> list[Longs]:
    """For each value below `count`: the indices that have it, in rising order."""
    order = np.argsort(key, kind="stable")
    return np.split(order, np.searchsorted(key[order], range(1, count)))


def union_us(start_us: Floats, end_us: Floats) -> float:
    """The time in which at least one of these runs."""
    order = np.argsort(start_us, kind="stable")
    reached_us = np.maximum.accumulate(end_us[order])
    begun_us = np.maximum(start_us[order], np.r_[-np.inf, reached_us[:-1]])
    return float((reached_us - begun_us).clip(0).sum())
