"""Fills the packet engine's tables: ports, switches' buffers, connections and the rules."""

from typing import NamedTuple

import numpy as np

from simflow.engine.cluster import Cluster
from simflow.engine.packets.hops import PacketHops, is_network_link
from simflow.engine.packets.paths import PacketPaths
from simflow.engine.settings import place_in_conf
from simflow.errors import InputError, located
from simflow.graph.tasks import NONE
from simflow.hardware.congestion import Congestion, at_speed
from simflow.names import CongestionControl
from simflow.routing.router import connect
from simflow.routing.routes import earlier_flows, starts
from simflow.topology.links import Tier
from simflow.units import format_speed
from simflow_native.connections import Routes
from simflow_native.heap import new_heap
from simflow_native.jit import Floats, Ints, Records, records
from simflow_native.packets import tables
from simflow_native.packets.tables import NEVER, NS_PER_US, TELEMETRY_HOPS, PacketNet

# These are as in ns-3-alibabacloud. A header is link 14, IP 20, UDP 8 and transport 10.
HEADER_BYTES, ACK_BYTES = 52, 60
_ADDED_BYTES = {CongestionControl.HPCC: 42, CongestionControl.TIMELY: 8}
_RESERVED_BYTES, _RESUME_OFFSET_BYTES = 4096, 3072
_LEAST_BUFFER_SHARE = 1 / 8
_NACK_INTERVAL_NS = 500_000

BOUNDLESS_BYTES = 1 << 60
MOST_RETRIES = 64
MAX_LOGGED_FRAMES = 1 << 24
# A pause waits for a packet on the wire, and so does its effect. Two more are being received.
_PACKETS_IN_HEADROOM = 4
_SHARED_BYTES_PER_GBPS = (32 << 20) / 400  # Of a switch's fastest port.
_RATE_STEPS = 1 / 2000, 1 / 200  # Of the line rate, where RATE_AI and RATE_HAI are not given.
_CONTROLS = {name: getattr(tables, name.name, tables.NO_CONTROL) for name in CongestionControl}
_SLOT_BITS = 14, 17
_FIRST_PACKETS = 1 << 12
_MOST_PEERS = 1000


class Crossing(NamedTuple):
    """Per hop: its path when that is idle. For sprayed packets, the mean of its paths."""

    delay_ns: Floats
    ns_per_byte: Floats
    """Summed over its links."""
    payload_ns: Floats
    """The time of a full packet's payload, summed likewise."""
    slowest_ns_per_byte: Floats
    message_bytes: Floats

    def round_trip_ns(self, congestion: Congestion) -> Floats:
        return (2 * self.delay_ns + congestion.window_packets_per_hop * self.payload_ns).clip(1)

    @property
    def sending_us(self) -> Floats:
        """Of a message."""
        return self.message_bytes * self.slowest_ns_per_byte / NS_PER_US

    def time_us(self, packet_bytes: int) -> Floats:
        """What a message's last packet needs beyond the time on the slowest link."""
        size_bytes = np.minimum(self.message_bytes, packet_bytes) + HEADER_BYTES
        forwarding_ns = size_bytes * (self.ns_per_byte - self.slowest_ns_per_byte)
        time_us: Floats = (self.delay_ns + forwarding_ns) / NS_PER_US
        return time_us


def _routes_of_first_gpu(cluster: Cluster) -> Routes:
    """To GPUs all over the fabric, which show its longest paths."""
    router = cluster.wire_router
    nics, user = router.links.nic, router.links.nic_user
    joined = user[router.network_of(nics) == router.network_of(nics[:1])]
    first = joined[0] if len(joined) else 0
    beside = np.flatnonzero(router.domain == router.domain[first])
    peers = np.union1d(joined[:: -(len(joined) // _MOST_PEERS + 1)], beside)
    return router.route(connect(first, peers[peers != first]))


def crossing_of(routes: Routes, cluster: Cluster, payload_bytes: int) -> Crossing:
    links, (first_entry, link, load, _) = cluster.links, routes
    first, ns_per_byte = first_entry[:-1], 8 / links.gbps[link]
    message_bytes = np.add.reduceat(load * (links.tail[link] < cluster.fabric.gpus), first)
    share = load / message_bytes.repeat(np.diff(first_entry))
    payload_ns = payload_bytes * ns_per_byte
    return Crossing(
        np.add.reduceat(share * links.latency_us[link] * NS_PER_US, first),
        np.add.reduceat(share * ns_per_byte, first),
        np.add.reduceat(share * (np.floor(payload_ns) if cluster.simai else payload_ns), first),
        np.maximum.reduceat(share * ns_per_byte, first),
        message_bytes,
    )


def new_network(
    cluster: Cluster,
    congestion: Congestion,
    hops: PacketHops,
    paths: PacketPaths,
    crossing: Crossing,
    free_rates: Floats,
) -> tuple[PacketNet, Ints]:
    """Also returns each port's link in the fabric. `paths` has more connections than `hops` if a
    link will go down."""
    steps = paths.steps.copy()
    cables, index = np.unique(steps["port"] // 2, return_inverse=True)
    steps["port"] = 2 * index + steps["port"] % 2
    link = (2 * cables[:, None] + np.arange(2)).ravel().astype(np.int32)
    rules = _rules(cluster, congestion)
    ports, switches = _ports_and_switches(cluster, congestion, link, rules)
    connections = _connections(cluster, congestion, hops, paths, crossing)
    bounds = starts(np.bincount(connections["stream"]))
    streams = records(
        tables.STREAM,
        len(hops.stream),
        first_connection=bounds[:-1],
        end_connection=bounds[1:],
        first_queued=NONE,
        ends_on_ack=~hops.by_library,
        starts_afresh=~hops.by_library,
    )
    free = records(tables.STREAM, len(free_rates), rate=free_rates)
    streams = np.concatenate([streams, free], dtype=tables.STREAM)
    leaving = np.flatnonzero(~ports["is_nic"])
    owner = ports["switch"][leaving ^ 1]
    first_port = starts(np.bincount(owner, minlength=len(switches)))
    switches["first_port"], switches["end_port"] = first_port[:-1], first_port[1:]
    longest_ns = (ports["delay"] + 2 * rules["payload"] * ports["ns_per_byte"]).max()
    slots = 1 << int(np.clip(int(longest_ns).bit_length(), *_SLOT_BITS))
    hop_count = TELEMETRY_HOPS * (congestion.cc_mode is CongestionControl.HPCC)
    return PacketNet(
        np.zeros(_FIRST_PACKETS, tables.PACKET),
        np.zeros(slots, tables.SLOT),
        np.zeros(slots // 32, np.int64),
        new_heap(_FIRST_PACKETS),
        steps,
        np.zeros(len(steps), tables.HOLD),
        np.random.default_rng(cluster.settings.seed).random(paths.turns),
        ports,
        switches,
        leaving[np.argsort(owner, kind="stable")],
        streams,
        connections,
        np.zeros(_FIRST_PACKETS * hop_count, tables.TELEMETRY),
        np.zeros(len(connections) * hop_count, tables.TELEMETRY),
        np.zeros(MAX_LOGGED_FRAMES, tables.PAUSE_LOG),
        rules,
        records(tables.TALLY, 1, gave_up=NONE),
    ), link


def _rules(cluster: Cluster, congestion: Congestion) -> Records:
    added = _ADDED_BYTES.get(congestion.cc_mode, 0)
    return records(
        tables.RULES,
        1,
        control=_CONTROLS[congestion.cc_mode],
        payload=congestion.packet_payload_size,
        header_bytes=HEADER_BYTES + added,
        ack_bytes=ACK_BYTES + added,
        reserved_bytes=_RESERVED_BYTES,
        resume_offset=_RESUME_OFFSET_BYTES,
        nack_interval=_NACK_INTERVAL_NS,
        timeout=round(congestion.retransmit_timeout * NS_PER_US),
        most_retries=MOST_RETRIES,
        seed=cluster.settings.seed,
        least_rate=congestion.min_rate / 8,
        gain=congestion.ewma_gain,
        alpha_interval=round(congestion.alpha_resume_interval * NS_PER_US),
        cut_interval=round(congestion.rate_decrease_interval * NS_PER_US),
        raise_interval=round(congestion.rp_timer * NS_PER_US),
        fast_recovery_stages=congestion.fast_recovery_times,
        target_load=congestion.u_target,
        additive_stages=congestion.mi_thresh,
        dctcp_rate_step=congestion.dctcp_rate_ai / 8,
        has_pfc=congestion.enable_pfc,
        scales_window=congestion.var_win,
        is_paced=congestion.rate_bound,
        acks_overtake=congestion.ack_high_prio,
        clamps_target=congestion.clamp_target_rate,
        reacts_fast=congestion.fast_react,
        takes_any_order=cluster.settings.routing.sprays,
        cuts_to_whole_ns=bool(cluster.simai),
    )


def lossless_headroom(cluster: Cluster, packet_bytes: int) -> Floats:
    """Per link: a round trip of bytes, and a few packets."""
    links = cluster.links
    return 2 * links.bytes_per_us * links.latency_us + _PACKETS_IN_HEADROOM * packet_bytes


def _ports_and_switches(
    cluster: Cluster, congestion: Congestion, link: Ints, rules: Records
) -> tuple[Records, Records]:
    links, fabric = cluster.links, cluster.fabric
    lossless = lossless_headroom(cluster, int(rules[0]["payload"] + rules[0]["header_bytes"]))
    if congestion.headroom_factor is None:
        headroom = lossless
        usual_gbps = links.gbps[links.tier == Tier.NIC].max(initial=links.gbps[link].min())
    else:
        headroom = congestion.headroom_factor * links.bytes_per_us * links.latency_us
        usual_gbps = links.gbps[np.argmax(links.tail == 0)]  # SimAI takes GPU 0's first link.
    headroom = np.rint(np.where(links.is_intra, lossless, headroom) * congestion.enable_pfc)
    gbps, is_nic = links.gbps[link], links.tail[link] < fabric.gpus
    nodes, switch = np.unique(links.head[link], return_inverse=True)
    doublings = np.ceil(np.log2(gbps / usual_gbps)).clip(0)
    loss = fabric.cables.error_rate[link // 2]
    ports = records(
        tables.PORT,
        len(link),
        ns_per_byte=8 / gbps,
        delay=links.latency_us[link] * NS_PER_US,
        error_rate=np.where(loss > 0, loss, congestion.error_rate_per_link),
        is_nic=is_nic,
        switch=switch,
        headroom=headroom[link],
        buffer_share=np.minimum(_LEAST_BUFFER_SHARE * 2**doublings, 1),
        first_ready=NONE,
        kmin=np.inf,
    )
    marks = ~is_nic & ~links.is_intra[link] & congestion.enable_qcn
    for speed in np.unique(gbps[marks]).tolist():
        with located(*place_in_conf(cluster.settings, "KMIN_MAP", "KMAX_MAP")):
            thresholds = _thresholds(congestion, speed)
        ports[["kmin", "kmax", "pmax"]][marks & (gbps == speed)] = thresholds
    shared_bytes = _shared_bytes(cluster, congestion, headroom, nodes)
    return ports, records(tables.SWITCH, len(nodes), free_bytes=shared_bytes)


def _thresholds(congestion: Congestion, gbps: float) -> tuple[float, float, float]:
    kmin, kmax = (at_speed(each, gbps, True) for each in (congestion.kmin_map, congestion.kmax_map))
    if kmin > kmax:
        raise InputError(
            f"at {format_speed(gbps)}, KMIN_MAP gives {kmin:g} kB and KMAX_MAP only {kmax:g}",
            "Raise KMAX_MAP, or lower KMIN_MAP",
        )
    return 1000 * kmin, 1000 * kmax, at_speed(congestion.pmax_map, gbps, False)


def _shared_bytes(
    cluster: Cluster, congestion: Congestion, headroom: Floats, nodes: Ints
) -> Floats:
    """What is left of each node's buffer once all its ports have their own bytes. If those
    take it all, SimAI's results are those of a buffer with no limit."""
    links, count = cluster.links, len(cluster.fabric.node_kind)
    is_port = is_network_link(cluster)
    if congestion.buffer_size is None:
        fastest_gbps = np.full(count, 400.0)
        np.maximum.at(fastest_gbps, links.head[is_port], links.gbps[is_port])
        return np.asarray(_SHARED_BYTES_PER_GBPS * fastest_gbps[nodes])
    own_bytes = np.bincount(links.head[is_port], headroom[is_port] + _RESERVED_BYTES, count)[nodes]
    own_bytes[nodes < cluster.fabric.gpus] = 0
    shared_bytes = np.asarray(congestion.buffer_size * (1 << 20) - own_bytes, np.float64)
    shared_bytes[shared_bytes <= 0] = BOUNDLESS_BYTES
    return shared_bytes


def _connections(
    cluster: Cluster,
    congestion: Congestion,
    hops: PacketHops,
    paths: PacketPaths,
    crossing: Crossing,
) -> Records:
    own = slice(np.searchsorted(paths.route, len(hops.stream)))
    hop, first_step = paths.route[own].astype(np.int32), paths.first_step[own]
    line_rate = cluster.links.gbps[first_link := paths.steps["port"][first_step]] / 8
    message_bytes = np.ceil(paths.load[own].round(6)).clip(1)
    # The queue pairs of a hop take turns, so that the last byte leaves as it is handed over.
    feed_ns_per_byte = hops.least_send_us[hop] * NS_PER_US / message_bytes
    rtt_ns = crossing.round_trip_ns(congestion)[hop]
    pipe_bytes = rtt_ns * np.minimum(1 / crossing.slowest_ns_per_byte[hop], line_rate)
    if congestion.global_t or cluster.simai:  # SimAI's results show that it ignores the key.
        longest = crossing_of(
            _routes_of_first_gpu(cluster), cluster, congestion.packet_payload_size
        )
        longest_ns = longest.round_trip_ns(congestion)
        rtt_ns = max(rtt_ns.max(), longest_ns.max())
        pipe_bytes = max(pipe_bytes.max(), (longest_ns / longest.slowest_ns_per_byte).max())
    given = (congestion.rate_ai, congestion.rate_hai)
    step, fast_step = (
        share * line_rate if gbps is None else gbps / 8
        for gbps, share in zip(given, _RATE_STEPS, strict=True)
    )
    return records(
        tables.CONNECTION,
        len(hop),
        message_bytes=message_bytes,
        finishes_at_byte=message_bytes,
        line_rate=line_rate,
        window=pipe_bytes if congestion.has_win else np.inf,
        feed_ns_per_byte=feed_ns_per_byte,
        lag_ns_per_byte=feed_ns_per_byte - (1 + earlier_flows(hop, first_link)) / line_rate,
        timer_at=NEVER,
        first_step=first_step,
        stream=hop,
        nacked_byte=NONE,
        route_start=paths.route_start[own],
        route_end=paths.route_end[own],
        base_rtt=rtt_ns,
        pipe_bytes=pipe_bytes,
        rate_step=step,
        fast_rate_step=fast_step,
    )
