"""Prepares balanced routing, whose rule is in `simflow_native.balancing`."""

import numpy as np

from simflow.routing.routes import tails
from simflow_native.balancing import ARC, HOPS_AHEAD, SWITCH, Balance
from simflow_native.distances import Graph
from simflow_native.jit import Floats, Longs, records
from simflow_native.paths import copy_of, new_walker


def balance_of(graph: Graph, gbps: Floats) -> Balance:
    """Link l has the speed gbps[l]."""
    tail, nodes = tails(graph), len(graph.row)
    bundle = np.unique(tail.astype(np.int64) << 32 | graph.neighbour, return_inverse=True)[1]
    own = gbps[graph.link]
    return Balance(
        new_walker(graph, 1.0),
        records(SWITCH, nodes, kind=_kinds(graph, gbps[graph.link ^ 1])),
        records(ARC, len(own), gbps=own, bundle_gbps=np.bincount(bundle, own)[bundle]),
        gbps,
        np.zeros((nodes, HOPS_AHEAD)),
        np.array([0, -1]),
        np.empty(nodes, np.int32),
    )


def copy_for_thread(balance: Balance) -> Balance:
    written = ("switches", "outlook_gbps", "period", "found")
    copies = {name: getattr(balance, name).copy() for name in written}
    return balance._replace(walker=copy_of(balance.walker), **copies)


def _kinds(graph: Graph, inward_gbps: Floats) -> Longs:
    """A leaf has the kind of the node before if they are twins, with equal speeds port by port."""
    tail, ports = tails(graph), np.diff(graph.first_link)
    is_new = np.r_[True, (np.diff(graph.row) != 0) | (np.diff(ports) != 0)]
    arcs = np.flatnonzero(~is_new[tail])
    is_new[tail[arcs[inward_gbps[arcs] != inward_gbps[arcs - ports[tail[arcs]]]]]] = True
    return np.cumsum(is_new)
