"""The sending NIC: it serves in turn the connections that have data, are inside their window and
are due, and goes back to the first byte that is missing after a NACK or a timeout."""

from simflow_native.jit import inlined, outlined, widened
from simflow_native.packets import dcqcn, dctcp, hpcc, timely
from simflow_native.packets.calendar import new_packet, release, schedule
from simflow_native.packets.switch import note_pauses, time_paused
from simflow_native.packets.tables import (
    DATA,
    DCQCN,
    DCTCP,
    HPCC,
    NACK,
    NEVER,
    NO_PACKET,
    NONE,
    PACKET_DUE,
    TIMELY,
    PacketNet,
)
from simflow_native.packets.wire import sending_time

_MOST_PACKETS_FED_AHEAD = 16  # That a GPU prepares while its connection waits for the NIC.


@inlined
def open_connection(net: PacketNet, index: int) -> None:
    """At the line rate, with nothing known of the network."""
    own = net.connections[index]
    own["rate"] = own["target_rate"] = own["line_rate"]
    if not own["is_listed"]:
        own["ticket"] = net.tally[0]["tickets"] = net.tally[0]["tickets"] + 1
    own["level"] = net.rules[0]["control"] != TIMELY
    own["stage"] = own["round_end"] = own["alpha_at"] = own["marked"] = own["cut_until"] = 0
    own["control_at"], own["due_at"] = NEVER, 0.0


@inlined
def offer(net: PacketNet, index: int) -> int:
    """List a connection at its NIC, or set a timer for that. Returns the port that it may use."""
    own, now = net.connections[index], net.tally[0]["now"]
    if own["is_listed"] or not _has_room(net, index):
        return NONE
    port = widened(net.steps[own["first_step"]]["port"])
    out, ready_at = net.ports[port], _ready_at(net, index)
    if ready_at >= max(float(now), out["idle_at"]) + 1:
        if widened(ready_at) < own["timer_at"]:
            own["timer_at"], event = widened(ready_at), new_packet(net, PACKET_DUE)
            net.packets[event]["connection"] = index
            schedule(net, event, widened(ready_at))
        return NONE
    own["is_listed"], own["paused_before"] = True, time_paused(net, port)
    _insert(net, port, index)
    return port


@inlined
def _insert(net: PacketNet, port: int, index: int) -> None:
    """Turns go round in the order in which the connections opened."""
    out, connections = net.ports[port], net.connections
    turn, before, after = _turn(net, port, index), widened(NONE), widened(out["first_ready"])
    if after != NONE and _turn(net, port, widened(out["last_ready"])) < turn:
        before, after = widened(out["last_ready"]), widened(NONE)
    while after != NONE and _turn(net, port, after) < turn:
        before, after = after, widened(connections[after]["next_ready"])
    connections[index]["next_ready"] = after
    if before == NONE:
        out["first_ready"] = index
    else:
        connections[before]["next_ready"] = index
    if after == NONE:
        out["last_ready"] = index


@inlined
def _turn(net: PacketNet, port: int, index: int) -> int:
    return widened((net.connections[index]["ticket"] - net.ports[port]["served"] - 1) & NEVER - 1)


@inlined
def take_turn(net: PacketNet, port: int) -> tuple[int, int]:
    """The first listed connection, and its next packet unless it can no longer send one."""
    out, rules, now = net.ports[port], net.rules[0], net.tally[0]["now"]
    index = widened(out["first_ready"])
    own = net.connections[index]
    out["first_ready"], own["is_listed"] = own["next_ready"], False
    out["served"] = own["ticket"]
    has_moved = net.steps[own["first_step"]]["port"] != port
    if not has_moved:
        note_pauses(net, index, widened(own["first_step"]), widened(own["paused_before"]))
    start = max(float(now), out["idle_at"])
    if has_moved or not _has_room(net, index) or _ready_at(net, index) >= start + 1:
        return index, widened(NO_PACKET)
    packet, payload = new_packet(net, DATA), _next_payload(net, index)
    data, wire_bytes = net.packets[packet], payload + rules["header_bytes"]
    data["connection"], data["step"], data["byte"] = index, own["first_step"], own["sent"]
    data["payload"], data["wire_bytes"], data["sent_at"] = payload, wire_bytes, now
    data["is_marked"], data["hops"], data["longest_wait"] = False, 0, 0.0
    own["sent"] += payload
    net.tally[0]["sent_bytes"] += payload
    own["last_wire_bytes"] = wire_bytes
    if rules["is_paced"]:
        own["due_at"] = max(start, own["due_at"]) + sending_time(net, wire_bytes, 1 / own["rate"])
    earliest = start - _MOST_PACKETS_FED_AHEAD * rules["payload"] * out["ns_per_byte"]
    own["fed_at"] = max(own["fed_at"] + payload * own["feed_ns_per_byte"], earliest)
    return index, packet


@inlined
def _has_room(net: PacketNet, index: int) -> bool:
    own = net.connections[index]
    if own["sent"] == own["queued"]:
        return False
    if own["control_at"] <= net.tally[0]["now"]:
        dcqcn.catch_up(net, index)
    in_flight = float(own["sent"] - own["acked"] - own["acked_early"])
    if net.rules[0]["scales_window"]:
        return bool(in_flight * own["line_rate"] < own["window"] * own["rate"])
    return bool(in_flight < own["window"])


@inlined
def _ready_at(net: PacketNet, index: int) -> float:
    """Its packet must be due, and the GPU must keep up."""
    own = net.connections[index]
    if not own["feed_ns_per_byte"]:
        return float(own["due_at"])
    lag = _next_payload(net, index) * own["lag_ns_per_byte"]
    return float(max(own["due_at"], own["fed_at"] + lag))


@inlined
def _next_payload(net: PacketNet, index: int) -> int:
    own = net.connections[index]
    left = own["message_bytes"] - own["sent"] % own["message_bytes"]
    return widened(min(net.rules[0]["payload"], left))


@inlined
def take_answer(net: PacketNet, packet: int) -> None:
    answer, control = net.packets[packet], net.rules[0]["control"]
    index = widened(answer["connection"])
    own = net.connections[index]
    if answer["byte"] > own["acked"]:
        own["acked"], own["sent"] = answer["byte"], max(own["sent"], answer["byte"])
        if own["lost_below"]:
            own["progress_at"], own["retries"] = net.tally[0]["now"], 0
    if answer["byte"] == own["acked"]:
        own["acked_early"] = answer["payload"]
    if answer["kind"] == NACK:
        own["sent"] = own["acked"]
    if control == DCQCN:
        if answer["is_marked"]:
            dcqcn.catch_up(net, index)
            dcqcn.on_mark(net, index)
    elif control == HPCC:
        hpcc.on_ack(net, index, packet)
    elif control == TIMELY:
        timely.on_ack(net, index, packet)
    elif control == DCTCP:
        dctcp.on_ack(net, index, packet)
    release(net, packet)


@outlined
def take_timeout(net: PacketNet, event: int) -> None:
    index, rules, tally = net.packets[event]["connection"], net.rules[0], net.tally[0]
    own = net.connections[index]
    if own["acked"] < own["lost_below"]:
        if own["progress_at"] + rules["timeout"] > tally["now"]:
            schedule(net, event, own["progress_at"] + rules["timeout"])
            return
        # The next gap is a new one, so the receiver may report it at once.
        own["sent"], own["acked_early"], own["nacked_byte"] = own["acked"], 0, NONE
        own["retries"] += 1
        tally["timeouts"] += 1
        if own["retries"] > rules["most_retries"]:
            tally["gave_up"] = index
    own["lost_below"] = 0
    release(net, event)
