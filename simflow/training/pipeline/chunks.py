"""What each chunk of the pipeline holds, and which of its layers are recomputed or offloaded."""

from collections import Counter
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

from simflow.names import Collective, Group
from simflow.training.job import Job
from simflow.training.model.actions import ELEMENT_BYTES, Message, message
from simflow.training.model.layers import Layer, LayerKind, OuterLayer, Tally, layer_of
from simflow.training.model.operators import Operators
from simflow.training.model.roofline import Roofline
from simflow.training.options import Recompute


class Redo(Enum):
    """What the backward pass of a layer does again, apart from selective recompute."""

    NOTHING = auto()
    ACTIVATION = auto()
    ALL = auto()


class Slot(NamedTuple):
    kind: LayerKind
    redo: Redo = Redo.NOTHING
    is_offloaded: bool = False
    """Whether all that it stores waits on the host."""


Content = tuple[Slot, ...]


class Chunks:
    def __init__(
        self, job: Job, roofline: Roofline, gpus_per_domain: int, like: "Chunks | None" = None
    ) -> None:
        """The layers of `like` are used, which is right if only their places differ."""
        self.job, self.roofline = job, roofline
        self.contents = [self._content(chunk) for chunk in range(len(job.chunks))]
        slices = list(zip(job.slices, accumulate(job.slices), strict=True))
        self.makers, self._plain_makers = (
            [Operators(job, roofline, length, end, quantized) for length, end in slices]
            for quantized in (job.kernels.precision.is_quantized, False)
        )
        """Per slice."""
        self._kinds_on = [
            Counter(slot.kind for chunk in self.on_stage(stage) for slot in self.contents[chunk])
            for stage in range(job.parallel.pp)
        ]
        self.gpus_per_domain = gpus_per_domain
        self._layers: dict[tuple[LayerKind, int], Layer] = like._layers if like else {}

    def layer(self, kind: LayerKind, piece: int = 0) -> Layer:
        if (kind, piece) not in self._layers:
            makers = self.makers[piece], self._plain_makers[piece]
            self._layers[kind, piece] = layer_of(kind, *makers, self.gpus_per_domain)
        return self._layers[kind, piece]

    def layers(self, chunk: int) -> list[Layer]:
        return [self.layer(slot.kind) for slot in self.contents[chunk]]

    def on_stage(self, stage: int) -> list[int]:
        return self.job.chunks_by_stage[stage]

    def tally(self, stage: int, group: Group) -> Tally:
        counts = self._kinds_on[stage].items()
        return Tally.of((count, self.layer(kind).tally[group]) for kind, count in counts)

    def checkpoint_bytes(self, piece: int) -> float:
        """What a layer that is recomputed whole stores, on average."""
        make, kernels = self.makers[piece], self.job.kernels
        shared = make.tp if kernels.distribute_checkpoints and not make.is_split else 1
        return make.input_bytes / shared / kernels.recompute_every

    def host_bytes(self, slot: Slot, piece: int) -> float:
        """What a forward pass sends to the host."""
        layer = self.layer(slot.kind, piece)
        if slot.redo is Redo.ALL:
            return self.checkpoint_bytes(piece) * slot.is_offloaded
        return layer.offloaded_bytes + layer.stored_bytes * slot.is_offloaded

    def activations(self, name: str, collective: Collective, group: Group, piece: int) -> Message:
        """What passes from one layer to the next, on one rank."""
        make = self.makers[piece]
        size = (make.tokens, "tokens"), (self.job.model.hidden, "wide"), (ELEMENT_BYTES, "B")
        return message(name, collective, group, *size, (make.tp if make.is_split else 1, "/TP"))

    def _content(self, chunk: int) -> Content:
        job, last = self.job, len(self.job.chunks) - 1
        slots = [Slot(OuterLayer.EMBEDDING)] * (chunk == 0)
        slots += [self._slot(*each) for each in enumerate(job.chunks[chunk])]
        if (depth := job.model.mtp_layers) and chunk == job.mtp_chunk:
            has_table = job.stage_of(chunk) == 0 or (
                chunk == last and not job.model.untied_embeddings
            )
            slots += [Slot(OuterLayer.EMBEDDING)] * (not has_table)
            slots += [Slot(OuterLayer.MTP_INPUT), self._slot(0, job.model.layers - 1)] * depth
        heads = [Slot(OuterLayer.MTP_HEAD)] * depth + [Slot(OuterLayer.HEAD)]
        return (*slots, *heads * (chunk == last))

    def _slot(self, index: int, layer: int) -> Slot:
        """`index` is its place in its chunk."""
        job, kernels, shape = self.job, self.job.kernels, self.job.shapes[layer]
        redo = Redo.ACTIVATION if index < kernels.recompute_activation else Redo.NOTHING
        is_kept = job.pipeline.recompute_early and layer == job.model.layers - 1
        is_kept |= (layer + 1) % kernels.recompute_interval > 0
        if kernels.recompute is Recompute.FULL and not is_kept:
            redo = Redo.ALL if index < (kernels.recompute_layers or index + 1) else redo
        if not kernels.bf16_first_layers <= layer < job.model.layers - kernels.bf16_last_layers:
            shape = shape._replace(stays_bf16=True)
        return Slot(shape, redo, layer < kernels.offload_layers)
