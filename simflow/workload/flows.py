"""Lists of bare transfers, and their task graph."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError, quoted
from simflow.graph.tasks import NONE, Communication, Members, TaskGraph, task_table
from simflow.names import Collective
from simflow.units import MAX_SIZE_BYTES

if TYPE_CHECKING:
    import pandas as pd

MAX_FLOWS = 5_000_000
MAX_START_US = 1e12
COLUMNS = ("src", "dst", "bytes", "start_us")


class FlowRows(NamedTuple):
    """The numbers in a file of flows, not yet checked. `start_us` may be absent."""

    columns: dict[str, NDArray[np.float64]]
    lines: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class FlowList:
    source: NDArray[np.int32]
    destination: NDArray[np.int32]
    size_bytes: NDArray[np.float64]
    start_us: NDArray[np.float64]


def flows_graph(flows: FlowList) -> TaskGraph:
    """Each flow is a task that waits only for its release."""
    count, sizes = len(flows.source), flows.size_bytes
    pairs = Members(np.stack([flows.source, flows.destination], axis=1), parts=count, one_way=True)
    sent = Communication(Collective.SENDRECV, pairs, int(sizes.max()), sizes[:, None], is_bare=True)
    tasks = task_table(
        count, queue=NONE, communication=0, part=np.arange(count), release_us=flows.start_us
    )
    return TaskGraph(tasks, [sent])


def checked_flows(table: "pd.DataFrame | FlowRows", gpus: int, path: str | None = None) -> FlowList:
    """The flows of a caller's frame, or of the file at `path`. `start_us` may be left out."""
    for name in COLUMNS[:3]:
        if name not in table.columns:
            raise InputError(f"there is no {name} column", f"Give {','.join(COLUMNS)}", path)
    count = len(table.lines if isinstance(table, FlowRows) else table)
    if not 0 < count <= MAX_FLOWS:
        raise InputError(f"there are {count:,} flows", f"Give 1 to {MAX_FLOWS:,}", path)

    def column(name: str, highest: float, whole: bool, fix: str) -> NDArray[np.float64]:
        if name not in table.columns:
            return np.zeros(count)
        values = table.columns[name] if isinstance(table, FlowRows) else _numbers(table[name])
        good = (values >= 0) & (values <= highest) & ((values == np.floor(values)) | (not whole))
        if good.all():
            return values
        row = int(np.argmin(good))
        cell = values[row] if isinstance(table, FlowRows) else table[name].iloc[row]
        cause = f"{name} is {quoted(str(cell).removesuffix('.0'))}"
        if isinstance(table, FlowRows):
            raise InputError(cause, fix, path, int(table.lines[row]))
        raise InputError(f"in row {table.index[row]}, {cause}", fix)

    gpu_fix = f"The fabric's GPUs are 0-{gpus - 1}"
    return FlowList(
        column("src", gpus - 1, True, gpu_fix).astype(np.int32),
        column("dst", gpus - 1, True, gpu_fix).astype(np.int32),
        column("bytes", MAX_SIZE_BYTES, False, "Sizes run from 0 to 1 PiB"),
        column("start_us", MAX_START_US, False, f"Start times run from 0 to {MAX_START_US:g}"),
    )


def _numbers(cells: "pd.Series") -> NDArray[np.float64]:
    import pandas as pd

    return pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, copy=True)
