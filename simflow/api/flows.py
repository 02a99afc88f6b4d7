"""Simulates bare transfers at wire speed."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from simflow.engine.messages import independent_messages
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError
from simflow.files import StrPath
from simflow.results.flows import FlowsResult
from simflow.routing.router import Router, connect
from simflow.topology.blame import Blame
from simflow.topology.fabric import Fabric
from simflow.topology.faults import with_faults
from simflow.units import counted
from simflow.workload.flow_file import read_flows
from simflow.workload.flows import checked_flows
from simflow_native import events
from simflow_native.jit import Ints
from simflow_native.maxmin import Streams


def run_flows(
    flows: pd.DataFrame | StrPath,
    fabric: Fabric,
    settings: Settings | None = None,
    *,
    on_progress: OnProgress = ignore_progress,
) -> FlowsResult:
    """Simulate transfers that share links max-min fairly, with no library overhead.

    `flows` is a frame or a CSV file with `src`, `dst`, `bytes` and optionally `start_us`. A flow
    ends its path's latency after its last byte is sent.
    """
    settings = settings or Settings()
    fabric = with_faults(fabric, settings, settings.seed)
    if isinstance(flows, pd.DataFrame):
        given = checked_flows(flows, fabric.gpus)
    else:
        given = checked_flows(read_flows(flows), fabric.gpus, str(flows))
    for gpu in settings.fail_gpu:
        if gpu in given.source or gpu in given.destination:
            raise InputError(f"a flow uses GPU {gpu}, which --fail-gpu has failed", "Remove one")
    router = Router(
        fabric, settings.routing, settings.seed, False, 1, lambda done: on_progress("Routing", done)
    )
    routes = router.route(connect(given.source, given.destination))
    to_itself, count = given.source == given.destination, len(given.source)
    outcome = events.simulate(
        router.links.bytes_per_us,
        Streams(
            routes.first_entry, routes.link, routes.load, np.ones(count), np.full(count, np.inf)
        ),
        independent_messages(np.where(to_itself, 0.0, given.size_bytes), routes.latency),
        given.start_us,
        lambda done: on_progress("Simulating", done),
    )
    warnings = list(fabric.warnings)
    if to_itself.any():
        warnings.append(
            f"No time is taken by {counted(int(to_itself.sum()), 'flow')} from a GPU to itself."
        )
    if settings.profile != Settings().profile:
        warnings.append("Bare flows run at wire speed, so the profile has no effect.")
    if settings.slow_gpu:
        warnings.append("Bare flows use no kernels, so --slow-gpu has no effect.")
    if settings.job_gpus or settings.placement != Settings().placement:
        warnings.append("Flows name their GPUs, so --placement and --job-gpus have no effect.")
    whole_bytes = not (given.size_bytes % 1).any()
    table = {
        "src": given.source,
        "dst": given.destination,
        "bytes": given.size_bytes.astype(np.int64) if whole_bytes else given.size_bytes,
        "start_us": given.start_us,
        "finish_us": outcome.arrival,
        "bottleneck": _link_names(router, outcome.tightest_link),
    }
    return FlowsResult(flows=pd.DataFrame(table), total_us=outcome.arrival.max(), warnings=warnings)


def _link_names(router: Router, links: Ints) -> NDArray[np.object_]:
    distinct, index = np.unique(links, return_inverse=True)
    blame = Blame(router.fabric, router.links)
    names = [blame.link(link) if link >= 0 else "none: nothing to send" for link in distinct]
    return np.array(names, object)[index]
