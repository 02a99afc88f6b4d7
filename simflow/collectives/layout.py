"""What every algorithm produces: connections grouped into streams, and a schedule for a size."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from simflow_native.connections import Connections, Routes
from simflow_native.jit import Flags, Ints, Longs


@dataclass(frozen=True, eq=False)
class Layout:
    """The routed connections (*hops*) of one collective, over all its groups.

    The hops of a stream form a pipeline and move at one rate. A hop's `load` is the size of its
    messages relative to the schedule's.
    """

    connections: Connections | None
    """None where each route is the sum over all pairs of a group."""
    routes: Routes
    over_network: Flags
    first_hop: Longs
    """Stream s has hops first_hop[s] to first_hop[s + 1] - 1."""
    first_upstream: Longs
    upstream: Ints
    """Hop h passes on what hops upstream[first_upstream[h] : first_upstream[h + 1]] deliver."""
    cyclic: bool = False
    """Whether each stream is a ring. If not, a hop is listed after its upstream hops."""


def no_upstream(hops: int) -> tuple[Longs, Ints]:
    return np.zeros(hops + 1, np.int64), np.empty(0, np.int32)


@dataclass(frozen=True, slots=True)
class HopCost:
    """What the library adds to a message, beyond the links' own time."""

    latency_us: float
    """Between its last byte and the moment when the receiver can act on it."""
    least_send_us: float = 0.0
    """The channel's own limit on how fast it can leave, however fast the links."""


@dataclass(frozen=True, slots=True)
class Schedule:
    """How one collective of one size runs on a layout.

    Every hop sends steps * slices messages in turn. In a ring, message m + slices needs message m
    from upstream; elsewhere, message m does.
    """

    algorithm: str
    protocol: str
    channels: int
    layout_key: Hashable
    """Equal for schedules of one communicator that have the same layout."""
    lay_out: Callable[[bool], Layout]
    """Builds the layout; with True, one that lists every connection."""
    hops: int
    """At most how many connections that is."""
    steps: int
    slices: int
    payload_bytes: float
    """Of one message."""
    launch_us: float
    nvlink: HopCost
    network: HopCost

    @property
    def messages(self) -> int:
        return self.steps * self.slices
