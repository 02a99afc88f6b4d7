"""Turns routes, which are loads on links, into the steps that packets follow.

So the packet engine takes the paths that the other engines do, whatever the routing.
"""

from typing import NamedTuple

import numpy as np

from simflow.errors import InputError
from simflow.routing.routes import starts
from simflow.topology.links import Links
from simflow_native.connections import Routes
from simflow_native.jit import Flags, Floats, Ints, Longs, Records, records
from simflow_native.packets.tables import STEP


class PacketPaths(NamedTuple):
    """A connection is a queue pair: it leaves by one NIC. Each route has one or more in a row."""

    steps: Records
    """Those of data, and then those of answers. Their `port` is a link of the fabric."""
    turns: int
    """How many counters the steps use."""
    route: Longs
    """Per connection, as are the rest."""
    first_step: Longs
    load: Floats
    route_start: Longs
    route_end: Longs


def packet_paths(
    routes: Routes, queue_pairs: Longs, links: Links, gpus: int, sprays: bool
) -> PacketPaths:
    """Each route has its number of `queue_pairs`. Without spraying, each of those has one path."""
    route = np.arange(len(queue_pairs)).repeat(np.diff(routes.first_entry))
    link, load = routes.link, routes.load
    is_first = links.tail[link] < gpus
    _check_one_sender(route[is_first], links.tail[link[is_first]])
    each_load = np.bincount(route, load * is_first) / queue_pairs
    copies = np.rint(load / each_load[route]).astype(np.int64).clip(1)
    if not sprays:
        route, link, load = (
            route.repeat(copies),
            link.repeat(copies),
            (load / copies).repeat(copies),
        )
        copies = np.ones(len(link), np.int64)
    tail, head = (
        route * (int(links.head.max()) + 1) + end[link] for end in (links.tail, links.head)
    )
    leaves_gpu, reaches_gpu = links.tail[link] < gpus, links.head[link] < gpus
    data_order, answer_order = np.argsort(tail, kind="stable"), np.argsort(head, kind="stable")
    data = _steps(link, load, tail, head, reaches_gpu, data_order, sprays)
    answers = _steps(link ^ 1, load, head, tail, leaves_gpu, answer_order, sprays)
    answers["first_next"] += len(link)
    data["mirror"] = len(link) + np.argsort(answer_order)[data_order]
    steps, turns = np.concatenate([data, answers]), 0
    if len(choosing := np.flatnonzero(steps["choices"] > 1)):
        # A switch deals in turn all the packets for one leaf, whoever sends them.
        last_leaf, first_leaf = np.empty((2, len(queue_pairs)), np.int64)
        last_leaf[route[reaches_gpu]] = links.tail[link[reaches_gpu]]
        first_leaf[route[leaves_gpu]] = links.head[link[leaves_gpu]]
        target = np.r_[last_leaf[route], -first_leaf[route]][choosing]
        pair = target * len(links.head) + links.head[steps["port"][choosing]]
        distinct, steps["turn"][choosing] = np.unique(pair, return_inverse=True)
        turns = len(distinct)
    first = np.flatnonzero(leaves_gpu[data_order])
    entry, bounds = data_order[first], starts(np.bincount(route))
    first, entry = first.repeat(copies[entry]), entry.repeat(copies[entry])
    own = route[entry]
    return PacketPaths(
        steps, turns, own, first, load[entry] / copies[entry], bounds[own], bounds[own + 1]
    )


def _steps(
    link: Ints, load: Floats, tail: Longs, head: Longs, is_last: Flags, order: Longs, sprays: bool
) -> Records:
    """One for each entry, in an `order` that sorts their tails. Each route has its own nodes."""
    tail, head, goes_on = tail[order], head[order], ~is_last[order]
    first_next = np.searchsorted(tail, head)
    steps = records(STEP, len(link), port=link[order], choices=goes_on)
    if sprays:
        steps["choices"] *= np.searchsorted(tail, head, "right") - first_next
        first = np.searchsorted(tail, tail)
        share = load[order] / np.bincount(first, load[order])[first]
        summed = np.cumsum(share)
        steps["up_to_share"] = summed - (summed - share)[first]
    else:  # As many paths leave a switch as enter it, so the n-th in is the n-th out.
        by_head = np.argsort(head, kind="stable")
        first_next[by_head] += np.arange(len(head)) - np.searchsorted(head[by_head], head[by_head])
    if (tail.take(first_next, mode="clip") != head)[goes_on].any():
        raise _no_paths()
    steps["first_next"] = first_next
    return steps


def _check_one_sender(route: Longs, gpu: Ints) -> None:
    if ((np.diff(route) == 0) & (np.diff(gpu) != 0)).any():
        raise _no_paths()


def _no_paths() -> InputError:
    return InputError(
        "the packet engine sends from one NIC to another, so it cannot reduce or multicast in "
        "switches, as SHARP does",
        "Turn that off, or use --engine streams",
    )
