"""What a table of measurements holds, from its column names and the words of its title."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from simflow.measure.logs.identify import name_in
from simflow.tables import letters

FIGURES = ("time", "time_inplace", "busbw", "algbw")
_SPELLINGS = {
    "size": "bytes size payload message messagesize msgsize datasize tensorsize buffersize nbytes",
    "time": "time latency duration elapsed",
    "time_inplace": "timeinplace inplacetime",
    "busbw": "busbw busbandwidth",
    "algbw": "algbw algobw algbandwidth algorithmbandwidth throughput tput",
    "bandwidth": "bandwidth bw",
    "collective": "collective",
    "gpus": "gpus ranks nranks ngpus numgpus totalgpus worldsize",
    "servers": "servers nodes nnodes numnodes hosts",
    "gpus_per_server": "gpusperserver gpuspernode",
    "nics_per_server": "nicsperserver nicspernode",
    "nic": "nic nicgbps nicspeed",
    "nic_kind": "nickind",
    "gpu": "gpu gputype gpumodel",
    "label": "site cluster system setup label config",
    "nccl_version": "ncclversion",
    "settings": "settings forcedsettings",
}
_NAMES = {word: name for name, words in _SPELLINGS.items() for word in words.split()}
_UNIT = r"[KMG]i?B(?:/s|ps|s)?|B|bytes?|[mun\u00b5\u03bc]?s(?:ecs?)?|(?:micro|milli)?seconds"
_WITH_UNIT = re.compile(rf"(.*?)(?:[\s_]*[(\[]\s*(.{{1,20}}?)\s*[)\]]|[\s_]({_UNIT}))", re.I)
_ONLY_A_UNIT = re.compile(rf"[(\[]?\s*({_UNIT})?\s*[)\]]?", re.I)
_MEAN = re.compile(r"^(?:avg|average|mean|median)|(?:avg|mean|median)$")
_LONGEST_NAME = 60
SPACE_BEFORE_UNIT = re.compile(rf"(?<=\d) (?=(?:{_UNIT})(?!\S))|(?<=\w) (?=[(\[])", re.I)

_SIZE = re.compile(r"(?<![\w.])(?<!H[12]00 )(?<!A100 )(\d{1,6}(?:\.\d{1,3})? ?[KMG]i?B)(?![\w/])")
_SERVERS = r"(\d{1,6}) (?:nodes|servers|hosts)"
_LAYOUT = re.compile(rf"\b{_SERVERS},? ?(?:[x\u00d7*]|of|with) ?(\d{{1,2}})\b", re.I)
_RANKS = re.compile(r"\b(\d{1,7}) (?:ranks|devices|GPUs)\b(?! ?(?:/|per\b|a\b|each\b))", re.I)
_WORLD_SIZE = re.compile(r"\bworld[ _]size\W{1,3}(\d{1,7})\b", re.I)
_NIC_GBPS = {"EDR": "100", "HDR": "200", "NDR": "400", "XDR": "800"}
_NICS = re.compile(r"\b(\d{1,2}) ?[x\u00d7] ?(?:([EHNX]DR)|([1248]00) ?G(?:bps|b/s)?)\b", re.I)


class Column(NamedTuple):
    name: str | None
    """None for one that is ignored."""
    unit: str = ""


def column_of(cell: str) -> Column:
    if len(cell) > _LONGEST_NAME:
        return Column(None)
    found = _WITH_UNIT.fullmatch(cell.strip("#*` "))
    name, unit = (found[1], found[2] or found[3]) if found else (cell, "")
    word = _MEAN.sub("", letters(name))
    if word in ("timeus", "timeinplaceus"):
        word, unit = word.removesuffix("us"), "us"
    return Column(_NAMES.get(word), unit)


def is_header(cells: Sequence[str]) -> bool:
    names = {column_of(cell).name for cell in cells}
    has_bandwidth = bool(names & {"busbw", "algbw", "bandwidth"})
    if "size" in names:
        return has_bandwidth or "time" in names
    return has_bandwidth and bool(names & {"gpus", "servers"})


def unit_in(cell: str) -> str | None:
    """The unit of a cell that holds nothing else; empty for a blank one."""
    found = _ONLY_A_UNIT.fullmatch(cell) if len(cell) <= _LONGEST_NAME else None
    return found and (found[1] or "")


def facts_in(title: str) -> dict[str, str]:
    """By the keys of a `# key: value` comment. What the title says in two ways is left out."""
    facts = {"collective": name_in(title, abbreviated=False)}
    if len(sizes := set(_SIZE.findall(title))) == 1:
        facts["size"] = sizes.pop()
    counts = {*_RANKS.findall(title), *_WORLD_SIZE.findall(title)}
    if layout := _LAYOUT.search(title):
        facts |= {"servers": layout[1], "gpus": str(int(layout[1]) * int(layout[2]))}
    elif servers := re.search(rf"\b{_SERVERS}", title, re.I):
        facts["servers"] = servers[1]
        # In "2 nodes, 8 GPUs" the count could be each node's.
        counts = {count for count in counts if int(count) > 8}
    if len(counts) == 1 and not layout:
        facts["gpus"] = counts.pop()
    if nics := _NICS.search(title):
        gbps = nics[3] or _NIC_GBPS[nics[2].upper()]
        facts |= {"nics_per_server": nics[1], "nic": f"{gbps}Gbps"}
    return {key: value for key, value in facts.items() if value}
