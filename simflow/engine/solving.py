"""Small conveniences around the event loop."""

import numpy as np

from simflow_native import events
from simflow_native.jit import Floats
from simflow_native.maxmin import Streams
from simflow_native.redundancy import without_redundant_links


def independent_messages(sizes: Floats, latency_us: Floats) -> events.Messages:
    """One message a stream."""
    count = len(sizes)
    return events.Messages(
        np.arange(count, dtype=np.int32),
        sizes,
        latency_us,
        np.zeros(count + 1, np.int64),
        np.empty(0, np.int32),
    )


def finish_times(capacity: Floats, streams: Streams, sizes: Floats) -> Floats:
    messages = independent_messages(sizes, np.zeros(len(sizes)))
    return events.simulate(*without_redundant_links(capacity, streams), messages).arrival
