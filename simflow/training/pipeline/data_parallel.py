"""What keeps the copies of the weights alike: DDP, the distributed optimizer, ZeRO and FSDP."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from simflow.errors import InputError
from simflow.names import Collective, Group
from simflow.training.model.actions import ELEMENT_BYTES, Action, Join, Message, Start, message
from simflow.training.model.layers import Layer
from simflow.training.model.operators import NORM
from simflow.training.options import Sharding, Stack
from simflow.training.pipeline.chunks import Chunks

COPY_GROUPS = (Group.DP, Group.DP_EP)
# For each weight: scaling, the norm, Adam and the copy back. PyTorch's Adam is many kernels.
_UPDATE_BYTES = {False: 50, True: 110}
_UPDATE_LAUNCHES = 200
_MOST_BUCKETS = 100_000


class Bucket(NamedTuple):
    group: Group
    weights: int


class Around(NamedTuple):
    """The actions around one layer."""

    before: Sequence[Action] = ()
    after: Sequence[Action] = ()


class DataParallelActions:
    def __init__(self, chunks: Chunks, overlaps: bool = True) -> None:
        self._chunks, self._job, self._data = chunks, chunks.job, chunks.job.data
        if not overlaps:
            self._data = replace(self._data, dp_overlap=False, param_overlap=False)
        data, self._groups = self._data, [g for g in COPY_GROUPS if chunks.job.layout.size(g) > 1]
        self._is_deepspeed = data.sharding is Sharding.DEEPSPEED
        self._buckets = cache(self._fill_buckets)
        self.reduces_every_pass = data.zero > 1
        self.overlaps_last_pass = bool(self._groups) and data.dp_overlap and data.zero < 2
        self._gathers_once = data.zero > 0 and not self._data.gathers_layers
        self.overlaps_first_pass = bool(self._groups) and self._gathers_once and data.param_overlap

    def forward(self, chunk: int, is_first: bool) -> list[Around]:
        layers = self._chunks.layers(chunk)
        if layers and self._data.gathers_layers:
            return self._prefetching(layers, gathers=True, reduces=False)
        if not is_first:
            return [Around()] * len(layers)
        later = range(chunk, len(self._job.chunks), self._job.parallel.pp)
        pending = sum(len(each) for other in later for each in self._buckets(other))
        around = []
        for buckets in self._buckets(chunk):
            pending -= len(buckets)
            around.append(Around([Join(pending)] * bool(buckets)))
        return around

    def backward(self, chunk: int, is_last: bool, gathers: bool, reduces: bool) -> list[Around]:
        """From the last layer to the first."""
        layers = self._chunks.layers(chunk)[::-1]
        if not layers:  # All of them only hold a place.
            return []
        if self._data.gathers_layers:
            return self._prefetching(layers, gathers and self._data.zero == 3, reduces)
        if not (reduces and (is_last or self.reduces_every_pass)):
            return [Around()] * len(layers)
        sent = [[self._issued(self._reduction(b)) for b in each] for each in self._buckets(chunk)]
        if self.reduces_every_pass:
            sent[0].append(Join())
        else:
            sent[0] = [Start(each, slows_next=False) for each in self.trailing(chunk)]
        return [Around(after=actions) for actions in reversed(sent)]

    def trailing(self, chunk: int) -> list[Message]:
        """The reductions that begin as a chunk's last pass ends. They slow the pass after it, and
        do not hold up its send."""
        return [self._reduction(bucket) for first in self._buckets(chunk)[:1] for bucket in first]

    def start(self, stage: int) -> list[Action]:
        chunks = self._chunks.on_stage(stage) if self.overlaps_first_pass else ()
        return [Start(self._gather(b)) for c in chunks for each in self._buckets(c) for b in each]

    def reduce(self, stage: int) -> Iterator[Action]:
        """After the stage's last pass."""
        if not self.overlaps_last_pass and not self.reduces_every_pass:
            for group, weights in self._whole(stage):
                most = self._data.bucket if self._is_deepspeed else weights
                _check_bucket_count(weights, most)
                sizes = [most] * (weights // most) + [weights % most]
                yield from (self._reduction(Bucket(group, size)) for size in sizes)
        yield Join()
        if self._job.parallel.sequence_parallel or self._job.model.qk_norm:
            layers = (each for c in self._chunks.on_stage(stage) for each in self._chunks.layers(c))
            norms = sum(op.weights for each in layers for op in each.operators if op.name == NORM)
            size = (norms, "weights"), (self._data.gradient_bytes, "B")
            yield message("norms' gradients", Collective.ALLREDUCE, Group.TP, *size)

    def tie_embeddings(self) -> list[Action]:
        job = self._job
        size = (job.padded_vocab, "words"), (job.model.hidden, "wide"), (job.parallel.tp, "/TP")
        each = (self._data.gradient_bytes, "B")
        tied = message("tied embedding", Collective.ALLREDUCE, Group.EMBEDDING, *size, each)
        return [] if job.model.untied_embeddings or job.parallel.pp == 1 else [tied]

    def update(self, stage: int) -> Iterator[Action]:
        job, whole = self._job, [(g, self._chunks.weights(stage, g)) for g in COPY_GROUPS]
        held = sum(weights for _, weights in whole)
        own = sum(weights / job.layout.size(g) for g, weights in whole) if self._data.zero else held
        cleared_bytes = (own if self.reduces_every_pass else held) * self._data.gradient_bytes
        updated_bytes = own * _UPDATE_BYTES[job.kernels.stack is Stack.EAGER]
        yield self._chunks.roofline.memory(updated_bytes + cleared_bytes, _UPDATE_LAUNCHES)
        if self._gathers_once and not self.overlaps_first_pass:
            yield from map(self._gather, self._whole(stage))

    def _whole(self, stage: int) -> list[Bucket]:
        buckets = (Bucket(group, self._chunks.weights(stage, group)) for group in self._groups)
        return [each for each in buckets if each.weights]

    def _fill_buckets(self, chunk: int) -> list[list[Bucket]]:
        """Per layer: those that are full after its backward pass. Megatron makes one of each chunk
        but the first, as the others' leave while the pipeline drains."""
        layers = self._chunks.layers(chunk)
        is_one = chunk > 0 and self._data.sharding is Sharding.MEGATRON
        buckets: list[list[Bucket]] = [[] for _ in layers]
        for group in self._groups:
            filled = 0
            for index in reversed(range(len(layers))):
                for weights in reversed(layers[index].weights[group]):
                    filled += weights
                    if filled >= self._data.bucket and not is_one:
                        buckets[index].append(Bucket(group, filled))
                        filled = 0
            if filled:
                buckets[0].append(Bucket(group, filled))
        return buckets

    def _prefetching(self, layers: list[Layer], gathers: bool, reduces: bool) -> list[Around]:
        """Each layer's weights are gathered while the layer before it runs."""
        whole = [
            [Bucket(g, sum(layer.weights[g])) for g in self._groups if layer.weights[g]]
            for layer in layers
        ]
        fetches = [[self._issued(self._gather(b)) for b in each] * gathers for each in whole]
        sent = [[self._issued(self._reduction(b)) for b in each] * reduces for each in whole]
        copies = [self._copy(sum(bucket.weights for bucket in each)) for each in whole]
        if not self._data.dp_overlap:
            return [
                Around([*fetch, *copy * gathers], [*copy * 2 * reduces, *reductions])
                for fetch, copy, reductions in zip(fetches, copies, sent, strict=True)
            ]
        around = []
        for index, ahead in enumerate([*fetches[1:], []]):
            pending = len(ahead) + (len(sent[index - 1]) if index else 0)
            before = [
                *fetches[0] * (index == 0),
                *ahead,
                *[Join(pending), *copies[index]] * gathers,
            ]
            after = [
                *copies[index] * 2 * reduces,
                *sent[index],
                *[Join()] * (index == len(layers) - 1),
            ]
            around.append(Around(before, after))
        return around

    def _copy(self, weights: int) -> list[Action]:
        """Out of a gathered buffer; or twice, into one for gradients and to scale it. Megatron's
        own FSDP works in its buffers."""
        copy = self._chunks.roofline.memory(2 * ELEMENT_BYTES * weights, 2)
        return [copy] if weights and self._job.kernels.stack is not Stack.TUNED else []

    def _issued(self, sent: Message) -> Action:
        return Start(sent) if self._data.dp_overlap else sent

    def _reduction(self, bucket: Bucket) -> Message:
        scatters = self._data.zero > (2 if self._is_deepspeed else 0)
        collective = Collective.REDUCESCATTER if scatters else Collective.ALLREDUCE
        size = (bucket.weights, "weights"), (self._data.gradient_bytes, "B")
        return message("gradients", collective, bucket.group, *size)

    def _gather(self, bucket: Bucket) -> Message:
        size = (bucket.weights, "weights"), (ELEMENT_BYTES, "B")
        return message("weights", Collective.ALLGATHER, bucket.group, *size)


def _check_bucket_count(weights: int, bucket: int) -> None:
    if weights > bucket * _MOST_BUCKETS:
        raise InputError(
            f"--bucket = {bucket:,} cuts {weights:,} gradients into over {_MOST_BUCKETS:,} pieces",
            f"Use {-(-weights // _MOST_BUCKETS):,} or more",
        )
