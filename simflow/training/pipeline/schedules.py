"""The order in which each pipeline stage takes its passes.

Zero-bubble schedules (arXiv 2401.10241) fill idle time with weight gradients. DualPipeV
(github.com/deepseek-ai/DualPipe) does too, and runs forward and backward passes in pairs.
"""

import heapq
from collections import Counter, deque
from collections.abc import Sequence
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np

from simflow.training.job import Job
from simflow.training.options import Pipeline, PipelineSchedule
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
    PAIR = 5
    """A forward pass, which also does the work of the backward pass after it."""
    PAIRED_BACKWARD = 6
    """That backward pass, of which only the send is left."""
    PAIR_TAIL = 7
    """The weight gradients that a pair puts off until it has sent."""

    @property
    def title(self) -> str:
        titles = {PassKind.PAIR: "forward and backward", PassKind.PAIR_TAIL: "weight gradient"}
        return titles.get(self, self.name.lower().replace("_", " "))


FORWARD_KINDS = (PassKind.FORWARD, PassKind.PAIR)
BACKWARD_KINDS = (PassKind.BACKWARD, PassKind.INPUT_GRADIENT, PassKind.PAIRED_BACKWARD)
"""Those that make the gradient of a chunk's input."""
_BY_LETTER = {
    "F": PassKind.FORWARD,
    "B": PassKind.BACKWARD,
    "I": PassKind.INPUT_GRADIENT,
    "W": PassKind.WEIGHT_GRADIENT,
    "P": PassKind.PAIR,
    "Q": PassKind.PAIRED_BACKWARD,
}


class Order(NamedTuple):
    """Passes, stage by stage."""

    stage: Longs
    kind: Longs
    chunk: Longs
    """In the model's order."""
    micro_batch: Longs
    slice: Longs

    def at(self, chosen: np.ndarray) -> "Order":
        return Order._make(column[chosen] for column in self)


def fixed_order(job: Job, micro_batches: int) -> Order:
    """Of every schedule but zero-bubble."""
    pipeline, stages, parallel = job.pipeline, job.parallel.pp, job.parallel
    if pipeline.schedule is PipelineSchedule.DUALPIPE_V:
        return dualpipe_v_order(stages, micro_batches)
    order = alternating_order(pipeline, stages, micro_batches, parallel.ep_overlap)
    return _with_tails(order) if parallel.ep_overlap and parallel.delay_wgrad else order


def alternating_order(pipeline: Pipeline, stages: int, micro_batches: int, pairs: bool) -> Order:
    """Some forward passes, then one of each, then the rest. A pair's backward pass must be of an
    earlier micro-batch, which takes one more forward pass to begin with."""
    chunks, slices, group = pipeline.vpp, pipeline.sp_splits, pipeline.micro_batch_group
    units, later = micro_batches * chunks * slices, stages - 1 - np.arange(stages)
    warm_up = (2 * later + (chunks - 1) * group if chunks > 1 else later) + slices - 1 + pairs
    if pipeline.schedule is PipelineSchedule.GPIPE:
        warm_up = np.full(stages, units)
    unit, is_backward = np.divmod(alternating(units, warm_up).ravel(), 2)
    stage = np.arange(stages).repeat(2 * units)
    turn, among = np.divmod(unit, group * chunks)
    passed, item = np.divmod(among, np.minimum(group, micro_batches * slices - turn * group))
    own_chunk = np.where(is_backward, chunks - 1 - passed, passed)
    micro_batch, piece = np.divmod(turn * group + item, slices)
    piece = np.where(is_backward, slices - 1 - piece, piece)
    kind = is_backward
    if pairs:
        is_paired = np.where(is_backward, unit < units - warm_up[stage], unit >= warm_up[stage])
        kind = is_backward + PassKind.PAIR * is_paired
    order = Order(stage, kind, own_chunk * stages + stage, micro_batch, piece)
    if pipeline.nanopipe:
        # The first gradients then reach stage 0 sooner, and later stages catch up as it drains.
        order = _with_deferred(order, (is_backward == 1) & (unit < stage))
    return order


def _with_tails(order: Order) -> Order:
    index = np.arange(len(order.kind)).repeat(1 + (order.kind == PassKind.PAIRED_BACKWARD))
    both, is_added = order.at(index), np.diff(index, prepend=-1) == 0
    return both._replace(kind=np.where(is_added, PassKind.PAIR_TAIL, both.kind))


def dualpipe_v_order(stages: int, micro_batches: int) -> Order:
    """Stage r has chunks r (0 below) and 2p - 1 - r (1). F is a forward pass, B a backward one, I
    its input gradient, W the oldest weight gradient that is owed, and P with Q a pair."""
    rows = []
    for stage in range(stages):
        later, own = stages - stage - 1, stage + 1
        steady = ["P0", "Q1", "P1", "Q0"] * (micro_batches - 2 * stages + own)
        if not later:  # The first pair's gradient is not there yet.
            steady[:2] = "F0", "B1"
        draining = ["BI"[turn >= own] + "10"[turn % 2] for turn in range(2 * own)]
        program = ["F0"] * 2 * later + ["F0", "F1"] * own + ["I1", "W0", "F1"] * later + steady
        program += ["B1", "P1", "Q0"] * later + draining + ["W0", "I0"] * later + ["W0"] * own
        done: Counter[tuple[bool, int]] = Counter()
        owed: deque[tuple[int, int]] = deque()
        for letter, side in map(tuple, program):
            chunk = stage if side == "0" else 2 * stages - 1 - stage
            if letter == "W":
                chunk, micro_batch = owed.popleft()
            else:
                micro_batch = done[letter in "FP", chunk]
                done[letter in "FP", chunk] += 1
            if letter == "I":
                owed.append((chunk, micro_batch))
            rows.append((stage, _BY_LETTER[letter], chunk, micro_batch, 0))
    return Order._make(np.array(rows, np.int64).T)


def _with_deferred(order: Order, chosen: np.ndarray) -> Order:
    """The chosen backward passes leave their weight gradients until the stage has no other."""
    later = order.at(chosen)._replace(kind=np.full(chosen.sum(), PassKind.WEIGHT_GRADIENT))
    order = order._replace(kind=np.where(chosen, PassKind.INPUT_GRADIENT, order.kind))
    both = Order._make(map(np.concatenate, zip(order, later, strict=True)))
    return both.at(np.argsort(both.stage, kind="stable"))


def with_early_recompute(job: Job, order: Order) -> Order:
    """Recomputation as a pass before each backward pass, if the job recomputes early."""
    if not job.pipeline.recompute_early:
        return order
    is_backward = np.isin(order.kind, (PassKind.BACKWARD, PassKind.INPUT_GRADIENT))
    index = np.arange(len(is_backward)).repeat(1 + is_backward)
    both, is_added = order.at(index), np.diff(index, append=-1) == 0
    return both._replace(kind=np.where(is_added, PassKind.RECOMPUTE, both.kind))


_F, _B, _W = range(3)
_KINDS = np.array([PassKind.FORWARD, PassKind.INPUT_GRADIENT, PassKind.WEIGHT_GRADIENT])
_ROUNDING = 1e-9


def split_passes(stages: int, micro_batches: int) -> Order:
    """Each stage's forward passes, then their input gradients, then their weight gradients."""
    stage, kind, micro_batch = np.indices((stages, len(_KINDS), micro_batches)).reshape(3, -1)
    return Order(stage, _KINDS[kind], stage, micro_batch, 0 * stage)


class PassCosts(NamedTuple):
    pass_us: Sequence[Sequence[float]]
    """Per stage: forward, input gradient and weight gradient."""
    send_us: float
    deferred_share: float
    """Of a micro-batch's memory, what stays between its two gradients."""


def zero_bubble_order(costs: PassCosts, micro_batches: int, most_stored: int) -> Order:
    """The best of three schedules, in which no stage stores over `most_stored` passes."""
    tried = (_StageRun(costs, micro_batches, most_stored, rule) for rule in _Rule)
    kind = np.array(min(tried, key=lambda each: each.longest_us).passes)
    micro_batch = sum((np.cumsum(kind == each, axis=1) - 1) * (kind == each) for each in range(3))
    stage = np.arange(len(kind)).repeat(kind.shape[1])
    return Order(stage, _KINDS[kind.ravel()], stage, np.ravel(micro_batch), np.zeros_like(stage))


class _Rule(Enum):
    """What a free stage takes next."""

    ALTERNATING = auto()
    """As GRADIENT_FIRST, but a forward pass goes first after a gradient."""
    GRADIENT_FIRST = auto()
    """An input gradient that has arrived, else a forward pass that fits, else a weight gradient."""
    HAND_MADE = auto()
    """The paper's ZB-H1: 1F1B, in which stage r keeps r weight gradients back."""


class _StageRun:
    """Plays one rule through."""

    def __init__(self, costs: PassCosts, micro_batches: int, most_stored: int, rule: _Rule) -> None:
        self._costs, self._micro_batches, self._most_stored = costs, micro_batches, most_stored
        self._rule = rule
        choice = self._hand_made if rule is _Rule.HAND_MADE else self._greedy
        stages = len(costs.pass_us)
        self.passes: list[list[int]] = [[] for _ in range(stages)]
        self._done = [[0, 0, 0] for _ in range(stages)]
        self._arrival_us: list[tuple[list[float], ...]] = [([], []) for _ in range(stages)]
        self._arrival_us[0][_F].extend([0.0] * micro_batches)
        self._latest = [_B] * stages
        first_us: dict[int, float] = {}
        free_us, wakes = [0.0] * stages, [(0.0, 0)]
        while wakes:
            now_us, stage = heapq.heappop(wakes)
            if now_us < free_us[stage] or (kind := choice(stage, now_us)) is None:
                continue
            first_us.setdefault(stage, now_us)
            self.passes[stage].append(kind)
            self._done[stage][kind] += 1
            free_us[stage] = end_us = now_us + costs.pass_us[stage][kind]
            heapq.heappush(wakes, (end_us, stage))
            if kind == _W:
                continue
            self._latest[stage], receiver = kind, stage + (1 if kind == _F else -1)
            if receiver == stages:
                self._arrival_us[stage][_B].append(end_us)
            elif receiver >= 0:
                self._arrival_us[receiver][kind].append(end_us + costs.send_us)
                heapq.heappush(wakes, (end_us + costs.send_us, receiver))
        self.longest_us = max(free_us[stage] - first_us[stage] for stage in range(stages))

    def _has_arrived(self, stage: int, kind: int, now_us: float) -> bool:
        coming_us, done = self._arrival_us[stage][kind], self._done[stage][kind]
        return done < len(coming_us) and coming_us[done] <= now_us * (1 + _ROUNDING)

    def _hand_made(self, stage: int, now_us: float) -> int | None:
        done, total = self._done[stage], self._micro_batches
        if done[_B] - done[_W] > (stage if done[_B] < total else 0):
            return _W
        kind = _F if done[_F] < min(total, done[_B] + len(self._done) - stage) else _B
        return kind if self._has_arrived(stage, kind, now_us) else None

    def _greedy(self, stage: int, now_us: float) -> int | None:
        done = self._done[stage]
        stored = done[_F] - done[_B] + (done[_B] - done[_W]) * self._costs.deferred_share
        has_room = stored + 1 <= self._most_stored + _ROUNDING
        forward_first = self._rule is _Rule.ALTERNATING and self._latest[stage] == _B
        for kind in (_F, _B) if forward_first else (_B, _F):
            if self._has_arrived(stage, kind, now_us):
                if kind == _B or has_room:
                    return kind
                if done[_W] < done[_B]:
                    return _W
        return _W if done[_W] < done[_B] else None
