"""Slurm's host lists, such as `rack[1-2]-node[01-04,07]`."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, product

from simflow.errors import InputError, quoted

MAX_HOSTS = 1 << 20

_ITEM = re.compile(r"(?:\[[^\[\]]*+\]|[^\s,])++")
_BRACKETS = re.compile(r"\[([^\[\]]*+)\]")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,9})", re.S)
_FIX = "Write it like node[01-04,07]"


def expanded(host_list: str) -> list[str]:
    """In order, with any repeats."""
    names = (name for item in _ITEM.findall(host_list) for name in _names(item))
    if len(found := list(islice(names, MAX_HOSTS + 1))) > MAX_HOSTS:
        raise _too_many()
    return found


def _too_many() -> InputError:
    return InputError(f"it lists over {MAX_HOSTS:,} hosts, the limit", "Shorten it")


def _names(item: str) -> Iterator[str]:
    parts = _BRACKETS.split(item)
    if any("[" in text or "]" in text for text in parts[::2]):
        raise InputError(f"the brackets of {quoted(item)} do not match", _FIX)
    choices, count = [], 1
    for index, part in enumerate(parts):
        choices.append(list(islice(_numbers(part), MAX_HOSTS + 1)) if index % 2 else [part])
        if (count := count * len(choices[-1])) > MAX_HOSTS:
            raise _too_many()
    return map("".join, product(*choices))


def _numbers(ranges: str) -> Iterator[str]:
    for each in ranges.replace(" ", "").split(","):
        ends = _RANGE.fullmatch(each)
        if not ends or int(ends[1]) > int(ends[2] or ends[1]):
            raise InputError(f"cannot read the range {quoted(each)}", _FIX)
        for number in range(int(ends[1]), int(ends[2] or ends[1]) + 1):
            yield f"{number:0{len(ends[1])}}"


def compressed(names: Iterable[str]) -> list[str]:
    """The items of a list that expands to these names, in this order."""
    items = []
    split = ((name, _LAST_NUMBER.fullmatch(name)) for name in names)
    for stem, alike in groupby(split, lambda each: each[1] and each[1][1]):
        members = list(alike)
        if stem is None or len(members) == 1:
            items += [name for name, _ in members]
            continue
        spans: list[list[str]] = []
        for number in (name.removeprefix(stem) for name, _ in members):
            if spans and number == f"{int(spans[-1][1]) + 1:0{len(spans[-1][0])}}":
                spans[-1][1] = number
            else:
                spans.append([number, number])
        items.append(f"{stem}[{','.join('-'.join(dict.fromkeys(span)) for span in spans)}]")
    return items


def natural_order(name: str) -> list[tuple[int, str]]:
    """A key that puts `node9` before `node10`."""
    parts = re.split("([0-9]{1,18})", name)
    return [(int(part), "") if index % 2 else (0, part) for index, part in enumerate(parts)]


def short_name(host: str) -> str:
    """What two spellings of one host share. An address stays whole."""
    return host.lower() if host[:1].isdigit() else host.lower().partition(".")[0]
