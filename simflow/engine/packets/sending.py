"""Sends the messages of a graph as packets, and gathers what happened to them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from simflow.engine.backends.base import BackendRun
from simflow.engine.backends.spelling import Spelled
from simflow.engine.backends.steps import shared_fairly
from simflow.engine.cluster import Cluster
from simflow.engine.packets.hand_over import HandedOver, handed_over
from simflow.engine.packets.hops import PacketHops, network_hops
from simflow.engine.packets.link_down import Failure, fail, with_detours
from simflow.engine.packets.network import (
    ACK_BYTES,
    BOUNDLESS_BYTES,
    HEADER_BYTES,
    Crossing,
    crossing_of,
    lossless_headroom,
    new_network,
)
from simflow.engine.packets.outcome import FlowLog, HopOutcomes, PacketRun, Ports, Samples
from simflow.engine.packets.paths import PacketPaths, packet_paths
from simflow.engine.packets.running import PacketRunner, check_ended, new_history
from simflow.engine.transfer import FlowTransfer
from simflow.graph.tasks import NONE
from simflow.hardware.congestion import Congestion, lacks_speed
from simflow.names import Routing
from simflow.routing.router import connect
from simflow.routing.routes import earlier_flows, joined
from simflow.topology.links import describe_link
from simflow.topology.naming import Namer
from simflow.units import first_few, format_size, format_speed, format_time
from simflow_native import events, maxmin
from simflow_native.jit import Floats, Ints, Longs
from simflow_native.packets.history import History
from simflow_native.packets.tables import NS_PER_US, PacketNet

_MOST_WATCHED_HOPS = 128
_NOTABLE_WAIT_PACKETS, _NOTABLE_SLOWDOWN = 8, 1.1


def sent_as_packets(
    spelled: Spelled, cluster: Cluster, congestion: Congestion, fairly: BackendRun
) -> BackendRun:
    """`fairly` is the same graph's run without queues."""
    payload_bytes, links = congestion.packet_payload_size, cluster.links
    payload_share = payload_bytes / (payload_bytes + HEADER_BYTES + ACK_BYTES)
    hops, fluid = network_hops(spelled, cluster, payload_share)
    if not len(hops.stream):
        return shared_fairly(spelled, cluster)
    paths, failure = _paths(hops, cluster, congestion)
    crossing = crossing_of(hops.routes, cluster, payload_bytes)
    cap = fluid.cap.copy()  # What a hop relays inside a server goes no faster than its packets.
    cap[hops.stream] = hops.size_bytes / np.maximum(hops.least_send_us, crossing.sending_us)
    fluid = fluid._replace(cap=cap)
    handed = handed_over(spelled, hops, fluid, crossing.time_us(payload_bytes), links.bytes_per_us)
    net, link = new_network(cluster, congestion, hops, paths, crossing, handed.free_rates)

    sent = np.flatnonzero(
        (handed.messages.stream < 0) & (handed.messages.stream >= -len(hops.stream))
    )
    counts = np.bincount(~handed.messages.stream[sent], minlength=len(hops.stream))
    total_bytes = counts[net.connections["stream"]] * net.connections["message_bytes"]
    all_bytes, start_us = int(total_bytes.sum()), float(fairly.timeline.start_us.min())
    watched = np.unique(
        np.linspace(0, len(counts) - 1, _MOST_WATCHED_HOPS).round().astype(np.int64)
    )
    history = new_history(net, _connections_of(net, watched), round(start_us * NS_PER_US))
    loop = events.new_loop(handed.messages, handed.release_us, len(fluid.weight))
    runner = PacketRunner(
        net,
        loop,
        maxmin.new_solver(links.bytes_per_us, fluid),
        history,
        lambda delivered: cluster.on_progress("Sending packets", delivered / all_bytes),
    )
    has_failed = failure is not None and runner.run(failure.time_ns)
    if failure and has_failed:
        fail(runner.net, link, failure, paths, cluster, total_bytes)
    runner.run()
    net, tally = runner.net, runner.net.tally[0]
    check_ended(net, link, cluster)

    arrival_us = loop.messages["arrival"][:-1]
    outcomes = _hop_outcomes(net, link, hops, spelled, cluster)
    run = PacketRun(
        runner.cpu_s,
        int(tally["events"]),
        int(tally["sent_bytes"]),
        int(tally["delivered_bytes"]),
        int(tally["timeouts"]),
        _task_bytes(spelled, hops, crossing),
        _NOTABLE_WAIT_PACKETS * (payload_bytes + HEADER_BYTES),
        _ports(net, link),
        outcomes,
        _samples(net, history, watched, start_us),
        net.pause_log[: tally["logged"]].copy(),
        _flow_log(handed, sent, arrival_us, crossing, net) if cluster.simai else None,
        dict(_first_gpu_ends(spelled, arrival_us)),
        fairly.timeline,
        [*_notes(net, link, cluster, congestion, has_failed)],
    )
    timeline, tightest_link = spelled.timeline(handed.arrival_us(arrival_us)), fairly.tightest_link
    if tightest_link is not None:
        is_slowed = timeline.time_us > _NOTABLE_SLOWDOWN * fairly.timeline.time_us
        slowed = np.where(is_slowed[outcomes.task], outcomes.task, NONE)
        tightest_link = _with_long_waits(tightest_link, net, link, slowed)
    return BackendRun(timeline, spelled.transfers, tightest_link, run)


def _paths(
    hops: PacketHops, cluster: Cluster, congestion: Congestion
) -> tuple[PacketPaths, Failure | None]:
    """Answers retrace their packets' path, but SimAI's hash gives them one of their own."""
    links, gpus, routing = cluster.links, cluster.fabric.gpus, cluster.settings.routing
    is_simai = (cluster.simai or cluster.settings.conf) and not hops.by_library.any()
    if congestion.link_down or routing is not Routing.ECMP or not is_simai:
        paths = packet_paths(hops.routes, hops.queue_pairs, links, gpus, routing.sprays)
        down = congestion.link_down
        return with_detours(cluster, down, hops, paths) if down else (paths, None)
    source, destination = hops.ends(links)
    answers = connect(destination, source, channel=~earlier_flows(source, destination))
    back = replace(cluster.wire_router, links=replace(links, pcie=None)).route_flows(answers)
    count = len(source)
    paths = packet_paths(
        joined([hops.routes, back]), np.ones(2 * count, np.int64), links, gpus, False
    )
    paths.steps["mirror"][np.flatnonzero(paths.steps["choices"] == 0)[:count]] = paths.first_step[
        count:
    ]
    return paths, None


def _connections_of(net: PacketNet, hops: Longs) -> Longs:
    return np.flatnonzero(np.isin(net.connections["stream"], hops))


def _task_bytes(spelled: Spelled, hops: PacketHops, crossing: Crossing) -> Floats:
    of_stream, tasks = np.zeros(len(spelled.streams.weight) + 1), spelled.graph.tasks
    of_stream[hops.stream] = crossing.message_bytes
    task_bytes, summed = of_stream[spelled.flow_stream], np.r_[0, np.cumsum(of_stream)]
    for task in spelled.last_of_hops:
        transfer = spelled.transfers[tasks.communication[task]]
        assert transfer is not None
        own, first = transfer.loaded.hops_of(tasks.part[task]), spelled.first_stream[transfer]
        each_message = summed[first + own.stop] - summed[first + own.start]
        task_bytes[task] = each_message * transfer.schedule.messages
    return task_bytes


def _ports(net: PacketNet, link: Ints) -> Ports:
    ports = net.ports
    return Ports(
        link,
        ports["pauses"].copy(),
        ports["paused_for"] / NS_PER_US,
        ports["marks"].copy(),
        ports["drops"].copy(),
        np.where(ports["pauses"] > 0, link[ports["main_root"]], NONE),
    )


def _hop_outcomes(
    net: PacketNet, link: Ints, hops: PacketHops, spelled: Spelled, cluster: Cluster
) -> HopOutcomes:
    connections = net.connections
    order = np.lexsort((connections["held_for"], connections["stream"]))
    worst = connections[order[net.streams["end_connection"][: len(hops.stream)] - 1]]
    task = np.full(len(spelled.streams.weight) + 1, NONE)
    task[spelled.flow_stream] = np.arange(len(spelled.graph))
    return HopOutcomes(
        *hops.ends(cluster.links),
        hops.communication,
        task[hops.stream],
        worst["held_for"] / NS_PER_US,
        link[worst["held_by"]],
        link[worst["held_at"]],
    )


def _with_long_waits(tightest_link: Ints, net: PacketNet, link: Ints, task: Longs) -> Ints:
    """A slowed bare flow's bottleneck is where its packets waited longest, if they waited long."""
    own, tightest_link = net.connections, tightest_link.copy()
    packet_ns = net.rules[0]["payload"] / own["line_rate"]
    waited = (own["longest_wait"] > _NOTABLE_WAIT_PACKETS * packet_ns) & (
        task[own["stream"]] != NONE
    )
    tightest_link[task[own["stream"][waited]]] = link[own["waited_at"][waited]]
    return tightest_link


def _samples(net: PacketNet, history: History, watched: Longs, start_us: float) -> Samples:
    """Those taken, and one of the end."""
    tally, ports, connections = net.tally[0], net.ports, net.connections
    taken = slice(tally["samples"])
    peak, sent, paused = (
        np.vstack([history.ports[name][taken], ports[name]])
        for name in ("peak_bytes", "sent_bytes", "paused_for")
    )
    at_end = np.r_[connections["received"][history.watched], tally["delivered_bytes"]]
    received = np.vstack([history.received[taken], at_end])
    first = np.searchsorted(connections["stream"][history.watched], watched)
    received = np.add.reduceat(received, np.r_[first, len(history.watched)], axis=1)
    sent, paused, received = (np.diff(each, axis=0, prepend=0) for each in (sent, paused, received))
    end_us = np.r_[history.times[taken], tally["sample_at"]] / NS_PER_US
    return Samples(end_us, start_us, peak, sent, paused / NS_PER_US, watched, received)


def _flow_log(
    handed: HandedOver, sent: Longs, arrival_us: Floats, crossing: Crossing, net: PacketNet
) -> FlowLog:
    table, ready_us, rules = handed.messages, handed.release_us.copy(), net.rules[0]
    np.maximum.at(ready_us, table.successors, arrival_us.repeat(np.diff(table.first_successor)))
    hop = ~table.stream[sent]
    size_bytes = np.ceil(crossing.message_bytes.round(6)).astype(np.int64)
    wire_bytes = size_bytes + -(-size_bytes // rules["payload"]) * rules["header_bytes"]
    ideal_ns = (
        2 * crossing.delay_ns + crossing.payload_ns + wire_bytes * crossing.slowest_ns_per_byte
    )
    # A flow's wait was simulated after it, and belongs before it.
    start_us = ready_us[sent] + table.latency[sent]
    return FlowLog(hop, size_bytes[hop], start_us, arrival_us[sent], ideal_ns[hop] / NS_PER_US)


def _first_gpu_ends(spelled: Spelled, arrival_us: Floats) -> Iterator[tuple[int, float]]:
    tasks = spelled.graph.tasks
    for task, last in spelled.last_of_hops.items():
        transfer = spelled.transfers[tasks.communication[task]]
        if isinstance(transfer, FlowTransfer) and tasks.part[task] == 0:
            yield task, float(arrival_us[last[transfer.hops_of_first_gpu]].max(initial=0))


def _notes(
    net: PacketNet, link: Ints, cluster: Cluster, congestion: Congestion, has_failed: bool
) -> Iterator[str]:
    ports, rules = net.ports, net.rules[0]
    maps = (congestion.kmin_map, congestion.kmax_map, congestion.pmax_map)
    speeds = np.unique(cluster.links.gbps[link[ports["kmin"] < np.inf]]).tolist()
    lacking = [format_speed(gbps) for gbps in speeds if any(lacks_speed(m, gbps) for m in maps)]
    if lacking and (cluster.settings.conf or cluster.simai):
        yield (
            f"The conf has no ECN thresholds for {first_few(lacking, 3)}, so those of the nearest "
            "speed were scaled."
        )
    is_boundless = net.switches["free_bytes"][ports["switch"]] > BOUNDLESS_BYTES // 2
    if len(nodes := np.unique(cluster.links.head[link[is_boundless]])):
        named = first_few([*map(Namer(cluster.fabric).switch, nodes.tolist())], 3)
        yield (
            f"At {named}, the ports' headroom alone is over the {congestion.buffer_size:g} MiB of "
            "BUFFER_SIZE, so no real switch could be set up this way. As in SimAI, the buffer "
            "there then has no limit. Raise BUFFER_SIZE, or lower HEADROOM_FACTOR."
        )
    needed = lossless_headroom(cluster, int(rules["payload"] + rules["header_bytes"]))[link]
    is_short = (ports["pauses"] > 0) & (ports["headroom"] < needed)
    if is_short.any() and ports["drops"][ports["error_rate"] == 0].any():
        port = int(np.argmax(is_short * (needed - ports["headroom"])))
        in_flight = ports["delay"][port] / ports["ns_per_byte"][port]
        advice = f"HEADROOM_FACTOR {np.ceil(needed[port] / max(in_flight, 1)):.0f}"
        yield (
            f"Packets were dropped although PFC is on: "
            f"{describe_link(cluster.fabric, cluster.links, link[port])} has a headroom of "
            f"{format_size(ports['headroom'][port])}, and may need {format_size(needed[port])} "
            f"({advice})."
        )
    if down := congestion.link_down:
        when = f"LINK_DOWN's {format_time(down.time_us)} count from the start; SimAI adds 2 s."
        yield when if has_failed else f"The run ended before any link went down. {when}"
