"""What each chunk of the pipeline holds, and which of its layers are recomputed."""

from collections import Counter
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

from simflow.names import Collective, Group
from simflow.training.job import Job
from simflow.training.model.actions import ELEMENT_BYTES, Message, message
from simflow.training.model.layers import Layer, LayerKind, layer_of
from simflow.training.model.operators import Operators, Roofline
from simflow.training.options import Recompute


class Redo(Enum):
    """What the backward pass of a layer does again, apart from selective recompute."""

    NOTHING = auto()
    ACTIVATION = auto()
    ALL = auto()


class Slot(NamedTuple):
    kind: LayerKind
    redo: Redo = Redo.NOTHING


Content = tuple[Slot, ...]


class Chunks:
    def __init__(
        self, job: Job, roofline: Roofline, gpus_per_domain: int, like: "Chunks | None" = None
    ) -> None:
        """The layers of `like` are used, which is right if only their places differ."""
        self.job, self.roofline = job, roofline
        self.contents = [self._content(chunk) for chunk in range(len(job.chunks))]
        self.makers = [
            Operators(job, roofline, length, end)
            for length, end in zip(job.slices, accumulate(job.slices), strict=True)
        ]
        """Per slice."""
        self._kinds_on = [
            Counter(slot.kind for chunk in self.on_stage(stage) for slot in self.contents[chunk])
            for stage in range(job.parallel.pp)
        ]
        self._gpus_per_domain = gpus_per_domain
        self._layers: dict[tuple[LayerKind, int], Layer] = like._layers if like else {}

    def layer(self, kind: LayerKind, piece: int = 0) -> Layer:
        if (kind, piece) not in self._layers:
            self._layers[kind, piece] = layer_of(kind, self.makers[piece], self._gpus_per_domain)
        return self._layers[kind, piece]

    def layers(self, chunk: int) -> list[Layer]:
        return [self.layer(slot.kind) for slot in self.contents[chunk]]

    def on_stage(self, stage: int) -> range:
        return range(stage, len(self.contents), self.job.parallel.pp)

    def weights(self, stage: int, group: Group) -> int:
        """On one rank."""
        counts = self._kinds_on[stage].items()
        return sum(count * sum(self.layer(kind).weights[group]) for kind, count in counts)

    def activations(self, name: str, collective: Collective, group: Group, piece: int) -> Message:
        """What passes from one layer to the next, on one rank."""
        make = self.makers[piece]
        size = (make.tokens, "tokens"), (self.job.model.hidden, "wide"), (ELEMENT_BYTES, "B")
        return message(name, collective, group, *size, (make.tp if make.is_split else 1, "/TP"))

    def _content(self, chunk: int) -> Content:
        job, kernels = self.job, self.job.kernels
        slots = [Slot(LayerKind.EMBEDDING)] * (chunk == 0)
        for index, layer in enumerate(job.chunks[chunk]):
            redo = Redo.ACTIVATION if index < kernels.recompute_activation else Redo.NOTHING
            is_kept = job.pipeline.recompute_early and layer == job.model.layers - 1
            if kernels.recompute is Recompute.FULL and not is_kept:
                redo = Redo.ALL if index < (kernels.recompute_layers or index + 1) else redo
            slots.append(Slot(LayerKind.MOE if job.is_moe(layer) else LayerKind.DENSE, redo))
        return (*slots, *[Slot(LayerKind.HEAD)] * (chunk == len(job.chunks) - 1))
