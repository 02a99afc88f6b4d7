"""A slow, plain packet simulator: a tree of switches, one event for everything, and real timers.

It has no loss, and marks every packet above one threshold, so that nothing in it is random.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field
from itertools import count, pairwise

import networkx as nx

HEADER, ACK, PAUSE_FRAME, RESERVED, RESUME_OFFSET = 52, 60, 43, 4096, 3072


@dataclass(eq=False)
class Port:
    ends: tuple
    bytes_per_ns: float
    delay: int
    queue: deque = field(default_factory=deque)
    flows: list = field(default_factory=list)
    last_flow: int = -1
    busy: bool = False
    paused: bool = False
    pausing: bool = False
    held: int = 0
    in_headroom: int = 0


@dataclass(eq=False)
class Flow:
    path: list
    size: int
    window: float
    rate: float
    sent: int = 0
    acked: int = 0
    due: float = 0
    finish: float = 0
    alpha: float | None = None
    target: float = 0
    stage: int = 0
    cuts: int = 0
    marked_for_alpha: bool = False
    marked_for_cut: bool = False


class PlainNetwork:
    def __init__(self, links, gpus, payload, shared_bytes, mark_bytes, has_window, dcqcn):
        """`links` are (a, b, gbps, latency_us). `shared_bytes` is by switch. `dcqcn` is None, or
        the three intervals in nanoseconds, the gain and the two steps of the rate."""
        self.ports = {
            ends: Port(ends, gbps / 8, round(1000 * latency_us))
            for a, b, gbps, latency_us in links
            for ends in ((a, b), (b, a))
        }
        self.gpus, self.payload, self.free, self.mark_bytes = (
            gpus,
            payload,
            shared_bytes,
            mark_bytes,
        )
        self.has_window, self.dcqcn = has_window, dcqcn
        self.now, self.events, self.order, self.pauses, self.marks = 0, [], count(), 0, 0

    def at(self, time, action, *arguments):
        heapq.heappush(self.events, (time, next(self.order), action, arguments))

    def finish_us(self, rows):
        graph, flows = nx.Graph(list(self.ports)), []
        for source, destination, size, start_us in rows:
            nodes = nx.shortest_path(graph, source, destination)
            path = [self.ports[ends] for ends in pairwise(nodes)]
            rtt = sum(2 * port.delay + self.payload / port.bytes_per_ns for port in path)
            window = rtt * min(port.bytes_per_ns for port in path) if self.has_window else 1e99
            flows.append(Flow(path, size, window, path[0].bytes_per_ns))
            self.at(1000 * start_us, self.start, flows[-1])
        while self.events:
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)
        return [flow.finish / 1000 for flow in flows]

    def start(self, flow):
        flow.path[0].flows.append(flow)
        self.at(self.now, self.serve, flow.path[0])

    def serve(self, port):
        if port.busy or port.paused:
            return
        packet = self.from_queue(port) if port.queue else self.from_flows(port)
        if packet:
            port.busy, end = True, self.now + packet["bytes"] / port.bytes_per_ns
            self.at(end, self.idle, port)
            self.at(end + port.delay, self.arrive, port, packet)

    def idle(self, port):
        port.busy = False
        self.serve(port)

    def from_flows(self, port):
        for turn in range(len(port.flows)):
            flow = port.flows[index := (port.last_flow + 1 + turn) % len(port.flows)]
            window = flow.window * flow.rate / port.bytes_per_ns
            if (
                flow.sent < flow.size
                and flow.sent - flow.acked < window
                and flow.due <= self.now + 1e-6
            ):
                size = min(self.payload, flow.size - flow.sent)
                flow.sent, port.last_flow = flow.sent + size, index
                flow.due = self.now + (size + HEADER) / flow.rate
                self.at(flow.due, self.serve, port)
                return {
                    "flow": flow,
                    "end": flow.sent,
                    "bytes": size + HEADER,
                    "path": flow.path[1:],
                }
        return None

    def from_queue(self, port):
        packet = port.queue.popleft()
        if port.ends[0] < self.gpus:
            return packet
        came_by, switch = packet["came_by"], port.ends[0]
        from_headroom, shared = min(came_by.in_headroom, packet["bytes"]), self.shared(came_by)
        came_by.in_headroom -= from_headroom
        came_by.held -= packet["bytes"] - from_headroom
        self.free[switch] += shared - (left := self.shared(came_by))
        has_room = not left or left + RESUME_OFFSET <= self.free[switch] / 8
        if came_by.pausing and not came_by.in_headroom and has_room:
            self.send_frame(came_by, False)
        if "is_ack" not in packet and sum(each["bytes"] for each in port.queue) > self.mark_bytes:
            packet["marked"], self.marks = True, self.marks + 1
        return packet

    def shared(self, port):
        return max(port.held - RESERVED, 0)

    def send_frame(self, port, pauses):
        port.pausing = pauses
        self.at(self.now + PAUSE_FRAME / port.bytes_per_ns + port.delay, self.frame, port, pauses)

    def frame(self, port, pauses):
        port.paused, self.pauses = pauses, self.pauses + pauses
        self.serve(port)

    def arrive(self, port, packet):
        flow, switch = packet["flow"], port.ends[1]
        if packet["path"]:
            had = self.shared(port)
            if port.held + packet["bytes"] - RESERVED > max(self.free[switch] / 8, 0):
                port.in_headroom += packet["bytes"]
            else:
                port.held += packet["bytes"]
                self.free[switch] -= self.shared(port) - had
            is_full = port.in_headroom or self.shared(port) >= self.free[switch] / 8
            if is_full and not port.pausing:
                self.send_frame(port, True)
        elif "is_ack" not in packet:
            back = [self.ports[each.ends[::-1]] for each in reversed(flow.path)]
            packet |= {"is_ack": True, "bytes": ACK, "path": back}
        else:
            flow.acked, flow.finish = packet["end"], self.now
            if self.dcqcn and "marked" in packet:
                self.take_mark(flow)
            self.serve(flow.path[0])
            return
        out, *packet["path"] = packet["path"]
        out.queue.append(packet | {"came_by": port})
        self.serve(out)

    def take_mark(self, flow):
        flow.marked_for_alpha, flow.marked_for_cut = flow.alpha is not None, True
        if flow.alpha is None:
            flow.alpha, flow.target = 1.0, flow.rate
            self.at(self.now + self.dcqcn[0], self.update_alpha, flow)
            self.at(self.now + self.dcqcn[1] + 1, self.cut, flow)

    def update_alpha(self, flow):
        gain = self.dcqcn[3]
        flow.alpha = (1 - gain) * flow.alpha + gain * flow.marked_for_alpha
        flow.marked_for_alpha = False
        if flow.acked < flow.size:
            self.at(self.now + self.dcqcn[0], self.update_alpha, flow)

    def cut(self, flow):
        if flow.marked_for_cut:
            flow.target = flow.rate if flow.stage else flow.target
            flow.rate = max(flow.rate * (1 - flow.alpha / 2), 0.1 / 8)
            flow.stage, flow.marked_for_cut, flow.cuts = 0, False, flow.cuts + 1
            self.at(self.now + self.dcqcn[2], self.recover, flow, flow.cuts)
        if flow.acked < flow.size:
            self.at(self.now + self.dcqcn[1], self.cut, flow)

    def recover(self, flow, cuts):
        if cuts == flow.cuts and flow.acked < flow.size:
            step = (0, *self.dcqcn[4:])[min(flow.stage, 2)]
            flow.target = min(flow.target + step, flow.path[0].bytes_per_ns)
            flow.rate, flow.stage = (flow.rate + flow.target) / 2, flow.stage + 1
            self.at(self.now + self.dcqcn[2], self.recover, flow, cuts)
