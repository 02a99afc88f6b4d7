"""Puts a packet on a link, where it may be lost."""

import numpy as np

from simflow_native.jit import inlined, outlined, widened
from simflow_native.packets.calendar import new_packet, release, schedule
from simflow_native.packets.tables import PAUSE, PORT_IDLE, TIMEOUT, PacketNet
from simflow_native.paths import mix


@inlined
def draw(net: PacketNet) -> float:
    """The next of the seeded numbers from 0 to 1."""
    net.tally[0]["draws"] += 1
    bits = mix(net.rules[0]["seed"], widened(net.tally[0]["draws"]))
    return float(bits >> np.uint64(11)) / (1 << 53)


@inlined
def sending_time(net: PacketNet, size_bytes: int, ns_per_byte: float) -> float:
    time = size_bytes * ns_per_byte
    return float(widened(time + 1e-9)) if net.rules[0]["cuts_to_whole_ns"] else time


@inlined
def launch(net: PacketNet, port: int, packet: int) -> None:
    """Send it right after the packet that is on the wire, whatever waits in the queue."""
    out, own = net.ports[port], net.packets[packet]
    start = max(float(net.tally[0]["now"]), out["idle_at"])
    out["idle_at"] = start + sending_time(net, widened(own["wire_bytes"]), out["ns_per_byte"])
    out["sent_bytes"] += own["wire_bytes"]
    own["port"] = port
    if out["error_rate"] and own["kind"] < PAUSE and draw(net) < out["error_rate"]:
        lose(net, port, packet)
    else:
        schedule(net, packet, widened(out["idle_at"] + out["delay"] + 0.5))


@inlined
def is_idle(net: PacketNet, port: int) -> bool:
    return bool(net.ports[port]["idle_at"] < net.tally[0]["now"] + 1)


@inlined
def await_idle(net: PacketNet, port: int) -> None:
    """Only a port with something to send needs an event at the end of a packet."""
    if not net.ports[port]["is_awaited"]:
        net.ports[port]["is_awaited"] = True
        event = new_packet(net, PORT_IDLE)
        net.packets[event]["port"] = port
        schedule(net, event, max(widened(net.ports[port]["idle_at"]), net.tally[0]["now"]))


@outlined
def lose(net: PacketNet, port: int, packet: int) -> None:
    """A retransmission timer runs only after a loss, so a long pause never sets one off."""
    index = net.packets[packet]["connection"]
    connection, now = net.connections[index], net.tally[0]["now"]
    net.ports[port]["drops"] += 1
    if connection["lost_below"]:
        release(net, packet)
    else:
        net.packets[packet]["kind"], connection["progress_at"] = TIMEOUT, now
        schedule(net, packet, now + net.rules[0]["timeout"])
    connection["lost_below"] = max(connection["lost_below"], connection["sent"], 1)
