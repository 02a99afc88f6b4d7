"""Finds the files of a trace, reads each by its format, and checks that they are of one job."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import msgspec

from simflow.engine.settings import OnProgress
from simflow.errors import InputError, quoted
from simflow.files import StrPath, read_text
from simflow.hardware.gpus import gpu_type_of_device
from simflow.topology.fabric import MAX_GPUS
from simflow.topology.host_list import natural_order
from simflow.traces.kineto import NoTraceError, read_kineto
from simflow.traces.rank import RankTrace

MAX_TRACE_MIB = 2048
MAX_TRACED_RANKS = 4096
MAX_OPS = 50_000_000
MAX_CALLS = 2_000_000

_SUFFIXES = re.compile(r"\.(json|et)(\.gz)?$", re.IGNORECASE)
_CHAKRA = re.compile(r"(?:(?:^|\D)(\d{1,7}))?\.et(?:\.gz)?$", re.IGNORECASE)
_GROUP_FILE = re.compile(r"group.*\.json$", re.IGNORECASE)
_OTHER_FORMATS = {
    b"SQLite format": "an Nsight Systems export",
    b"PK\x03\x04": "a zip archive",
    **{bytes([0x80, protocol]): "a pickle, which is never loaded" for protocol in range(2, 6)},
}
_MOST_APART_S = 60
_FORMATS = "Give PyTorch's .json or Chakra's .et files"


class Traces(NamedTuple):
    ranks: list[RankTrace]
    """By rank."""
    world_size: int | None
    inputs: list[str]
    notes: list[str]


def read_traces(
    paths: Sequence[StrPath], groups: StrPath | None, on_progress: OnProgress
) -> Traces:
    """A folder stands for the traces in it. `groups` is a Chakra trace's file of groups."""
    files = {file: os.path.isdir(path) for path in paths for file in _files_of(path)}  # noqa: PTH112
    if len(files) > MAX_TRACED_RANKS + 1:
        cause = f"{len(files):,} files are over the limit of {MAX_TRACED_RANKS:,} ranks"
        raise InputError(cause, "Give some of the ranks")
    chakra = [file for file in files if _CHAKRA.search(file)]
    if groups and not chakra:
        raise InputError("--groups is for Chakra's .et files, and none was given", "Drop it")
    if chakra and groups is None:
        beside = [
            str(each) for each in Path(chakra[0]).parent.iterdir() if _GROUP_FILE.search(each.name)
        ]
        groups = beside[0] if len(beside) == 1 else None
    members = _read_groups(groups) if groups else {}
    ranks: list[RankTrace] = []
    ops = calls = 0
    other = InputError("no trace was given", _FORMATS)
    for number, (file, is_in_folder) in enumerate(files.items()):
        try:
            ranks.append(_read_rank(file, members))
        except NoTraceError as error:
            if not (is_in_folder or (groups and Path(file) == Path(groups))):
                raise
            other = error
            continue
        ops, calls = ops + len(ranks[-1].program.kind), calls + len(ranks[-1].calls.op)
        for count, limit, things in ((ops, MAX_OPS, "GPU events"), (calls, MAX_CALLS, "calls")):
            if count > limit:
                cause = f"with this file there are {count:,} {things}, over the limit of {limit:,}"
                raise InputError(cause, "Give fewer ranks, or trace fewer steps", file)
        on_progress("Reading traces", (number + 1) / len(files))
    if not ranks:
        raise other
    notes = [*_numbered(ranks), *(note for each in ranks[:1] for note in each.notes)]
    ranks.sort(key=lambda each: each.rank or 0)
    _check_one_job(ranks)
    stated = {each.world_size for each in ranks} - {None}
    named = [rank for own in members.values() for rank in own] + [ranks[-1].rank or 0]
    world = min(stated) if stated else max(named) + 1 if ranks[1:] or members else None  # type: ignore[type-var]
    return Traces(ranks, world, [*files, *[str(groups)] * bool(groups)], notes)


def _files_of(path: StrPath) -> list[str]:
    if not os.path.isdir(path):  # noqa: PTH112  (Path's raises on a name that is too long)
        return [str(path)]
    try:
        inside = sorted(Path(path).iterdir(), key=lambda each: natural_order(each.name))
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}", "Check the path", path) from None
    found = [str(each) for each in inside if _SUFFIXES.search(each.name) and each.name[0] != "."]
    if not found:
        folders = [str(each) for each in inside if each.is_dir()]
        fix = f"Give one run's folder, such as {folders[0]}" if folders else _FORMATS
        raise InputError("this folder has no .json or .et file", fix, path)
    return found


def _read_rank(path: str, groups: dict[str, tuple[int, ...]]) -> RankTrace:
    data = _bytes_of(path)
    if named := _CHAKRA.search(Path(path).name):
        from simflow.traces.chakra import read_chakra  # Protobuf is slow to import.

        return read_chakra(data, path, int(named[1]) if named[1] else None, groups)
    for mark, what in _OTHER_FORMATS.items():
        if data.startswith(mark):
            raise InputError(f"this is {what}", _FORMATS, path)
    if b"{" not in data[: 1 << 16]:
        raise InputError("this is no trace", _FORMATS, path)
    return read_kineto(data, path)


def _bytes_of(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            source = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            # In pieces, since a single read would first reserve the whole limit.
            pieces = [*islice(iter(partial(source.read, 1 << 20), b""), MAX_TRACE_MIB + 1)]
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError("this gzip file is cut short or damaged", "Copy it again", path) from None
    except (OSError, ValueError) as error:
        cause = f"cannot read it: {getattr(error, 'strerror', error)}"
        raise InputError(cause, "Check the path", path) from None
    if len(pieces) > MAX_TRACE_MIB:
        cause = f"this trace is over the limit of {MAX_TRACE_MIB:,} MiB, unpacked"
        raise InputError(cause, "Trace fewer steps, or without stacks", path)
    return b"".join(pieces)


def _read_groups(path: StrPath) -> dict[str, tuple[int, ...]]:
    try:
        return msgspec.json.decode(read_text(path, 64), type=dict[str, tuple[int, ...]])
    except msgspec.DecodeError as error:
        fix = 'Write it like {"1": [0, 1], "2": [2, 3]}'
        raise InputError(f"these are no groups of ranks ({error})", fix, path) from None


def _numbered(ranks: list[RankTrace]) -> Iterator[str]:
    unnumbered = [each for each in ranks if each.rank is None]
    if unnumbered and len(unnumbered) < len(ranks):
        cause = "this file states no rank, but others do, so they are of different jobs"
        raise InputError(cause, "Give the files of one run", unnumbered[0].path)
    for rank, each in enumerate(unnumbered):
        each.rank = rank
    if unnumbered[1:]:
        yield "The files state no ranks, so they are numbered in the order given."


def _check_one_job(ranks: list[RankTrace]) -> None:
    """The odd one out is named."""

    def facts(each: RankTrace) -> dict[str, object]:
        gpu = gpu_type_of_device(each.device or "")
        return {
            "format": "Chakra" if each.origin_ns is None else "PyTorch's JSON",
            "world size": each.world_size,
            "GPU": gpu.name if gpu else each.device,
        }

    fix = "Give the files of one run"
    for each in ranks:
        world = each.world_size if each.world_size is not None else MAX_GPUS
        if not 0 <= (each.rank or 0) < world <= MAX_GPUS:
            raise InputError(f"its rank is {each.rank} of {world}", "Export it again", each.path)
    for name in ("format", "world size", "GPU"):
        values = [facts(each)[name] for each in ranks]
        usual = ranks[values.index(mode(values))]
        for each, value in zip(ranks, values, strict=True):
            if value != facts(usual)[name] and None not in (value, facts(usual)[name]):
                other = quoted(facts(usual)[name])
                cause = f"its {name} is {quoted(value)}, but that of {usual.path} is {other}"
                raise InputError(f"{cause}, so they are of different jobs", fix, each.path)
    for one, two in pairwise(ranks):
        if one.rank == two.rank:
            raise InputError(
                f"this is rank {one.rank}, and so is {one.path}",
                f"{fix} and one profiling cycle",
                two.path,
            )
    middle = sorted(ranks, key=lambda each: each.origin_ns or 0)[len(ranks) // 2]
    for each in ranks:
        if (apart_s := abs((each.origin_ns or 0) - (middle.origin_ns or 0)) / 1e9) > _MOST_APART_S:
            cause = f"it begins {apart_s:,.0f} s from {middle.path}, so they are of different runs"
            raise InputError(cause, fix, each.path)
