"""Simulated flows as plain arrays, which can be printed and written without pandas."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import field_serializer

from simflow.results.congestion import ResultWithPackets

if TYPE_CHECKING:
    import pandas as pd


class FlowTable(ResultWithPackets):
    """Has the fields of `FlowsResult`, and the same JSON."""

    flows: Mapping[str, Any]
    """An array for each column."""
    total_us: float
    warnings: list[str]

    @field_serializer("flows")
    def _as_records(self, flows: Mapping[str, Any]) -> list[dict[str, object]]:
        return as_records(flows)


def as_records(flows: "Mapping[str, Any] | pd.DataFrame") -> list[dict[str, object]]:
    names = [*map(str, flows)]
    columns = (flows[name].tolist() for name in names)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
