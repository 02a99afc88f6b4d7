"""Routes over a dragonfly: minimal ones, and detours through another switch or group.

A minimal route between groups is a local hop, a global link and a local hop. It need not be the
path of fewest links, which may cross two global links. Switches are counted from the first one.
"""

from typing import NamedTuple

from simflow_native.jit import Flags, Ints, Longs, inlined, outlined, widened
from simflow_native.paths import LinkLoads, Walker, add_load, pour, spread

FEWEST_DETOURS = 16


class Bundles(NamedTuple):
    """Bundle b is link[first[b] : first[b + 1]]."""

    first: Longs
    link: Ints


class Dragonfly(NamedTuple):
    first_switch: int
    switches_each: int
    groups: int
    local: Bundles
    """By switch, and then by the place in its group of the switch that they lead to."""
    between: Bundles
    """Global links, by the group that they leave and then the one that they reach."""
    leaving: Bundles
    """Global links, by the switch that they leave."""
    is_sound: Flags
    """Per group: its switches are at most two local hops apart."""
    detours: bool


@outlined
def cross(
    fly: Dragonfly, walker: Walker, loads: LinkLoads, first: int, last: int, turn: int, load: float
) -> float:
    """Load the links between two switches. Returns the longest latency.

    Senders with consecutive values of `turn` leave a third group by different links.
    """
    start, end, each = first - fly.first_switch, last - fly.first_switch, fly.switches_each
    if start == end:
        return 0.0
    pair, latency = start // each * fly.groups + end // each, -1.0
    if fly.is_sound[start // each] and fly.is_sound[end // each]:
        if start // each == end // each:
            latency = _around(fly, loads, start, end, load) if fly.detours else -1.0
            return _local(fly, loads, start, end, load) if latency < 0 else latency
        if fly.detours or not _size(fly.between, pair):
            latency = _through_groups(fly, loads, start, end, turn, load)
        if latency < 0:
            for index in range(fly.between.first[pair], fly.between.first[pair + 1]):
                link, share = widened(fly.between.link[index]), load / _size(fly.between, pair)
                delay = _to_and_over(fly, loads, start, link, share)
                delay += _local(fly, loads, _head(fly, loads, link), end, share)
                latency = max(latency, delay)
    if latency < 0:  # Faults have left no such route.
        pour(walker, first, load, 0.0)
        latency = spread(walker, loads, last)
    return latency


@inlined
def _through_groups(
    fly: Dragonfly, loads: LinkLoads, start: int, end: int, turn: int, load: float
) -> float:
    """Over the switch's own global links, and its neighbours' if those are few. -1 if none leads
    on to the end."""
    each, leaving, goal = fly.switches_each, fly.leaving, end // fly.switches_each
    base = leaving.first[start // each * each]
    of_group = leaving.first[(start // each + 1) * each] - base
    tried, usable, longest = min(of_group, max(FEWEST_DETOURS, _size(leaving, start))), 0, -1.0
    for is_counted in range(2):
        for offset in range(tried):
            link = widened(leaving.link[base + (leaving.first[start] - base + offset) % of_group])
            at = _head(fly, loads, link)
            pair = at // each * fly.groups + goal
            onward = _size(fly.between, pair)
            if at // each != goal and not (onward and fly.is_sound[at // each]):
                continue
            if not is_counted:
                usable += 1
                continue
            share = load / usable
            delay = _to_and_over(fly, loads, start, link, share)
            if at // each != goal:
                link = widened(fly.between.link[fly.between.first[pair] + (turn + at) % onward])
                delay += _to_and_over(fly, loads, at, link, share)
                at = _head(fly, loads, link)
            longest = max(longest, delay + _local(fly, loads, at, end, share))
    return longest


@inlined
def _to_and_over(fly: Dragonfly, loads: LinkLoads, start: int, link: int, load: float) -> float:
    return _local(fly, loads, start, _head(fly, loads, link ^ 1), load) + add_load(
        loads, link, load
    )


@outlined
def _local(fly: Dragonfly, loads: LinkLoads, start: int, end: int, load: float) -> float:
    if start == end:
        return 0.0
    if _size(fly.local, _bundle(fly, start, end)):
        return _direct(fly, loads, start, end, load)
    return _around(fly, loads, start, end, load)


@outlined
def _around(fly: Dragonfly, loads: LinkLoads, start: int, end: int, load: float) -> float:
    """Evenly over the other switches of the group that are linked to both. -1 if none is."""
    first, usable, longest = start - start % fly.switches_each, 0, -1.0
    for is_counted in range(2):
        for via in range(first, first + fly.switches_each):
            if _size(fly.local, _bundle(fly, start, via)) * _size(
                fly.local, _bundle(fly, via, end)
            ):
                if is_counted:
                    delay = _direct(fly, loads, start, via, load / usable)
                    longest = max(longest, delay + _direct(fly, loads, via, end, load / usable))
                else:
                    usable += 1
    return longest


@inlined
def _direct(fly: Dragonfly, loads: LinkLoads, start: int, end: int, load: float) -> float:
    bundle, longest = _bundle(fly, start, end), 0.0
    for index in range(fly.local.first[bundle], fly.local.first[bundle + 1]):
        share = load / _size(fly.local, bundle)
        longest = max(longest, add_load(loads, widened(fly.local.link[index]), share))
    return longest


@inlined
def _bundle(fly: Dragonfly, start: int, end: int) -> int:
    return start * fly.switches_each + end % fly.switches_each


@inlined
def _size(bundles: Bundles, bundle: int) -> int:
    return widened(bundles.first[bundle + 1] - bundles.first[bundle])


@inlined
def _head(fly: Dragonfly, loads: LinkLoads, link: int) -> int:
    return widened(loads.links[link]["head"] - fly.first_switch)
