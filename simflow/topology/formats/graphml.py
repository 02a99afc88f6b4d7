"""A fabric as a networkx graph."""

from typing import TYPE_CHECKING, TextIO

import numpy as np

from simflow.topology.connectivity import switch_tiers
from simflow.topology.fabric import Fabric, NodeKind
from simflow.topology.links import Tier, links_of
from simflow.topology.naming import Namer

if TYPE_CHECKING:
    import networkx as nx


def to_networkx(fabric: Fabric) -> "nx.MultiGraph[int]":
    """Convert a fabric to a graph with the nodes and links of its SimAI file.

    Parameters
    ----------
    fabric : Fabric
        From `build_fabric` or `read_topology`.

    Returns
    -------
    networkx.MultiGraph
        Nodes have `kind` (gpu, nvswitch or switch) and `tier`, and GPUs have `server`. Edges have
        `gbps` and `latency_us`. An edge from a GPU to a switch also has `nic`, a number that GPUs
        which share a NIC have in common; `gbps` is then the GPU's share. Where the fabric has
        names, nodes and edges have `name`, and GPUs have `host`.

    Examples
    --------
    >>> import simflow
    >>> graph = simflow.to_networkx(simflow.build_fabric(16))
    >>> graph.nodes[9]
    {'kind': 'gpu', 'tier': 0, 'server': 1}
    """
    import networkx as nx

    links, cables, name = links_of(fabric), fabric.cables, Namer(fabric)
    graph: nx.MultiGraph[int] = nx.MultiGraph(
        gpu_type=fabric.gpu_type.name,
        nic_kind=str(fabric.nic_kind),
        nvlink_domain=fabric.nvlink_domain or fabric.gpus_per_server,
    )
    for node, tier in enumerate(switch_tiers(fabric, links).tolist()):
        kind = NodeKind(fabric.node_kind[node])
        server = {"server": node // fabric.gpus_per_server} if kind is NodeKind.GPU else {}
        graph.add_node(node, kind=kind.name.lower(), tier=tier, **server)
        if fabric.names and kind is NodeKind.GPU:
            graph.nodes[node].update(name=name.port(node, ""), host=name.host(server["server"]))
        elif fabric.names and kind is NodeKind.SWITCH:
            graph.nodes[node]["name"] = name.switch(node)
    nic_cables = np.flatnonzero(np.isin(links.tier[::2], (Tier.NIC, Tier.FOLDED)))
    nic_cables = nic_cables[np.argsort(cables.ends[nic_cables].min(1), kind="stable")]
    numbers = np.unique(links.nic, return_inverse=True)[1]
    nic_of_cable = dict(zip(nic_cables.tolist(), numbers.tolist(), strict=True))
    rows = zip(cables.ends.tolist(), cables.gbps.tolist(), cables.latency_us.tolist(), strict=True)
    for cable, ((a, b), gbps, latency_us) in enumerate(rows):
        nic = {"nic": nic_of_cable[cable]} if cable in nic_of_cable else {}
        graph.add_edge(a, b, cable, gbps=gbps, latency_us=latency_us, **nic)
        if cables.ports is not None and any(cables.ports[cable]):
            graph.edges[a, b, cable]["name"] = name.cable(cable)
    return graph


def write_graphml(fabric: Fabric, file: TextIO) -> None:
    import networkx as nx

    file.writelines(f"{line}\n" for line in nx.generate_graphml(to_networkx(fabric)))
