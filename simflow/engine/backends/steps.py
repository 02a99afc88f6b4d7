"""The reference backend: every message of every algorithm step gets its fair share of the links."""

from functools import partial

import numpy as np

from simflow.engine.backends.base import Backend, BackendRun
from simflow.engine.backends.spelling import Spelled, listed_transfers, spelled_out
from simflow.engine.cluster import Cluster
from simflow.graph.tasks import NONE, TaskGraph
from simflow_native import events


class StepsBackend(Backend):
    sends_bare_flows = True

    def run(self, graph: TaskGraph, cluster: Cluster) -> BackendRun:
        transfers = listed_transfers(graph, cluster)
        return shared_fairly(
            spelled_out(graph, transfers, cluster, cluster.wire_router.route), cluster
        )


def shared_fairly(spelled: Spelled, cluster: Cluster) -> BackendRun:
    outcome = events.simulate(
        cluster.links.bytes_per_us,
        spelled.streams,
        spelled.messages,
        spelled.release_us,
        partial(cluster.on_progress, "Simulating"),
    )
    tightest_link = np.append(outcome.tightest_link, NONE)[spelled.flow_stream]
    return BackendRun(spelled.timeline(outcome.arrival), spelled.transfers, tightest_link)
