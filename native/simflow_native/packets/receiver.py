"""The receiving NIC. It answers each packet with the first byte that it lacks, and the answer
repeats the packet's mark, time and telemetry.

On a fixed path a gap means a loss: it gets a NACK, and what follows it is thrown away. Sprayed
packets overtake each other, so their receiver keeps them and leaves losses to the sender's timer.
"""

from simflow_native.jit import inlined, outlined, widened
from simflow_native.packets.calendar import new_packet, release
from simflow_native.packets.tables import ACK, DATA, NACK, NO_PACKET, PacketNet


@inlined
def take_data(net: PacketNet, packet: int) -> bool:
    """Turn the packet into its answer. False if it gets none."""
    data, rules, tally = net.packets[packet], net.rules[0], net.tally[0]
    index = widened(data["connection"])
    own = net.connections[index]
    if data["longest_wait"] > own["longest_wait"]:
        own["longest_wait"], own["waited_at"] = data["longest_wait"], data["waited_at"]
    had, kind = own["received"], ACK
    if data["byte"] <= had:
        own["received"] = max(had, data["byte"] + data["payload"])
        if own["first_early"] != NO_PACKET:
            _close_gaps(net, index)
        tally["delivered_bytes"] += own["received"] - had
    elif rules["takes_any_order"]:
        _keep(net, index, widened(data["byte"]), widened(data["byte"] + data["payload"]))
    elif own["nacked_byte"] != had or tally["now"] >= own["nacked_at"] + rules["nack_interval"]:
        own["nacked_byte"], own["nacked_at"], kind = had, tally["now"], NACK
    else:
        release(net, packet)
        return False
    data["kind"], data["byte"], data["payload"] = kind, own["received"], own["early_bytes"]
    data["wire_bytes"], data["step"] = rules["ack_bytes"], net.steps[data["step"]]["mirror"]
    return True


@outlined
def _keep(net: PacketNet, index: int, first: int, end: int) -> None:
    """Add bytes to the runs beyond the gap. Each run is a spare row of the packets."""
    own, runs = net.connections[index], net.packets
    before, run = widened(NO_PACKET), widened(own["first_early"])
    if run != NO_PACKET and first >= runs[own["last_early"]]["byte"]:
        run = widened(own["last_early"])
    while run != NO_PACKET and runs[run]["byte"] + runs[run]["payload"] < first:
        before, run = run, widened(runs[run]["next"])
    if run == NO_PACKET or end < runs[run]["byte"]:
        after, run = run, new_packet(net, DATA)
        runs[run]["byte"], runs[run]["payload"], runs[run]["next"] = first, 0, after
        if before == NO_PACKET:
            own["first_early"] = run
        else:
            runs[before]["next"] = run
    kept = runs[run]
    first, end = min(first, kept["byte"]), max(end, kept["byte"] + kept["payload"])
    own["early_bytes"] -= kept["payload"]
    while kept["next"] != NO_PACKET and runs[kept["next"]]["byte"] <= end:
        joined = widened(kept["next"])
        end, kept["next"] = (
            max(end, runs[joined]["byte"] + runs[joined]["payload"]),
            runs[joined]["next"],
        )
        own["early_bytes"] -= runs[joined]["payload"]
        release(net, joined)
    kept["byte"], kept["payload"] = first, end - first
    own["early_bytes"] += end - first
    if kept["next"] == NO_PACKET:
        own["last_early"] = run


@outlined
def _close_gaps(net: PacketNet, index: int) -> None:
    own, runs = net.connections[index], net.packets
    while own["first_early"] != NO_PACKET and runs[own["first_early"]]["byte"] <= own["received"]:
        run = widened(own["first_early"])
        own["received"] = max(own["received"], runs[run]["byte"] + runs[run]["payload"])
        own["first_early"] = runs[run]["next"]
        own["early_bytes"] -= runs[run]["payload"]
        release(net, run)
