"""Reads a fabric from a file in whichever format it has."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Unpack, cast

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.names import Intra, flag
from simflow.topology.cabling.assembly import assembled, in_gpu_order
from simflow.topology.cabling.parts import Cabling, commonest, network_of, usual_count
from simflow.topology.fabric import Fabric, Names
from simflow.topology.formats.host_file import host_names
from simflow.topology.formats.infiniband import reader_of
from simflow.topology.formats.server_topo import ServerTopo, read_server_topo
from simflow.topology.formats.simai import MAX_TOPOLOGY_MIB, simai_fabric
from simflow.topology.formats.slurm import is_topology_conf, network_of_tree, read_tree
from simflow.topology.generate import fabric_of
from simflow.topology.naming import listed
from simflow.topology.options import Design, FabricOptions, design_of
from simflow.units import counted, format_speed

_OF_SERVERS = {"gpu_type", "gpus_per_server", "nics_per_server", "nic", "nic_kind"}
_OF_SERVERS |= {"nvlink", "intra", "pcie", "bridge", "nvlink_domain"}


def read_topology(
    path: StrPath,
    *,
    hosts: str | Sequence[str] | None = None,
    server_topo: StrPath | None = None,
    **options: Unpack[FabricOptions],
) -> Fabric:
    """Read a SimAI topology, the output of `ibnetdiscover` or `iblinkinfo`, or Slurm's
    `topology.conf`.

    Parameters
    ----------
    path : The file. A SimAI topology may have a sidecar, for what that format cannot hold.
    hosts : A Slurm host list, a host file or a list of names. It names a SimAI topology's servers
        in order, and picks the GPU servers from the other formats.
    server_topo : The output of `nvidia-smi topo -m`, or NCCL's XML. It pairs GPUs with NICs.
    **options : Those of `build_fabric` that describe a server, where the file does not.

    Returns
    -------
    A fabric whose GPUs may be unable to reach each other; `summarize` checks that.

    Raises
    ------
    InputError
        If a file is missing, damaged or too large, or an option contradicts it.

    Examples
    --------
    >>> import simflow
    >>> simflow.write_topology(simflow.build_fabric(16), "two_servers")
    >>> simflow.read_topology("two_servers", hosts="node[01-02]").servers
    2
    """
    given = {name: value for name, value in options.items() if value is not None}
    names, text = host_names(hosts) if hosts else None, read_text(path, MAX_TOPOLOGY_MIB)
    topo = read_server_topo(server_topo) if server_topo else None
    given = (
        {"gpus_per_server": topo.gpus, "nics_per_server": len(topo.nics)} if topo else {}
    ) | given
    if is_topology_conf(text):
        _refuse(given.keys() - _OF_SERVERS - {"oversubscription"}, "describes the switches")
        with located(path):
            fabric = _from_slurm(text, names, topo, given)
    elif read := reader_of(text):
        _refuse(given.keys() - _OF_SERVERS, "describes the network")
        with located(path):
            nics = _design(1, given).nics_per_server if "nics_per_server" in given else None
            fabric = _from_dump(network_of(read(text), names, nics), topo, given)
    else:
        _refuse({"server_topo"} if topo else set(given), "describes the whole fabric")
        fabric = simai_fabric(text, path)
        return replace(with_hosts(fabric, names) if names else fabric, path=str(path))
    assert fabric.names
    read_with = given | {"hosts": names, "server_topo": server_topo}
    return replace(fabric, path=str(path), names=replace(fabric.names, read_with=read_with))


def fabric_of_hosts(hosts: str | Sequence[str], gpus: int | None, options: FabricOptions) -> Fabric:
    """A generated fabric whose servers have these names."""
    names = host_names(hosts)
    design = design_of(gpus, options) if gpus else _design(len(names), dict(options))
    return with_hosts(fabric_of(design), names)


def with_hosts(fabric: Fabric, hosts: Sequence[str]) -> Fabric:
    if len(hosts) != fabric.servers:
        cause = (
            f"--hosts has {counted(len(hosts), 'name')}, but there are {fabric.servers:,} servers"
        )
        raise InputError(cause, "Name each server once, in order", fabric.path)
    return replace(fabric, names=replace(fabric.names or Names(()), hosts=tuple(hosts)))


def _refuse(options: set[str], what: str) -> None:
    if options:
        flags = ", ".join(map(flag, sorted(options)))
        raise InputError(f"--topo {what}, so {flags} cannot apply", "Drop one")


def _design(servers: int, given: dict[str, Any]) -> Design:
    size = design_of(1 << 10, cast(FabricOptions, given), fill_servers=True).gpus_per_server
    return design_of(servers * size, cast(FabricOptions, given))


def _from_dump(network: Cabling, topo: ServerTopo | None, given: dict[str, Any]) -> Fabric:
    network.hosts = in_gpu_order(network.hosts, topo)
    counts = [len(own) for own in network.hosts.values()]
    gbps = commonest(nic.gbps for own in network.hosts.values() for nic in own)
    if "nic" in given and _design(1, given).nic_gbps != gbps:
        network.warnings.append(
            f"Most NICs run at {format_speed(gbps)}, which is simulated, and not at the "
            f"{quoted(given['nic'])} of --nic."
        )
    design = _design(
        len(counts),
        {"nics_per_server": usual_count(counts), "nic_kind": "ib"} | given | {"nic": gbps},
    )
    if more := [host for host, own in network.hosts.items() if len(own) > design.nics_per_server]:
        network.warnings.append(
            f"There are more than the usual {counted(design.nics_per_server, 'NIC')} on "
            f"{listed(more)}, and all are used. --server-topo picks the GPUs' NICs."
        )
    assumed = list(_assumed_servers(design, given))
    if topo is None and design.nics_per_server > 1:
        assumed.append("NICs that serve the GPUs in the order of their names (--server-topo)")
    domains = None
    if _spans_servers(design) and "nvlink_domain" not in given:
        assumed.append("an NVLink domain for the servers under one leaf (--nvlink-domain)")
        leaves = [own[0].switch if own else host for host, own in network.hosts.items()]
        domains = _numbered(leaves, design.nvlink_domain // design.gpus_per_server)
    return _with_assumptions(network, design, domains, assumed)


def _from_slurm(
    text: str, names: Sequence[str] | None, topo: ServerTopo | None, given: dict[str, Any]
) -> Fabric:
    tree = read_tree(text)
    if absent := [name for name in names or () if name not in tree.leaves]:
        raise InputError(f"it does not list {listed(absent)}", "Correct --hosts")
    tree = tree._replace(leaves={name: tree.leaves[name] for name in names or tree.leaves})
    design = _design(len(tree.leaves), given)
    network = network_of_tree(
        tree, design.nics_per_server, design.nic_gbps, design.oversubscription or 1
    )
    for own in network.hosts.values() if topo and len(topo.nics) == design.nics_per_server else ():
        own[:] = (nic._replace(label=label) for nic, label in zip(own, topo.nics, strict=True))  # type: ignore[union-attr]
    values = {
        "nics_per_server": f"{counted(design.nics_per_server, 'NIC')} a server",
        "nic": f"{format_speed(design.nic_gbps)} a NIC",
        "nic_kind": f"{design.nic_kind} NICs",
        "oversubscription": "no oversubscription",
    }
    assumed = [*_assumed_servers(design, given)]
    assumed += [f"{value} ({flag(name)})" for name, value in values.items() if name not in given]
    assumed.append("no rails, and one wide cable above each switch, so no hash collisions")
    domains = None
    if _spans_servers(design) and "nvlink_domain" not in given:
        assumed.append(
            f"an NVLink domain for each {'block' if tree.has_blocks else 'leaf'} (--nvlink-domain)"
        )
        leaves = [own[0] for own in tree.leaves.values()]
        domains = _numbered(leaves, design.nvlink_domain // design.gpus_per_server)
    elif tree.has_blocks and not _spans_servers(design):
        assumed.append("that a block shares a leaf, and no NVLink (--gpu-type GB200)")
    return _with_assumptions(network, design, domains, assumed)


def _spans_servers(design: Design) -> bool:
    return design.nvlink_domain > design.gpus_per_server and design.intra is Intra.SWITCH


def _numbered(leaves: Sequence[str], most: int) -> list[int]:
    """A domain for the servers of each leaf, or several if they are too many for one."""
    seen, domains, numbers = Counter[str](), dict[tuple[str, int], int](), []
    for leaf in leaves:
        numbers.append(domains.setdefault((leaf, seen[leaf] // most), len(domains)))
        seen[leaf] += 1
    return numbers


def _assumed_servers(design: Design, given: dict[str, Any]) -> Iterator[str]:
    if "gpu_type" not in given:
        yield f"{design.gpu_type.name} GPUs (--gpu-type)"
    if "gpus_per_server" not in given:
        yield f"{counted(design.gpus_per_server, 'GPU')} a server (--gpus-per-server)"


def _with_assumptions(
    network: Cabling, design: Design, domains: list[int] | None, assumed: list[str]
) -> Fabric:
    if assumed:
        network.warnings.append(f"The file does not say, so this assumes: {'; '.join(assumed)}.")
    return assembled(network, design, domains)
