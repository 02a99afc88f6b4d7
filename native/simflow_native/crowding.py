"""Crowds: streams with one bottleneck, which the solver treats as one stream.

Streams that one link holds back, as in an incast, all have the same level, and each start or end
changes it. As a *crowd* of that link, its *hub*, they change together in one step.

On each link that its members cross, a crowd has one entry, its *share*, with their summed demand.
A share has a *limit*: a level up to which the link is sure to have room. The link stays closed
until the crowd passes that, so a change costs nothing on the many links that are far from full. On
a link that is a bottleneck any change matters, and the limit is 0.

With S streams, the crowd of link l is the solver's stream S + l. Shares are the last entries.
"""

from typing import NamedTuple

import numpy as np

from simflow_native.heap import new_heap
from simflow_native.jit import Ints, Records, inlined, lengthened, outlined, records, widened
from simflow_native.pairing_heap import EMPTY, insert, new_nodes, remove
from simflow_native.solver_tables import Solver, add_user, drop_user, seed

NONE = -1

_HUB = np.dtype(
    [
        ("members", "i8"),
        ("least_limit", "i8"),  # the root of a heap of its shares
        ("first_open", "i8"),  # a list of its shares on open links
        ("open_in", "i8"),  # the round of that list
    ]
)
_ENTRY = np.dtype(
    [
        ("stream", "i4"),
        ("share", "i4"),  # of a member's entry
        ("next", "i4"),  # A share and its members' entries form a ring. Free shares form a list.
        ("previous", "i4"),
        ("next_open", "i4"),
        ("has_limit", "?"),
    ],
    align=True,
)
_TALLY = np.dtype([("first_free", "i8"), ("first_unused", "i8"), ("open_links", "i8")])


class Crowds(NamedTuple):
    hubs: Records
    """Per link."""
    members: Ints
    """Per stream that is not itself a crowd: its hub, or NONE."""
    entries: Records
    """Beside the solver's entries."""
    limits: Records
    """Heap nodes, by entry."""
    open_links: Ints
    """The open links that have a share."""
    listed_in: Ints
    """Per link: the round in which it was last among those."""
    tally: Records


def with_crowds(solver: Solver) -> tuple[Solver, Crowds]:
    """The same solver with room for crowds, and no crowd yet."""
    links, streams, entries = len(solver.links), len(solver.streams), len(solver.entries)
    crowds = records(solver.streams.dtype, links, weight=1, cap=np.inf, bottleneck=np.arange(links))
    larger = solver._replace(
        streams=np.concatenate([solver.streams, crowds], dtype=solver.streams.dtype),
        entries=lengthened(solver.entries, entries),
        changed=np.empty(streams + links, np.int32),
        heap=new_heap(3 * links + streams),
    )
    return larger, Crowds(
        records(_HUB, links, least_limit=EMPTY),
        np.full(streams, NONE, np.int32),
        records(_ENTRY, 2 * entries),
        new_nodes(2 * entries),
        np.empty(links, np.int32),
        np.zeros(links, np.int32),
        records(_TALLY, 1, first_free=NONE, first_unused=entries),
    )


@outlined
def admit(solver: Solver, crowds: Crowds, stream: int) -> None:
    """Between two solves, make a stream a member of its bottleneck's crowd."""
    state = solver.streams[stream]
    hub_id = widened(state["bottleneck"])
    crowd = len(crowds.members) + hub_id
    if crowds.hubs[hub_id]["members"]:
        solver.links[hub_id]["limited"] -= 1
    else:
        solver.streams[crowd]["level"] = state["level"]
    crowds.hubs[hub_id]["members"] += 1
    crowds.members[stream] = hub_id
    for index in range(widened(state["first_entry"]), state["end_entry"]):
        drop_user(solver, index)
        share = share_of(solver, crowds, crowd, widened(solver.entries[index]["link"]))
        own, first = crowds.entries[index], crowds.entries[share]["next"]
        own["stream"], own["share"], own["previous"], own["next"] = stream, share, share, first
        crowds.entries[share]["next"] = crowds.entries[first]["previous"] = index
        _add_demand(solver, share, solver.entries[index]["demand"])
        _set_limit(crowds, share, 0.0)


@outlined
def release(solver: Solver, crowds: Crowds, stream: int) -> None:
    """Make a member a stream of its own again. During a solve, its crowd must be rising."""
    state, hub_id = solver.streams[stream], widened(crowds.members[stream])
    state["level"] = solver.streams[len(crowds.members) + hub_id]["level"]
    crowds.members[stream] = NONE
    crowds.hubs[hub_id]["members"] -= 1
    if crowds.hubs[hub_id]["members"]:
        solver.links[hub_id]["limited"] += 1
    for index in range(widened(state["first_entry"]), state["end_entry"]):
        own = crowds.entries[index]
        share = widened(own["share"])
        crowds.entries[own["previous"]]["next"] = own["next"]
        crowds.entries[own["next"]]["previous"] = own["previous"]
        if crowds.entries[share]["next"] == share:
            _free(solver, crowds, share)
        else:
            _add_demand(solver, share, -solver.entries[index]["demand"])
            solver.links[solver.entries[index]["link"]]["rising"] += 1  # Read only while open.
        add_user(solver, index, stream)


@inlined
def note_open(solver: Solver, crowds: Crowds, share: int) -> None:
    this_round, link = solver.tally[0]["round"], solver.entries[share]["link"]
    hub = crowds.hubs[crowds.entries[share]["stream"] - len(crowds.members)]
    crowds.entries[share]["next_open"] = hub["first_open"] if hub["open_in"] == this_round else NONE
    hub["first_open"], hub["open_in"] = share, this_round
    if crowds.listed_in[link] != this_round:
        crowds.listed_in[link] = this_round
        crowds.open_links[crowds.tally[0]["open_links"]] = link
        crowds.tally[0]["open_links"] += 1


@outlined
def stop(solver: Solver, crowds: Crowds, hub_id: int, changed: bool) -> None:
    """Charge a crowd that has stopped rising to its open links."""
    level = solver.streams[len(crowds.members) + hub_id]["level"]
    share = crowds.hubs[hub_id]["first_open"]
    while share != NONE:
        if crowds.entries[share]["stream"] != NONE:
            entry = solver.entries[share]
            link = solver.links[entry["link"]]
            link["spare"] -= entry["demand"] * level
            link["demand"] -= entry["demand"]
            link["rising"] -= 1
        share = crowds.entries[share]["next_open"]
    if changed:
        seed_up_to(solver, crowds, hub_id, 0.0)


@outlined
def seed_up_to(solver: Solver, crowds: Crowds, hub_id: int, level: float) -> float:
    """Seed the links on which a crowd's limit is at most `level`. Returns its next limit."""
    hub = crowds.hubs[hub_id]
    while hub["least_limit"] != EMPTY:
        share = hub["least_limit"]
        limit: float = crowds.limits[share]["key"]
        if limit > level:
            return limit
        seed(solver, solver.entries[share]["link"])
        _drop_limit(crowds, share)
    return np.inf


@inlined
def renew_limits(solver: Solver, crowds: Crowds) -> None:
    """After a solve, each open link divides what it has spare among its crowds, by their rates."""
    for index in range(crowds.tally[0]["open_links"]):
        link = solver.links[crowds.open_links[index]]
        first, end, taken = link["first_user"], link["first_user"] + link["users"], 0.0
        for place in range(first, end):
            user = solver.users[place]
            if user["stream"] >= len(crowds.members):
                taken += user["demand"] * solver.streams[user["stream"]]["level"]
        growth = 0.0 if link["limited"] or taken <= 0 else 1 + link["spare"] / taken
        for place in range(first, end):
            user = solver.users[place]
            if user["stream"] >= len(crowds.members):
                limit = growth * solver.streams[user["stream"]]["level"]
                _set_limit(crowds, widened(user["entry"]), limit)
    crowds.tally[0]["open_links"] = 0


@inlined
def share_of(solver: Solver, crowds: Crowds, crowd: int, link_id: int) -> int:
    """The crowd's share of a link: a new one, if it has none."""
    link, tally = solver.links[link_id], crowds.tally[0]
    for place in range(link["first_user"], link["first_user"] + link["users"]):
        if solver.users[place]["stream"] == crowd:
            return widened(solver.users[place]["entry"])
    share: int = tally["first_free"]
    if share == NONE:
        share = tally["first_unused"]
        tally["first_unused"] += 1
    else:
        tally["first_free"] = crowds.entries[share]["next"]
    own = crowds.entries[share]
    own["stream"], own["next"], own["previous"] = crowd, share, share
    solver.entries[share]["link"], solver.entries[share]["demand"] = link_id, 0.0
    add_user(solver, share, crowd)
    return share


@inlined
def _free(solver: Solver, crowds: Crowds, share: int) -> None:
    drop_user(solver, share)
    _drop_limit(crowds, share)
    own, tally = crowds.entries[share], crowds.tally[0]
    own["stream"], own["next"] = NONE, tally["first_free"]
    tally["first_free"] = share


@inlined
def _add_demand(solver: Solver, share: int, demand: float) -> None:
    entry = solver.entries[share]
    entry["demand"] += demand
    solver.users[entry["user"]]["demand"] = entry["demand"]


@outlined
def _set_limit(crowds: Crowds, share: int, limit: float) -> None:
    own = crowds.entries[share]
    if not own["has_limit"] or crowds.limits[share]["key"] != limit:
        _drop_limit(crowds, share)
        hub = crowds.hubs[own["stream"] - len(crowds.members)]
        hub["least_limit"] = insert(crowds.limits, hub["least_limit"], share, limit)
        own["has_limit"] = True


@inlined
def _drop_limit(crowds: Crowds, share: int) -> None:
    own = crowds.entries[share]
    if own["has_limit"]:
        hub = crowds.hubs[own["stream"] - len(crowds.members)]
        hub["least_limit"] = remove(crowds.limits, hub["least_limit"], share)
        own["has_limit"] = False
