"""The parallel layouts that a plan chooses among."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import gcd, isqrt
from typing import Any

from simflow.training.job import Job
from simflow.training.names import Recompute, Schedule

Values = dict[str, Any]

SEARCHED = (
    *("tp", "cp", "ep", "pp", "dp", "vpp", "micro_batch", "recompute", "zero"),
    *("sequence_parallel", "schedule", "sp_splits", "layers_per_chunk", "chunk_layers"),
    *("expert_tp", "ulysses", "micro_batches"),
)
_MOST_MICRO_BATCH = 64
_MOST_CP = 64
_LEAST_CP_TOKENS = 1024
_MOST_VPP = 16
_SLICES = 4
_LEAST_SLICE_TOKENS = 1024


class Space:
    """`base` is the job with no parallelism. Whatever `fixed` has is the only choice."""

    def __init__(self, base: Job, fixed: Mapping[str, Any], gpus: int) -> None:
        self._base, self._fixed, self._gpus = base, fixed, gpus

    def families(self) -> Iterator[Values]:
        """The choices that shape a layer."""
        model, batch, gpus = self._base.model, self._base.batch, self._gpus
        cps = [
            c
            for c in _divisors(gpus)
            if c <= min(_MOST_CP, batch.seq // _LEAST_CP_TOKENS) or c == 1
        ]
        sizes = [
            b for b in _divisors(batch.global_batch) if b <= _MOST_MICRO_BATCH and b & b - 1 == 0
        ]
        choices: dict[str, Sequence[Any]] = {
            "tp": _divisors(gcd(gpus, model.kv_heads)),
            "cp": cps,
            "ep": _divisors(gcd(gpus, model.experts)) if model.experts else [1],
            "micro_batch": sizes,
            "recompute": list(Recompute),
        }
        for values in product(*(self._either(name, each) for name, each in choices.items())):
            family = dict(zip(choices, values, strict=True))
            if gpus % (family["tp"] * family["cp"]) == 0:
                yield family | {"sequence_parallel": self._fixed.get("sequence_parallel", True)}

    def members(self, family: Values) -> Iterator[Values]:
        """The choices of where layers go and when they run."""
        layers, batch = self._base.model.layers, self._base.batch
        ranks = self._gpus // (family["tp"] * family["cp"])
        for pp in self._either("pp", [each for each in _divisors(ranks) if each <= layers]):
            dp, spare = divmod(ranks, pp)
            if (
                spare
                or dp != self._fixed.get("dp", dp)
                or batch.global_batch % (dp * family["micro_batch"])
            ):
                continue
            # Neither Megatron nor DeepSpeed shards gradients under a pipeline.
            zeros = [0] if dp * family["cp"] == 1 else [0, 1] if pp > 1 else [0, 1, 2, 3]
            for pipeline, zero in product(
                self._pipelines(pp, batch.seq // family["cp"]), self._either("zero", zeros)
            ):
                yield family | {"pp": pp, "zero": zero} | pipeline

    def _pipelines(self, pp: int, tokens: int) -> list[Values]:
        fixed, layers = self._fixed, self._base.model.layers
        if fixed.get("layers_per_chunk"):
            chunks = [max(layers // (pp * fixed["layers_per_chunk"]), 1)]
        elif fixed.get("chunk_layers"):
            chunks = [max(len(fixed["chunk_layers"]) // pp, 1)]
        else:  # Even chunks, in which the embedding and the head may each take a layer's place.
            chunks = [1] + [
                v
                for v in range(2, _MOST_VPP + 1)
                if pp > 1 and -layers % (pp * v) <= 2 and pp * v <= layers + 2
            ]
        schedules = [Schedule.ONE_F_ONE_B]
        if pp > 1:
            schedules += [Schedule.INTERLEAVED, Schedule.ZB_1P, Schedule.ZB_2P]
            schedules += [Schedule.SEQ1F1B] * (tokens >= _SLICES * _LEAST_SLICE_TOKENS)
        if "sp_splits" in fixed:
            others: list[Schedule] = [each for each in schedules if each is not Schedule.SEQ1F1B]
            schedules = [Schedule.SEQ1F1B] if fixed["sp_splits"] > 1 else others
        return [
            {"vpp": vpp, "schedule": schedule}
            for vpp, schedule in product(
                self._either("vpp", chunks), self._either("schedule", schedules)
            )
            if schedule is Schedule.SEQ1F1B
            or (schedule is Schedule.INTERLEAVED) == (vpp > 1)
            or {"vpp", "schedule"} <= fixed.keys()
        ]

    def _either(self, name: str, choices: Sequence[Any]) -> Sequence[Any]:
        return [self._fixed[name]] if name in self._fixed else choices


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
