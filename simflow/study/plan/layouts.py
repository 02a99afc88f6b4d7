"""The parallel layouts that a plan chooses among."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from math import gcd
from typing import Any

from simflow.topology.fabric import Fabric
from simflow.training.job import job_of
from simflow.training.options import PipelineSchedule, Recompute
from simflow.workload.groups import divisors

Values = dict[str, Any]

_OF_FAMILIES = ("tp", "cp", "ep", "micro_batch", "recompute", "sequence_parallel", "sp_splits")
OF_MEMBERS = (
    *("pp", "dp", "vpp", "zero", "schedule", "layers_per_chunk", "chunk_layers"),
    *("global_batch", "micro_batches", "micro_batch_group"),
)
_MOST_MICRO_BATCH = 64
_MOST_TP = 16
"""Or a whole NVLink domain."""
_MOST_CP = 64
_MOST_VPP = 16
_SLICES = 4
_LEAST_TOKENS = 1024
"""Of a sequence, on a CP rank or in a slice."""
_SPARE_PLACES = 2
"""The embedding and the head may each take a layer's place in a chunk."""


class Space:
    """The layouts of a *family* have the same layers. Whatever `fixed` has is the only choice."""

    def __init__(self, fixed: Mapping[str, Any], gpus: int, fabric: Fabric) -> None:
        self.fixed, self.gpus, self.global_batch = fixed, gpus, fixed["global_batch"]
        of_layout = (*_OF_FAMILIES, *OF_MEMBERS, "expert_tp", "dp_shard", "dp_replicate")
        plain = {key: fixed[key] for key in fixed if key not in of_layout}
        serial, self._most_tp = job_of(plain, 1)[0], max(fabric.nvlink_domain or 0, _MOST_TP)
        self.data_parallel = cache(lambda zero: job_of(plain | {"zero": zero}, 1)[0].data)
        self.model, self._seq = serial.model, serial.batch.seq
        self._pipelines = cache(self._pipelines_of)

    def families(self) -> Iterator[Values]:
        model, gpus, most_cp = self.model, self.gpus, min(_MOST_CP, self._seq // _LEAST_TOKENS)
        sizes = (1 << power for power in range(_MOST_MICRO_BATCH.bit_length()))
        choices: dict[str, Sequence[Any]] = {
            "tp": [each for each in divisors(gcd(gpus, model.kv_heads)) if each <= self._most_tp],
            "cp": [each for each in divisors(gpus) if each <= max(most_cp, 1)],
            "ep": divisors(gcd(gpus, model.experts)) if model.experts else [1],
            "micro_batch": [each for each in sizes if self.global_batch % each == 0],
            "recompute": [Recompute.NONE, Recompute.SELECTIVE, Recompute.FULL],
            "sequence_parallel": [True],
        }
        for values in product(*(self._either(name, each) for name, each in choices.items())):
            family = dict(zip(choices, values, strict=True))
            if gpus % (family["tp"] * family["cp"]) == 0:
                yield from (family | {"sp_splits": each} for each in self._slices(family["cp"]))

    def members(self, family: Values) -> Iterator[Values]:
        """The choices of where layers go and when they run."""
        ranks = self.gpus // (family["tp"] * family["cp"])
        depths = divisors(gcd(ranks, self.gpus // family["ep"]))
        for pp in self._either("pp", [each for each in depths if each <= self.model.layers]):
            if ranks % pp or self.global_batch % (ranks // pp * family["micro_batch"]):
                continue
            dp = ranks // pp
            batches = self.global_batch // (dp * family["micro_batch"])
            if (dp, batches) != (
                self.fixed.get("dp", dp),
                self.fixed.get("micro_batches", batches),
            ):
                continue
            # Neither Megatron nor DeepSpeed shards gradients under a pipeline.
            zeros = [0] if dp * family["cp"] == 1 else [0, 1] if pp > 1 else [0, 1, 2, 3]
            pipelines = self._pipelines(pp, family["sp_splits"], batches)
            own = family | {"pp": pp, "micro_batches": batches}
            for (vpp, schedule), zero in product(pipelines, self._either("zero", zeros)):
                yield own | {"vpp": vpp, "schedule": schedule, "zero": zero}

    def _slices(self, cp: int) -> Sequence[int]:
        if "schedule" in self.fixed:
            is_sliced = self.fixed["schedule"] is PipelineSchedule.SEQ1F1B
            return self._either("sp_splits", [_SLICES if is_sliced else 1])
        is_long = self._seq >= cp * _SLICES * _LEAST_TOKENS
        return self._either("sp_splits", [1, _SLICES] if is_long else [1])

    def _pipelines_of(
        self, pp: int, slices: int, batches: int
    ) -> list[tuple[int, PipelineSchedule]]:
        fixed, pairs = self.fixed, []
        for vpp in self._chunk_counts(pp, slices, batches):
            if slices > 1:
                schedules = [PipelineSchedule.SEQ1F1B] * (pp > 1 or "sp_splits" in fixed)
            elif vpp > 1:
                schedules = [PipelineSchedule.INTERLEAVED]
            else:
                schedules = [
                    PipelineSchedule.ONE_F_ONE_B,
                    *[PipelineSchedule.ZB_1P, PipelineSchedule.ZB_2P] * (pp > 1),
                ]
            if "schedule" in fixed:
                # Where the chunks are fixed too, `train` judges whether the two go together.
                is_given = fixed.keys() & {"vpp", "layers_per_chunk", "chunk_layers"}
                takes_chunks = fixed["schedule"] in (
                    PipelineSchedule.INTERLEAVED,
                    PipelineSchedule.SEQ1F1B,
                )
                needs_chunks = fixed["schedule"] is PipelineSchedule.INTERLEAVED
                suits = takes_chunks if vpp > 1 else not needs_chunks
                schedules = [fixed["schedule"]] * bool(suits or is_given)
            pairs += [(vpp, schedule) for schedule in schedules]
        return pairs

    def _chunk_counts(self, pp: int, slices: int, batches: int) -> Sequence[int]:
        fixed, layers = self.fixed, self.model.layers
        if fixed.get("layers_per_chunk") and "vpp" not in fixed:
            count, spare = divmod(layers, pp * fixed["layers_per_chunk"])
            return [] if spare else [count]
        if fixed.get("chunk_layers"):
            return self._either("vpp", [max(len(fixed["chunk_layers"]) // pp, 1)])
        interleaves = pp > 1 and pp % slices == 0 and batches * slices % pp == 0
        counts = range(2, _MOST_VPP + 1) if interleaves else ()
        even = [v for v in counts if -layers % (pp * v) <= _SPARE_PLACES]
        return self._either("vpp", [1, *even])

    def _either(self, name: str, choices: Sequence[Any]) -> Sequence[Any]:
        return [self.fixed[name]] if name in self.fixed else choices
