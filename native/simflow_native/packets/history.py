"""Samples of the ports and of some connections, evenly spaced over a run of unknown length."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow_native.jit import Longs, Records, outlined
from simflow_native.packets.tables import PacketNet


class History(NamedTuple):
    """Each table has a row for each sample, of which there is room for an even number."""

    times: Longs
    ports: Records
    watched: Longs
    """Connections."""
    received: NDArray[np.int64]
    """Their bytes so far, and in a last column those of all connections."""


@outlined
def take_sample(net: PacketNet, history: History) -> None:
    """When the tables are full, every other sample is dropped, and they come half as often."""
    tally = net.tally[0]
    row, time = tally["samples"], tally["sample_at"]
    history.times[row] = time
    for port in range(len(net.ports)):
        out, sample = net.ports[port], history.ports[row, port]
        sample["peak_bytes"], sample["sent_bytes"] = out["peak_bytes"], out["sent_bytes"]
        sample["paused_for"] = out["paused_for"] + out["is_paused"] * (time - out["paused_at"])
        out["peak_bytes"] = out["queued_bytes"]
    for column in range(len(history.watched)):
        history.received[row, column] = net.connections[history.watched[column]]["received"]
    history.received[row, len(history.watched)] = tally["delivered_bytes"]
    tally["samples"] += 1
    if tally["samples"] == len(history.times):
        tally["samples"] //= 2
        tally["sample_interval"] *= 2
        for row in range(tally["samples"]):
            _merge(history, row)
    tally["sample_at"] += tally["sample_interval"]


@outlined
def _merge(history: History, row: int) -> None:
    history.times[row] = history.times[2 * row + 1]
    for port in range(history.ports.shape[1]):
        earlier = history.ports[2 * row, port]["peak_bytes"]
        history.ports[row, port] = history.ports[2 * row + 1, port]
        history.ports[row, port]["peak_bytes"] = max(
            history.ports[row, port]["peak_bytes"], earlier
        )
    for column in range(history.received.shape[1]):
        history.received[row, column] = history.received[2 * row + 1, column]
