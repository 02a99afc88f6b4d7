"""Shares a model's layers among a pipeline's chunks, beside the output head and MTP."""

import heapq
from dataclasses import replace
from typing import Any

from simflow.training.job import Job, job_of
from simflow.training.model.counts import model_flops

_LEAST_GAIN = 0.5  # In layers. For less, only the even split is tried.
_MOE_SLOWDOWN = 2  # A FLOP's time in a layer of experts, over that in the head.


class Balancer:
    """Loads are in layers, which count as alike. The embedding is a lookup, and counts as none."""

    def __init__(self, serial: Job) -> None:
        model = replace(serial.model, mtp_layers=0)
        bare_flops = model_flops(replace(serial, model=replace(model, vocab=0)))
        head = (model_flops(replace(serial, model=model)) / bare_flops - 1) * model.layers
        self._layers, self._mtp = model.layers, serial.model.mtp_layers
        self._heads = head * (1 + self._mtp) / (_MOE_SLOWDOWN if model.experts else 1)
        self._shape = {"layers": model.layers, "hidden": 1, "heads": 1, "seq": 1}

    def split(self, pp: int, vpp: int, is_v: bool, early_mtp: bool | None) -> list[dict[str, Any]]:
        """The options of `train`'s even split, and of a better one if there is one. `is_v` is for
        DualPipeV, and `early_mtp` is `mtp_before_head` if the user has fixed it."""
        count = pp * vpp
        # The embedding, MTP and the head may each have a chunk to themselves.
        if pp == 1 or count > self._layers + 2 + (self._mtp > 0):
            return [{}]
        stage_of = [pp - 1 - c % pp if is_v and c >= pp else c % pp for c in range(count)]

        def peaks(split: tuple[tuple[int, ...], bool]) -> tuple[float, float]:
            loads, by_stage = self._loads(*split), [0.0] * pp
            for stage, load in zip(stage_of, loads, strict=True):
                by_stage[stage] += load
            return round(max(by_stage), 6), max(loads)

        places = [early_mtp] if early_mtp is not None else [False, *[True] * (self._mtp > 0)]
        dealt = [(self._dealt(stage_of, early), early) for early in places]
        best = min((each for each in dealt if sum(each[0]) == self._layers), key=peaks, default=())
        if not best:
            return [{}]
        better = {"chunk_layers": best[0], "mtp_before_head": best[1]}
        if count > self._layers + 2:
            return [better]
        even = job_of(self._shape | {"pp": pp, "vpp": vpp}, None)[0].pipeline.chunk_layers
        gains = [a - b for a, b in zip(peaks((even, places[0])), peaks(best), strict=True)]
        return [{}, better] if gains[0] >= 0 and max(gains) >= _LEAST_GAIN else [{}]

    def _loads(self, layers: tuple[int, ...], early_mtp: bool) -> list[float]:
        loads = [float(each) for each in layers]
        loads[-1 - early_mtp] += self._mtp
        loads[-1] += self._heads
        return loads

    def _dealt(self, stage_of: list[int], early_mtp: bool) -> tuple[int, ...]:
        """Each layer goes to the lightest chunk of the lightest stage. Megatron allows none after
        MTP's, and a first stage stores the most activations, so it is served last."""
        last = len(stage_of) - 1
        early_mtp &= self._mtp > 0
        layers = [int(0 < chunk < last - early_mtp) for chunk in range(last + 1)]
        own: list[list[int]] = [[] for _ in {*stage_of}]
        loads, totals = self._loads(tuple(layers), early_mtp), [0.0] * len(own)
        for chunk, stage in enumerate(stage_of):
            totals[stage] += loads[chunk]
            own[stage] += [chunk] * (chunk < last or not early_mtp)
        lightest = sorted((total, -stage) for stage, total in enumerate(totals) if own[stage])
        for _ in range(self._layers - sum(layers)):
            total, place = lightest[0]
            chunk = min(reversed(own[-place]), key=loads.__getitem__)
            layers[chunk] += 1
            loads[chunk] += 1
            heapq.heapreplace(lightest, (total + 1, place))
        return tuple(layers)
