"""`simflow.run_flows`."""

import os
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from simflow.analysis.congestion import packet_fields
from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, congestion_of, ignore_progress
from simflow.engine.simulate import simulate
from simflow.errors import InputError
from simflow.files import StrPath
from simflow.results.flow_table import FlowTable
from simflow.topology.blame import Blame
from simflow.topology.fabric import Fabric
from simflow.topology.faults import DamagedFabric
from simflow.units import counted
from simflow.workload.flow_file import read_flows
from simflow.workload.flows import checked_flows, flows_graph
from simflow_native.jit import Ints

if TYPE_CHECKING:
    import pandas as pd

    from simflow.results.flows import FlowsResult


def run_flows(
    flows: "pd.DataFrame | StrPath",
    fabric: Fabric,
    settings: Settings | None = None,
    *,
    on_progress: OnProgress = ignore_progress,
) -> "FlowsResult":
    """Simulate bare transfers, with no library overhead: with max-min fair shares, or as packets.

    Parameters
    ----------
    flows : A frame or a CSV file with `src`, `dst`, `bytes` and optionally `start_us`.
    fabric, settings, on_progress : As for `bench`. Only routing, faults of links and the
        packet engine's settings matter.

    Returns
    -------
    The frame `flows`, in input order, with `finish_us` and `bottleneck` added. A flow ends its
    path's latency after its last byte is sent, or under the packet engine when that byte has been
    acknowledged.

    Raises
    ------
    InputError
        If a row is bad, or two GPUs have no route.

    Examples
    --------
    Two flows of 50 MB share the 50 GB/s of one NIC:

    >>> import pandas as pd, simflow
    >>> flows = pd.DataFrame({"src": [8, 16], "dst": [0, 0], "bytes": [50e6, 50e6]})
    >>> round(simflow.run_flows(flows, simflow.build_fabric(24)).total_us, -2)
    2000.0
    """
    from simflow.results.flows import with_frame

    return with_frame(flow_table(flows, fabric, settings or Settings(), on_progress))


def flow_table(
    flows: "pd.DataFrame | StrPath", fabric: Fabric, settings: Settings, on_progress: OnProgress
) -> FlowTable:
    """`run_flows` without pandas, which takes longer to import than 100,000 flows to simulate."""
    cluster = Cluster(fabric, settings, on_progress)
    warnings = [*cluster.fabric.warnings, *congestion_of(settings)[1]]
    if isinstance(flows, str | os.PathLike):
        given = checked_flows(read_flows(flows), fabric.gpus, str(flows))
    else:
        given = checked_flows(flows, fabric.gpus)
    for gpu in cluster.fabric.failed_gpus if isinstance(cluster.fabric, DamagedFabric) else ():
        if gpu in given.source or gpu in given.destination:
            raise InputError(f"a flow uses GPU {gpu}, which --fail-gpu has failed", "Remove one")
    simulation, to_itself = simulate(flows_graph(given), cluster), given.source == given.destination
    assert simulation.tightest_link is not None
    if to_itself.any():
        warnings.append(
            f"No time is taken by {counted(int(to_itself.sum()), 'flow')} from a GPU to itself."
        )
    if settings.profile != Settings().profile and not (cluster.congestion and cluster.simai):
        warnings.append("Bare flows run at wire speed, so the profile has no effect.")
    if settings.slow_gpu:
        warnings.append("Bare flows use no kernels, so --slow-gpu has no effect.")
    if settings.job_gpus or settings.placement != Settings().placement:
        warnings.append("Flows name their GPUs, so --placement and --job-gpus have no effect.")
    whole_bytes = not (given.size_bytes % 1).any()
    columns = {
        "src": given.source,
        "dst": given.destination,
        "bytes": given.size_bytes.astype(np.int64) if whole_bytes else given.size_bytes,
        "start_us": given.start_us,
        "finish_us": simulation.timeline.end_us,
        "bottleneck": _link_names(cluster.blame, simulation.tightest_link),
    }
    if run := simulation.packets:
        columns["fair_share_finish_us"] = run.fair_share.end_us
        warnings += run.notes
    total_us, packets = simulation.timeline.total_us, packet_fields([simulation])
    return FlowTable(flows=columns, total_us=total_us, warnings=warnings, **packets)


def _link_names(blame: Blame, links: Ints) -> NDArray[np.object_]:
    distinct, index = np.unique(links, return_inverse=True)
    names = [
        blame.link(link) if link >= 0 else "none: nothing to send" for link in distinct.tolist()
    ]
    return np.array(names, object)[index]
