"""The result of `flows`."""

import pandas as pd
from pydantic import field_serializer

from simflow.results.congestion import ResultWithPackets
from simflow.results.flow_table import FlowTable, as_records
from simflow.results.traffic import summed_by_pair


class FlowsResult(ResultWithPackets):
    flows: pd.DataFrame
    """`src`, `dst`, `bytes`, `start_us`, `finish_us` and `bottleneck`, in input order. The
    packet engine adds `fair_share_finish_us`."""
    total_us: float
    warnings: list[str]

    def traffic_matrix(self) -> pd.DataFrame:
        """The bytes from `src` to `dst`, for each pair of GPUs that has a flow."""
        return summed_by_pair(self.flows)

    @field_serializer("flows")
    def _as_records(self, flows: pd.DataFrame) -> list[dict[str, object]]:
        return as_records(flows)


def with_frame(table: FlowTable) -> FlowsResult:
    return FlowsResult.model_validate(dict(table) | {"flows": pd.DataFrame(dict(table.flows))})
