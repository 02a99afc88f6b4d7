"""Gives NICs their addresses and switches their dividers, which together fix all static routes.

Of its n ports on shortest paths to an address, a switch takes number (address // divider) % n. A
leaf's divider is 1, and each tier multiplies it by the number of switches that it can climb to. So
every tier reads a digit of its own, which on a regular tree is d-mod-k. On other fabrics a switch
still deals its destinations in turn over their shortest paths, as OpenSM's minhop does.
"""

import numpy as np

from simflow.routing.routes import earlier_flows, tails
from simflow.topology.connectivity import components
from simflow_native.distances import Graph
from simflow_native.jit import Flags, Ints, Longs, Records, records
from simflow_native.paths import new_walker
from simflow_native.static_routes import SWITCH, StaticRoutes

_MOST_TIERS = 8  # A switch that is farther from every leaf deals as a leaf does.


def static_routes(graph: Graph, nics: Ints, head: Ints) -> StaticRoutes:
    """`nics` are links, and link l leads to node head[l]."""
    nics, tail = np.unique(nics), tails(graph)
    cable = earlier_flows(tail, graph.neighbour)
    lower, upper = tail[cable == 0], graph.neighbour[cable == 0]
    switches = _in_tiers(lower, upper, np.bincount(head[nics], minlength=len(graph.row)))
    tier = switches["tier"]

    def joined_within(is_kept: Flags) -> Ints:
        both = is_kept[lower] & is_kept[upper] & (lower < upper)
        return components(len(tier), lower[both], upper[both])

    # Node ids need not follow the wiring. So the leaves of a pod get consecutive addresses, and
    # every pod lists its spines in the order of the cores that they lead to.
    tiers = range(1, tier.max() + 1)
    pods = [joined_within(tier <= each)[head[nics]] for each in tiers]
    nics, plane = nics[np.lexsort((head[nics], *pods))], np.zeros(len(tier), np.int32)
    for each in tiers:
        plane[tier == each] = joined_within(tier >= each)[tier == each]
    address = np.zeros(len(head), np.int32)
    address[nics] = np.arange(len(nics))
    leaves, first_address = np.unique(head[nics], return_index=True)
    switches["first_address"][leaves] = first_address

    order = np.lexsort((graph.neighbour, plane[graph.neighbour], cable, tail))
    graph = graph._replace(link=graph.link[order], neighbour=graph.neighbour[order])
    return StaticRoutes(new_walker(graph, 1.0), switches, cable[order] == 0, address)


def _in_tiers(tail: Ints, head: Ints, nics: Longs) -> Records:
    """The switches with their tiers and dividers. Each pair of neighbours is listed both ways."""
    switches = records(SWITCH, len(nics), divider=1, down_divider=1, nics=nics)
    is_newest = nics > 0
    is_newest[tail[2 * nics[tail] < nics[head]]] = False  # A few hosts do not make a spine a leaf.
    is_placed, below = is_newest.copy(), np.ones(len(nics), np.int64)
    for tier in range(1, _MOST_TIERS):
        climbs = is_newest[tail] & ~is_placed[head]
        lower, upper = tail[climbs], head[climbs]
        if not len(lower):
            break
        divider = switches["divider"][lower].astype(np.int64)
        used = divider * np.bincount(lower)[lower]
        # The median, so that a switch which lost a cable does not change the routes of all others.
        order = np.lexsort((used, upper))
        reached, first, count = np.unique(upper[order], return_index=True, return_counts=True)
        usual = order[first + count // 2]
        own = np.where(used[usual] < nics.sum(), used[usual], 1)  # No digit is left: start again.
        switches["tier"][reached], switches["divider"][reached] = tier, own
        switches["down_divider"][reached] = below[lower[usual]] if tier > 1 else own
        below[reached] = divider[usual]
        is_newest = np.zeros_like(is_placed)
        is_newest[reached] = is_placed[reached] = True
    return switches
