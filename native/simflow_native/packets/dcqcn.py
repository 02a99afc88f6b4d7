"""DCQCN: a mark cuts the rate by alpha / 2, and a timer brings it back towards a target.

`level` is alpha, and `marked` whether a mark has come since its last update. The three timers cost
no events: a connection catches up with them when its rate is next needed.
"""

from simflow_native.jit import inlined, outlined, widened
from simflow_native.packets.tables import NEVER, PacketNet

_NEARLY_ALL = 1 - 1e-9


@inlined
def on_mark(net: PacketNet, index: int) -> None:
    own, rules, now = net.connections[index], net.rules[0], widened(net.tally[0]["now"])
    if not own["alpha_at"]:
        own["level"], own["target_rate"], own["raise_at"] = 1.0, own["rate"], NEVER
        own["alpha_at"] = now + rules["alpha_interval"]
        own["cut_at"] = now + rules["cut_interval"] + 1
    else:
        _update_alpha(net, index, now)
        own["marked"] = True
        if own["cut_at"] <= now:
            periods = (now - own["cut_at"]) // rules["cut_interval"] + 1
            own["cut_at"] += periods * rules["cut_interval"]
    own["cut_until"] = own["cut_at"]  # The check that this mark will turn into a cut.
    own["control_at"] = min(own["cut_at"], own["raise_at"])


@outlined
def catch_up(net: PacketNet, index: int) -> None:
    own, rules = net.connections[index], net.rules[0]
    while own["control_at"] <= net.tally[0]["now"]:
        if own["control_at"] == own["cut_until"]:
            _update_alpha(net, index, widened(own["cut_at"]))
            if own["stage"] or rules["clamps_target"]:
                own["target_rate"] = own["rate"]
            own["rate"] = max(own["rate"] * (1 - own["level"] / 2), rules["least_rate"])
            own["stage"], own["cut_until"] = 0, NEVER
            own["raise_at"] = own["cut_at"] + rules["raise_interval"]
        else:
            if own["stage"] >= rules["fast_recovery_stages"]:
                is_first = own["stage"] == rules["fast_recovery_stages"]
                step = own["rate_step"] if is_first else own["fast_rate_step"]
                own["target_rate"] = min(own["target_rate"] + step, own["line_rate"])
            own["rate"] = (own["rate"] + own["target_rate"]) / 2
            own["stage"] += 1
            own["raise_at"] += rules["raise_interval"]
            if own["rate"] > own["line_rate"] * _NEARLY_ALL:
                own["rate"], own["raise_at"] = own["line_rate"], NEVER
        own["control_at"] = min(own["cut_until"], own["raise_at"])


@inlined
def _update_alpha(net: PacketNet, index: int, time: int) -> None:
    own, rules = net.connections[index], net.rules[0]
    if own["alpha_at"] <= time:
        quiet, kept = (time - own["alpha_at"]) // rules["alpha_interval"], 1 - rules["gain"]
        own["level"] = (kept * own["level"] + rules["gain"] * own["marked"]) * kept**quiet
        own["marked"] = False
        own["alpha_at"] += (quiet + 1) * rules["alpha_interval"]
