"""A sweep's results as files, written a few rows at a time."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, BinaryIO, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from simflow.report.table import printable, spreadsheet_text
from simflow.study.sweep.runner import Status
from simflow.study.sweep.store import StoredCase

RESULTS_FORMAT_VERSION = 1

_ROWS_AT_ONCE = 2048
_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}
_WHOLE = re.compile(r"-?(0|[1-9]\d{0,17})", re.A)
_DECIMAL = re.compile(r"-?\d{1,18}\.\d{1,18}", re.A)
_LAST = ("not_modelled", "warnings")
_SEQ1F1B_COLUMNS = {
    "micro_bsz": "micro_batch",
    "num_of_batch": "micro_batches",
    "seq_length": "seq",
    "vpp_size": "vpp",
    "tp_size": "tp",
    "pp_size": "pp",
    "sp_splits": "sp_splits",
    "model_size": "model_size",
    "split_strategy": "split_strategy",
    "dp_size": "dp",
    "throughput": "tokens_per_s",
    "memory_array": "memory_per_stage_gb",
    "one_step_time": "step_time_s",
    "Ngpus": "gpus",
    "tflops": "tflops_per_gpu",
}
_SEQ1F1B_MEASURED = ("tokens_per_s", "memory_per_stage_gb", "step_time_s", "tflops_per_gpu")


class Columns(NamedTuple):
    types: dict[str, type]
    """The inputs, the status, and then the results. Each has the type that holds all its values."""
    inputs: list[str]


def columns_of(rows: Iterable[StoredCase]) -> Columns:
    inputs: dict[str, set[type]] = defaultdict(set)
    results: dict[str, set[type]] = defaultdict(set)
    for row in rows:
        for name, text in row.inputs.items():
            inputs[name].add(_type_of(text))
        for name, value in row.outcome.values.items():
            results[name].add(type(value))
    types = {name: _common(kinds | results.pop(name, set())) for name, kinds in inputs.items()}
    types = {"case": int, **types, "status": str, "reason": str}
    types |= {name: _common(results[name]) for name in sorted(results, key=_LAST.__contains__)}
    return Columns(types, list(inputs))


def record_of(row: StoredCase, columns: Columns) -> dict[str, Any]:
    """A result that is also a key, such as `tp`, shows what ran if the case left it out."""
    own = {"case": row.number, "status": row.outcome.status, "reason": row.outcome.reason}
    values = row.outcome.values | row.inputs | own
    return {
        name: _as(kind, values[name]) if name in values else None
        for name, kind in columns.types.items()
    }


def write_results_csv(rows: Iterable[StoredCase], columns: Columns, file: TextIO) -> None:
    _write(file, [columns.types])
    _write(file, (record_of(row, columns).values() for row in rows))


def write_parquet(rows: Iterator[StoredCase], columns: Columns, file: BinaryIO) -> None:
    fields = [(name, _ARROW_TYPES[kind]) for name, kind in columns.types.items()]
    schema = pa.schema(fields, metadata={"simflow_format_version": str(RESULTS_FORMAT_VERSION)})
    with pq.ParquetWriter(file, schema) as writer:
        while records := [record_of(row, columns) for row in islice(rows, _ROWS_AT_ONCE)]:
            writer.write_table(pa.Table.from_pylist(records, schema))


def write_timings(rows: Iterable[StoredCase], file: TextIO) -> None:
    _write(file, [("case", "worker", "seconds", "resumed")])
    for number, _, outcome, is_resumed in rows:
        _write(file, [(number, outcome.worker, round(outcome.seconds, 6), is_resumed)])


def write_seq1f1b(rows: Iterable[StoredCase], file: TextIO) -> None:
    """The columns of the Seq1F1B repository's sweep script."""
    file.write(", ".join(_SEQ1F1B_COLUMNS) + "\n")
    _write(file, map(_seq1f1b_cells, rows))


def _seq1f1b_cells(row: StoredCase) -> list[Any]:
    values = row.inputs | row.outcome.values
    values.setdefault("model_size", values.get("model"))
    if str(values.get("sp_splits", 1)) == "1":
        values["split_strategy"] = "none"
    if row.outcome.status is not Status.OK:
        values |= dict.fromkeys(_SEQ1F1B_MEASURED, row.outcome.status.upper())
    return [values.get(name) for name in _SEQ1F1B_COLUMNS.values()]


def _write(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    """On one line, since not every spreadsheet keeps what follows a line break in its cell."""
    if not isinstance(value, str):
        return value
    return spreadsheet_text(value if value.isprintable() else printable(" ".join(value.split())))


def _type_of(text: str) -> type:
    """Text such as `007` or `1.10` stays text, as a number would not read back the same."""
    if text.lower() in ("true", "false"):
        return bool
    if _WHOLE.fullmatch(text):
        return int
    return float if _DECIMAL.fullmatch(text) and repr(float(text)) == text else str


def _common(kinds: set[type]) -> type:
    return float if kinds == {int, float} else str if len(kinds) > 1 else next(iter(kinds))


def _as(kind: type, value: Any) -> Any:
    if kind is str:  # A file's name may hold bytes that UTF-8 cannot.
        return str(value).encode(errors="backslashreplace").decode()
    return str(value).lower() == "true" if kind is bool else kind(value)
