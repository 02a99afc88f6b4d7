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
_MOST_VISITS = 200_000  # Of entries, for one knot. The caller's solver is faster from about here.

_TRANSFER = np.dtype(
    [("size", "f8"), ("first_stream", "i8"), ("present_in", "i8"), ("is_counted", "i8")]
)
_STREAM = np.dtype(
    [
        ("weight", "f8"),
        ("cap", "f8"),
        ("rate", "f8"),
        ("left", "f8"),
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
        ("first_user", "i8"),
        ("checked_in", "i8"),
    ]
)
_ENTRY = np.dtype([("load", "f8"), ("link", "i4"), ("stream", "i4")])
_TALLY = np.dtype([("question", "i8"), ("streams", "i8"), ("entries", "i8")])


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
    """The entries on each link, from its `first_user` on."""
    knot_streams: Ints
    knot_entries: Ints
    tally: Records


def new_contention(senders: Senders) -> Contenders:
    capacity, streams, first_stream, size = senders
    stream = np.arange(len(streams.weight)).repeat(np.diff(streams.first_entry))
    at_once = np.bincount(streams.link, streams.load * streams.cap[stream], len(capacity))
    kept = np.flatnonzero((at_once > FULL * capacity)[streams.link])
    used, link = np.unique(streams.link[kept], return_inverse=True)
    # The first three tables end with a row that only marks the end.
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
            _LINK,
            len(used) + 1,
            capacity=np.r_[capacity[used], 0],
            first_user=np.r_[0, np.cumsum(np.bincount(link))],
        ),
        records(_ENTRY, len(kept), load=streams.load[kept], link=link, stream=stream[kept]),
        np.argsort(link, kind="stable").astype(np.int32),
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
        wanted = entry["load"] * contention.streams[entry["stream"]]["cap"]
        contention.links[entry["link"]]["wanted"] += sign * wanted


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
        for index in range(streams[stream]["first_entry"], streams[stream + 1]["first_entry"]):
            number = contention.entries[index]["link"]
            link = links[number]
            if link["wanted"] < _DRIFT * link["capacity"] or link["checked_in"] == question:
                continue
            link["checked_in"], wanted, end = question, 0.0, entries
            for place in range(link["first_user"], links[number + 1]["first_user"]):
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
    size, sending, now, visits = contention.transfers[transfer]["size"], 0, 0.0, 0
    for index in knot:
        is_own = streams[index]["transfer"] == transfer
        streams[index]["left"] = size if is_own else np.inf
        sending += is_own
    while sending:
        for index in knot:
            streams[index]["rate"] = UNSOLVED if streams[index]["left"] else 0.0
        while _stop_slowest(contention):
            visits += contention.tally[0]["entries"]
            if visits > _MOST_VISITS:
                return UNSOLVED
        step = np.inf
        for index in knot:
            if streams[index]["left"]:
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
def _stop_slowest(contention: Contenders) -> bool:
    """Give a rate to the streams that the rising water stops next. Returns whether any rose."""
    tally, streams, links = contention.tally[0], contention.streams, contention.links
    knot, entries = contention.knot_streams[: tally["streams"]], contention.entries
    on_links, water = contention.knot_entries[: tally["entries"]], np.inf
    for index in on_links:
        link = links[entries[index]["link"]]
        link["spare"], link["demand"] = link["capacity"], 0.0
    for index in on_links:
        link, stream = links[entries[index]["link"]], streams[entries[index]["stream"]]
        if stream["rate"] == UNSOLVED:
            link["demand"] += entries[index]["load"] * stream["weight"]
        else:
            link["spare"] -= entries[index]["load"] * stream["rate"]
    for index in on_links:
        link = links[entries[index]["link"]]
        if link["demand"]:
            water = min(water, link["spare"] / link["demand"])
    # Stopping a stream only leaves the others more room, so all caps below the water hold.
    rose = is_capped = False
    for index in knot:
        stream = streams[index]
        rose |= stream["rate"] == UNSOLVED
        if stream["rate"] == UNSOLVED and stream["cap"] <= water * stream["weight"]:
            stream["rate"], is_capped = stream["cap"], True
    if not is_capped:
        for index in on_links:
            link, stream = links[entries[index]["link"]], streams[entries[index]["stream"]]
            is_full = link["demand"] > 0 and link["spare"] <= link["demand"] * water * _TIE
            if is_full and stream["rate"] == UNSOLVED:
                stream["rate"] = water * stream["weight"]
    return rose
