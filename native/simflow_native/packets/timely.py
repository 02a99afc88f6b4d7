"""TIMELY: once a round trip, the rate follows the round-trip time and its gradient.

`level` is the smoothed change in that time, and `stage` counts the rises in a row.
"""

from simflow_native.jit import inlined
from simflow_native.packets.tables import PacketNet

# SimAI.conf has no keys for these. They are ns-3-alibabacloud's.
_LOW_RTT, _HIGH_RTT, _GRADIENT_RTT = 50_000, 500_000, 20_000
_GAIN, _CUT = 0.875, 0.8
_SLOW_RISES = 5


@inlined
def on_ack(net: PacketNet, index: int, ack: int) -> None:
    own = net.connections[index]
    if net.packets[ack]["byte"] <= own["round_end"]:
        return
    rtt = net.tally[0]["now"] - net.packets[ack]["sent_at"]
    if own["round_end"]:
        own["level"] += _GAIN * (rtt - own["last_rtt"] - own["level"])
        if rtt < _LOW_RTT or (rtt <= _HIGH_RTT and own["level"] <= 0):
            step = own["rate_step"] if own["stage"] < _SLOW_RISES else own["fast_rate_step"]
            own["rate"], own["stage"] = min(own["rate"] + step, own["line_rate"]), own["stage"] + 1
        else:
            excess = 1 - _HIGH_RTT / rtt if rtt > _HIGH_RTT else own["level"] / _GRADIENT_RTT
            own["rate"] = max(own["rate"] * (1 - _CUT * excess), net.rules[0]["least_rate"])
            own["stage"] = 0
    own["round_end"], own["last_rtt"] = own["sent"], rtt
