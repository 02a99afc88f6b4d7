"""A switch: a queue for each output port, a shared buffer, ECN marks and PFC.

A packet is charged to the port by which it came, until its transmission starts. That port has some
reserved bytes, then a share of what is free in the switch, and then its headroom, which takes what
is still on the way once it has paused its sender.
"""

from simflow_native.jit import inlined, outlined, widened
from simflow_native.packets.calendar import new_packet
from simflow_native.packets.tables import (
    DATA,
    HPCC,
    NO_PACKET,
    NONE,
    PAUSE,
    RESUME,
    TELEMETRY_HOPS,
    PacketNet,
)
from simflow_native.packets.wire import draw, launch

_GOLDEN_RATIO = 0.6180339887498949  # Its multiples fill the range from 0 to 1 most evenly.
_PAUSE_BYTES = 43
LOW_BITS = 0xFFFFFFFF


@inlined
def next_step(net: PacketNet, step: int) -> int:
    """Among several, each takes its share of the packets in turn."""
    here = net.steps[step]
    first = widened(here["first_next"])
    if here["choices"] == 1:
        return first
    place = net.turns[here["turn"]] + _GOLDEN_RATIO
    place -= widened(place)
    net.turns[here["turn"]] = place
    chosen, last = first + widened(place * here["choices"]), first + here["choices"] - 1
    while chosen > first and net.steps[chosen - 1]["up_to_share"] > place:
        chosen -= 1
    while chosen < last and net.steps[chosen]["up_to_share"] <= place:
        chosen += 1
    return chosen


@inlined
def admit(net: PacketNet, packet: int, leaving_by: int) -> bool:
    """Charge it to the buffer, if there is room."""
    port, size = widened(net.packets[packet]["port"]), net.packets[packet]["wire_bytes"]
    into, reserved = net.ports[port], net.rules[0]["reserved_bytes"]
    switch, beyond = net.switches[into["switch"]], into["held_bytes"] + size - reserved
    if beyond <= 0:
        into["held_bytes"] += size
    elif beyond <= switch["free_bytes"] * into["buffer_share"]:
        into["held_bytes"] += size
        switch["free_bytes"] -= min(size, beyond)
    elif into["in_headroom"] + size <= into["headroom"]:
        into["in_headroom"] += size
    else:
        return False
    is_full = into["held_bytes"] - reserved >= switch["free_bytes"] * into["buffer_share"]
    if (is_full or into["in_headroom"]) and not into["is_pausing"] and net.rules[0]["has_pfc"]:
        _send_frame(net, port, PAUSE, _root_of_congestion(net, port, leaving_by))
    return True


@inlined
def discharge(net: PacketNet, packet: int) -> None:
    port, size = widened(net.packets[packet]["port"]), net.packets[packet]["wire_bytes"]
    into, rules = net.ports[port], net.rules[0]
    switch, from_headroom = net.switches[into["switch"]], min(into["in_headroom"], size)
    shared = max(into["held_bytes"] - rules["reserved_bytes"], 0)
    from_shared = min(size - from_headroom, shared)
    into["in_headroom"] -= from_headroom
    into["held_bytes"] -= size - from_headroom
    switch["free_bytes"] += from_shared
    if into["is_pausing"] and not into["in_headroom"]:
        left = shared - from_shared
        if not left or left + rules["resume_offset"] <= switch["free_bytes"] * into["buffer_share"]:
            _send_frame(net, port, RESUME, widened(NONE))


@inlined
def enqueue(net: PacketNet, port: int, packet: int) -> None:
    out, own = net.ports[port], net.packets[packet]
    own["next"], own["queued_at"] = NO_PACKET, net.tally[0]["now"] & LOW_BITS
    own["paused_before"] = time_paused(net, port)
    if out["first_queued"] == NO_PACKET:
        out["first_queued"] = packet
    else:
        net.packets[out["last_queued"]]["next"] = packet
    out["last_queued"] = packet
    out["queued_bytes"] += own["wire_bytes"]
    out["peak_bytes"] = max(out["peak_bytes"], out["queued_bytes"])


@inlined
def dequeue(net: PacketNet, port: int) -> int:
    out = net.ports[port]
    packet = widened(out["first_queued"])
    out["first_queued"] = net.packets[packet]["next"]
    out["queued_bytes"] -= net.packets[packet]["wire_bytes"]
    return packet


@inlined
def mark(net: PacketNet, port: int, packet: int) -> None:
    """By the bytes that it leaves behind in the queue."""
    out, own = net.ports[port], net.packets[packet]
    over = out["queued_bytes"] - out["kmin"]
    if over > 0 and own["kind"] == DATA:
        span = out["kmax"] - out["kmin"]
        if over > span or draw(net) * span < out["pmax"] * over:
            own["is_marked"] = True
            out["marks"] += 1


@inlined
def leave_telemetry(net: PacketNet, port: int, packet: int) -> None:
    out, own = net.ports[port], net.packets[packet]
    if net.rules[0]["control"] == HPCC and own["kind"] == DATA and own["hops"] < TELEMETRY_HOPS:
        record = net.telemetry[packet * TELEMETRY_HOPS + own["hops"]]
        record["time"], record["port"] = net.tally[0]["now"], port
        record["sent_bytes"], record["queued_bytes"] = out["sent_bytes"], out["queued_bytes"]
        own["hops"] += 1


@outlined
def _send_frame(net: PacketNet, port: int, kind: int, root: int) -> None:
    """To the sending end of `port`."""
    net.ports[port]["is_pausing"] = kind == PAUSE
    frame = new_packet(net, kind)
    net.packets[frame]["wire_bytes"], net.packets[frame]["connection"] = _PAUSE_BYTES, root
    launch(net, port ^ 1, frame)


@outlined
def _root_of_congestion(net: PacketNet, port: int, leaving_by: int) -> int:
    """The port where the bytes that came by `port` pile up, or what has paused that one."""
    into, longest = net.ports[port], leaving_by
    if 2 * net.ports[longest]["queued_bytes"] < into["held_bytes"]:
        switch = net.switches[into["switch"]]
        for other in net.switch_ports[switch["first_port"] : switch["end_port"]]:
            if net.ports[other]["queued_bytes"] > net.ports[longest]["queued_bytes"]:
                longest = other
    return widened(net.ports[longest]["root"]) if net.ports[longest]["is_backed_up"] else longest


@inlined
def take_frame(net: PacketNet, frame: int) -> int:
    """Pause or resume a port, and return it."""
    port, tally = widened(net.packets[frame]["port"]) ^ 1, net.tally[0]
    out, is_pause = net.ports[port], net.packets[frame]["kind"] == PAUSE
    if is_pause:
        out["paused_at"], out["root"] = tally["now"], net.packets[frame]["connection"]
        out["pauses"] += 1
        out["is_backed_up"] = True
    else:
        time = tally["now"] - out["paused_at"]
        out["paused_for"] += time
        out["main_lead"] += time if out["root"] == out["main_root"] else -time  # A majority vote.
        if out["main_lead"] < 0:
            out["main_root"], out["main_lead"] = out["root"], -out["main_lead"]
    out["is_paused"] = is_pause
    if tally["logged"] < len(net.pause_log):
        entry = net.pause_log[tally["logged"]]
        entry["time"], entry["port"], entry["is_pause"] = tally["now"], port, is_pause
        tally["logged"] += 1
    return port


@inlined
def time_paused(net: PacketNet, port: int) -> int:
    """In all, so far."""
    out = net.ports[port]
    return widened(out["paused_for"] + out["is_paused"] * (net.tally[0]["now"] - out["paused_at"]))


@inlined
def note_pauses(net: PacketNet, index: int, step: int, paused_before: int) -> None:
    """As a connection's packet leaves: count the pauses that it sat through, if their cause was
    on none of the connection's links."""
    port = net.steps[step]["port"]
    out, own, hold = net.ports[port], net.connections[index], net.holds[step]
    if out["paused_for"] == paused_before or out["paused_for"] == hold["counted_to"]:
        return
    time = out["paused_for"] - max(paused_before, hold["counted_to"])
    hold["counted_to"] = out["paused_for"]
    for other in range(own["route_start"], own["route_end"]):
        if net.steps[other]["port"] == out["root"]:
            return
    hold["held_for"] += time
    if hold["held_for"] > own["held_for"]:
        own["held_for"], own["held_by"], own["held_at"] = hold["held_for"], out["root"], port
