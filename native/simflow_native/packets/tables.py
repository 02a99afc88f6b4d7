"""The state of a network of packets. A *port* is one way along a cable, and `p ^ 1` the other."""

from typing import NamedTuple

import numpy as np

from simflow_native.jit import Floats, Longs, Records

NONE = -1
NO_PACKET = 0
"""Row 0 of the packets is never used, so that a table of zeros holds empty lists."""
NEVER = 1 << 62
NS_PER_US = 1000

# Every event is a row of the packets. The first five kinds cross a link.
DATA, ACK, NACK, PAUSE, RESUME, PORT_IDLE, PACKET_DUE, MESSAGE_READY, TIMEOUT = range(9)
NO_CONTROL, DCQCN, HPCC, TIMELY, DCTCP = range(5)
TELEMETRY_HOPS = 5

PACKET = np.dtype(
    [
        ("next", "i4"),  # in a queue, the calendar or the free list
        ("connection", "i4"),  # or the message that is ready, or the root of a pause
        ("step", "i4"),
        ("port", "i4"),  # that it last left by
        ("wire_bytes", "i4"),
        ("payload", "i4"),  # of an answer: the bytes that the receiver holds beyond a gap
        ("byte", "i8"),  # its first; of an answer, the first that is missing
        ("sent_at", "i8"),
        ("paused_before", "i8"),  # how long its port had been paused when it joined the queue
        ("queued_at", "u4"),  # the low bits of the time
        ("longest_wait", "f4"),
        ("waited_at", "i4"),
        ("kind", "u1"),
        ("is_marked", "?"),
        ("hops", "u1"),  # that have left telemetry
    ],
    align=True,
)

STEP = np.dtype(
    [
        ("port", "i4"),
        ("first_next", "i4"),
        ("choices", "i4"),  # steps that may follow; 0 at a GPU
        ("turn", "i4"),  # the counter that deals packets among them
        ("mirror", "i4"),  # the step by which an answer goes back
        ("up_to_share", "f4"),  # of the packets, taken by this choice and those before it
    ]
)

PORT = np.dtype(
    [
        # Its sending end.
        ("ns_per_byte", "f8"),
        ("delay", "f8"),
        ("idle_at", "f8"),
        ("error_rate", "f8"),
        ("sent_bytes", "i8"),
        ("queued_bytes", "i8"),
        ("first_queued", "i4"),
        ("last_queued", "i4"),
        ("is_paused", "?"),
        ("is_awaited", "?"),  # a PORT_IDLE event is in the calendar
        ("is_nic", "?"),
        ("is_pausing", "?"),  # its receiving end has sent a pause, and no resume yet
        # Its receiving end, in that switch's buffer.
        ("switch", "i4"),
        ("held_bytes", "i8"),
        ("in_headroom", "i8"),
        ("headroom", "i8"),
        ("buffer_share", "f8"),
        # Its sending end again: what an idle port does not need.
        ("first_ready", "i4"),  # of a NIC's connections
        ("last_ready", "i4"),
        ("served", "i8"),  # the ticket of the one that had the last turn
        ("kmin", "f8"),
        ("kmax", "f8"),
        ("pmax", "f8"),
        ("peak_bytes", "i8"),  # since the last sample
        ("paused_at", "i8"),
        ("paused_for", "i8"),
        ("marks", "i8"),
        ("pauses", "i8"),
        ("drops", "i8"),
        ("root", "i4"),  # the port whose congestion caused its last pause
        ("main_root", "i4"),  # the root of over half its paused time, if there is one
        ("main_lead", "i8"),
        ("is_backed_up", "?"),  # its queue has not drained since that pause
    ],
    align=True,
)

SWITCH = np.dtype([("free_bytes", "i8"), ("first_port", "i4"), ("end_port", "i4")])

STREAM = np.dtype(
    [
        ("first_connection", "i4"),
        ("end_connection", "i4"),
        ("first_queued", "i4"),  # of its messages
        ("last_queued", "i4"),
        ("rate", "f8"),  # of a free stream, which has no connections: in bytes a microsecond
        ("idle_at_us", "f8"),
        ("ends_on_ack", "?"),  # a message ends when its sender knows that it has arrived
        ("starts_afresh", "?"),  # each message has a new connection
    ],
    align=True,
)

CONNECTION = np.dtype(
    [
        # The sender. Bytes are counted over all its messages.
        ("queued", "i8"),
        ("sent", "i8"),
        ("acked", "i8"),
        ("message_bytes", "i8"),
        ("rate", "f8"),
        ("line_rate", "f8"),
        ("window", "f8"),  # at the line rate
        ("due_at", "f8"),
        ("feed_ns_per_byte", "f8"),  # how fast the GPU can hand over data
        ("lag_ns_per_byte", "f8"),  # of a packet's start behind the start of its handing over
        ("fed_at", "f8"),
        ("timer_at", "i8"),  # of a PACKET_DUE event, or NEVER
        ("control_at", "i8"),  # when DCQCN next has something to do
        ("paused_before", "i8"),  # as for a packet
        ("ticket", "i8"),  # numbers the connections as they open
        ("first_step", "i4"),
        ("next_ready", "i4"),
        ("stream", "i4"),
        ("last_wire_bytes", "i4"),
        ("acked_early", "i4"),  # bytes beyond a gap
        ("is_listed", "?"),
        # The receiver.
        ("received", "i8"),
        ("finishes_at_byte", "i8"),
        ("early_bytes", "i4"),
        ("first_early", "i4"),  # runs of bytes beyond a gap, in order
        ("last_early", "i4"),
        ("waited_at", "i4"),
        ("longest_wait", "f8"),
        # Loss.
        ("nacked_byte", "i8"),
        ("nacked_at", "i8"),
        ("progress_at", "i8"),
        ("lost_below", "i8"),  # while the timer runs: what had been sent at the last loss
        ("retries", "i8"),
        # Pauses for congestion on links that it does not use, at the port that had most.
        ("held_for", "i8"),
        ("held_by", "i4"),
        ("held_at", "i4"),
        ("route_start", "i4"),  # the steps of its stream's route
        ("route_end", "i4"),
        # Congestion control. Each kind says what it keeps in these.
        ("base_rtt", "f8"),
        ("pipe_bytes", "f8"),  # that its path holds in that time
        ("target_rate", "f8"),
        ("level", "f8"),
        ("stage", "i8"),
        ("round_end", "i8"),
        ("rate_step", "f8"),
        ("fast_rate_step", "f8"),
        ("last_rtt", "i8"),
        ("alpha_at", "i8"),
        ("cut_at", "i8"),
        ("raise_at", "i8"),
        ("marked", "i8"),
        ("round_packets", "i8"),
        ("cut_until", "i8"),
    ],
    align=True,
)

TELEMETRY = np.dtype([("time", "i8"), ("sent_bytes", "i8"), ("queued_bytes", "i4"), ("port", "i4")])

RULES = np.dtype(
    [
        ("control", "i8"),
        ("payload", "i8"),
        ("header_bytes", "i8"),
        ("ack_bytes", "i8"),
        ("reserved_bytes", "i8"),
        ("resume_offset", "i8"),
        ("nack_interval", "i8"),
        ("timeout", "i8"),
        ("most_retries", "i8"),
        ("seed", "u8"),
        ("least_rate", "f8"),
        ("gain", "f8"),
        ("alpha_interval", "i8"),
        ("cut_interval", "i8"),
        ("raise_interval", "i8"),
        ("fast_recovery_stages", "i8"),
        ("target_load", "f8"),
        ("additive_stages", "i8"),
        ("dctcp_rate_step", "f8"),
        ("has_pfc", "?"),
        ("scales_window", "?"),
        ("is_paced", "?"),
        ("acks_overtake", "?"),
        ("clamps_target", "?"),
        ("reacts_fast", "?"),
        ("takes_any_order", "?"),
        ("cuts_to_whole_ns", "?"),
    ],
    align=True,
)

TALLY = np.dtype(
    [
        ("now", "i8"),
        ("until", "i8"),  # packets may run up to here before anything else needs a turn
        ("in_calendar", "i8"),
        ("free_packet", "i8"),
        ("used_packets", "i8"),
        ("draws", "i8"),
        ("tickets", "i8"),
        ("events", "i8"),
        ("sent_bytes", "i8"),
        ("delivered_bytes", "i8"),
        ("timeouts", "i8"),
        ("logged", "i8"),
        ("taken_messages", "i8"),
        ("samples", "i8"),
        ("sample_at", "i8"),
        ("sample_interval", "i8"),
        ("gave_up", "i8"),  # a connection that ran out of retries, or NONE
    ]
)

HOLD = np.dtype([("counted_to", "i8"), ("held_for", "i8")])
SLOT = np.dtype([("first", "i4"), ("last", "i4")])
PAUSE_LOG = np.dtype([("time", "i8"), ("port", "i4"), ("is_pause", "i4")])
SAMPLE = np.dtype([("peak_bytes", "i8"), ("sent_bytes", "i8"), ("paused_for", "i8")])


class PacketNet(NamedTuple):
    packets: Records
    slots: Records
    """The calendar: a list of events for each of the next nanoseconds, in a circle."""
    busy_slots: Longs
    """A bit for each slot, 32 to a word."""
    far: Records
    """A heap of the events beyond the calendar."""
    steps: Records
    holds: Records
    """Per step: how long its port was paused for others' congestion while packets waited."""
    turns: Floats
    ports: Records
    switches: Records
    switch_ports: Longs
    """The ports that leave each switch."""
    streams: Records
    connections: Records
    telemetry: Records
    """For HPCC, by packet and hop. So is `last_telemetry`, by connection."""
    last_telemetry: Records
    pause_log: Records
    rules: Records
    tally: Records
