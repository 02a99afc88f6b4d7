"""The state of the max-min solver: links, streams, and which streams use which links now."""

from typing import NamedTuple

import numpy as np

from simflow_native.jit import Ints, Records, inlined

LINK = np.dtype(
    [
        ("capacity", "f8"),
        ("spare", "f8"),  # capacity less what stopped streams take
        ("demand", "f8"),  # weight * load, summed over rising streams
        ("rising", "i4"),
        ("first_user", "i4"),
        ("users", "i4"),
        ("limited", "i4"),  # streams whose bottleneck this is
        ("seeded_in", "i4"),  # *_in fields hold the round in which they last became true
        ("open_in", "i4"),
        ("watched_in", "i4"),
    ],
    align=True,
)
STREAM = np.dtype(
    [
        ("weight", "f8"),
        ("cap", "f8"),
        ("level", "f8"),
        ("first_entry", "i4"),
        ("end_entry", "i4"),
        ("bottleneck", "i4"),
        ("seen_in", "i4"),
        ("stopped_in", "i4"),
        ("freed_in", "i4"),  # no longer held to its old level
    ],
    align=True,
)
ENTRY = np.dtype([("demand", "f8"), ("link", "i4"), ("user", "i4")])  # demand is weight * load
USER = np.dtype([("demand", "f8"), ("stream", "i4"), ("entry", "i4")])
TALLY = np.dtype([("round", "i8"), ("seeds", "i8"), ("changed", "i8"), ("rising", "i8")])


class Solver(NamedTuple):
    links: Records
    streams: Records
    entries: Records
    users: Records
    """The active streams of each link, from its `first_user` on."""
    seeds: Ints
    changed: Ints
    """The streams whose rate the last `rebalance` changed."""
    heap: Records
    """By level: link l fills (item l), held l's streams before (L + l), s is capped (2L + s)."""
    tally: Records


@inlined
def add_user(solver: Solver, entry_id: int, stream: int) -> None:
    entry = solver.entries[entry_id]
    link = solver.links[entry["link"]]
    entry["user"] = link["first_user"] + link["users"]
    link["users"] += 1
    user = solver.users[entry["user"]]
    user["demand"], user["stream"], user["entry"] = entry["demand"], stream, entry_id


@inlined
def drop_user(solver: Solver, entry_id: int) -> None:
    entry = solver.entries[entry_id]
    link = solver.links[entry["link"]]
    link["users"] -= 1
    last = solver.users[link["first_user"] + link["users"]]
    solver.users[entry["user"]] = last
    solver.entries[last["entry"]]["user"] = entry["user"]


@inlined
def seed(solver: Solver, link: int) -> None:
    """Have a link opened before the water rises any further."""
    tally = solver.tally[0]
    if solver.links[link]["seeded_in"] != tally["round"]:
        solver.links[link]["seeded_in"] = tally["round"]
        solver.seeds[tally["seeds"]] = link
        tally["seeds"] += 1
