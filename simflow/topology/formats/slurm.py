"""Reads Slurm's `topology.conf`, which says who shares a switch or a block, and no more."""

import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from simflow.errors import InputError, located, quoted
from simflow.topology.cabling.parts import CabledNic, Cabling, Trunk
from simflow.topology.host_list import MAX_HOSTS, expanded

_ENTRY = re.compile(r"^[ \t]*+(SwitchName|BlockName)[ \t]*+=", re.I | re.M)
_SETTING = re.compile(r'(\w{1,40})\s*+=\s*+("[^"]*+"|\S*+)')
_TOP = "top"


class Tree(NamedTuple):
    leaves: dict[str, list[str]]
    """Of each host, in the file's order."""
    children: dict[str, list[str]]
    """Of each switch."""
    has_blocks: bool
    warnings: list[str]


def is_topology_conf(text: str) -> bool:
    return _ENTRY.search(text, 0, 200_000) is not None


def read_tree(text: str) -> Tree:
    leaves, children, lines = (
        defaultdict[str, list[str]](list),
        dict[str, list[str]](),
        dict[str, int](),
    )
    kinds, unused, listed = set(), set[str](), 0
    for number, line in enumerate(text.split("\n"), 1):
        line = line.partition("#")[0]
        if line.lower().split()[:1] == ["include"]:
            raise InputError("included files are not read", "Paste that file in", line=number)
        if not (entry := _ENTRY.match(line)):
            continue
        values = {key.lower(): value.strip('"') for key, value in _SETTING.findall(line)}
        kinds.add(entry[1].lower())
        if not (name := values.pop(entry[1].lower())) or lines.setdefault(name, number) != number:
            cause = f"{quoted(name)} is on line {lines[name]} too" if name else "the name is empty"
            raise InputError(cause, "Give each its own name", line=number)
        if "blockname" not in kinds and not values.keys() & {"nodes", "switches"}:
            raise InputError(
                "this switch has nothing below it", "Give it Nodes= or Switches=", line=number
            )
        with located(None, number):
            hosts, children[name] = (expanded(values.pop(key, "")) for key in ("nodes", "switches"))
            if (listed := listed + len(hosts) + len(children[name])) > MAX_HOSTS:
                raise InputError(f"it lists over {MAX_HOSTS:,} names, the limit", "Shorten it")
            for host in dict.fromkeys(hosts):
                if "blockname" in kinds and leaves[host]:
                    raise InputError(f"{quoted(host)} is in {leaves[host][0]} too", "List it once")
                leaves[host].append(name)
        unused |= values.keys()
    for name, below in children.items():
        if unknown := [each for each in below if each not in children]:
            fix = "Add its line; the file may be cut off"
            raise InputError(f"there is no switch {quoted(unknown[0])}", fix, line=lines[name])
    if len(kinds) > 1 or not leaves:
        cause = "it mixes switches and blocks" if leaves else "it lists no host"
        raise InputError(cause, "Give a tree or blocks, with Nodes=")
    if "blockname" in kinds:
        children[_TOP + "_" * (_TOP in children)] = list(children) if len(children) > 1 else []
    try:
        order = list(TopologicalSorter(children).static_order())
    except CycleError as error:
        name = error.args[1][0]
        raise InputError(
            f"{quoted(name)} is below itself", "Make it a tree", line=lines[name]
        ) from None
    warnings = [f"The file's {', '.join(sorted(unused))} is not used."] * bool(unused)
    return Tree(leaves, {name: children[name] for name in order}, "blockname" in kinds, warnings)


def network_of_tree(tree: Tree, nics: int, nic_gbps: float, oversubscription: float) -> Cabling:
    """One wide cable joins a switch to each parent. A host's NICs are dealt over its leaves."""
    hosts = {
        host: [CabledNic("", own[index * len(own) // nics], "", nic_gbps) for index in range(nics)]
        for host, own in tree.leaves.items()
    }
    adapters_at, parents = defaultdict[str, int](int), defaultdict(list)
    for nic in (nic for own in hosts.values() for nic in own):
        adapters_at[nic.switch] += 1
    for name, below in tree.children.items():
        for child in dict.fromkeys(below):
            parents[child].append(name)
    gbps = {name: adapters_at.get(name, 0) * nic_gbps / oversubscription for name in tree.children}
    trunks = []
    for name in tree.children:  # Each comes after those below it.
        for parent in parents[name] if gbps[name] else ():
            trunks.append(Trunk((name, parent), ("", ""), gbps[name] / len(parents[name])))
            gbps[parent] += trunks[-1].gbps
    switches = [name for name in tree.children if gbps[name]]
    return Cabling(hosts, switches, trunks, adapters_at, tree.warnings)
