"""Reads a CSV file of bare transfers."""

import io

import pandas as pd

from simflow.files import StrPath, read_text

MAX_FLOW_FILE_MIB = 2048


def read_flows(path: StrPath) -> pd.DataFrame:
    """The file's `src`, `dst`, `bytes` and `start_us` columns, indexed by line number."""
    table = pd.read_csv(
        io.StringIO(read_text(path, MAX_FLOW_FILE_MIB)), float_precision="round_trip"
    )
    table.index += 2
    return table
