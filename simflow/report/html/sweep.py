"""One collective's results in order of size."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

from simflow.results.collectives import BenchRow, OpResult
from simflow.results.comparison import ComparedSize
from simflow.units import bandwidth_gbs

Row = BenchRow | ComparedSize


@dataclass(frozen=True)
class Sweep:
    rows: Sequence[Row]
    bus_factor: float

    @classmethod
    def of(cls, rows: Sequence[Row], bus_factor: float) -> Self:
        """Without the rows of 0 bytes, which have no place on a log axis."""
        sending = (row for row in rows if row.bytes)
        return cls(sorted(sending, key=lambda row: row.bytes), bus_factor)

    def bound_busbw_gbs(self, row: Row) -> float | None:
        return self.bus_factor * bandwidth_gbs(row.bytes, row.bound_us) or None

    def regimes(self) -> list[list[Row]]:
        """The runs of sizes that share an algorithm, a protocol and a limit."""
        alike = groupby(
            self.rows, lambda row: (row.algorithm, row.protocol, row.bottleneck.partition(";")[0])
        )
        return [list(rows) for _, rows in alike]


def sweeps_of_ops(ops: Sequence[OpResult]) -> list[tuple[list[OpResult], Sweep]]:
    """The ops of each collective and group, and a sweep of the slowest at each size."""
    kinds: dict[object, list[OpResult]] = {}
    for op in ops:
        kinds.setdefault((op.collective, op.group, op.group_size), []).append(op)
    return [(alike, _slowest_by_size(alike)) for alike in kinds.values()]


def _slowest_by_size(ops: Sequence[OpResult]) -> Sweep:
    slowest = {op.bytes: op for op in sorted(ops, key=lambda op: op.time_us)}
    return Sweep.of([*slowest.values()], ops[0].collective.bus_factor(ops[0].group_size))
