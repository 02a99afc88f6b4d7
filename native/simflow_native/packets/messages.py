"""The messages that the loop of `events` hands over: those of the streams numbered below 0.

That loop keeps the compute, and the sharing of NVLink. A stream here is either some connections,
or *free*: none of its links can ever be full, so its messages leave at its own rate. Their times
are known as soon as they are ready, and are passed on ahead of the clock, with no events.
"""

import math

import numpy as np

from simflow_native.events import Loop
from simflow_native.heap import push
from simflow_native.jit import inlined, outlined, widened
from simflow_native.packets import sender
from simflow_native.packets.calendar import new_packet, schedule
from simflow_native.packets.tables import MESSAGE_READY, NEVER, NONE, NS_PER_US, PacketNet
from simflow_native.packets.wire import await_idle


@inlined
def whole_ns(time_us: float) -> int:
    return widened(math.ceil(min(time_us * NS_PER_US - 1e-6, NEVER)))


@inlined
def take(net: PacketNet, loop: Loop, message: int) -> None:
    """All that it waits for has a time. Until it arrives, its `arrival` is the latest of those."""
    own, now = loop.messages[message], net.tally[0]["now"]
    stream, ready_us = net.streams[~own["stream"]], now / NS_PER_US
    if own["arrival"] < np.inf:
        ready_us = max(ready_us, own["arrival"])
    if stream["rate"]:
        stream["idle_at_us"] = max(ready_us, stream["idle_at_us"]) + own["size"] / stream["rate"]
        _pass_on(loop, message, stream["idle_at_us"])
    elif whole_ns(ready_us) > now:
        event = new_packet(net, MESSAGE_READY)
        net.packets[event]["connection"] = message
        schedule(net, event, whole_ns(ready_us))
    else:
        start(net, loop, message)


@inlined
def _pass_on(loop: Loop, message: int, sent_us: float) -> None:
    own, tally = loop.messages[message], loop.tally[0]
    arrival_us = sent_us + own["latency"]
    first, end = own["first_successor"], loop.messages[message + 1]["first_successor"]
    for index in range(first, end):
        if loop.messages[loop.successors[index]]["stream"] >= 0:
            push(loop.in_flight, arrival_us, message)
            return
    own["arrival"] = arrival_us
    for index in range(first, end):
        successor = loop.messages[loop.successors[index]]
        if not arrival_us < successor["arrival"] < np.inf:
            successor["arrival"] = arrival_us
        successor["waiting_for"] -= 1
        if not successor["waiting_for"]:
            loop.handed_over[tally["handed_over"]] = loop.successors[index]
            tally["handed_over"] += 1


@outlined
def start(net: PacketNet, loop: Loop, message: int) -> None:
    """Each of its stream's connections sends its own part of it."""
    stream, now = net.streams[~loop.messages[message]["stream"]], net.tally[0]["now"]
    is_first = stream["first_queued"] == NONE
    loop.messages[message]["next_queued"] = NONE
    if is_first:
        stream["first_queued"] = message
    else:
        loop.messages[stream["last_queued"]]["next_queued"] = message
    stream["last_queued"] = message
    for index in range(stream["first_connection"], stream["end_connection"]):
        own = net.connections[index]
        if not own["queued"] or (is_first and stream["starts_afresh"]):
            sender.open_connection(net, widened(index))
        if own["sent"] == own["queued"]:
            own["fed_at"] = max(own["fed_at"], float(now))
        own["queued"] += own["message_bytes"]
        port = sender.offer(net, widened(index))
        if port != NONE:
            await_idle(net, port)


@inlined
def finish(net: PacketNet, loop: Loop, index: int) -> None:
    stream, tally = net.streams[index], net.tally[0]
    while stream["first_queued"] != NONE:
        for own in net.connections[stream["first_connection"] : stream["end_connection"]]:
            if (own["acked"] if stream["ends_on_ack"] else own["received"]) < own[
                "finishes_at_byte"
            ]:
                return
        for own in net.connections[stream["first_connection"] : stream["end_connection"]]:
            own["finishes_at_byte"] += own["message_bytes"]
        message = widened(stream["first_queued"])
        stream["first_queued"] = loop.messages[message]["next_queued"]
        _pass_on(loop, message, tally["now"] / NS_PER_US)
        tally["until"] = tally["now"]  # So that what it sets off is seen to at once.
