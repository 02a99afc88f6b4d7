"""The order in which each pipeline stage takes its passes."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from simflow.training.names import Schedule
from simflow.training.options import Pipeline
from simflow.workload.pipeline import alternating
from simflow_native.jit import Longs


class PassKind(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    INPUT_GRADIENT = 2
    """A backward pass that leaves its weight gradients for later."""
    WEIGHT_GRADIENT = 3
    RECOMPUTE = 4
    """The forward work of the backward pass after it, done while its gradient is on the way."""

    @property
    def title(self) -> str:
        return self.name.lower().replace("_", " ")


class Order(NamedTuple):
    """Passes, stage by stage."""

    stage: Longs
    kind: Longs
    chunk: Longs
    """In the model's order, so that it is on stage chunk % pp."""
    micro_batch: Longs
    slice: Longs

    def at(self, chosen: np.ndarray) -> "Order":
        return Order._make(column[chosen] for column in self)


def fixed_order(pipeline: Pipeline, stages: int, micro_batches: int) -> Order:
    """Of every schedule but zero-bubble: some forward passes, then one of each, then the rest."""
    chunks, slices = pipeline.vpp, pipeline.sp_splits
    units, later = micro_batches * chunks * slices, stages - 1 - np.arange(stages)
    warm_up = (2 * later + (chunks - 1) * stages if chunks > 1 else later) + slices - 1
    if pipeline.schedule is Schedule.GPIPE:
        warm_up = np.full(stages, units)
    unit, is_backward = np.divmod(alternating(units, warm_up).ravel(), 2)
    stage = np.arange(stages).repeat(2 * units)
    turn, among = np.divmod(unit, stages * chunks)
    own_chunk = np.where(is_backward, chunks - 1 - among // stages, among // stages)
    micro_batch, piece = np.divmod(turn * stages + unit % stages, slices)
    piece = np.where(is_backward, slices - 1 - piece, piece)
    order = Order(stage, is_backward, own_chunk * stages + stage, micro_batch, piece)
    if pipeline.nanopipe:
        # The first gradients then reach stage 0 sooner, and later stages catch up as it drains.
        order = _with_deferred(order, (is_backward == 1) & (unit < stage))
    return order


def _with_deferred(order: Order, chosen: np.ndarray) -> Order:
    """The chosen backward passes leave their weight gradients until the stage has no other."""
    later = order.at(chosen)._replace(kind=np.full(chosen.sum(), PassKind.WEIGHT_GRADIENT))
    order = order._replace(kind=np.where(chosen, PassKind.INPUT_GRADIENT, order.kind))
    both = Order._make(map(np.concatenate, zip(order, later, strict=True)))
    return both.at(np.argsort(both.stage, kind="stable"))


def with_early_recompute(order: Order) -> Order:
    is_backward = np.isin(order.kind, (PassKind.BACKWARD, PassKind.INPUT_GRADIENT))
    index = np.arange(len(is_backward)).repeat(1 + is_backward)
    both, is_added = order.at(index), np.diff(index, append=-1) == 0
    return both._replace(kind=np.where(is_added, PassKind.RECOMPUTE, both.kind))
