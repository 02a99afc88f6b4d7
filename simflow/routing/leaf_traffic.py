"""An all-to-all's loads on the links among switches: under each routing, or estimated.

Under ECMP a link's load is the sum of many independent choices. Its mean is the load of an even
spread, and its variance that of a count. So the largest all-to-alls need not hash their pairs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from simflow.routing.balanced import copy_for_thread
from simflow.routing.routes import summed_routes
from simflow.topology.links import Links
from simflow_native.balancing import Balance
from simflow_native.connections import Routes
from simflow_native.distances import Graph, offsets
from simflow_native.dragonfly import Dragonfly
from simflow_native.jit import Floats, Longs, Records
from simflow_native.leaf_pairs import Hashing, PairBlocks, Room, arcs_of, new_room, route_leaf_pairs
from simflow_native.paths import LinkLoads, copy_of, new_link_loads, new_walker
from simflow_native.planned_pairs import (
    new_waiting,
    route_balanced_pairs,
    route_dragonfly_pairs,
    route_static_pairs,
)
from simflow_native.static_routes import StaticRoutes
from simflow_native.threads import Progress, in_threads

# Paths are hashed up to a count that depends on how many share a busy link. The fewer do, the more
# chance moves its load, and the longer a wait the exact sum is worth: from seconds to a minute.
_MOST_HASHED_PATHS = {20_000: 1 << 28, 16_000: 1 << 30, 0: 1 << 32}
_DRAWS = 31
_MOST_SCATTER = 0.002  # Of the busiest link's load over the draws: a fifth of 1%.
_REACH, _LIKELY_REACH = 6, 3.5  # In standard deviations: how far any draw gets, and one link's.
_MOST_WATCHED_LINKS, _MOST_WATCHED_PATHS = 4096, 3 << 28
_LEAST_SPLIT_PAIRS, _PIECES = 1 << 24, 16

Masks = NDArray[np.uint64]
_Kernel = Callable[[PairBlocks, Room, int], tuple[int, int]]


def is_worth_estimating(ports: int, paths_a_port: int) -> bool:
    """A busy link has about as many paths as a NIC port, or more."""
    most = min(count for least, count in _MOST_HASHED_PATHS.items() if paths_a_port >= least)
    return ports * paths_a_port > most


@dataclass(frozen=True, eq=False)
class LeafTraffic:
    """Each public method gives one route a group, whose latency is from GPU to GPU."""

    graph: Graph
    links: Links
    blocks: PairBlocks
    groups: int
    on_progress: Progress

    def sweep_steps(self) -> int:
        """The most that `spread` takes: a network's links, for each leaf of each group."""
        graph, receivers = self.graph, self.blocks.receivers
        leaves = np.unique(receivers["group"] << 32 | receivers["leaf"]) & 0xFFFFFFFF
        return int(
            np.bincount(graph.component, np.diff(graph.first_link))[graph.component[leaves]].sum()
        )

    def spread(self) -> Routes:
        return self.hashed(0, paths=0)

    def hashed(self, seed: int, paths: int, wanted: Masks | None = None) -> Routes:
        if wanted is None:
            wanted = np.ones((len(self.graph.row), 2), np.uint64)
        arcs = arcs_of(self.graph, self.links.latency_us)
        hashing = Hashing(np.uint64(seed), paths, wanted)
        return self._in_pieces(lambda: partial(route_leaf_pairs, self.graph, arcs, hashing))

    def by_destination(self, static: StaticRoutes) -> Routes:
        def new_kernel() -> _Kernel:
            own = static._replace(walker=copy_of(static.walker))
            return partial(route_static_pairs, own, new_waiting(own), self._no_loads())

        return self._in_pieces(new_kernel)

    def by_capacity(self, balance: Balance) -> Routes:
        return self._in_pieces(
            lambda: partial(route_balanced_pairs, copy_for_thread(balance), self._no_loads())
        )

    def over_dragonfly(self, fly: Dragonfly) -> Routes:
        return self._in_pieces(
            lambda: partial(
                route_dragonfly_pairs, fly, new_walker(self.graph, 1.0), self._no_loads()
            )
        )

    def _no_loads(self) -> LinkLoads:
        return new_link_loads(self.links.head, self.links.latency_us)

    def _in_pieces(self, new_kernel: Callable[[], _Kernel]) -> Routes:
        """Each piece gets a kernel of its own, with all that it writes to."""
        route_to, receivers = partial(self._route_to, new_kernel), self.blocks.receivers
        if self.blocks.destinations["load"].sum() < _LEAST_SPLIT_PAIRS:
            return route_to(receivers, self.on_progress)
        # The pieces, and the order in which they are added, do not depend on the threads.
        pieces = np.array_split(receivers, min(_PIECES, len(receivers)))
        return summed_routes(in_threads(route_to, pieces, self.on_progress))

    def estimated(self, seed: int, paths: int, in_servers: Routes) -> Routes:
        """Loads as some hash might give them, with the busiest link's at its median.

        Where only a few links may be the busiest, luck does not average out, so they are hashed.
        """
        routes, gbps, random = self.spread(), self.links.gbps, np.random.default_rng(seed)
        mean, path_load = _link_loads(routes, gbps), self.blocks.receivers["load"].mean() / paths
        busy = (mean + _link_loads(in_servers, gbps)) / gbps
        deviation = np.sqrt(mean * path_load) / gbps
        drawn, scatter = _median_draw(busy, deviation, random)
        hope = (busy + _LIKELY_REACH * deviation) * (mean > 0)
        if scatter > _MOST_SCATTER and len(likely := np.flatnonzero(hope >= drawn.max())):
            likely = likely[np.argsort(-hope[likely], kind="stable")[:_MOST_WATCHED_LINKS]]
            all_paths = self.blocks.destinations["load"].sum() / path_load
            watched, wanted = self._watched(likely, _MOST_WATCHED_PATHS / all_paths)
            busy[watched] = (_link_loads(self.hashed(seed, paths, wanted), gbps) / gbps)[watched]
            deviation[watched] = 0
            drawn = _median_draw(busy, deviation, random)[0]
        # A link that gets nothing keeps a trace, since the solver divides by loads.
        luck = ((drawn * gbps)[routes.link] / mean[routes.link]).clip(1e-12)
        return routes._replace(load=routes.load * luck)

    def _watched(self, links: Longs, most_share: float) -> tuple[list[int], Masks]:
        """Those of `links`, in turn, that this share of all pairs can give their whole loads.

        A pair may cross a link only from a leaf that is nearer its tail to one nearer its head.
        Also returns those pairs, as `Hashing.wanted`.
        """
        graph, blocks = self.graph, self.blocks
        leaves = np.union1d(blocks.senders["leaf"], blocks.receivers["leaf"])
        wanted, watched = np.zeros((len(graph.row), 2), np.uint64), []
        networks, cuts = len(np.unique(graph.component[leaves])), set[bytes]()
        for link in links.tolist():
            ends = self.links.head[[link ^ 1, link]]
            own = leaves[graph.component[leaves] == graph.component[ends[0]]]
            hops = graph.hops[graph.row[own] + graph.column[ends, None]]
            to_tail, to_head = hops * (ends[:, None] != own)  # A twin's own count is not 0.
            behind, beyond = own[to_tail < to_head], own[to_head < to_tail]
            share = len(behind) * len(beyond) / len(own) ** 2 / networks
            cut = np.r_[behind, -1, beyond].tobytes()
            if cut not in cuts and share <= most_share and len(cuts) < 8 * wanted.itemsize:
                bit = np.uint64(1 << len(cuts))
                wanted[behind, 0] |= bit
                wanted[beyond, 1] |= bit
                most_share -= share
                cuts.add(cut)
            if cut in cuts:
                watched.append(link)
        return watched, wanted

    def _route_to(
        self, new_kernel: Callable[[], _Kernel], receivers: Records, on_progress: Progress
    ) -> Routes:
        blocks, kernel = self.blocks._replace(receivers=receivers), new_kernel()
        room, done, parts = new_room(self.graph, receivers, self.groups), 0, []
        while done < len(receivers):
            done, filled = kernel(blocks, room, done)
            parts.append(room.entries[:filled].copy())
            on_progress(done / len(receivers))
        entries = np.concatenate(parts)
        first_entry = offsets(entries["group"], self.groups)
        return Routes(first_entry, entries["link"], entries["load"], room.longest)


def _link_loads(routes: Routes, gbps: Floats) -> Floats:
    return np.bincount(routes.link, routes.load, len(gbps)).astype(np.float64, copy=False)


def _median_draw(
    mean: Floats, deviation: Floats, random: np.random.Generator
) -> tuple[Floats, float]:
    """Of several normal draws for every link, the one whose largest value is their median.

    Also returns that value's relative deviation.
    """
    rivals = np.flatnonzero(mean + _REACH * deviation >= mean.max())
    centre, width, seeds = mean[rivals], deviation[rivals], random.integers(1 << 62, size=_DRAWS)

    def draw(seed: int) -> Floats:
        return centre + width * np.random.default_rng(seed).standard_normal(len(rivals))

    largest = np.array([draw(seed).max() for seed in seeds])
    values = mean + deviation * random.standard_normal(len(mean))
    values[rivals] = draw(seeds[largest.argsort()[_DRAWS // 2]])
    return values, float(largest.std() / largest.mean())
