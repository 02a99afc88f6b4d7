"""Drives the packet engine's event loop, and names what keeps a run from ending."""

import time
from collections.abc import Callable

import numpy as np

from simflow.engine.cluster import Cluster
from simflow.engine.packets.network import MOST_RETRIES
from simflow.errors import InputError
from simflow.graph.tasks import NONE
from simflow.topology.links import describe_link
from simflow.units import format_time
from simflow_native.events import Loop
from simflow_native.jit import HEAD_START, Ints, Longs, lengthened
from simflow_native.packets.history import History
from simflow_native.packets.loop import advance
from simflow_native.packets.tables import NEVER, NO_PACKET, NS_PER_US, SAMPLE, PacketNet
from simflow_native.solver_tables import Solver

MAX_EVENTS = 8_000_000_000
_FIRST_INTERVAL_NS = 64
_MOST_SAMPLES, _LEAST_SAMPLES, _MOST_CELLS = 512, 16, 1 << 21
_SPARE_PACKETS = 64  # More than one event can add, apart from the start of a message.


def new_history(net: PacketNet, watched: Longs, start_ns: int) -> History:
    rows = int(np.clip(_MOST_CELLS // len(net.ports), _LEAST_SAMPLES, _MOST_SAMPLES)) // 2 * 2
    net.tally["sample_interval"] = _FIRST_INTERVAL_NS
    net.tally["sample_at"] = start_ns + _FIRST_INTERVAL_NS
    return History(
        np.zeros(rows, np.int64),
        np.zeros((rows, len(net.ports)), SAMPLE),
        watched,
        np.zeros((rows, len(watched) + 1), np.int64),
    )


class PacketRunner:
    def __init__(
        self,
        net: PacketNet,
        loop: Loop,
        solver: Solver,
        history: History,
        on_bytes: Callable[[int], None],
    ) -> None:
        """`on_bytes` is told now and then how many have been delivered."""
        self.net, self.cpu_s = net, 0.0
        self._state, self._on_bytes = (loop, solver, history), on_bytes
        streams = net.streams
        most = int((streams["end_connection"] - streams["first_connection"]).max())
        self._spare = _SPARE_PACKETS + 2 * most
        HEAD_START.wait()
        advance(net, *self._state, 0, NONE)  # Loads the kernel, which is no part of `cpu_s`.

    def run(self, stop_at_ns: int = NEVER) -> bool:
        """Returns whether anything is left to do at that time."""
        tally = self.net.tally[0]
        while tally["gave_up"] == NONE:
            if tally["used_packets"] + self._spare >= len(self.net.packets):
                self._grow()
            began_s, most_packets = time.thread_time(), len(self.net.packets) - self._spare - 1
            is_busy = advance(self.net, *self._state, stop_at_ns, most_packets)
            self.cpu_s += time.thread_time() - began_s
            if not is_busy or tally["now"] >= stop_at_ns:
                return is_busy
            if tally["events"] > MAX_EVENTS:
                raise InputError(
                    f"losses have taken this run past {MAX_EVENTS:,} events, which is the limit",
                    "Lower the error rate, or give the switches more buffer",
                )
            self._on_bytes(int(tally["delivered_bytes"]))
        return False

    def _grow(self) -> None:
        net, more = self.net, len(self.net.packets) + self._spare
        self.net = net._replace(
            packets=lengthened(net.packets, more),
            far=lengthened(net.far, more),
            telemetry=lengthened(net.telemetry, more * len(net.telemetry) // len(net.packets)),
        )


def check_ended(net: PacketNet, link: Ints, cluster: Cluster) -> None:
    tally, when = net.tally[0], format_time(net.tally[0]["now"] / NS_PER_US)
    if tally["gave_up"] != NONE:
        first = net.steps["port"][net.connections["first_step"][tally["gave_up"]]]
        raise InputError(
            f"by {when}, a flow from GPU {cluster.links.tail[link[first]]} had timed out "
            f"{MOST_RETRIES} times in a row, so a NIC would have given up; most packets were lost "
            f"at {describe_link(cluster.fabric, cluster.links, link[net.ports['drops'].argmax()])}",
            "Lower the error rate, or give the switches more buffer",
        )
    if len(stuck := np.flatnonzero(net.ports["is_paused"])):
        cycle = link[_cycle_of_pauses(net, int(stuck[0]))].tolist()
        nodes = " -> ".join(str(cluster.links.tail[each]) for each in [*cycle, cycle[0]])
        named = "; ".join(describe_link(cluster.fabric, cluster.links, each) for each in cycle)
        raise InputError(
            f"PFC deadlock by {when}, in the cycle of switches {nodes}. Each of these links is "
            f"paused by packets that wait for the next: {named}",
            "Route so that no path turns up after going down, or keep the queues short with a "
            "window (HAS_WIN 1) or a larger buffer",
        )


def _cycle_of_pauses(net: PacketNet, port: int) -> list[int]:
    """With no event left, a paused port's bytes wait at another one, so following them loops."""
    waits_for = {}
    for out in np.flatnonzero(net.ports["is_paused"] & ~net.ports["is_nic"]).tolist():
        packet = net.ports["first_queued"][out]
        while packet != NO_PACKET:
            waits_for[int(net.packets["port"][packet])] = out
            packet = net.packets["next"][packet]
    seen: dict[int, int] = {}
    while port not in seen:
        seen[port], port = len(seen), waits_for[port]
    return [*seen][seen[port] :]
