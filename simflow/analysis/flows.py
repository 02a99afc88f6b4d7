"""Boils any number of simulated flows down to what one page can show."""

import numpy as np
import pandas as pd

from simflow.results.flow_summary import Dots, FlowLimit, FlowSummary, ListedFlow
from simflow.results.flow_table import FlowTable
from simflow.units import BYTES_PER_US_PER_GBPS

_MOST_ROWS, _MOST_STEPS, _CELLS_ACROSS = 20, 256, 80


def flow_summary(table: FlowTable) -> FlowSummary:
    flows = pd.DataFrame(dict(table.flows))
    flows["number"], flows["time_us"] = flows.index + 1, flows.finish_us - flows.start_us
    sends = (flows.bytes > 0) & (flows.time_us > 0)
    flows["gbps"] = (flows.bytes / flows.time_us / BYTES_PER_US_PER_GBPS).where(sends)
    has_packets = table.congestion is not None
    times = ["start_us", "finish_us", *["fair_share_finish_us"] * has_packets]
    by_size = ["time_us", *["slowdown"] * has_packets] if flows.bytes.nunique() > 1 else []
    pairs = [("bytes", name) for name in by_size]
    if has_packets:
        fair_us = flows.fair_share_finish_us - flows.start_us
        flows["slowdown"] = (flows.time_us / fair_us).where(sends & (fair_us > 0))
        pairs.append(("fair_share_finish_us", "finish_us"))
    ranks = np.unique(np.linspace(0, len(flows) - 1, _MOST_STEPS).round().astype(int))
    worst = flows.nlargest(_MOST_ROWS, "slowdown" if has_packets else "finish_us")
    listed = worst[[name for name in ListedFlow._fields if name in worst]].replace(np.nan, None)
    median_us, p99_us = np.quantile(flows.time_us, [0.5, 0.99], method="inverted_cdf")
    limits = _limits(flows[sends])
    return FlowSummary(
        **{name: value for name, value in table if name != "flows"},
        count=len(flows),
        bytes=flows.bytes.astype(float).sum(),
        median_us=median_us,
        p99_us=p99_us,
        counts=(ranks + 1).tolist(),
        reached_us={name: np.sort(flows[name])[ranks].tolist() for name in times},
        dots={y: _dots(flows, x, y) for x, y in pairs},
        limits=[FlowLimit(*row) for row in limits.head(_MOST_ROWS).itertuples()],
        limit_count=len(limits),
        worst=[ListedFlow(*row) for row in listed.itertuples(index=False)],
    )


def _limits(flows: pd.DataFrame) -> pd.DataFrame:
    """The columns of `FlowLimit`."""
    return (
        flows.astype({"bytes": float})
        .groupby("bottleneck", sort=False)
        .agg(
            {
                "number": "size",
                "bytes": "sum",
                "time_us": "sum",
                "gbps": "median",
                "finish_us": "max",
            }
        )
        .sort_values("time_us", ascending=False, kind="stable")
    )


def _dots(flows: pd.DataFrame, x: str, y: str) -> Dots:
    """One flow from each cell of a grid, so that no outlier is lost. Against size, the grid is
    logarithmic."""
    if x == "bytes":
        flows = flows[(flows[x] > 0) & (flows[y] > 0)]
    if flows.empty:
        return Dots([], [], [], [])
    points = flows[[x, y]].to_numpy(float)
    points = np.log(points) if x == "bytes" else points
    spread = np.ptp(points, axis=0)
    cell = ((points - points.min(axis=0)) / np.where(spread, spread, 1) * _CELLS_ACROSS).astype(int)
    _, first, count = np.unique(
        cell @ [_CELLS_ACROSS + 1, 1], return_index=True, return_counts=True
    )
    kept = flows.iloc[first]
    return Dots(kept[x].tolist(), kept[y].tolist(), kept.number.tolist(), count.tolist())
