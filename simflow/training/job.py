"""A training job whose options are complete and checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache, cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from simflow.errors import InputError
from simflow.hardware.validation import Record
from simflow.names import Name
from simflow.training.checks import MismatchError, check_job
from simflow.training.defaults import completed
from simflow.training.names import SplitStrategy
from simflow.training.options import (
    JOB_OPTIONS,
    MAX_LAYERS,
    TOPICS,
    Batch,
    DataParallel,
    Kernels,
    Model,
    Parallel,
    Pipeline,
)
from simflow.workload.groups import ParallelLayout


@dataclass(frozen=True)
class Job:
    layout: ParallelLayout
    model: Model
    batch: Batch
    parallel: Parallel
    pipeline: Pipeline
    data: DataParallel
    kernels: Kernels

    @property
    def options(self) -> dict[str, Any]:
        topics = (self.model, self.batch, self.parallel, self.pipeline, self.data, self.kernels)
        return {name: value for topic in topics for name, value in vars(topic).items()}

    @property
    def padded_vocab(self) -> int:
        multiple = self.model.vocab_multiple * self.parallel.tp
        return -(-self.model.vocab // multiple) * multiple

    @cached_property
    def chunks(self) -> list[list[int]]:
        """The layers of each chunk, in the model's order. Chunk c is on stage c % pp."""
        noop, chunks, first = set(self.pipeline.noop_layers), [], 0
        for count in self.pipeline.chunk_layers:
            chunks.append([layer for layer in range(first, first + count) if layer not in noop])
            first += count
        return chunks

    @cached_property
    def slices(self) -> list[int]:
        """The tokens in each slice of a sequence. Outside Seq1F1B there is one."""
        multiple = self.parallel.cp * (self.parallel.tp if self.parallel.sequence_parallel else 1)
        return _slice_tokens(self.model, self.batch.seq, self.pipeline, multiple)

    def is_moe(self, layer: int) -> bool:
        return self.model.experts > 0 and layer >= self.model.dense_layers


def job_of(options: Mapping[str, Any], gpus: int | None) -> tuple[Job, list[str]]:
    """With notes on what was assumed. With no `gpus`, they follow from the layout."""
    given = checked_options(options)

    def works(name: str, value: int) -> bool:
        try:
            _job_of(given, value) if name == "gpus" else _job_of(given | {name: value}, gpus)
        except InputError:
            return False
        return True

    try:
        return _job_of(given, gpus)
    except MismatchError as error:
        error.works = works
        raise


def _job_of(given: dict[str, Any], gpus: int | None) -> tuple[Job, list[str]]:
    values, layout, notes = completed(given, gpus)
    topics: list[Any] = [
        topic(**{each.name: values[each.name] for each in fields(topic)}) for topic in TOPICS
    ]
    check_job(*topics[:4])
    job = Job(layout, *topics)
    _check_slices(job.slices, job.batch.seq)
    return job, notes


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """In their own types, without those that are None."""
    given = {name: value for name, value in options.items() if value is not None}
    record = _record_type()(**given)
    return {name: getattr(record, name) for name in given}


@cache
def _record_type() -> type[Record]:
    definitions: dict[str, Any] = {}
    for name, option in JOB_OPTIONS.items():
        kind: Any = option.type
        if kind in (int, float):
            kind = Annotated[kind, Field(ge=option.metadata["least"], le=option.metadata["most"])]
        elif kind == tuple[int, ...]:
            count = Annotated[int, Field(ge=0, le=MAX_LAYERS)]
            kind = Annotated[tuple[count, ...], BeforeValidator(_listed)]
        elif issubclass(kind, Name):
            kind = Annotated[kind, BeforeValidator(kind.parse)]
        definitions[name] = (kind, None)
    return create_model("JobOptions", __base__=Record, **definitions)


def _listed(value: object) -> object:
    return str(value).replace(",", " ").split() if isinstance(value, str | int) else value


def _slice_tokens(model: Model, seq: int, pipeline: Pipeline, multiple: int) -> list[int]:
    """How Seq1F1B (github.com/thunlp/Seq1F1B) cuts a sequence.

    Each slice is a multiple of `multiple` tokens. The first takes what rounding leaves.
    """
    count = pipeline.sp_splits
    if pipeline.split_strategy is SplitStrategy.AVERAGE:
        later = [seq // count // multiple * multiple] * (count - 1)
    else:
        later = _of_equal_work(model, seq, count, multiple)
    return [seq - sum(later), *later]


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


def _check_slices(slices: list[int], seq: int) -> None:
    if 0 in slices:
        count = len(slices)
        raise MismatchError(
            f"--sp-splits = {count} leaves slices of --seq = {seq} with no tokens",
            sp_splits=(count, [1 << power for power in range(count.bit_length())]),
        )
