"""Works out, inside the task loop, how much a few streams slow each other.

Many jobs on one fabric meet in ever new sets, so the loop's cache of slowdowns seldom helps. But
only the overloaded links tie streams together, and they tie them in small *knots*: the two or three
rings that a hash put on one uplink. Each knot is solved by plain water-filling. A large one is
left to the caller, whose solver costs more to set up and less for each stream.
"""

from typing import NamedTuple

import numpy as np

from simflow_native.jit import Floats, Ints, Longs, Records, inlined, outlined, records
from simflow_native.maxmin import Streams

FULL = 1 + 1e-12
"""A link is overloaded if its streams, at their own paces, want more than this much of it."""
UNSOLVED = -1.0

_TIE = 1 + 1e-12
_DRIFT = 1 - 1e-6  # Far more than a running sum can lose.
_PASSES = 5  # Over the entries, in a round of water-filling.
_MOST_VISITS = 1_000_000  # Of entries, for one knot. The caller's solver is faster from about here.

_TRANSFER = np.dtype(
    [("size", "f8"), ("first_stream", "i8"), ("present_in", "i8"), ("is_counted", "i8")]
)
_STREAM = np.dtype(
    [
        ("weight", "f8"),
        ("cap", "f8"),
        ("rate", "f8"),
        ("left", "f8"),
        ("level", "f8"),  # rate over weight, which is sure to be reached
        ("first_entry", "i8"),
        ("transfer", "i8"),
        ("tied_in", "i8"),  # *_in fields hold the question in which they last became true
    ]
)
_LINK = np.dtype(
    [
        ("capacity", "f8"),
        ("wanted", "f8"),  # by the counted transfers, which include those that are present
        ("spare", "f8"),
        ("demand", "f8"),
        ("level", "f8"),  # spare over demand
        ("lowest", "f8"),  # of its rising streams' levels
        ("first_user", "i8"),
        ("users", "i8"),
        ("checked_in", "i8"),
    ]
)
_ENTRY = np.dtype([("load", "f8"), ("link", "i4"), ("stream", "i4"), ("place", "i8")])
_TALLY = np.dtype([("question", "i8"), ("streams", "i8"), ("entries", "i8"), ("visits", "i8")])


class Senders(NamedTuple):
    """What the transfers of a graph put on the links."""

    capacity: Floats
    streams: Streams
    """Capped at their paces alone."""
    first_stream: Longs
    """Per transfer."""
    size: Floats
    """Per transfer: what each of its streams sends, over the time that it takes alone."""


class Contenders(NamedTuple):
    transfers: Records
    streams: Records
    links: Records
    entries: Records
    users: Ints
    """The counted entries on each link, from its `first_user` on. Each knows its `place` here."""
    knot_streams: Ints
    knot_entries: Ints
    tally: Records


def new_contention(senders: Senders) -> Contenders:
    capacity, streams, first_stream, size = senders
    stream = np.arange(len(streams.weight)).repeat(np.diff(streams.first_entry))
    at_once = np.bincount(streams.link, streams.load * streams.cap[stream], len(capacity))
    kept = np.flatnonzero((at_once > FULL * capacity)[streams.link])
    used, link = np.unique(streams.link[kept], return_inverse=True)
    most_users = np.bincount(link)
    # The first two tables end with a row that only marks the end.
    return Contenders(
        records(_TRANSFER, len(first_stream), size=np.r_[size, 0], first_stream=first_stream),
        records(
            _STREAM,
            len(streams.first_entry),
            weight=np.r_[streams.weight, 0],
            cap=np.r_[streams.cap, 0],
            first_entry=np.searchsorted(kept, streams.first_entry),
            transfer=np.r_[np.arange(len(size)).repeat(np.diff(first_stream)), 0],
        ),
        records(
            _LINK, len(used), capacity=capacity[used], first_user=np.cumsum(most_users) - most_users
        ),
        records(_ENTRY, len(kept), load=streams.load[kept], link=link, stream=stream[kept]),
        np.empty(len(kept), np.int32),
        np.empty(len(streams.weight), np.int32),
        np.empty(len(kept), np.int32),
        records(_TALLY, 1),
    )


@inlined
def new_question(contention: Contenders) -> None:
    """No transfer is present."""
    contention.tally[0]["question"] += 1


@inlined
def make_present(contention: Contenders, transfer: int) -> bool:
    """Returns whether it was absent. It must be counted too."""
    own, question = contention.transfers[transfer], contention.tally[0]["question"]
    was_absent = own["present_in"] != question
    own["present_in"] = question
    return bool(was_absent)


@outlined
def set_counted(contention: Contenders, transfer: int, is_counted: int) -> None:
    """Links that all counted transfers together cannot overload are passed over quickly."""
    own, following = contention.transfers[transfer], contention.transfers[transfer + 1]
    sign, own["is_counted"] = is_counted - own["is_counted"], is_counted
    first, end = (
        contention.streams[own["first_stream"]],
        contention.streams[following["first_stream"]],
    )
    for index in range(first["first_entry"], end["first_entry"]):
        entry = contention.entries[index]
        link = contention.links[entry["link"]]
        link["wanted"] += sign * entry["load"] * contention.streams[entry["stream"]]["cap"]
        free = link["first_user"] + link["users"]
        link["users"] += sign
        if sign > 0:
            entry["place"], contention.users[free] = free, index
        elif sign < 0:
            last = contention.users[free - 1]
            contention.users[entry["place"]] = last
            contention.entries[last]["place"] = entry["place"]


@outlined
def slowdown_of(contention: Contenders, transfer: int) -> float:
    """While the other present transfers never end. It is UNSOLVED if a knot is too large."""
    own, factor = contention.transfers[transfer], 1.0
    for stream in range(own["first_stream"], contention.transfers[transfer + 1]["first_stream"]):
        if contention.streams[stream]["tied_in"] != contention.tally[0]["question"]:
            _find_knot(contention, stream)
            if contention.tally[0]["entries"]:
                time = _time_in_knot(contention, transfer)
                if time == UNSOLVED:
                    return UNSOLVED
                factor = max(factor, time)
    return factor


@inlined
def _find_knot(contention: Contenders, first: int) -> None:
    """The present streams that overloaded links tie to this one, and their entries on those."""
    tally, streams, links = contention.tally[0], contention.streams, contention.links
    question, found, done, entries = tally["question"], 1, 0, 0
    contention.knot_streams[0], streams[first]["tied_in"] = first, question
    while done < found:
        stream = contention.knot_streams[done]
        done += 1
        tally["visits"] += streams[stream + 1]["first_entry"] - streams[stream]["first_entry"]
        for index in range(streams[stream]["first_entry"], streams[stream + 1]["first_entry"]):
            link = links[contention.entries[index]["link"]]
            if link["wanted"] < _DRIFT * link["capacity"] or link["checked_in"] == question:
                continue
            link["checked_in"], wanted, end = question, 0.0, entries
            tally["visits"] += link["users"]
            for place in range(link["first_user"], link["first_user"] + link["users"]):
                entry = contention.entries[contention.users[place]]
                user = streams[entry["stream"]]
                if contention.transfers[user["transfer"]]["present_in"] == question:
                    wanted += entry["load"] * user["cap"]
                    contention.knot_entries[end] = contention.users[place]
                    end += 1
            while wanted > FULL * link["capacity"] and entries < end:
                other = contention.entries[contention.knot_entries[entries]]["stream"]
                entries += 1
                if streams[other]["tied_in"] != question:
                    streams[other]["tied_in"], contention.knot_streams[found] = question, other
                    found += 1
    tally["streams"], tally["entries"] = found, entries


@inlined
def _time_in_knot(contention: Contenders, transfer: int) -> float:
    """Until the transfer's last stream there ends. Each that ends leaves room for the rest."""
    knot, streams = contention.knot_streams[: contention.tally[0]["streams"]], contention.streams
    tally, size, sending, now = contention.tally[0], contention.transfers[transfer]["size"], 0, 0.0
    most_visits = tally["visits"] + _MOST_VISITS
    for index in knot:
        is_own = streams[index]["transfer"] == transfer
        streams[index]["left"] = size if is_own else np.inf
        sending += is_own
    while sending:
        for index in knot:
            streams[index]["rate"] = UNSOLVED if streams[index]["left"] else 0.0
        rising = tally["entries"]
        for index in contention.knot_entries[:rising]:
            link = contention.links[contention.entries[index]["link"]]
            link["spare"] = link["capacity"]
        while rising:
            tally["visits"] += _PASSES * rising
            if tally["visits"] > most_visits:
                return UNSOLVED
            rising = _stop_at_bottlenecks(contention, transfer, rising)
        step = np.inf
        for index in knot:
            if 0 < streams[index]["left"] < np.inf:
                step = min(step, streams[index]["left"] / streams[index]["rate"])
        now += step
        for index in knot:
            stream = streams[index]
            if stream["left"] > stream["rate"] * step * _TIE:
                stream["left"] -= stream["rate"] * step
            elif stream["left"]:
                stream["left"] = 0.0
                sending -= 1
    return now


@inlined
def _stop_at_bottlenecks(contention: Contenders, transfer: int, rising: int) -> int:
    """One round of water-filling, on the first `rising` entries of the knot. Returns how many
    are left for the next, or 0 once all the transfer's own streams have their rates.

    Stopping a stream only leaves the others more room. So every link that holds all its streams
    lower than any other does is a bottleneck, and so is every cap below its stream's links.
    """
    streams, links, entries = contention.streams, contention.links, contention.entries
    on_links, kept, is_own_rising = contention.knot_entries, 0, False
    for place in range(rising):
        entry = entries[on_links[place]]
        link, stream = links[entry["link"]], streams[entry["stream"]]
        link["demand"], link["lowest"] = 0.0, np.inf
        if stream["rate"] == UNSOLVED:
            stream["level"] = stream["cap"] / stream["weight"]
            is_own_rising |= stream["transfer"] == transfer
            on_links[place], on_links[kept] = on_links[kept], on_links[place]
            kept += 1
        else:
            link["spare"] -= entry["load"] * stream["rate"]
    if not is_own_rising:
        return 0
    for index in on_links[:kept]:
        entry = entries[index]
        links[entry["link"]]["demand"] += entry["load"] * streams[entry["stream"]]["weight"]
    for index in on_links[:kept]:
        link, stream = links[entries[index]["link"]], streams[entries[index]["stream"]]
        link["level"] = link["spare"] / link["demand"] if link["demand"] else np.inf
        stream["level"] = min(stream["level"], link["level"])
    for index in on_links[:kept]:
        link, stream = links[entries[index]["link"]], streams[entries[index]["stream"]]
        link["lowest"] = min(link["lowest"], stream["level"])
    for index in on_links[:kept]:
        link, stream = links[entries[index]["link"]], streams[entries[index]["stream"]]
        is_capped = stream["level"] == stream["cap"] / stream["weight"]
        if is_capped or link["level"] <= link["lowest"] * _TIE:
            stream["rate"] = stream["level"] * stream["weight"]
    return kept
