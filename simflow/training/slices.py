"""How Seq1F1B cuts a sequence (github.com/thunlp/Seq1F1B)."""

import math

from simflow.training.misfit import MisfitError
from simflow.training.names import SplitStrategy
from simflow.training.options import Model, Pipeline


def slice_tokens(model: Model, seq: int, pipeline: Pipeline, multiple: int) -> list[int]:
    """Each is a multiple of `multiple`. The first takes what rounding leaves."""
    count = pipeline.sp_splits
    if pipeline.split_strategy is SplitStrategy.AVERAGE:
        later = [seq // count // multiple * multiple] * (count - 1)
    else:
        later = _of_equal_work(model, seq, count, multiple)
    return [seq - sum(later), *later]


def check_slices(slices: list[int], seq: int) -> None:
    if 0 in slices:
        count = len(slices)
        raise MisfitError(
            f"--sp-splits = {count} leaves slices of --seq = {seq} with no tokens",
            sp_splits=(count, [1 << power for power in range(count.bit_length())]),
        )


def _of_equal_work(model: Model, seq: int, count: int, multiple: int) -> list[int]:
    """By the fork's estimate: n tokens that end at z cost linear * n + square * (n z - n^2 / 2)."""
    hidden, layers = model.hidden, model.layers
    linear = 4 * hidden * model.vocab + layers * (8 * hidden**2 + 4 * hidden * model.ffn)
    square = layers * (4 * hidden + 3 * model.heads)
    work = (linear * seq + square * seq**2 / 2) / count
    later: list[int] = []
    for _ in range(count - 1):
        slope = linear + square * (seq - sum(later))
        tokens = (slope - math.sqrt(slope**2 - 2 * square * work)) / square
        later.insert(0, int(tokens) // multiple * multiple)
    return later
