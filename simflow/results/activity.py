"""What each pipeline stage did, and when."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Pass(NamedTuple):
    """One micro-batch through one stage's layers."""

    stage: int
    kind: str
    micro_batch: int
    start_us: float
    time_us: float
    chunk: int | None = None
    """In the model's order, where a stage has several."""
    slice: int | None = None
    """Of the sequence, where that is cut."""

    @property
    def place(self) -> str:
        """What follows the micro-batch's number in a label."""
        numbers = {"chunk": self.chunk, "slice": self.slice}
        return "".join(f", {name} {each}" for name, each in numbers.items() if each is not None)


class Span(NamedTuple):
    """One op."""

    stage: int
    lane: str
    title: str
    kind: str
    """`compute`, or the kind of group that communicates."""
    detail: str
    start_us: float
    time_us: float


@dataclass(frozen=True, eq=False)
class Activity:
    """Listed only on demand, since a step may have millions of ops."""

    passes: Callable[[], Iterator[Pass]]
    spans: Callable[[], Iterator[Span]]
    span_count: int
