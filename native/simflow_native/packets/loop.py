"""The event loop of packets, which runs in step with that of messages (`events`)."""

from simflow_native import events
from simflow_native.events import Loop
from simflow_native.jit import inlined, kernel, outlined, widened
from simflow_native.packets import messages, receiver, sender, switch
from simflow_native.packets.calendar import next_event, next_time, release
from simflow_native.packets.history import History, take_sample
from simflow_native.packets.tables import (
    DATA,
    MESSAGE_READY,
    NACK,
    NEVER,
    NO_PACKET,
    NONE,
    PACKET_DUE,
    PORT_IDLE,
    RESUME,
    PacketNet,
)
from simflow_native.packets.wire import await_idle, is_idle, launch, lose
from simflow_native.solver_tables import Solver


@kernel
def advance(
    net: PacketNet, loop: Loop, solver: Solver, history: History, stop_at: int, most_packets: int
) -> bool:
    """Run for a while: until `stop_at` at the latest, or until over `most_packets` rows of the
    packets are in use. Returns whether anything is left to do."""
    tally = net.tally[0]
    last_event = tally["events"] + events.WORK_PER_CALL
    while tally["events"] < last_event and tally["used_packets"] <= most_packets:
        if tally["taken_messages"] < loop.tally[0]["handed_over"]:
            messages.take(net, loop, widened(loop.handed_over[tally["taken_messages"]]))
            tally["taken_messages"] += 1
            continue
        tally["taken_messages"] = loop.tally[0]["handed_over"] = 0
        for_messages, for_packets = messages.whole_ns(events.next_instant(loop)), next_time(net)
        first = min(for_messages, for_packets)
        if first == NEVER:
            return False
        if stop_at <= first:
            tally["now"] = stop_at
            return True
        if tally["sample_at"] <= first:
            take_sample(net, history)
        elif for_messages <= for_packets:
            tally["now"] = max(tally["now"], for_messages)
            tally["events"] += 1
            events.advance(loop, solver, None, None, widened(1))
        else:
            tally["until"] = min(for_messages, tally["sample_at"], stop_at)
            _move_packets(net, loop, last_event, most_packets)
    return True


@outlined
def _move_packets(net: PacketNet, loop: Loop, last_event: int, most_packets: int) -> None:
    tally = net.tally[0]
    while tally["events"] < last_event and tally["used_packets"] <= most_packets:
        packet = next_event(net)
        if packet == NO_PACKET:
            return
        tally["events"] += 1
        event = net.packets[packet]
        kind, index, port = event["kind"], widened(NONE), widened(NONE)
        if kind <= NACK:
            if net.steps[event["step"]]["choices"]:
                port = _forward(net, packet)
            else:
                index, port = _arrive(net, loop, packet)
        elif kind <= RESUME:
            port = switch.take_frame(net, packet)
            release(net, packet)
        elif kind == PORT_IDLE:
            port = widened(event["port"])
            net.ports[port]["is_awaited"] = False
            release(net, packet)
        elif kind == PACKET_DUE:
            index = widened(event["connection"])
            if net.connections[index]["timer_at"] <= tally["now"]:
                net.connections[index]["timer_at"] = NEVER
            release(net, packet)
        elif kind == MESSAGE_READY:
            messages.start(net, loop, widened(event["connection"]))
            release(net, packet)
        else:
            index = widened(event["connection"])
            sender.take_timeout(net, packet)
        if index != NONE:
            port = sender.offer(net, index)
        if port != NONE:
            _serve(net, port)


@inlined
def _forward(net: PacketNet, packet: int) -> int:
    """At a switch. Returns the port at which it now waits, or NONE."""
    own = net.packets[packet]
    own["step"] = step = switch.next_step(net, widened(own["step"]))
    port = widened(net.steps[step]["port"])
    out, into = net.ports[port], net.ports[own["port"]]
    is_clear = not (
        out["queued_bytes"] or out["is_paused"] or into["held_bytes"] or into["is_pausing"]
    )
    if (is_clear and is_idle(net, port)) or (own["kind"] != DATA and net.rules[0]["acks_overtake"]):
        switch.leave_telemetry(net, port, packet)
        launch(net, port, packet)
        return NONE
    if not switch.admit(net, packet, port):
        lose(net, port, packet)
        return NONE
    switch.enqueue(net, port, packet)
    return port


@inlined
def _arrive(net: PacketNet, loop: Loop, packet: int) -> tuple[int, int]:
    """At a GPU. Returns a connection or a port that may now have something to send."""
    own = net.packets[packet]
    index = widened(own["connection"])
    connection, offered, port = net.connections[index], widened(NONE), widened(NONE)
    if own["kind"] != DATA:
        sender.take_answer(net, packet)
        offered = index
    elif receiver.take_data(net, packet):
        port = widened(net.steps[own["step"]]["port"])
        out = net.ports[port]
        is_clear = not (out["queued_bytes"] or out["is_paused"])
        if is_clear or net.rules[0]["acks_overtake"]:
            launch(net, port, packet)  # Answers go before a NIC's data in any case.
            port = widened(NONE)
        else:
            switch.enqueue(net, port, packet)
    if connection["received"] >= connection["finishes_at_byte"]:
        messages.finish(net, loop, widened(connection["stream"]))
    return offered, port


@inlined
def _serve(net: PacketNet, port: int) -> None:
    """Send a port's next packet if it can, and see that it is served again."""
    out = net.ports[port]
    while not out["is_paused"] and (out["queued_bytes"] or out["first_ready"] != NONE):
        if out["is_awaited"] or not is_idle(net, port):
            await_idle(net, port)
            return
        index = widened(NONE)
        if out["queued_bytes"]:
            packet = switch.dequeue(net, port)
            if not out["is_nic"]:
                _leave_switch(net, port, packet)
        else:
            index, packet = sender.take_turn(net, port)
        if packet != NO_PACKET:
            launch(net, port, packet)
        if index != NONE:
            other = sender.offer(net, index)
            if other not in (NONE, port):
                await_idle(net, other)


@inlined
def _leave_switch(net: PacketNet, port: int, packet: int) -> None:
    own, out = net.packets[packet], net.ports[port]
    switch.discharge(net, packet)
    switch.mark(net, port, packet)
    switch.leave_telemetry(net, port, packet)
    wait = net.tally[0]["now"] - own["queued_at"] & switch.LOW_BITS
    if wait > own["longest_wait"]:
        own["longest_wait"], own["waited_at"] = wait, out["root"] if out["is_backed_up"] else port
    if out["is_backed_up"]:
        index, step = widened(own["connection"]), widened(own["step"])
        switch.note_pauses(net, index, step, widened(own["paused_before"]))
        out["is_backed_up"] = out["queued_bytes"] > 0
