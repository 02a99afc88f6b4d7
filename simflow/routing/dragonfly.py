"""Prepares a dragonfly's routes, and decides how much of each takes a detour."""

from collections.abc import Callable

import numpy as np

from simflow.errors import InputError
from simflow.routing.routes import starts, summed_routes
from simflow.topology.fabric import Fabric, NodeKind
from simflow.topology.links import Links, Tier
from simflow_native.connections import Routes
from simflow_native.distances import grouped
from simflow_native.dragonfly import Bundles, Dragonfly
from simflow_native.jit import Flags, Floats, Ints

_MOST_BUNDLES = 1 << 26
_ROUNDS, _HALVINGS = 24, 16
_QUEUE_POWER = 3  # A link's price is this power of its excess, so that the busiest count most.
_LEAST_SHARE = 1e-3
_ROUNDING = 1e-9


def dragonfly_of(fabric: Fabric, links: Links, each: int) -> Dragonfly:
    """Its groups have `each` switches."""
    switches = np.flatnonzero(fabric.node_kind == NodeKind.SWITCH)
    count, first = len(switches), int(switches[0])
    groups = count // each
    if switches[-1] - first >= count or max(groups**2, count * each) > _MOST_BUNDLES:
        cause = "these switches cannot be routed as a dragonfly: too many, or not numbered in a row"
        raise InputError(cause, "Use --routing balanced", fabric.path)
    link = np.flatnonzero(np.minimum(links.head, links.tail) >= first).astype(np.int32)
    link = link[links.tier[link] == Tier.UPLINK]
    link = link[np.argsort(links.tail[link], kind="stable")]
    tail, head = links.tail[link] - first, links.head[link] - first
    inside = tail // each == head // each

    def bundles(chosen: Flags, bundle: Ints, count: int) -> Bundles:
        first_link, order = grouped(bundle[chosen], count)
        return Bundles(first_link, link[chosen][order])

    local = bundles(inside, tail * each + head % each, count * each)
    near = (np.diff(local.first) > 0).reshape(groups, each, each).astype(np.float32)
    is_up = (np.bincount(tail, minlength=count) > 0).reshape(groups, each)
    are_joined = (near + near @ near + np.eye(each, dtype=np.float32)) > 0
    return Dragonfly(
        first,
        each,
        groups,
        local,
        between=bundles(~inside, tail // each * groups + head // each, groups**2),
        leaving=bundles(~inside, tail, count),
        is_sound=np.asarray((are_joined | ~is_up[:, None] | ~is_up[..., None]).all(axis=(1, 2))),
        detours=False,
    )


def with_detours(minimal: Routes, find_detours: Callable[[], Routes], links: Links) -> Routes:
    """Each route moves load to its detours while that shortens the queues that it meets.

    A queue builds on a link between switches that is busier than any NIC. The shares minimise a
    sum over those links, by the method of Frank and Wolfe.
    """
    owner, busy = _busy(minimal, links)
    used = np.bincount(minimal.link, busy, len(links.gbps))
    limit = used[links.tier == Tier.NIC].max(initial=0) * (1 + _ROUNDING)
    is_uplink = links.tier == Tier.UPLINK
    if not limit or used[is_uplink].max(initial=0) <= limit:
        return minimal
    detours = find_detours()
    other_owner, other_busy = _busy(detours, links)
    link = np.r_[minimal.link, detours.link]
    owner, change = (
        np.r_[owner, other_owner][is_uplink[link]],
        np.r_[-busy, other_busy][is_uplink[link]] / limit,
    )
    touched, link = np.unique(link[is_uplink[link]], return_inverse=True)
    excess, share = used[touched] / limit - 1, np.zeros(len(minimal.latency))
    for _ in range(_ROUNDS):
        gain = -np.bincount(owner, change * _price(excess)[link], len(share))
        move = (gain > 0) - share
        shift = np.bincount(link, change * move[owner], len(excess)).astype(np.float64)
        if (step := _best_step(excess, shift)) < _LEAST_SHARE / 8:
            break
        share, excess = share + step * move, excess + step * shift
    share[share < _LEAST_SHARE] = 0
    return summed_routes([_scaled(minimal, 1 - share), _scaled(detours, share)])


def _busy(routes: Routes, links: Links) -> tuple[Ints, Floats]:
    """Per entry: its route, and its load over the link's speed."""
    owner = np.arange(len(routes.latency), dtype=np.int32).repeat(np.diff(routes.first_entry))
    return owner, routes.load / links.gbps[routes.link]


def _price(excess: Floats) -> Floats:
    price: Floats = excess.clip(0) ** _QUEUE_POWER
    return price


def _best_step(excess: Floats, shift: Floats) -> float:
    """The least, up to 1, beyond which nothing is gained."""
    is_moved = shift != 0
    excess, shift, low, high = excess[is_moved], shift[is_moved], 0.0, 1.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if _price(excess + middle * shift) @ shift < 0 else (low, middle)
    return high


def _scaled(routes: Routes, share: Floats) -> Routes:
    entries = np.diff(routes.first_entry)
    load = routes.load * share.repeat(entries)
    is_kept = (share > 0).repeat(entries)
    first_entry = starts(entries * (share > 0))
    return Routes(first_entry, routes.link[is_kept], load[is_kept], routes.latency * (share > 0))
