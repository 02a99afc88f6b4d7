"""The result of `flows`."""

import pandas as pd
from pydantic import field_serializer

from simflow.results.base import Result
from simflow.results.flow_table import FlowTable, as_records
from simflow.results.traffic import summed_by_pair


class FlowsResult(Result):
    flows: pd.DataFrame
    """`src`, `dst`, `bytes`, `start_us`, `finish_us` and `bottleneck`, in input order."""
    total_us: float
    warnings: list[str]

    def traffic_matrix(self) -> pd.DataFrame:
        """The bytes from `src` to `dst`, for each pair of GPUs that has a flow."""
        return summed_by_pair(self.flows)

    @field_serializer("flows")
    def _as_records(self, flows: pd.DataFrame) -> list[dict[str, object]]:
        return as_records(flows)


def with_frame(table: FlowTable) -> FlowsResult:
    return FlowsResult(
        flows=pd.DataFrame(dict(table.flows)), total_us=table.total_us, warnings=table.warnings
    )
