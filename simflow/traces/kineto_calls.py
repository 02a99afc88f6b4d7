"""What PyTorch's profiler says of each collective, in the files of any era."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from simflow.names import Collective, folded
from simflow.traces.rank import BARRIER_BYTES, Call, collective_named

Args = Mapping[str, Any]

_PEERS = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")
# The first that is part of a type's name. Both `BFloat16` and `c10::Half` occur.
_ELEMENT_BYTES = {
    **dict.fromkeys(("complexdouble", "complex<double"), 16),
    **dict.fromkeys(("float8", "char", "byte", "bool", "int8"), 1),
    **dict.fromkeys(("half", "float16", "short", "int16"), 2),
    **dict.fromkeys(("complex", "double", "long", "int64", "float64"), 8),
    **dict.fromkeys(("float", "int"), 4),
}


class GroupConfig(msgspec.Struct):
    pg_name: str | int = ""
    pg_desc: str = ""
    ranks: list[int] | str = []


class CallReader:
    def __init__(self, rank: int | None, world: int | None, groups: Sequence[GroupConfig]) -> None:
        self._rank, self._world = rank, world
        self._groups = {str(each.pg_name): each for each in groups}

    def call(self, args: Args, annotation: str, kernel: str, stream: str) -> Call:
        """`args` are those of the annotation, its record and its kernel. `stream` stands for the
        group where none is named, since each has its own."""
        by_kernel = "" if "SendRecv" in kernel else kernel.partition("(")[0]
        name = str(args.get("Collective name") or annotation.removeprefix("nccl:") or by_kernel)
        collective, group = collective_named(name), str(args.get("Process Group Name") or "")
        members, size = self._members(group, args), _whole(args.get("Group size"))
        element = _element_bytes(args.get("dtype"))
        counts = [_whole(args.get(f"{way} msg nelems")) for way in ("In", "Out")]
        is_shard = not (element and any(counts))
        size_bytes = _input_bytes(args) if is_shard else element * max(each or 0 for each in counts)
        if "barrier" in name:
            size_bytes = BARRIER_BYTES
        splits = _numbers(args.get("In split size")) if collective is Collective.ALLTOALL else []
        if splits and sum(splits) and counts[0]:  # They count rows of the first dimension.
            splits = [each * counts[0] * element // sum(splits) for each in splits]
        if collective is Collective.SENDRECV:
            members, size = self._pair(name, annotation, args, members), 2
        known = self._groups.get(group)
        return Call(
            collective,
            name.split(" ")[0] or "unknown",
            group or stream,
            size_bytes,
            members,
            len(members) if members else size,
            is_shard=is_shard and collective is Collective.ALLGATHER,
            split_bytes=tuple(splits) if len({*splits}) > 1 and element else (),
            description=str(
                args.get("Process Group Description") or (known.pg_desc if known else "")
            ),
        )

    def _members(self, group: str, args: Args) -> tuple[int, ...] | None:
        size = _whole(args.get("Group size"))
        if (known := self._groups.get(group)) and (ranks := _numbers(known.ranks)):
            return tuple(ranks)
        if len(ranks := _numbers(args.get("Process Group Ranks"))) == size:  # Long lists are cut.
            return tuple(ranks)
        if self._world and (size == self._world or (known and not size)):
            return tuple(range(self._world))
        first, stride = (_whole(args.get(f"Global rank {key}")) for key in ("start", "stride"))
        if size and size <= (self._world or 0) and stride and first is not None:
            return tuple(range(first, first + size * stride, stride))
        return None

    def _pair(
        self, name: str, annotation: str, args: Args, members: tuple[int, ...] | None
    ) -> tuple[int, ...] | None:
        """Peers are numbered within the group. In a name, 0 and 1 may be just the pair's own."""
        if members is None or self._rank not in members:
            return None
        is_send, own = "send" in name, members.index(self._rank)
        peer = _whole(args.get("Dst Rank" if is_send else "Src Rank"))
        if len(members) == 2:
            peer = 1 - own
        elif peer is None and (named := _PEERS.search(annotation)):
            numbers = int(named[2]), int(named[3])
            peer = numbers[1] if numbers[0] == own and max(numbers) > 1 else None
        if peer is None or peer >= len(members) or peer == own:
            return None
        return (self._rank, members[peer]) if is_send else (members[peer], self._rank)


def call_number(args: Args) -> int:
    return number if (number := _whole(args.get("Seq"))) is not None else -1


def _whole(value: Any) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 1 << 50 else None


def _numbers(listed: Any) -> list[int]:
    """From a list or its text. Empty if that was cut short."""
    return [] if "..." in str(listed) else [*map(int, re.findall(r"\d{1,15}", str(listed or "")))]


def _element_bytes(name: Any) -> int:
    return next((size for word, size in _ELEMENT_BYTES.items() if word in folded(str(name))), 0)


def _input_bytes(args: Args) -> int | None:
    """From the shapes that `record_shapes` gives an annotation."""
    dims, types = args.get("Input Dims"), args.get("Input type")
    if not (isinstance(dims, list) and isinstance(types, list) and dims):
        return None
    total = 0
    for shape, name in zip(dims, types, strict=False):
        if not (element := _element_bytes(name)) or not isinstance(shape, list):
            return None
        if any(_whole(each) is None for each in shape):
            return None
        total += element * math.prod(shape)
    return _whole(total)
