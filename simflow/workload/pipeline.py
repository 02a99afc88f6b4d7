"""Joins blocks of ops into a program for each pipeline stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simflow.workload.graph import Lane, OpGraph, Ops, check_op_count, joined_ops, ops_table
from simflow.workload.simai.layers import GroupCollective
from simflow_native.jit import Longs

_MARK = ops_table()


class Passes(NamedTuple):
    """What the stages do, stage by stage and in order: each pass runs one block of ops."""

    stage: Longs
    block: Longs
    receives_from: Longs
    """The pass whose send it waits for, or -1."""


@dataclass(frozen=True, eq=False)
class Program:
    graph: OpGraph
    first_op: Longs
    """Pass p has ops first_op[p] to first_op[p + 1] - 1. The first only marks its start."""


def program_of(
    blocks: Sequence[Ops],
    communications: Sequence[GroupCollective],
    passes: Passes,
    newest_first: bool = False,
    sends_block: bool = False,
) -> Program:
    """A block's last op is its send. A pass that nothing receives from leaves that out. With
    `sends_block`, a stage's next pass waits for it."""
    lengths = np.array([1 + len(block.lane) for block in blocks])
    table = joined_ops([part for block in blocks for part in (_MARK, block)])
    ends = np.cumsum(lengths)
    has_send = table.lane[ends - 1] >= Lane.SEND_FORWARD
    receivers = np.flatnonzero(passes.receives_from >= 0)
    unused = has_send[passes.block]
    unused[passes.receives_from[receivers]] = False
    count = lengths[passes.block] - unused
    check_op_count(int(count.sum()))
    first_op = np.r_[0, np.cumsum(count)]
    shift = (ends - lengths)[passes.block] - first_op[:-1]
    before, after = first_op[passes.receives_from[receivers] + 1] - 1, first_op[receivers]
    if sends_block:
        sends = before[has_send[passes.block[passes.receives_from[receivers]]]]
        before, after = np.r_[before, sends], np.r_[after, sends + 1]
    graph = OpGraph(
        table.at(np.arange(first_op[-1]) + shift.repeat(count)),
        communications,
        passes.stage.repeat(count).astype(np.int32),
        (before, after),
        newest_first,
    )
    return Program(graph, first_op)


def alternating(units: int, warm_up: Longs) -> Longs:
    """order[s, i] is what stage s does i-th: 2u for unit u forward, 2u + 1 backward. It takes
    warm_up[s] forward, and then one of each in turn."""
    unit = np.arange(units)
    turn = np.empty((len(warm_up), 2 * units), np.int64)
    turn[:, 0::2], turn[:, 1::2] = 2 * unit, 2 * (unit + warm_up[:, None]) + 1
    return np.argsort(turn, axis=1, kind="stable")
