"""Host files as mpirun, DeepSpeed and Slurm have them: which servers a job gets, in order."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.topology.host_list import MAX_HOSTS, expanded

MAX_HOST_FILE_MIB = 32

_HEADINGS = frozenset(("host", "hosts", "hostname", "node", "nodes", "nodelist", "server", "name"))
_WORD = re.compile(r"(?:\[[^\[\]]*+\]|[^\s,;])++")
_SETTING = re.compile(r"(slots|max[_-]slots|port|cpu|count)=(.*)", re.I)
_HOST = re.compile(r"((?:[\w.@-]|\[[0-9, -]++\])++)(?::(.*))?", re.A)
_ADDRESS = re.compile(r"(?:[0-9]{1,3}\.){3}([0-9]{1,3})")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_FIX = "Write a server a line: its name or its number, like node17 slots=8"


class Host(NamedTuple):
    name: str
    slots: int | None
    """None is all its GPUs."""
    line: int | None


@dataclass(frozen=True)
class Hosts:
    path: str
    """Or the host list itself."""
    hosts: tuple[Host, ...]


def is_host_list(given: object) -> bool:
    """Whether it is text that names several hosts, and no file."""
    return isinstance(given, str) and bool(re.search(r"[\[,]", given)) and not os.path.exists(given)  # noqa: PTH110


def read_hosts(path: StrPath) -> Hosts:
    """Of a file or a host list. One that is listed again gains slots, as in PBS's node file."""
    found: dict[str, Host] = {}
    listed, is_list = 0, is_host_list(path)
    text = str(path) if is_list else read_text(path, MAX_HOST_FILE_MIB)
    for line, words in enumerate(text.split("\n"), 1):
        with located(None if is_list else path, None if is_list else line):
            for name, slots in _entries(words, is_first=not found):
                if (listed := listed + 1) > MAX_HOSTS:
                    raise InputError(f"it lists over {MAX_HOSTS:,} hosts, the limit", "Shorten it")
                host = Host(name.rpartition("@")[2], slots, None if is_list else line)
                if earlier := found.get(host.name.lower()):
                    host = earlier._replace(slots=(earlier.slots or 1) + (slots or 1))
                found[host.name.lower()] = host
    if not found:
        raise InputError("it lists no host", _FIX, path)
    return Hosts(str(path), tuple(found.values()))


def host_names(given: str | Sequence[str]) -> list[str]:
    """From a host file, a host list or a list of names, each once."""
    if not isinstance(given, str):
        return list(dict.fromkeys(given))
    if os.path.exists(given):  # noqa: PTH110  (Path.exists raises on a long list)
        return [host.name for host in read_hosts(given).hosts]
    if "/" in given or not (names := expanded(given)):
        raise InputError(f"{quoted(given)} is neither a host list nor a file", _FIX)
    return list(dict.fromkeys(names))


def _entries(text: str, is_first: bool) -> Iterator[tuple[str, int | None]]:
    text = " ".join(re.sub("[\"'\u2018\u2019\u201c\u201d]", "", text.partition("#")[0]).split())
    words = _WORD.findall(re.sub(" ?= ?", "=", text).removeprefix("- "))
    if not words or text.startswith("```") or (is_first and words[0].lower() in _HEADINGS):
        return
    hosts = [*takewhile(lambda word: "=" not in word, words)]
    slots = None
    for word in words[len(hosts) :]:
        if not hosts or not (setting := _SETTING.fullmatch(word)):
            raise InputError(f"cannot read {quoted(word)}", _FIX)
        if setting[1].lower() in ("slots", "cpu", "count"):
            slots = _slots(setting[2])
    if len(hosts) == 2 and hosts[1].isdigit() and not hosts[0].isdigit():
        slots = _slots(hosts.pop())
    for word in hosts:
        if not (host := _HOST.fullmatch(word)):
            raise InputError(f"cannot read {quoted(word)}", _FIX)
        own = slots if host[2] is None else _slots(host[2])
        if _RANGE.fullmatch(host[1]) and "-" in host[1]:
            cause = f"{quoted(word)} may be a name or a range"
            raise InputError(cause, f"Write a range as [{host[1]}]")
        yield from ((name, own) for name in expanded(host[1]))


def number_of(host: str) -> int | None:
    """That a name or an address ends in."""
    label = address[1] if (address := _ADDRESS.fullmatch(host)) else host.partition(".")[0]
    digits = label[len(label.rstrip("0123456789")) :]
    return int(digits) if 0 < len(digits) <= 9 else None


def _slots(text: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]{0,5}", text[:20]):
        raise InputError(f"slots is {quoted(text)}", "Give how many of its GPUs the job takes")
    return int(text)
