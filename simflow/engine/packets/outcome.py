"""What a run of the packet engine leaves behind. Links have their numbers in the fabric."""

from typing import NamedTuple

from simflow.engine.backends.base import Timeline
from simflow_native.jit import Floats, Ints, Longs, Records


class Ports(NamedTuple):
    """The sending end of each link that packets could take."""

    link: Ints
    pauses: Longs
    """Pause frames that it received."""
    paused_us: Floats
    marks: Longs
    drops: Longs
    """Packets that found no room in its queue, or were lost on it."""
    root: Ints
    """The link whose congestion caused most of its pauses, or NONE."""


class HopOutcomes(NamedTuple):
    """Each bare flow, or connection of a collective, that crosses the network."""

    source: Ints
    """The GPU at the sending NIC."""
    destination: Ints
    communication: Longs
    task: Longs
    """Of a bare flow, or NONE."""
    held_us: Floats
    """How long pauses held it for congestion on links that it does not use."""
    held_by: Ints
    """The last such link."""
    held_at: Ints
    """The link that was then paused."""


class Samples(NamedTuple):
    """A row for each interval of time. Counts are of that interval alone."""

    end_us: Floats
    start_us: float
    peak_queue_bytes: Longs
    """A column for each port, as in the next two."""
    sent_bytes: Longs
    paused_us: Floats
    watched: Longs
    """Some of the hops."""
    received_bytes: Longs
    """A column for each of those, and a last one for all hops together."""


class FlowLog(NamedTuple):
    """Each message that went as packets."""

    hop: Ints
    size_bytes: Longs
    start_us: Floats
    end_us: Floats
    ideal_us: Floats
    """A round trip, and its bytes and headers on its slowest link."""


class PacketRun(NamedTuple):
    cpu_s: float
    """Of the event loop alone."""
    events: int
    sent_bytes: int
    """Of payload, with what was sent again."""
    delivered_bytes: int
    timeouts: int
    task_bytes: Floats
    """What each task sent as packets."""
    idle_bytes: int
    """A queue up to this long comes of packets that happen to meet, and is no congestion."""
    ports: Ports
    hops: HopOutcomes
    samples: Samples
    frames: Records
    """The `time` in nanoseconds, `port` and `is_pause` of each pause and resume that arrived."""
    flows: FlowLog | None
    """Under the `simai` profile."""
    first_gpu_end_us: dict[int, float]
    """Under that profile, by task: when GPU 0's flows had all ended."""
    fair_share: Timeline
    """Of the same graph on the same paths, with no queues."""
    notes: list[str]
