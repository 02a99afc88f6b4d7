"""The queue of events: a slot for each nanosecond of the near future, and a heap for the rest.

Nearly all events are a link's delay away, so adding and taking one costs the same however many
there are. Events of one nanosecond come in the order in which they were added.
"""

import numpy as np

from simflow_native.heap import least_key, pop, push
from simflow_native.jit import inlined, widened
from simflow_native.packets.tables import NEVER, NO_PACKET, PacketNet

# Multiplied by a single bit, this has a different number in its top five of 32 bits for each.
_DE_BRUIJN = 0x077CB531
_BIT_OF_PRODUCT = np.argsort((_DE_BRUIJN << np.arange(32) & 0xFFFFFFFF) >> 27)


@inlined
def new_packet(net: PacketNet, kind: int) -> int:
    tally = net.tally[0]
    packet = widened(tally["free_packet"])
    if packet == NO_PACKET:
        tally["used_packets"] += 1
        packet = tally["used_packets"]
    else:
        tally["free_packet"] = net.packets[packet]["next"]
    net.packets[packet]["kind"] = kind
    return packet


@inlined
def release(net: PacketNet, packet: int) -> None:
    net.packets[packet]["next"] = net.tally[0]["free_packet"]
    net.tally[0]["free_packet"] = packet


@inlined
def schedule(net: PacketNet, packet: int, time: int) -> None:
    if time - net.tally[0]["now"] >= len(net.slots):
        push(net.far, float(time), packet)
    else:
        _add_to_slot(net, packet, time)


@inlined
def _add_to_slot(net: PacketNet, packet: int, time: int) -> None:
    index = time & len(net.slots) - 1
    slot = net.slots[index]
    net.packets[packet]["next"] = NO_PACKET
    if slot["first"] == NO_PACKET:
        slot["first"] = packet
        net.busy_slots[index >> 5] |= 1 << (index & 31)
    else:
        net.packets[slot["last"]]["next"] = packet
    slot["last"] = packet
    net.tally[0]["in_calendar"] += 1


@inlined
def next_event(net: PacketNet) -> int:
    """Take the first event before `until`, and move the clock to it. NO_PACKET if there is none."""
    tally = net.tally[0]
    index = tally["now"] & len(net.slots) - 1
    if net.slots[index]["first"] == NO_PACKET:
        time = next_time(net)
        if time >= tally["until"]:
            return NO_PACKET
        tally["now"], index = time, time & len(net.slots) - 1
        while least_key(net.far) <= time:
            _add_to_slot(net, pop(net.far), time)
    packet = widened(net.slots[index]["first"])
    net.slots[index]["first"] = following = net.packets[packet]["next"]
    if following == NO_PACKET:
        net.busy_slots[index >> 5] &= ~(1 << (index & 31))
    tally["in_calendar"] -= 1
    return packet


@inlined
def next_time(net: PacketNet) -> int:
    """Of the first event, or NEVER."""
    time, far = widened(net.tally[0]["now"]), widened(min(least_key(net.far), NEVER))
    if not net.tally[0]["in_calendar"]:
        return far
    bits = net.busy_slots[time >> 5 & len(net.busy_slots) - 1] >> (time & 31)
    while not bits:
        time = (time | 31) + 1
        bits = net.busy_slots[time >> 5 & len(net.busy_slots) - 1]
    return min(time + widened(_BIT_OF_PRODUCT[((bits & -bits) * _DE_BRUIJN >> 27) & 31]), far)
