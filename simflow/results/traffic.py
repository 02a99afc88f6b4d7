"""Who sent how much to whom."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from simflow.errors import InputError
from simflow.results.base import ResultWithNotes

if TYPE_CHECKING:
    import pandas as pd

MAX_EXPORTED_FLOWS = 10_000_000


@dataclass(frozen=True, eq=False)
class OpTraffic:
    """The connections of one op. Ops with the same pattern share their arrays."""

    name: str
    phase: str
    start_us: float
    finish_us: float
    source: NDArray[np.int32]
    destination: NDArray[np.int32]
    share: NDArray[np.float64]
    bytes_per_share: float


def check_flow_count(count: int) -> None:
    if count > MAX_EXPORTED_FLOWS:
        raise InputError(
            f"that is {count:,} flows to export, over the limit of {MAX_EXPORTED_FLOWS:,}",
            "Export fewer sizes, rows or GPUs",
        )


class ResultWithTraffic(ResultWithNotes):
    traffic: Sequence[OpTraffic] | None = Field(None, exclude=True, repr=False)
    """Not public: read it through the two methods."""

    def flows(self) -> "pd.DataFrame":
        """One row for each connection of each op, with the op's start and finish."""
        import pandas as pd

        ops = self._recorded()
        counts = [len(op.source) for op in ops]
        check_flow_count(sum(counts))
        columns = _pair_columns(ops, [op.bytes_per_share for op in ops])
        for field in ("start_us", "finish_us", "name", "phase"):
            columns[field] = np.array([getattr(op, field) for op in ops], object).repeat(counts)
        return pd.DataFrame(columns).infer_objects()

    def traffic_matrix(self) -> "pd.DataFrame":
        """The bytes from `src` to `dst`, for each pair of GPUs that exchanged any."""
        import pandas as pd

        total: dict[int, float] = {}
        layouts = {id(op.share): op for op in self._recorded()}
        for op in self._recorded():
            total[id(op.share)] = total.get(id(op.share), 0.0) + op.bytes_per_share
        return summed_by_pair(pd.DataFrame(_pair_columns([*layouts.values()], [*total.values()])))

    def _recorded(self) -> Sequence[OpTraffic]:
        if self.traffic is None:
            raise InputError("the traffic was not recorded", "Pass record_traffic=True")
        return self.traffic


def summed_by_pair(flows: "pd.DataFrame") -> "pd.DataFrame":
    return flows.groupby(["src", "dst"], as_index=False)[["bytes"]].sum()


def _pair_columns(ops: Sequence[OpTraffic], scales: Sequence[float]) -> dict[str, np.ndarray]:
    none = np.empty(0, np.int32)
    sizes = (op.share * scale for op, scale in zip(ops, scales, strict=True))
    return {
        "src": np.concatenate([none, *(op.source for op in ops)]),
        "dst": np.concatenate([none, *(op.destination for op in ops)]),
        "bytes": np.concatenate([none, *sizes]),
    }
