"""What keeps the copies of the weights alike: DDP, the distributed optimizer, ZeRO and FSDP."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from simflow.errors import InputError
from simflow.names import Collective, Group
from simflow.training.model.actions import (
    ELEMENT_BYTES,
    Action,
    Compute,
    ComputePart,
    Join,
    Message,
    Start,
    message,
)
from simflow.training.model.layers import COPY_GROUPS, Layer, Tally
from simflow.training.model.operators import NORM
from simflow.training.options import Optimizer, Precision, Sharding, Stack
from simflow.training.pipeline.chunks import Chunks
from simflow.training.pipeline.optimizer import update_actions

_MOST_BUCKETS = 100_000


class Bucket(NamedTuple):
    group: Group
    weights: float
    quantized: float = 0
    """Of those."""


class Around(NamedTuple):
    """The actions around one layer."""

    before: Sequence[Action] = ()
    after: Sequence[Action] = ()


class _Turn(NamedTuple):
    """What sharded weights need while a layer runs, or a pair of them."""

    gathered: list[Bucket]
    reduced: list[Bucket]


class DataParallelActions:
    def __init__(self, chunks: Chunks, overlaps: bool = True) -> None:
        self._chunks, self._job, self._data = chunks, chunks.job, chunks.job.data
        if not overlaps:
            self._data = replace(self._data, dp_overlap=False, param_overlap=False)
        data, self._groups = self._data, [g for g in COPY_GROUPS if chunks.job.layout.size(g) > 1]
        self._is_deepspeed = data.sharding is Sharding.DEEPSPEED
        self._filled: dict[int, list[list[Bucket]]] = {}
        self.reduces_every_pass = data.zero > 1 and not data.defer_sync
        has_copies = bool(self._groups)
        self.overlaps_last_pass = has_copies and data.dp_overlap and not self.reduces_every_pass
        self._gathers_once = data.zero > 0 and not self._data.gathers_layers
        self.overlaps_first_pass = has_copies and self._gathers_once and data.param_overlap

    def forward(self, chunk: int, is_first: bool) -> list[Around]:
        layers = self._chunks.layers(chunk)
        if layers and self._data.gathers_layers:
            return self._prefetching([self._turn(each, True, False) for each in layers])
        if not is_first:
            return [Around()] * len(layers)
        later = (c for c in self._chunks.on_stage(self._job.stage_of(chunk)) if c >= chunk)
        pending = sum(self._gather_count(each) for other in later for each in self._buckets(other))
        around = []
        for buckets in self._buckets(chunk):
            pending -= self._gather_count(buckets)
            around.append(Around([Join(pending)] * bool(buckets)))
        return around

    def backward(self, chunk: int, is_last: bool, gathers: bool, reduces: bool) -> list[Around]:
        """From the last layer to the first."""
        layers = self._chunks.layers(chunk)[::-1]
        if not layers:  # All of them only hold a place.
            return []
        if self._data.gathers_layers:
            gathers &= self._data.zero == 3
            return self._prefetching([self._turn(each, gathers, reduces) for each in layers])
        if not (reduces and (is_last or self.reduces_every_pass)):
            return [Around()] * len(layers)
        sent = [self._issued(self._reductions(each)) for each in self._buckets(chunk)]
        if self.reduces_every_pass:
            sent[0].append(Join())
        else:
            sent[0] = [Start(each, slows_next=False) for each in self.trailing(chunk)]
        return [Around(after=actions) for actions in reversed(sent)]

    def pair(self, chunk: int, partner: int) -> list[Around]:
        """For each forward layer of `chunk` beside a backward one of `partner`."""
        ahead, back = self._chunks.layers(chunk), self._chunks.layers(partner)[::-1]
        if not self._data.gathers_layers:
            around = self.backward(partner, is_last=False, gathers=True, reduces=True)
            return around + [Around()] * (len(ahead) - len(back))
        both = zip_longest(
            [self._turn(each, True, False) for each in ahead],
            [self._turn(each, self._data.zero == 3, True) for each in back],
            fillvalue=_Turn([], []),
        )
        return self._prefetching([_Turn(f.gathered + b.gathered, b.reduced) for f, b in both])

    def trailing(self, chunk: int) -> list[Message]:
        """The reductions that begin as a chunk's last pass ends. They slow the pass after it, and
        do not hold up its send."""
        return self._reductions([bucket for first in self._buckets(chunk)[:1] for bucket in first])

    def start(self, stage: int) -> list[Action]:
        chunks = self._chunks.on_stage(stage) if self.overlaps_first_pass else []
        return [Start(m) for c in chunks for each in self._buckets(c) for m in self._gathers(each)]

    def reduce(self, stage: int) -> Iterator[Action]:
        """After the stage's last pass."""
        if not self.overlaps_last_pass and not self.reduces_every_pass:
            for group, weights, _ in self._whole(stage):
                most = self._data.bucket if self._is_deepspeed else weights
                _check_bucket_count(weights, most)
                sizes = [most] * int(weights // most) + [weights % most]
                yield from self._reductions([Bucket(group, size) for size in sizes])
        yield Join()
        if self._job.parallel.sequence_parallel or self._job.model.qk_norm:
            layers = (each for c in self._chunks.on_stage(stage) for each in self._chunks.layers(c))
            tensors = (
                t for each in layers for op in each.operators if op.name == NORM for t in op.tensors
            )
            size = (sum(t.size * t.is_trained for t in tensors), "weights")
            each = (self._data.gradient_bytes, "B")
            yield message("norms' gradients", Collective.ALLREDUCE, Group.TP, size, each)

    def tie_embeddings(self) -> list[Action]:
        job = self._job
        size = (job.padded_vocab, "words"), (job.model.hidden, "wide"), (job.parallel.tp, "/TP")
        each = (self._data.gradient_bytes, "B")
        tied = message("tied embedding", Collective.ALLREDUCE, Group.EMBEDDING, *size, each)
        return [tied] if job.copies_embedding and not job.data.lora_rank else []

    def update(self, stage: int) -> Iterator[Action]:
        yield from update_actions(self._chunks, stage)
        if self._data.spread_optimizer and self._data.zero:
            for group, weights, _ in self._whole(stage):
                size = (weights, "weights"), self._per_shard(group), (ELEMENT_BYTES, "B")
                replicas = self._job.layout.replica_group(group)
                yield message("weights", Collective.ALLGATHER, replicas, *size)
        if self._gathers_once and not self.overlaps_first_pass:
            yield from self._gathers(self._whole(stage))
        elif self._data.gathers_layers and self._data.zero == 3:
            tallies = ((group, self._chunks.tally(stage, group)) for group in self._groups)
            yield from self._gathers([Bucket(g, min(t.persistent, t.trained)) for g, t in tallies])

    def _whole(self, stage: int) -> list[Bucket]:
        tallies = ((group, self._chunks.tally(stage, group)) for group in self._groups)
        return [_trained(group, tally) for group, tally in tallies if tally.trained]

    def _buckets(self, chunk: int) -> list[list[Bucket]]:
        if chunk not in self._filled:
            self._filled[chunk] = self._fill_buckets(chunk)
        return self._filled[chunk]

    def _fill_buckets(self, chunk: int) -> list[list[Bucket]]:
        """Per layer: those that are full after its backward pass. Megatron makes one of each chunk
        but the first, as the others' leave while the pipeline drains."""
        layers = self._chunks.layers(chunk)
        is_one = chunk > 0 and self._data.sharding is Sharding.MEGATRON
        buckets: list[list[Bucket]] = [[] for _ in layers]
        for group in self._groups:
            filled = quantized = 0
            for index in reversed(range(len(layers))):
                for tensor in reversed(layers[index].tensors[group]):
                    filled += tensor.size * tensor.is_trained
                    quantized += tensor.size * tensor.is_trained * tensor.is_quantized
                    if filled >= self._data.bucket and not is_one:
                        buckets[index].append(Bucket(group, filled, quantized))
                        filled = quantized = 0
            if filled:
                buckets[0].append(Bucket(group, filled, quantized))
        return buckets

    def _turn(self, layer: Layer, gathers: bool, reduces: bool) -> _Turn:
        groups = COPY_GROUPS if self._data.offload_weights else self._groups
        tallies = [(group, layer.tally[group]) for group in groups]
        stays = self._data.zero == 3
        gathered = [Bucket(g, t.weights - stays * t.persistent, t.quantized) for g, t in tallies]
        reduced = [_trained(*each) for each in tallies]
        return _Turn(
            *([b for b in each if b.weights] for each in (gathered * gathers, reduced * reduces))
        )

    def _prefetching(self, turns: list[_Turn]) -> list[Around]:
        """Each layer's weights are gathered while the layer before it runs."""
        fetches = [self._issued(self._gathers(turn.gathered)) for turn in turns]
        sent = [self._issued(self._reductions(turn.reduced)) for turn in turns]
        around = []
        for index, (turn, ahead) in enumerate(zip(turns, [*fetches[1:], []], strict=True)):
            before = self._copy(turn.gathered) + self._from_host(turn.gathered)
            after = self._copy(turn.reduced) * 2 + sent[index]
            if not self._data.dp_overlap:
                around.append(Around([*fetches[index], *before], after))
                continue
            pending = len(ahead) + (len(sent[index - 1]) if index else 0)
            before = [
                *fetches[0] * (index == 0),
                *ahead,
                *[Join(pending)] * bool(turn.gathered),
                *before,
            ]
            around.append(Around(before, [*after, *[Join()] * (index == len(turns) - 1)]))
        return around

    def _copy(self, buckets: list[Bucket]) -> list[Action]:
        """Out of a gathered buffer; or twice, into one for gradients and to scale it. Megatron's
        own FSDP works in its buffers."""
        weights = sum(bucket.weights for bucket in buckets)
        copy = self._chunks.roofline.memory(2 * ELEMENT_BYTES * weights, 2)
        return [copy] if weights and self._job.kernels.stack is not Stack.TUNED else []

    def _from_host(self, buckets: list[Bucket]) -> list[Action]:
        """Offloaded shards come up before each gather."""
        if not self._data.offload_weights:
            return []
        size = sum(each.weights / self._per_shard(each.group)[0] for each in buckets)
        return [
            Compute(self._chunks.roofline.host_copy_us(size * ELEMENT_BYTES), 1, ComputePart.HOST)
        ]

    def _issued(self, sent: Sequence[Message]) -> list[Action]:
        return [Start(each) if self._data.dp_overlap else each for each in sent]

    def _reductions(self, buckets: Sequence[Bucket]) -> list[Message]:
        """Under HSDP a shard's ranks reduce first, and then the copies of each piece."""
        data, layout, sent = self._data, self._job.layout, []
        # Muon and PyTorch's own ZeRO-1 update whole tensors, which a reducescatter would cut.
        is_eager = self._job.kernels.stack is Stack.EAGER
        is_whole = (data.optimizer is Optimizer.MUON or is_eager) and data.zero < 2
        scatters = data.zero > (2 if self._is_deepspeed else 0) and not is_whole
        across = Collective.REDUCESCATTER if data.spread_optimizer else Collective.ALLREDUCE
        for group, weights, _ in buckets:
            size = (weights, "weights"), (data.gradient_bytes, "B")
            if not scatters:
                sent.append(message("gradients", Collective.ALLREDUCE, group, *size))
                continue
            shard, replicas = layout.shard_group(group), layout.replica_group(group)
            sent.append(message("gradients", Collective.REDUCESCATTER, shard, *size))
            sent.append(message("gradients", across, replicas, *size, self._per_shard(group)))
        return self._real(sent)

    def _gathers(self, buckets: Sequence[Bucket]) -> list[Message]:
        sent = []
        for group, weights, quantized in buckets:
            each = ELEMENT_BYTES - self._saved_bytes() * min(quantized / (weights or 1), 1)
            shard = self._job.layout.shard_group(group)
            sent.append(
                message("weights", Collective.ALLGATHER, shard, (weights, "weights"), (each, "B"))
            )
        return self._real(sent)

    def _gather_count(self, buckets: Sequence[Bucket]) -> int:
        layout = self._job.layout
        return sum(layout.size(layout.shard_group(bucket.group)) > 1 for bucket in buckets)

    def _saved_bytes(self) -> float:
        """For each quantized weight that is gathered. MXFP8's scales do not survive sharding."""
        if not self._data.quantized_weights or self._job.kernels.precision is Precision.MXFP8:
            return 0.0
        return ELEMENT_BYTES - self._chunks.roofline.quantized_bytes

    def _per_shard(self, group: Group) -> tuple[int, str]:
        return self._job.layout.size(self._job.layout.shard_group(group)), "/shards"

    def _real(self, sent: list[Message]) -> list[Message]:
        """A join counts messages, so those that send nothing are left out."""
        size = self._job.layout.size
        return [m for m in sent if m.communication.size_bytes and size(m.communication.group) > 1]


def _trained(group: Group, tally: Tally) -> Bucket:
    return Bucket(group, tally.trained, tally.quantized * (tally.trained == tally.weights))


def _check_bucket_count(weights: float, bucket: float) -> None:
    if weights > bucket * _MOST_BUCKETS:
        raise InputError(
            f"--bucket = {bucket:,} cuts {weights:,} gradients into over {_MOST_BUCKETS:,} pieces",
            f"Use {-(-weights // _MOST_BUCKETS):,} or more",
        )
