"""Host files as mpirun, DeepSpeed and Slurm have them: which servers a job gets, in order."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, read_text

MAX_HOST_FILE_MIB = 32
MAX_HOSTS = 1 << 20

_HEADINGS = frozenset(("host", "hosts", "hostname", "node", "nodes", "nodelist", "server", "name"))
_WORD = re.compile(r"(?:\[[^\[\]]*+\]|[^\s,;])++")
_SETTING = re.compile(r"(slots|max[_-]slots|port|cpu|count)=(.*)", re.I)
_HOST = re.compile(r"([\w.@-]*+)(?:\[([0-9, -]++)\](\.[\w.-]++)?)?(?::(.*))?", re.A)
_ADDRESS = re.compile(r"(?:[0-9]{1,3}\.){3}([0-9]{1,3})")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_FIX = "Write a server a line: its number or a name that ends in it, like node17 slots=8"


class Host(NamedTuple):
    server: int
    slots: int | None
    """None is all its GPUs."""
    line: int


@dataclass(frozen=True)
class Hosts:
    path: str
    hosts: tuple[Host, ...]


def read_hosts(path: StrPath) -> Hosts:
    """A host that is listed again gains slots, as in the node file of PBS."""
    found: dict[int, tuple[str, Host]] = {}
    listed = 0
    for line, text in enumerate(read_text(path, MAX_HOST_FILE_MIB).split("\n"), 1):
        with located(path, line):
            for name, slots in _entries(text, is_first=not found):
                if (listed := listed + 1) > MAX_HOSTS:
                    raise InputError(f"it lists over {MAX_HOSTS:,} hosts, the limit", "Shorten it")
                host = Host(_number_of(name), slots, line)
                if host.server in found:
                    host = _joined(*found[host.server], name, slots)
                found[host.server] = name, host
    if not found:
        raise InputError("it lists no host", _FIX, path)
    return Hosts(str(path), tuple(host for _, host in found.values()))


def _joined(earlier_name: str, earlier: Host, name: str, slots: int | None) -> Host:
    if name.lower() != earlier_name.lower():
        raise InputError(
            f"{quoted(name)} and {quoted(earlier_name)} on line {earlier.line} are both server "
            f"{earlier.server}",
            "Give each server its own number",
        )
    return earlier._replace(slots=(earlier.slots or 1) + (slots or 1))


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
        own = slots if host[4] is None else _slots(host[4])
        yield from ((name, own) for name in _names(host[1], host[2], host[3] or ""))


def _names(stem: str, ranges: str | None, domain: str) -> Iterator[str]:
    """Slurm's `node[01-04,07]`, spelt out."""
    if ranges is None:
        yield stem
        return
    for each in ranges.replace(" ", "").split(","):
        ends = _RANGE.fullmatch(each)
        if not ends or int(ends[1]) > int(ends[2] or ends[1]):
            raise InputError(f"cannot read the range {quoted(each)}", "Write it like node[01-04]")
        for number in range(int(ends[1]), int(ends[2] or ends[1]) + 1):
            yield f"{stem}{number:0{len(ends[1])}}{domain}"


def _number_of(name: str) -> int:
    host = name.rpartition("@")[2]
    if _RANGE.fullmatch(host) and "-" in host:
        raise InputError(f"{quoted(name)} may be a name or a range", f"Write a range as [{host}]")
    label = address[1] if (address := _ADDRESS.fullmatch(host)) else host.partition(".")[0]
    digits = label[len(label.rstrip("0123456789")) :]
    if not 0 < len(digits) <= 9:
        raise InputError(f"{quoted(name)} does not end in a server's number", _FIX)
    return int(digits)


def _slots(text: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]{0,5}", text[:20]):
        raise InputError(f"slots is {quoted(text)}", "Give how many of its GPUs the job takes")
    return int(text)
