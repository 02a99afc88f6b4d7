"""How simulated times change with a profile's constants.

A time depends on the constants only through the few costs of its schedule. So it is simulated
again once for each cost, however many constants there are.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simflow.collectives.pattern import HopCost, LibraryCosts
from simflow.engine.cluster import Cluster
from simflow.graph.tasks import Communication
from simflow.hardware.profiles import Profile
from simflow.measure.curve import Curve
from simflow.workload.benchmark import printed_alone_us
from simflow_native.jit import Floats

# In a logarithm. Time is only piecewise smooth, and efficiencies often sit at their upper limit.
_STEP = -0.01
_TINY = 1e-12  # A latency may be 0.


def slopes_of(curves: Sequence[Curve], profile: Profile, keys: Sequence[str]) -> Floats:
    """Of log time by log constant: a row for each size of each curve, and a column for each key."""
    stepped, rows = profile.model_copy(deep=True), []
    # Each of these constants becomes an array, with its step in its own place. Costs then are too.
    for key, factors in zip(keys, np.exp(_STEP * np.eye(len(keys))), strict=True):
        table, _, name = key.rpartition(".")
        vars(stepped.table(table))[name] = profile.value(key) * factors
    for curve in curves:
        cluster = curve.cluster.with_profile(profile)
        for size in curve.sizes.tolist():
            sent = Communication(curve.collective, curve.members, size)
            rows.append(np.zeros(len(keys)) + _changes(sent, cluster, stepped) / _STEP)
    return np.reshape(rows, (-1, len(keys)))


def _changes(sent: Communication, cluster: Cluster, stepped: Profile) -> Any:
    """In log time, with each constant's step."""
    transfer = cluster.transfer(sent)
    schedule = cluster.library(sent.members).schedule(sent.collective, sent.size_bytes, stepped)
    assert transfer is not None
    assert schedule is not None
    costs, time_us = transfer.schedule.costs, printed_alone_us(transfer, sent, cluster)
    changed = schedule.costs
    if time_us <= costs.least_us:
        return np.log(changed.least_us / costs.least_us)
    change = (changed.fixed_us - costs.fixed_us) / time_us
    for field in HopCost._fields:
        inner, outer = (
            np.log((getattr(other, field) + _TINY) / (getattr(own, field) + _TINY))
            for own, other in ((costs.nvlink, changed.nvlink), (costs.network, changed.network))
        )
        # The two kinds of hop often tie for the slowest, so that neither matters on its own.
        for kinds, amount in ((("nvlink", "network"), inner), (("network",), outer - inner)):
            if np.any(amount) and (len(kinds) > 1 or transfer.loaded.pattern.over_network.any()):
                other = transfer.with_costs(_with_step(costs, kinds, field))
                other_us = printed_alone_us(other, sent, cluster)
                change = change + np.log(other_us / time_us) * amount / _STEP
    return change


def _with_step(costs: LibraryCosts, kinds: Sequence[str], field: str) -> LibraryCosts:
    hops = {kind: getattr(costs, kind) for kind in kinds}
    for kind, hop in hops.items():
        hops[kind] = hop._replace(**{field: getattr(hop, field) * np.exp(_STEP)})
    return costs._replace(**hops)
