"""An all-to-all's loads on the links among switches: spread evenly, hashed, or estimated.

Under ECMP a link's load is the sum of many independent choices. Its mean is the load of an even
spread, and its variance that of a count. So the largest all-to-alls need not hash their pairs.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from simflow.routing.routes import summed_routes
from simflow.topology.links import Links
from simflow_native.connections import Routes
from simflow_native.distances import Graph, offsets
from simflow_native.jit import Floats, Longs, Records
from simflow_native.leaf_pairs import Arcs, Blocks, Hashing, arcs_of, new_room, route_leaf_pairs
from simflow_native.threads import Progress, in_threads

_QUICK_PATHS = 1 << 29  # These are hashed in a few seconds,
_MOST_PATHS = 1 << 32  # and these in under a minute.
_LEAST_PATHS_A_LINK = 16_000  # With fewer, chance moves the busiest link's load by over 1%.
_DRAWS = 31
_MOST_SCATTER = 0.0025  # Of the busiest link's load over the draws: a quarter of 1%.
_REACH = 6  # In standard deviations: no draw is expected to be farther from its mean.
_LEAST_SPLIT_PAIRS, _PIECES = 1 << 24, 16
_NO_LINKS = np.empty(0, np.int64)


def is_worth_estimating(ports: int, paths_a_port: int) -> bool:
    """A busy link has about as many paths as a NIC port, or more."""
    is_even = paths_a_port >= _LEAST_PATHS_A_LINK
    return ports * paths_a_port > (_QUICK_PATHS if is_even else _MOST_PATHS)


@dataclass(frozen=True, eq=False)
class LeafTraffic:
    """Each method gives one route a group, whose latency is from GPU to GPU."""

    graph: Graph
    links: Links
    blocks: Blocks
    groups: int
    on_progress: Progress

    def spread(self) -> Routes:
        return self.hashed(0, 0)

    def hashed(self, seed: int, paths: int, watched: Longs = _NO_LINKS) -> Routes:
        """If some links are `watched`, only their loads are whole."""
        ends = self.links.head[np.c_[watched ^ 1, watched]].astype(np.int64)
        arcs, receivers = arcs_of(self.graph, self.links.latency_us), self.blocks.receivers
        route_to = partial(self._route_to, arcs, Hashing(np.uint64(seed), paths, ends))
        if self.blocks.sources["load"].sum() < _LEAST_SPLIT_PAIRS:
            return route_to(receivers, self.on_progress)
        # The pieces, and the order in which they are added, do not depend on the threads.
        pieces = np.array_split(receivers, min(_PIECES, len(receivers)))
        return summed_routes(in_threads(route_to, pieces, self.on_progress))

    def estimated(self, seed: int, paths: int, in_servers: Routes) -> Routes:
        """Loads as some hash might give them, with the busiest link at its likeliest.

        Where a few links may be the busiest, their luck does not average out, so they are hashed.
        """
        routes, gbps, random = self.spread(), self.links.gbps, np.random.default_rng(seed)
        mean = _link_loads(routes, gbps)
        busy = (mean + _link_loads(in_servers, gbps)) / gbps
        deviation = np.sqrt(mean * self.blocks.receivers["load"].mean() / paths) / gbps
        drawn, busiest, scatter = _median_draw(busy, deviation, random)
        if scatter > _MOST_SCATTER:
            watched = busiest[mean[busiest] > 0]
            busy[watched] = (_link_loads(self.hashed(seed, paths, watched), gbps) / gbps)[watched]
            deviation[watched] = 0
            drawn = _median_draw(busy, deviation, random)[0]
        # A link that gets nothing keeps a trace, since the solver divides by loads.
        luck = ((drawn * gbps)[routes.link] / mean[routes.link]).clip(1e-12)
        return routes._replace(load=routes.load * luck)

    def _route_to(
        self, arcs: Arcs, hashing: Hashing, receivers: Records, on_progress: Progress
    ) -> Routes:
        blocks, graph = self.blocks._replace(receivers=receivers), self.graph
        room, done, parts = new_room(graph, receivers, self.groups), 0, []
        while done < len(receivers):
            done, filled = route_leaf_pairs(graph, arcs, blocks, hashing, room, done)
            parts.append(room.entries[:filled].copy())
            on_progress(done / len(receivers))
        entries = np.concatenate(parts)
        first_entry = offsets(entries["group"], self.groups)
        return Routes(first_entry, entries["link"], entries["load"], room.longest)


def _link_loads(routes: Routes, gbps: Floats) -> Floats:
    return np.bincount(routes.link, routes.load, len(gbps)).astype(np.float64, copy=False)


def _median_draw(
    mean: Floats, deviation: Floats, random: np.random.Generator
) -> tuple[Floats, Longs, float]:
    """Of several normal draws for every link, the one whose largest value is their median.

    Also returns the links that are the largest in some draw, and that value's relative deviation.
    """
    rivals = np.flatnonzero(mean + _REACH * deviation >= mean.max())
    centre, width, seeds = mean[rivals], deviation[rivals], random.integers(1 << 62, size=_DRAWS)

    def draw(seed: int) -> Floats:
        return centre + width * np.random.default_rng(seed).standard_normal(len(rivals))

    largest, link = np.array([(each.max(), each.argmax()) for each in map(draw, seeds)]).T
    values = mean + deviation * random.standard_normal(len(mean))
    values[rivals] = draw(seeds[largest.argsort()[_DRAWS // 2]])
    return values, np.unique(rivals[link.astype(np.int64)]), float(largest.std() / largest.mean())
