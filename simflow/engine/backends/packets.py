"""The packet backend: what crosses the network goes as packets, through queues, under PFC and
congestion control. Compute and NVLink run as under `steps`."""

import logging
from collections.abc import Sequence

import numpy as np

from simflow.engine.backends.base import Backend, BackendRun
from simflow.engine.backends.spelling import listed_transfers, spelled_out
from simflow.engine.backends.steps import shared_fairly
from simflow.engine.backends.streams import StreamsBackend
from simflow.engine.cluster import Cluster
from simflow.engine.transfer import Transfer
from simflow.errors import InputError
from simflow.graph.tasks import NONE, TaskGraph
from simflow.hardware.congestion import Congestion
from simflow.names import Engine
from simflow.routing.routes import earlier_flows
from simflow_native.connections import Connections, Routes

MAX_CROSSINGS = 3_000_000_000
"""Of a link by a packet or its answer."""
_CROSSINGS_PER_S = 15e6
_LEAST_ANNOUNCED_S = 10
# Up to these, `steps` gives the fair shares to compare with. Beyond, `streams` does, less exactly.
_FEW_MESSAGES, _FEW_HOPS = 1 << 20, 1 << 14


class PacketsBackend(Backend):
    sends_bare_flows = True

    def run(self, graph: TaskGraph, cluster: Cluster) -> BackendRun:
        # Its kernels take time to import, which the other engines need not spend.
        from simflow.engine.packets.sending import sent_as_packets

        cluster = cluster if cluster.congestion else cluster.with_engine(Engine.PACKETS)
        congestion = cluster.congestion
        assert congestion is not None
        transfers = listed_transfers(graph, cluster)
        crossings = _library_crossings(graph, transfers, cluster, congestion)
        _check_size(crossings)
        spelled = spelled_out(graph, transfers, cluster, lambda flows: _routed(flows, cluster))
        if len(flows := np.flatnonzero(spelled.flow_stream != NONE)):
            streams = spelled.streams
            owner = np.arange(len(streams.weight)).repeat(np.diff(streams.first_entry))
            on_network = streams.load * (
                ~cluster.links.is_intra[streams.link] | bool(cluster.simai)
            )
            links = np.bincount(owner, on_network, len(streams.weight))[spelled.flow_stream[flows]]
            packets = np.ceil(spelled.messages.size[flows] / congestion.packet_payload_size)
            _check_size(crossings := crossings + 2 * float(packets @ links))
        if (time_s := crossings / _CROSSINGS_PER_S) >= _LEAST_ANNOUNCED_S:
            logging.getLogger("simflow").warning(
                f"Packets and their answers will cross links about {crossings / 1e6:,.0f} million "
                f"times, which takes roughly {time_s:.0f} s."
            )
        is_small = (
            len(spelled.messages.size) <= _FEW_MESSAGES and len(spelled.streams.cap) <= _FEW_HOPS
        )
        fairly = (
            shared_fairly(spelled, cluster)
            if len(flows) or is_small
            else StreamsBackend().run(graph, cluster)
        )
        if not np.isfinite(fairly.timeline.end_us).all():  # Its tasks wait in a cycle.
            return fairly
        return sent_as_packets(spelled, cluster, congestion, fairly)


def _routed(flows: Connections, cluster: Cluster) -> Routes:
    """Bare flows under SimAI's conf take the paths of its hash, too."""
    if not (cluster.settings.conf or cluster.simai):
        return cluster.wire_router.route(flows)
    earlier = earlier_flows(flows.source, flows.destination)
    return cluster.wire_router.route_flows(flows._replace(channel=earlier))


def _library_crossings(
    graph: TaskGraph, transfers: Sequence[Transfer | None], cluster: Cluster, congestion: Congestion
) -> float:
    """From the loads that streams would have, which are quick to find."""
    uses = np.bincount(graph.tasks.communication + 1, minlength=len(transfers) + 1)[1:].tolist()
    crossings = 0.0
    for each, listed, times in zip(graph.communications, transfers, uses, strict=True):
        if listed and (summed := cluster.transfer(each)):
            loaded, schedule = summed.loaded, summed.schedule
            load = (
                loaded.link_load[~loaded.is_nvlink | bool(cluster.simai)].sum()
                / schedule.costs.network.efficiency
            )
            packets = max(schedule.payload_bytes / congestion.packet_payload_size, 1)
            messages = schedule.messages * schedule.repeats * times / each.members.parts
            crossings += 2 * load * packets * messages
    return crossings


def _check_size(crossings: float) -> None:
    if crossings > MAX_CROSSINGS:
        raise InputError(
            f"packets and their answers would cross links about {crossings / 1e9:,.1f} billion "
            f"times, over the limit of {MAX_CROSSINGS / 1e9:g} billion",
            "Use the flow engine (--engine streams), or fewer GPUs or bytes",
        )
