"""Fabrics for tests, from lists of links."""

import random
from dataclasses import replace

import numpy as np

from simflow.hardware.gpus import catalogue
from simflow.names import Intra, NicKind, Routing
from simflow.routing.router import Router
from simflow.topology.fabric import Cables, Fabric
from simflow.topology.links import links_of


def wired(gpus, nvswitches, switches, links, gpus_per_server=8):
    """`links` are (a, b, gbps, latency_us)."""
    table = np.array(links, float).reshape(-1, 4)
    cables = Cables(
        table[:, :2].astype(np.int32), table[:, 2].copy(), table[:, 3].copy(), np.zeros(len(table))
    )
    kinds = np.repeat(np.arange(3, dtype=np.int8), [gpus, nvswitches, switches])
    return Fabric(kinds, cables, gpus_per_server, catalogue()["H100"], NicKind.IB, Intra.SWITCH)


def of_wiring(summary):
    """Its figures, but for those that depend on the switches' size, which no file holds."""
    own = dict(summary)
    notes = [note for note in own["warnings"] if "--fill-ports" not in note]
    return own | {"path": None, "bill": None, "warnings": notes}


def without(fabric, is_cut):
    """The fabric less each cable for which is_cut(a, b)."""
    kept = np.array([not is_cut(a, b) for a, b in fabric.cables.ends])
    return replace(fabric, cables=fabric.cables.take(kept))


def with_speed(fabric, ends, gbps):
    chosen = (fabric.cables.ends == ends).all(axis=1)
    assert chosen.sum() == 1
    cables = replace(fabric.cables, gbps=np.where(chosen, gbps, fabric.cables.gbps))
    return replace(fabric, cables=cables)


def random_fabric(seed, extra_links):
    """Servers of two GPUs on a random tree of switches; extra links give it several paths."""
    rng = random.Random(seed)
    servers, switches = rng.randint(2, 6), rng.randint(1, 9)
    gpus, first = 2 * servers, 3 * servers
    pairs = {(gpu, gpus + gpu // 2) for gpu in range(gpus)}
    pairs |= {(gpu, first + rng.randrange(switches)) for gpu in range(gpus)}
    pairs |= {(first + rng.randrange(index), first + index) for index in range(1, switches)}
    for _ in range(extra_links if switches > 1 else 0):
        pairs.add(tuple(sorted(rng.sample(range(first, first + switches), 2))))
    links = [
        (*rng.sample(pair, 2), rng.choice([25, 100, 200, 400]), rng.uniform(0, 3))
        for pair in sorted(pairs)
    ]
    return wired(gpus, servers, switches, links, gpus_per_server=2)


def router_of(fabric, routing=Routing.ECMP, seed=0, gpus_relay=False):
    return Router(fabric, links_of(fabric), routing, seed, gpus_relay)


def fat_tree(pods, leaves, spines, hosts, cables=1, cores=0, core_cables=1, sharing=1):
    """Servers of one GPU, on 400 Gbps links. `leaves` and `spines` are a pod's, `hosts` a leaf's
    and `cores` a spine's. Each run of `sharing` spines has the same cores."""
    gpus = pods * leaves * hosts
    first_spine = gpus + pods * leaves
    first_core = first_spine + pods * spines
    pairs = [(gpu, gpus + gpu // hosts) for gpu in range(gpus)]
    for leaf, spine in np.ndindex(pods * leaves, spines):
        pairs += [(gpus + leaf, first_spine + leaf // leaves * spines + spine)] * cables
    for spine, core in np.ndindex(pods * spines, cores):
        above = first_core + spine % spines // sharing * cores + core
        pairs += [(first_spine + spine, above)] * core_cables
    switches = first_core + spines // sharing * cores - gpus
    return wired(gpus, 0, switches, [(*pair, 400, 1) for pair in pairs], gpus_per_server=1)
