"""HPCC: switches report their load in each packet, and the rate keeps the highest under a target.

`level` is that load, smoothed over a round trip. `target_rate` is the reference rate, which changes
once a round trip.
"""

from simflow_native.jit import inlined
from simflow_native.packets.tables import TELEMETRY_HOPS, PacketNet


@inlined
def on_ack(net: PacketNet, index: int, ack: int) -> None:
    own, rules = net.connections[index], net.rules[0]
    is_first, ends_round = not own["round_end"], net.packets[ack]["byte"] > own["round_end"]
    if not (ends_round or rules["reacts_fast"]):
        return
    if ends_round:
        own["round_end"] = own["sent"]
    highest, span = 0.0, 0.0
    for hop in range(net.packets[ack]["hops"]):
        new = net.telemetry[ack * TELEMETRY_HOPS + hop]
        old = net.last_telemetry[index * TELEMETRY_HOPS + hop]
        # Sprayed packets take different ports, whose counters cannot be compared.
        if not is_first and new["port"] == old["port"] and new["time"] > old["time"]:
            elapsed = new["time"] - old["time"]
            sending = (new["sent_bytes"] - old["sent_bytes"]) / elapsed
            queued = min(new["queued_bytes"], old["queued_bytes"]) / own["pipe_bytes"]
            load = (sending + queued * own["line_rate"]) * net.ports[new["port"]]["ns_per_byte"]
            if load > highest:
                highest, span = load, elapsed
        net.last_telemetry[index * TELEMETRY_HOPS + hop] = new
    if is_first:
        return
    own["level"] += (highest - own["level"]) * min(span / own["base_rtt"], 1.0)
    rate, stage = own["target_rate"], own["stage"] + 1
    if own["level"] >= rules["target_load"] or own["stage"] >= rules["additive_stages"]:
        rate, stage = rate * rules["target_load"] / own["level"], 0
    rate = min(max(rate + own["rate_step"], rules["least_rate"]), own["line_rate"])
    own["due_at"] += own["last_wire_bytes"] * (1 / rate - 1 / own["rate"]) * rules["is_paced"]
    own["rate"] = rate
    if ends_round:
        own["target_rate"], own["stage"] = rate, stage
