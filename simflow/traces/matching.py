"""Matches the ranks' calls with each other, and aligns their clocks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simflow.errors import InputError
from simflow.names import Collective
from simflow.traces.rank import Call, RankTrace, indices_by
from simflow.traces.reading import Traces
from simflow.units import counted, first_few, format_time
from simflow_native.jit import Flags, Floats, Ints, Longs

_SLACK_US = 50  # The kernels of one collective end about this far apart.
_MOST_APART = 0.25
_MOST_SHIFT = 64
_MOST_UNEVEN_RANKS = 256
_NOTED_OFFSET_US = 200
_EAGER = {Collective.SENDRECV, Collective.BROADCAST, Collective.REDUCE}
"""One rank may finish these before another begins."""

_Key = tuple[str, tuple[int, ...] | None, int | None, bool]
"""A group's name, members and size, and whether its calls are sends."""


class CallKind(NamedTuple):
    """What the engine needs of a collective."""

    collective: Collective | None
    name: str
    group: str
    description: str
    members: tuple[int, ...] | None
    """None if they are not known."""
    size_bytes: int | None
    pair_bytes: tuple[tuple[int, ...], ...] = ()
    is_assumed: bool = False
    """The members are taken to be all ranks."""
    is_pair: bool = False
    """One rank sends, and the other receives."""

    @property
    def is_simulated(self) -> bool:
        return None not in (self.collective, self.members, self.size_bytes)


@dataclass(frozen=True, eq=False)
class MatchedJob:
    """A *meeting* is one call of a collective or one send, with a *part* for each traced rank."""

    ranks: Sequence[RankTrace]
    world_size: int
    kinds: Sequence[CallKind]
    kind: Ints
    """Per meeting."""
    meeting: Longs
    """Per part, in rising order, as are the next three."""
    rank: Longs
    """An index into `ranks`."""
    op: Longs
    is_awaited: Flags
    """False for a rank that began only when another had finished, as after an eager send."""
    origin_us: Floats
    """Per rank: its first launch, on a clock common to all."""
    notes: list[str]

    @cached_property
    def first_part(self) -> Longs:
        return np.flatnonzero(np.diff(self.meeting, prepend=-1))

    @cached_property
    def parts(self) -> Longs:
        """Per meeting."""
        return np.diff(self.first_part, append=len(self.meeting))

    @cached_property
    def time_us(self) -> Floats:
        """Per part: its kernel's, with the waiting."""
        return per_part([each.program.time_us for each in self.ranks], self.rank, self.op)

    @cached_property
    def is_complete(self) -> Flags:
        sizes = np.array([len(each.members or ()) for each in self.kinds], np.int64)
        return np.equal(self.parts, sizes[self.kind])

    @cached_property
    def transfer_us(self) -> Floats:
        """Per meeting: the shortest of its kernels, since that waited least. If ranks are missing,
        the shortest of all calls of its kind, which is still only an upper bound."""
        least_us, of_kind_us = np.full(len(self.kind), np.inf), np.full(len(self.kinds), np.inf)
        np.minimum.at(least_us, self.meeting, self.time_us)
        np.minimum.at(of_kind_us, self.kind, least_us)
        has_size = np.array([each.size_bytes is not None for each in self.kinds], np.bool_)
        return np.where(has_size[self.kind] & ~self.is_complete, of_kind_us[self.kind], least_us)

    def rank_numbers(self) -> list[int]:
        return [each.rank or 0 for each in self.ranks]


def per_part(per_rank: Sequence[Floats] | Sequence[Longs], rank: Longs, op: Longs) -> Floats:
    values = np.empty(len(rank))
    for index, own in enumerate(indices_by(rank, len(per_rank))):
        values[own] = per_rank[index][op[own]]
    return values


class _Turns(NamedTuple):
    """One rank's calls in one group."""

    rank: int
    calls: list[Call]
    op: Longs
    place: Longs
    """Among those of the group. Calls with the same place meet."""


class _Group(NamedTuple):
    members: tuple[int, ...] | None
    is_assumed: bool
    turns: list[_Turns]

    @property
    def ends_together(self) -> bool:
        kinds = {call.collective for own in self.turns[:1] for call in own.calls}
        return bool(kinds - _EAGER)


def matched(traces: Traces, world_size: int | None) -> MatchedJob:
    """`world_size` is None if nothing tells it."""
    ranks, notes = traces.ranks, [*traces.notes]
    groups = [own for each in _groups(ranks, world_size) for own in _lined_up(each, ranks, notes)]
    origin_us = _origins_us(ranks, groups, notes)
    groups = [own for each in groups for own in _checked(each, ranks, origin_us, notes)]
    kinds: dict[CallKind, int] = {}
    kind, columns = list[int](), [np.empty((4, 0), np.int64)]
    for group in groups:
        place = np.concatenate([own.place for own in group.turns])
        meeting = np.unique(place, return_inverse=True)[1]
        together: list[list[tuple[int, Call]]] = [[] for _ in range(meeting.max() + 1)]
        parts = ((ranks[own.rank].rank or 0, call) for own in group.turns for call in own.calls)
        for index, part in zip(meeting.tolist(), parts, strict=True):
            together[index].append(part)
        rank = np.concatenate([np.full(len(own.op), own.rank) for own in group.turns])
        op = np.concatenate([own.op for own in group.turns])
        columns.append(
            np.array([len(kind) + meeting, rank, op, ~_is_apart(group, ranks, origin_us)])
        )
        kind += [kinds.setdefault(_kind_of(group, each), len(kinds)) for each in together]
    table = np.hstack(columns)
    meeting, rank, op, is_awaited = table[:, np.argsort(table[0], kind="stable")]
    world = world_size or len(ranks)
    return MatchedJob(
        ranks,
        world,
        [*kinds],
        np.array(kind, np.int32),
        meeting,
        rank,
        op,
        is_awaited > 0,
        origin_us,
        [*dict.fromkeys(notes)],
    )


def _groups(ranks: Sequence[RankTrace], world: int | None) -> Iterator[_Group]:
    everyone = tuple(range(world)) if world else None
    found: dict[_Key, list[_Turns]] = defaultdict(list)
    for index, each in enumerate(ranks):
        calls, numbers = each.calls, dict[_Key, int]()
        keys = (
            (
                call.group,
                everyone if call.members == () else call.members,
                call.group_size,
                call.is_pair,
            )
            for call in calls.kinds
        )
        group = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)[
            calls.kind
        ]
        for key, own in zip(numbers, indices_by(group, len(numbers)), strict=False):
            if key[1] and not (
                each.rank in key[1]
                and 0 <= min(key[1]) <= max(key[1]) < (world or np.inf)
                and len({*key[1]}) == len(key[1])
            ):
                listed = first_few(key[1], 8)
                cause = f"rank {each.rank} of {world} calls a group that has the ranks {listed}"
                raise InputError(cause, "Give the files and groups of one run", each.path)
            counts = (
                (calls.number[own] >= 0).all()
                and not key[3]
                and (np.diff(calls.number[own]) > 0).all()
            )
            place = calls.number[own] if counts else -1 - np.arange(len(own))
            found[key].append(
                _Turns(index, [calls.kinds[at] for at in calls.kind[own]], calls.op[own], place)
            )
    for (name, members, size, is_pair), turns in found.items():
        present = tuple(ranks[own.rank].rank or 0 for own in turns)
        is_unnamed = name.startswith("stream ")
        if members is None and (is_pair or (is_unnamed and size not in (None, world))):
            yield from (_Group(None, False, [own]) for own in turns)
        elif members is None and not is_unnamed:  # Those that call it, if none can be missing.
            is_whole = len(present) == size or (size is None and len(ranks) == world)
            yield _Group(present if is_whole else None, False, turns)
        else:
            yield _Group(members or everyone, members is None, turns)


def _signature(call: Call) -> object:
    return call.collective, None if call.collective is Collective.ALLTOALL else call.size_bytes


def _lined_up(group: _Group, ranks: Sequence[RankTrace], notes: list[str]) -> list[_Group]:
    """With every rank's places counted alike, or else taken apart."""
    is_pair = group.turns[0].calls[0].is_pair
    calling, members = {own.rank for own in group.turns}, {*(group.members or ())}
    silent = [each for at, each in enumerate(ranks) if each.rank in members and at not in calling]
    counts = Counter(tuple(map(_signature, own.calls)) for own in group.turns)
    model = max(
        group.turns, key=lambda own: (counts[tuple(map(_signature, own.calls))], len(own.calls))
    )
    if all(own.place[0] >= 0 for own in group.turns):
        return [group]
    lined: list[_Turns] = []
    for own in group.turns:
        if (shift := _shift(own, model, ranks)) is not None:
            lined.append(own._replace(place=np.arange(len(own.op)) + shift))
    odd = [ranks[own.rank] for own in group.turns if own.rank not in {each.rank for each in lined}]
    odd += silent * (not is_pair and len(model.calls) > 2)
    if not odd:
        return [group._replace(turns=lined)]
    cause = f"its collectives are not those of {ranks[model.rank].path}"
    if not group.is_assumed:
        raise InputError(
            f"{cause}, in a group that has both", "Give the files of one run", odd[0].path
        )
    notes.append(
        f"{odd[0].path}: {cause}. Either they are of different jobs, or the job has smaller "
        "groups, which this trace does not record. Those calls are not matched across ranks."
    )
    return _taken_apart(group._replace(members=None, is_assumed=False))


def _taken_apart(group: _Group) -> list[_Group]:
    return [
        group._replace(turns=[own._replace(place=np.arange(len(own.op)))]) for own in group.turns
    ]


def _shift(own: _Turns, model: _Turns, ranks: Sequence[RankTrace]) -> int | None:
    """The model's call that meets the first of `own`. Ranks may have traced different spans, and
    then of the shifts that fit, the best has kernels that end most evenly apart."""
    mine, theirs = [*map(_signature, own.calls)], [*map(_signature, model.calls)]
    if mine == theirs:
        return 0
    ends_us, spread = (
        [_end_us(ranks[each.rank], each.op) for each in (own, model)],
        dict[int, float](),
    )
    for shift in sorted(
        range(
            min(0, len(theirs) - len(mine)) - _MOST_SHIFT,
            max(0, len(theirs) - len(mine)) + _MOST_SHIFT,
        ),
        key=abs,
    ):
        first, last = max(0, -shift), min(len(mine), len(theirs) - shift)
        at, there = slice(first, last), slice(first + shift, last + shift)
        if 4 * (last - first) >= 3 * min(len(mine), len(theirs)) and mine[at] == theirs[there]:
            apart_us = ends_us[0][at] - ends_us[1][there]
            spread[shift] = float(np.abs(apart_us - np.median(apart_us)).mean())
    return min(spread, key=spread.__getitem__, default=None)


def _end_us(rank: RankTrace, op: Longs) -> Floats:
    return (
        np.zeros(len(op)) if rank.start_us is None else rank.start_us[op] + rank.program.time_us[op]
    )


def _origins_us(ranks: Sequence[RankTrace], groups: Sequence[_Group], notes: list[str]) -> Floats:
    """The kernels of a collective end together, so the median gap between two ranks' ends is that
    between their clocks. Ranks that never meet keep their own."""
    stated_us = np.array(
        [((each.origin_ns or 0) - (ranks[0].origin_ns or 0)) / 1e3 for each in ranks]
    )
    origin_us, island = stated_us.copy(), np.arange(len(ranks))
    for group in sorted(groups, key=lambda each: (not each.ends_together, -len(each.turns[0].op))):
        model = group.turns[0]
        for own in (each for each in group.turns[1:] if ranks[each.rank].start_us is not None):
            _, mine, theirs = np.intersect1d(own.place, model.place, return_indices=True)
            if island[own.rank] == island[model.rank] or not len(mine):
                continue
            apart_us = _end_us(ranks[model.rank], model.op[theirs]) - _end_us(
                ranks[own.rank], own.op[mine]
            )
            if ranks[own.rank].origin_ns is None:  # A rebuilt timeline drifts.
                apart_us = apart_us[:1]
            moved = island == island[own.rank]
            origin_us[moved] += np.median(apart_us) + origin_us[model.rank] - origin_us[own.rank]
            island[moved] = island[model.rank]
    if (
        ranks[0].origin_ns is not None
        and (most_us := np.ptp(origin_us - stated_us)) > _NOTED_OFFSET_US
    ):
        notes.append(f"The ranks' clocks differ by up to {format_time(most_us)}, and were aligned.")
    shifted: Floats = origin_us - origin_us.min()
    return shifted


def _is_apart(group: _Group, ranks: Sequence[RankTrace], origin_us: Floats) -> Flags:
    """Per part: it began after another of its meeting had ended."""
    place = np.concatenate([own.place for own in group.turns])
    if ranks[0].origin_ns is None:
        return np.zeros(len(place), np.bool_)
    end_us = np.concatenate(
        [_end_us(ranks[own.rank], own.op) + origin_us[own.rank] for own in group.turns]
    )
    time_us = np.concatenate([ranks[own.rank].program.time_us[own.op] for own in group.turns])
    meeting = np.unique(place, return_inverse=True)[1]
    first_end_us = np.full(meeting.max() + 1, np.inf)
    np.minimum.at(first_end_us, meeting, end_us)
    is_apart: Flags = end_us - time_us > first_end_us[meeting] + _SLACK_US
    return is_apart


def _checked(
    group: _Group, ranks: Sequence[RankTrace], origin_us: Floats, notes: list[str]
) -> list[_Group]:
    place = np.concatenate([own.place for own in group.turns])
    may_be_eager = [call.collective in _EAGER for own in group.turns for call in own.calls]
    is_apart = _is_apart(group, ranks, origin_us) & ~np.array(may_be_eager)
    apart, count = len(np.unique(place[is_apart])), len(np.unique(place))
    if apart <= _MOST_APART * count:
        return [group]
    ends_us = [
        np.interp(
            np.unique(place), own.place, _end_us(ranks[own.rank], own.op) + origin_us[own.rank]
        )
        for own in group.turns
    ]
    odd = group.turns[int(np.abs(ends_us - np.median(ends_us, axis=0)).sum(axis=1).argmax())]
    fewest = min(group.turns, key=lambda own: len(own.op))
    odd = fewest if len(fewest.op) < len(odd.op) else odd
    notes.append(
        f"{ranks[odd.rank].path}: in {apart:,} of {counted(count, 'call')}, its kernel and the "
        "other ranks' do not overlap in time. They are of different runs or groups, or the trace "
        "lost some, so those calls are not matched across ranks."
    )
    return _taken_apart(group)


def _kind_of(group: _Group, parts: list[tuple[int, Call]]) -> CallKind:
    call, members = parts[0][1], group.members
    sizes = [each.size_bytes for _, each in parts if each.size_bytes is not None]
    size = max(sizes, default=None)
    if size is not None and call.is_shard:
        size = size * len(members) if members else None
    splits = {rank: each.split_bytes for rank, each in parts}
    pair_bytes: tuple[tuple[int, ...], ...] = ()
    if (
        members
        and len(members) <= _MOST_UNEVEN_RANKS
        and all(len(splits.get(rank, ())) == len(members) for rank in members)
    ):
        pair_bytes = tuple(splits[rank] for rank in members)
    name, label = ("sendrecv", "") if call.is_pair else (call.name, call.group)
    return CallKind(
        call.collective,
        name,
        label,
        call.description,
        members,
        size,
        pair_bytes,
        group.is_assumed,
        call.is_pair,
    )
