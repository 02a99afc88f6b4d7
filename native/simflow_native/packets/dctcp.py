"""DCTCP, on a rate: a mark cuts it by alpha / 2, at most once for the data that is in flight.

`level` is alpha, the smoothed share of a round trip's packets that were `marked`.
"""

from simflow_native.jit import inlined
from simflow_native.packets.tables import PacketNet


@inlined
def on_ack(net: PacketNet, index: int, ack: int) -> None:
    own, rules, answer = net.connections[index], net.rules[0], net.packets[ack]
    own["marked"] += answer["is_marked"]
    ends_round = answer["byte"] > own["round_end"]
    if ends_round:
        if own["round_end"]:
            share = min(own["marked"] / own["round_packets"], 1.0)
            own["level"], own["marked"] = own["level"] + rules["gain"] * (share - own["level"]), 0
        own["round_end"] = own["sent"]
        own["round_packets"] = max(own["sent"] - answer["byte"], 0) // rules["payload"] + 1
    if answer["byte"] <= own["cut_until"]:
        return
    if answer["is_marked"]:
        own["rate"] = max(own["rate"] * (1 - own["level"] / 2), rules["least_rate"])
        own["cut_until"] = own["sent"]
    elif ends_round:
        own["rate"] = min(own["rate"] + rules["dctcp_rate_step"], own["line_rate"])
