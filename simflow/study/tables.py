"""A sweep's results as files, written a few rows at a time."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, BinaryIO, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from simflow.report.csv_file import spreadsheet_text
from simflow.study.store import Row
from simflow.study.tasks import Status

RESULTS_FORMAT_VERSION = 1

Columns = dict[str, type]

_ROWS_AT_ONCE = 2048
_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}
_WHOLE = re.compile(r"-?(0|[1-9]\d{0,17})", re.A)
_DECIMAL = re.compile(r"-?\d{1,18}\.\d{1,18}", re.A)
_LAST = ("not_modelled", "warnings")
_SEQ1F1B_HEADER = (
    "micro_bsz, num_of_batch, seq_length, vpp_size, tp_size, pp_size, sp_splits, model_size, "
    "split_strategy, dp_size, throughput, memory_array, one_step_time, Ngpus, tflops"
)


def columns_of(rows: Iterable[Row]) -> Columns:
    """The inputs, the status, and then the results. Each has the type that holds all its values."""
    inputs: dict[str, set[type]] = {}
    results: dict[str, set[type]] = {}
    for row in rows:
        for name, text in row.inputs.items():
            inputs.setdefault(name, set()).add(_type_of(text))
        for name, value in row.outcome.values.items():
            results.setdefault(name, set()).add(type(value))
    first: dict[str, set[type]] = {"case": {int}, **inputs, "status": {str}, "reason": {str}}
    names = [*first, *sorted(results, key=lambda name: name in _LAST)]
    kinds = {name: first.get(name, set()) | results.get(name, set()) for name in names}
    return {
        name: float if found == {int, float} else str if len(found) > 1 else found.pop()
        for name, found in kinds.items()
    }


def record_of(row: Row, columns: Columns) -> dict[str, Any]:
    """A result that is also an input, such as `tp`, shows what ran."""
    outcome = row.outcome
    values = (
        row.inputs
        | outcome.values
        | {"case": row.number, "status": outcome.status, "reason": outcome.reason}
    )
    return {
        name: _as(kind, values[name]) if name in values else None for name, kind in columns.items()
    }


def write_results_csv(rows: Iterable[Row], columns: Columns, file: TextIO) -> None:
    _write(file, [list(columns)])
    _write(file, (record_of(row, columns).values() for row in rows))


def write_parquet(rows: Iterator[Row], columns: Columns, file: BinaryIO) -> None:
    fields = [(name, _ARROW_TYPES[kind]) for name, kind in columns.items()]
    schema = pa.schema(fields, metadata={"simflow_format_version": str(RESULTS_FORMAT_VERSION)})
    with pq.ParquetWriter(file, schema) as writer:
        while records := [record_of(row, columns) for row in islice(rows, _ROWS_AT_ONCE)]:
            writer.write_table(pa.Table.from_pylist(records, schema))


def write_timings(rows: Iterable[Row], file: TextIO) -> None:
    _write(file, [("case", "worker", "seconds", "resumed")])
    _write(
        file,
        ((r.number, r.outcome.worker, round(r.outcome.seconds, 6), r.is_resumed) for r in rows),
    )


def write_seq1f1b(rows: Iterable[Row], file: TextIO) -> None:
    """The columns of the Seq1F1B repository's sweep script."""
    file.write(f"{_SEQ1F1B_HEADER}\n")
    _write(file, map(_seq1f1b_cells, rows))


def _seq1f1b_cells(row: Row) -> list[Any]:
    values: Mapping[str, Any] = row.inputs | row.outcome.values
    layout = ("micro_batch", "micro_batches", "seq", "vpp", "tp", "pp", "sp_splits")
    split = "none" if str(values.get("sp_splits", 1)) == "1" else values.get("split_strategy")
    toks, memory, time_s, tflops = (
        values.get(name) if row.outcome.status is Status.OK else row.outcome.status.upper()
        for name in ("tokens_per_s", "memory_per_stage_gb", "step_time_s", "tflops_per_gpu")
    )
    model = values.get("model_size", values.get("model"))
    return [
        *map(values.get, layout),
        model,
        split,
        values.get("dp"),
        toks,
        memory,
        time_s,
        values.get("gpus"),
        tflops,
    ]


def _write(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(
        [
            spreadsheet_text(cell.replace("\r", " ")) if isinstance(cell, str) else cell
            for cell in row
        ]
        for row in rows
    )


def _type_of(text: str) -> type:
    if text.lower() in ("true", "false"):
        return bool
    return int if _WHOLE.fullmatch(text) else float if _DECIMAL.fullmatch(text) else str


def _as(kind: type, value: Any) -> Any:
    if kind is str:  # A file's name may hold bytes that UTF-8 cannot.
        return str(value).encode(errors="backslashreplace").decode()
    return str(value).lower() == "true" if kind is bool else kind(value)
