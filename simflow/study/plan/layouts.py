"""The parallel layouts that a plan chooses among.

A layout is four choices: a *family*, whose layouts have the same layers; a *pipeline*, which says
where the layers go and when they run; a *sharding* of the state; and a *rung* of recompute.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from math import gcd
from typing import Any

from simflow.hardware.gpus import Architecture, GpuType
from simflow.study.plan.balance import Balancer
from simflow.topology.fabric import Fabric
from simflow.training.job import job_of
from simflow.training.options import (
    Attention,
    Dispatcher,
    Fp8Scaling,
    Mixer,
    Mlp,
    PipelineSchedule,
    Precision,
    Recompute,
    RecomputedModule,
    Sharding,
    Stack,
)
from simflow.units import divisors

Values = dict[str, Any]

OF_FAMILIES = (
    *("tp", "cp", "ep", "micro_batch", "sequence_parallel", "tp_overlap", "dispatcher"),
    *("sp_splits", "expert_tp", "recompute", "recompute_modules"),
)
OF_MEMBERS = (
    *("pp", "dp", "vpp", "schedule", "layers_per_chunk", "chunk_layers", "mtp_before_head"),
    *("micro_batches", "micro_batch_group", "ep_overlap", "zero", "dp_replicate", "dp_shard"),
)
_MOST_MICRO_BATCH = 64
_MOST_TP = 16
"""Or a whole NVLink domain."""
_MOST_CP = 64
_MOST_VPP = 16
_SLICES = 4
_LEAST_TOKENS = 1024
"""Of a sequence, on a CP rank or in a slice."""
_LEAST_EXPERT_WIDTH = 2048
"""Of its share on one rank, where an expert is split."""
_SPARE_PLACES, _SPARE_SHARE = 3, 1 / 16
"""Chunks of one size may have room for this many layers more than the model has, or this share."""
_SHARD_DOMAINS = (1, 8)
"""NVLink domains that share one copy of the state under HSDP."""
_FORKS_PLAIN = (PipelineSchedule.ZB_1P, PipelineSchedule.ZB_2P)
_IN_CHUNKS = (PipelineSchedule.INTERLEAVED, PipelineSchedule.DUALPIPE_V)


def is_ascend(gpu: GpuType) -> bool:
    return gpu.name.startswith("910")


def _alike_for_all(fixed: Mapping[str, Any], fabric: Fabric) -> Values:
    """What `train` would set by the ZeRO stage, and the stack that today's Megatron has."""
    stack = fixed.get("stack", Stack.FUSED if is_ascend(fabric.gpu_type) else Stack.TUNED)
    is_megatrons = fixed.get("sharding", Sharding.MEGATRON) is Sharding.MEGATRON
    in_fp32 = (
        is_megatrons and stack is not Stack.EAGER and fixed.get("precision") is not Precision.FP16
    )
    alike = {"stack": stack, "dp_overlap": True, "gradient_bytes": 4 if in_fp32 else 2}
    # Megatron's sparse attention refuses the fused kernel.
    return alike | ({"fused_rope": False} if fixed.get("index_topk") else {})


class Space:
    """Whatever `fixed` has is the only choice. `forks` adds the schedules that Megatron lacks."""

    def __init__(
        self, fixed: Mapping[str, Any], gpus: int, fabric: Fabric, forks: bool = False
    ) -> None:
        self.fixed = {**_alike_for_all(fixed, fabric), **fixed}
        self.gpus, self.global_batch, self.forks = gpus, fixed["global_batch"], forks
        plain = {n: each for n, each in self.fixed.items() if n not in (*OF_FAMILIES, *OF_MEMBERS)}
        serial = job_of(plain, 1)[0]
        self.data_parallel = cache(lambda zero: job_of(plain | {"zero": zero}, 1)[0].data)
        self.model, self._seq, self._kernels = serial.model, serial.batch.seq, serial.kernels
        self._domain = fabric.nvlink_domain or fabric.gpus_per_server
        self._has_engine = serial.kernels.stack is Stack.TUNED
        self._fused_dispatchers = _fused_dispatchers(fabric) if self._has_engine else []
        self.delays_wgrad = self.fixed.get("delay_wgrad", self._has_engine)
        """Wherever passes run in pairs."""
        # Megatron's hybrid models, whose layers each have one part, cannot run in pairs.
        parts = {part for shape in serial.shapes for part in (shape.mixer, shape.mlp)}
        self._may_pair = self._has_engine and not parts & {Mixer.MAMBA, Mixer.NONE, Mlp.NONE}
        self.offloads = bool(serial.kernels.offload_layers or serial.kernels.offload_modules)
        self._split = cache(Balancer(serial).split)
        self._pipelines, self._shardings = cache(self._pipelines_of), cache(self._shardings_of)
        self._rungs = self._ladder({shape.mlp for shape in serial.shapes})

    def families(self) -> Iterator[Values]:
        model, gpus, most_cp = self.model, self.gpus, min(_MOST_CP, self._seq // _LEAST_TOKENS)
        sizes = (1 << power for power in range(_MOST_MICRO_BATCH.bit_length()))
        most_tp = max(self._domain, _MOST_TP)
        # Only Transformer Engine lets several ranks share a KV head.
        tps = divisors(gcd(gpus, model.heads if self._has_engine else model.kv_heads))
        eps = divisors(gcd(gpus, model.experts)) if model.experts else [1]
        choices: dict[str, Sequence[Any]] = {
            "tp": [
                n for n in tps if n <= most_tp and gcd(n, model.kv_heads) in (n, model.kv_heads)
            ],
            "cp": [each for each in divisors(gpus) if each <= max(most_cp, 1)],
            "ep": (eps[1:] or eps) if self.fixed.get("ep_overlap") else eps,
            "micro_batch": [each for each in sizes if self.global_batch % each == 0],
            "sequence_parallel": [True],
        }
        for values in product(*(self._either(name, each) for name, each in choices.items())):
            family = dict(zip(choices, values, strict=True))
            if gpus % (family["tp"] * family["cp"]):
                continue
            family["tp_overlap"] = self.fixed.get("tp_overlap", self._overlaps_tp(family))
            ways = [family | each for each in self._ways_of_experts(family["tp"], family["ep"])]
            yield from (each | {"sp_splits": n} for each in ways for n in self._slices(each["cp"]))

    def pipelines(self, family: Values) -> Iterator[tuple[Values, list[Values]]]:
        """Each with its shardings."""
        ranks, fixed = self.gpus // (family["tp"] * family["cp"]), self.fixed
        experts = family["ep"] * family["expert_tp"] if self.model.experts else 1
        depths = divisors(gcd(ranks, max(self.gpus // experts, 1)))
        for pp in self._either("pp", [each for each in depths if each <= self.model.layers]):
            if ranks % pp or self.global_batch % (ranks // pp * family["micro_batch"]):
                continue
            dp = ranks // pp
            batches = self.global_batch // (dp * family["micro_batch"])
            if (dp, batches) == (fixed.get("dp", dp), fixed.get("micro_batches", batches)):
                shardings = self._shardings(pp, family["tp"], experts)
                for each in self._pipelines(pp, family["sp_splits"], batches, family["ep"] > 1):
                    yield each, shardings

    def rungs(self, pipeline: Values) -> list[Values]:
        """The kinds of recompute. Each does at least the work of the one before it."""
        if not pipeline.get("ep_overlap") or len(self._rungs) == 1:
            return self._rungs
        return [
            each
            for each in self._rungs
            if each["recompute"] is not Recompute.FULL
            and RecomputedModule.MOE not in each["recompute_modules"]
        ]

    def members(self, family: Values) -> Iterator[Values]:
        for pipeline, shardings in self.pipelines(family):
            for sharding, rung in product(shardings, self.rungs(pipeline)):
                yield family | pipeline | sharding | rung

    def _ways_of_experts(self, tp: int, ep: int) -> list[Values]:
        if not self.model.experts:
            return [{"expert_tp": tp}]
        splits = [1, *[tp] * (self.model.ffn >= tp * _LEAST_EXPERT_WIDTH)]
        if 1 in (ep, tp) or self.fixed.get("dispatcher") is Dispatcher.ALLTOALL_SEQ:
            splits = [tp]
        dispatchers = [Dispatcher.ALLTOALL, *self._fused_dispatchers * (ep > 1)]
        ways = product(self._either("expert_tp", splits), self._either("dispatcher", dispatchers))
        return [{"expert_tp": split, "dispatcher": dispatcher} for split, dispatcher in ways]

    def _overlaps_tp(self, family: Values) -> bool:
        """Transformer Engine does it over NVLink. NVIDIA's recipes never do under NVFP4."""
        can = self._has_engine and self._kernels.precision is not Precision.NVFP4
        return bool(can and family["sequence_parallel"] and 1 < family["tp"] <= self._domain)

    def _ladder(self, mlps: set[Mlp]) -> list[Values]:
        fixed, kernels, module = self.fixed, self._kernels, RecomputedModule
        if fixed.get("recompute_modules") or "recompute" in fixed:
            kind = fixed.get("recompute", Recompute.SELECTIVE)
            return [{"recompute": kind, "recompute_modules": fixed.get("recompute_modules", ())}]
        has_experts, has_mla = Mlp.MOE in mlps, self.model.kv_rank > 0
        is_delayed = (
            kernels.precision is Precision.FP8 and kernels.fp8_scaling is Fp8Scaling.DELAYED
        )
        # Flash attention keeps no scores, and other norms are a part of the GEMM after them.
        cheap = {
            module.CORE_ATTN: kernels.attention is Attention.UNFUSED,
            module.LAYERNORM: self._has_engine and (has_experts or has_mla) and not is_delayed,
            module.MLA_UP_PROJ: has_mla,
            module.MOE_ACT: has_experts and kernels.grouped_gemm and not is_delayed,
        }
        whole_mlps = {module.MOE_ACT: False, module.MLP: Mlp.DENSE in mlps, module.MOE: has_experts}
        sets = [tuple(n for n in each if each[n]) for each in (cheap, cheap | whole_mlps)]
        # With these, full recompute may cost less than that of modules, which are then left out.
        cheaper = ("recompute_layers", "recompute_early", "recompute_activation")
        is_open = not any(map(fixed.get, cheaper)) and kernels.recompute_interval == 1
        rungs = [(Recompute.SELECTIVE, each) for each in dict.fromkeys(sets) if each and is_open]
        return [
            {"recompute": kind, "recompute_modules": modules}
            for kind, modules in ((Recompute.NONE, ()), *rungs, (Recompute.FULL, ()))
        ]

    def _slices(self, cp: int) -> Sequence[int]:
        if "schedule" in self.fixed:
            is_sliced = self.fixed["schedule"] is PipelineSchedule.SEQ1F1B
            return self._either("sp_splits", [_SLICES if is_sliced else 1])
        is_long = self._seq >= cp * _SLICES * _LEAST_TOKENS
        return self._either("sp_splits", [1, _SLICES] if is_long and self.forks else [1])

    def _shardings_of(self, pp: int, tp: int, experts: int) -> list[Values]:
        """`experts` are the ranks that hold one copy of them."""
        fixed, copies = self.fixed, self.gpus // (tp * pp)
        # Neither Megatron nor DeepSpeed shards gradients under a pipeline.
        zeros = self._either("zero", [0] if copies == 1 else [0, 1] if pp > 1 else [0, 1, 2, 3])
        if "dp_shard" in fixed or "dp_replicate" in fixed:
            count = fixed.get("dp_replicate") or max(copies // fixed["dp_shard"], 1)
            return [{"zero": zero, "dp_replicate": count} for zero in zeros]
        # Megatron makes as many copies of the experts' state, whose ranks they must divide.
        shards = (count * self._domain // tp for count in _SHARD_DOMAINS)
        counts = [copies // each for each in shards if 1 < each < copies and copies % each == 0]
        counts = [each for each in counts if self.gpus % (pp * experts * each) == 0]
        return [
            {"zero": zero, "dp_replicate": count}
            for zero in zeros
            for count in (1, *counts * (zero > 0))
        ]

    def _pipelines_of(self, pp: int, slices: int, batches: int, has_ep: bool) -> list[Values]:
        fixed, found = self.fixed, []
        is_open = not any(map(fixed.get, ("chunk_layers", "layers_per_chunk", "noop_layers")))
        for vpp in self._chunk_counts(pp, slices, batches):
            for schedule in self._schedules(pp, vpp, slices):
                is_v = schedule is PipelineSchedule.DUALPIPE_V
                own = {"pp": pp, "vpp": vpp, "schedule": schedule, "micro_batches": batches}
                splits = self._split(pp, vpp, is_v, fixed.get("mtp_before_head"))
                usual = PipelineSchedule.INTERLEAVED if pp > 1 else PipelineSchedule.ONE_F_ONE_B
                overlaps = [False, *[True] * (has_ep and self._may_pair and schedule is usual)]
                for split, overlap in product(
                    splits if is_open else [{}], self._either("ep_overlap", overlaps)
                ):
                    delays = self.delays_wgrad and has_ep and (overlap or is_v)
                    pairing = {
                        "ep_overlap": overlap,
                        "delay_wgrad": fixed.get("delay_wgrad", delays),
                    }
                    found.append(own | split | pairing)
        return found

    def _schedules(self, pp: int, vpp: int, slices: int) -> Sequence[PipelineSchedule]:
        if asked := self.fixed.get("schedule"):
            # Where the chunks are fixed too, `train` judges whether the two go together.
            is_given = self.fixed.keys() & {"vpp", "layers_per_chunk", "chunk_layers"}
            suits = asked is PipelineSchedule.SEQ1F1B or (vpp > 1) == (asked in _IN_CHUNKS)
            suits &= asked is not PipelineSchedule.DUALPIPE_V or vpp == 2
            return [asked] * bool(suits or is_given)
        if slices > 1:
            return [PipelineSchedule.SEQ1F1B] * (pp > 1 or "sp_splits" in self.fixed)
        if vpp > 1:
            return _IN_CHUNKS[: 1 + (self.forks and vpp == 2)]
        return [PipelineSchedule.ONE_F_ONE_B, *_FORKS_PLAIN * (self.forks and pp > 1)]

    def _chunk_counts(self, pp: int, slices: int, batches: int) -> Sequence[int]:
        fixed, layers = self.fixed, self.model.layers
        if fixed.get("layers_per_chunk") and "vpp" not in fixed:
            count, spare = divmod(layers, pp * fixed["layers_per_chunk"])
            return [] if spare else [count]
        if fixed.get("chunk_layers"):
            return self._either("vpp", [max(len(fixed["chunk_layers"]) // pp, 1)])
        # Megatron takes micro-batches in larger groups where PP does not divide them.
        fills = batches >= pp if slices == 1 else pp % slices == batches * slices % pp == 0
        most = min(_MOST_VPP, (layers + _SPARE_PLACES) // pp) if pp > 1 and fills else 1
        by_size = {-(-layers // (pp * vpp)): vpp for vpp in range(most, 1, -1)}
        spare = {vpp: size * pp * vpp - layers for size, vpp in reversed(by_size.items())}
        allowed = max(_SPARE_PLACES, layers * _SPARE_SHARE, min(spare.values(), default=0))
        is_v = self.forks or fixed.get("schedule") is PipelineSchedule.DUALPIPE_V
        return self._either("vpp", [1, *(n for n in spare if spare[n] <= allowed or n == 2 * is_v)])

    def _either(self, name: str, choices: Sequence[Any]) -> Sequence[Any]:
        return [self.fixed[name]] if name in self.fixed else choices


def _fused_dispatchers(fabric: Fabric) -> list[Dispatcher]:
    """Only HybridEP spans an NVLink domain of several servers."""
    if fabric.gpu_type.architecture not in (Architecture.HOPPER, Architecture.BLACKWELL):
        return []
    spans = (fabric.nvlink_domain or 0) > fabric.gpus_per_server
    return [Dispatcher.HYBRIDEP if spans else Dispatcher.DEEPEP]
