"""A training job: its options checked, and those that follow from the others filled in."""

import math
import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache, cached_property
from itertools import chain, islice
from math import lcm
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field, create_model

from simflow.errors import InputError
from simflow.hardware.validation import Record
from simflow.names import Name, flag
from simflow.training.checks import (
    MismatchError,
    as_divisor,
    as_multiple,
    check_divides,
    check_expert_ranks,
    check_job,
    check_ranks,
)
from simflow.training.options import (
    JOB_OPTIONS,
    MAX_LAYERS,
    TOPICS,
    Attention,
    Batch,
    ContextAlgorithm,
    DataParallel,
    Dispatcher,
    Fp8Scaling,
    Kernels,
    Model,
    Norm,
    Parallel,
    Pipeline,
    PipelineSchedule,
    Positions,
    Precision,
    Recompute,
    RecomputedModule,
    Sharding,
    SplitStrategy,
    Stack,
)
from simflow.training.shapes import LayerShape, layer_shapes
from simflow.workload.groups import ParallelLayout

Values = dict[str, Any]

_STATIC = {name: each.default for name, each in JOB_OPTIONS.items() if each.default is not MISSING}
_LEAST_SPLIT_EXPERT = 1024  # Narrower GEMMs are slow, so recipes leave such experts whole.
_DEEPSPEED_BUCKET = 500_000_000
_DISPATCH_SMS = {Dispatcher.HYBRIDEP: 32}
_USUAL_DISPATCH_SMS = 20


def completed(given: Values, gpus: int | None) -> tuple[Values, ParallelLayout, list[str]]:
    values = _STATIC | given
    if given.get("recompute_modules") and "recompute" not in given:
        values["recompute"] = Recompute.SELECTIVE
    if missing := [f"--{name}" for name in ("layers", "hidden", "heads") if name not in values]:
        raise InputError("no model was given", f"Give --model NAME, or {' '.join(missing)}")
    if "seq" not in values:
        raise InputError("the sequence length is not known", "Give --seq")
    notes: list[str] = []
    _model(values)
    layout = _layout(values, gpus, notes)
    _batch(values, notes)
    _pipeline(values, notes)
    _kernels(values)
    _data_parallel(values)
    return values, replace(layout, replicas=values["dp_replicate"]), notes


def _kernels(values: Values) -> None:
    is_eager, is_tuned = values["stack"] is Stack.EAGER, values["stack"] is Stack.TUNED
    for name in (
        "fused_norm",
        "fused_activation",
        "fused_rope",
        "fused_ring_update",
        "grouped_gemm",
        "parallel_loss",
    ):
        values.setdefault(name, not is_eager)
    _fill(values, fused_loss=is_tuned, fused_permute=is_tuned, fused_router=is_tuned)
    _fill(values, dispatcher=Dispatcher.DEEPEP if is_tuned else Dispatcher.ALLTOALL)
    _fill(
        values,
        dispatch_sms=_DISPATCH_SMS.get(values["dispatcher"], _USUAL_DISPATCH_SMS),
        fp8_scaling=Fp8Scaling.DELAYED if is_tuned else Fp8Scaling.TENSORWISE,
    )
    if values["recompute"] is not Recompute.SELECTIVE:
        values["recompute_modules"] = ()
    elif not values["recompute_modules"]:
        values["recompute_modules"] = (RecomputedModule.CORE_ATTN,)


def _fill(values: Values, **defaults: object) -> None:
    values.update(defaults | values)


def usual_ffn(hidden: int, gated: bool) -> int:
    """Megatron's."""
    return max(8 * hidden // 3 // 64 * 64, 64) if gated else 4 * hidden


def _model(values: Values) -> None:
    hidden, gated = values["hidden"], values["gated_mlp"]
    if "head_dim" not in values:
        check_divides("heads", values["heads"], "hidden", hidden)
    _fill(
        values,
        kv_heads=values["heads"],
        head_dim=hidden // values["heads"],
        ffn=usual_ffn(hidden, gated),
        topk=min(2, values["experts"] or 1),
        norm=Norm.RMS if gated else Norm.LAYER,
        positions=Positions.ROPE if gated else Positions.LEARNED,
        dropout=not gated and values["attention"] is Attention.UNFUSED,
    )
    _fill(values, dense_ffn=values["ffn"], v_dim=values["head_dim"])
    _fill(values, group_topk=values["expert_groups"])


def _layout(values: Values, gpus: int | None, notes: list[str]) -> ParallelLayout:
    tp, cp, pp, ep = (values[name] for name in ("tp", "cp", "pp", "ep"))
    if ep > 1 and not values["experts"]:
        raise InputError(
            f"--ep is {ep}, but the model has no experts", "Drop it, or give --experts"
        )
    if gpus is None and "dp" in values:
        gpus = tp * cp * pp * values["dp"]
    elif gpus is None:
        expert_tp = values.get("expert_tp", tp) if values["experts"] else tp
        gpus = pp * lcm(tp * cp, expert_tp * ep)
    check_ranks(gpus, tp, cp, pp, values.get("dp"))
    if not values["experts"]:
        values["expert_tp"] = tp
    elif "expert_tp" not in values:
        splits = gpus % (tp * ep * pp) == 0 and values["ffn"] >= tp * _LEAST_SPLIT_EXPERT
        whole = ep > 1 and not splits and values.get("dispatcher") is not Dispatcher.ALLTOALL_SEQ
        values["expert_tp"] = 1 if whole else tp
        if whole and tp > 1:
            notes.append(f"Experts are not split over TP. Give --expert-tp {tp} if they are.")
    check_expert_ranks(gpus, pp, ep, values["expert_tp"])
    # At worst one rank gets all the tokens, or each of its experts gets them all.
    most_imbalance = min(ep, max(values["experts"] / values["topk"], 1))
    values["imbalance"] = float(min(values["imbalance"], most_imbalance))
    values["sequence_parallel"] &= tp > 1
    values["ulysses"] = _ulysses(values)
    check_divides("ulysses", values["ulysses"], "cp", cp)
    layout = ParallelLayout(
        gpus, tp, ep, pp, cp, values["ulysses"], values["expert_tp"], values["pp_before_dp"]
    )
    values["dp"] = layout.dp
    return layout


def _ulysses(values: Values) -> int:
    cp = int(values["cp"])
    if values["cp_algo"] is not ContextAlgorithm.HYBRID or cp == 1:
        return cp if values["cp_algo"] is ContextAlgorithm.ULYSSES else 1
    if "ulysses" not in values:
        raise InputError("hybrid CP needs its Ulysses degree", f"Give --ulysses, a divisor of {cp}")
    return int(values["ulysses"])


def _batch(values: Values, notes: list[str]) -> None:
    at_once = values["dp"] * values["micro_batch"]
    if "global_batch" not in values:
        if "micro_batches" not in values:
            notes.append(f"No --global-batch was given, so it is {at_once * values['pp']}.")
        values["global_batch"] = at_once * values.get("micro_batches", values["pp"])
    if (batch := values["global_batch"]) % at_once:
        raise MismatchError(
            f"a global batch of {batch} is not a multiple of DP x micro-batch = {values['dp']} x "
            f"{values['micro_batch']}",
            global_batch=as_multiple(batch, at_once),
        )
    values["micro_batches"] = batch // at_once


def _pipeline(values: Values, notes: list[str]) -> None:
    pp, layers, asked = values["pp"], values["layers"], values.get("schedule")
    if "vpp" in values:
        values["layers_per_chunk"] = 0
    elif each := values["layers_per_chunk"]:
        if layers % (pp * each):
            raise MismatchError(
                f"PP x layers per chunk = {pp} x {each} does not divide --layers = {layers}",
                layers_per_chunk=as_divisor(each, layers),
                pp=as_divisor(pp, layers),
                layers=as_multiple(layers, pp * each),
            )
        values["vpp"] = layers // (pp * each)
    by_list = len(values["chunk_layers"]) // pp
    has_two = asked in (PipelineSchedule.INTERLEAVED, PipelineSchedule.DUALPIPE_V)
    _fill(values, vpp=by_list or (2 if has_two else 1))
    _fill(values, sp_splits=4 if asked is PipelineSchedule.SEQ1F1B else 1)
    if asked in (None, PipelineSchedule.ONE_F_ONE_B, PipelineSchedule.INTERLEAVED):
        plain = PipelineSchedule.INTERLEAVED if values["vpp"] > 1 else PipelineSchedule.ONE_F_ONE_B
        values["schedule"] = PipelineSchedule.SEQ1F1B if values["sp_splits"] > 1 else plain
    values["ep_overlap"] &= (
        values["ep"] > 1 and values["schedule"] is not PipelineSchedule.DUALPIPE_V
    )
    _fill(values, p2p_overlap=values["vpp"] > 1 or values["schedule"].is_zero_bubble)
    _group_micro_batches(values, notes)
    redoes = values["recompute"] is Recompute.FULL or values["recompute_activation"] > 0
    values["recompute_early"] &= redoes and pp > 1
    values["recompute_in_bubble"] &= values["schedule"] is PipelineSchedule.INTERLEAVED
    if not values["chunk_layers"]:
        _check_chunk_count(pp, values["vpp"], layers)
        spread = _spread_with_ends if values["stack"] is Stack.EAGER else _spread
        values["chunk_layers"] = counts = spread(layers, pp * values["vpp"])
        if min(counts) < max(counts):
            notes.append(
                f"The {len(counts)} chunks hold {min(counts)} to {max(counts)} of the {layers} "
                "layers each, with the fewest at the ends (--chunk-layers)."
            )


def _group_micro_batches(values: Values, notes: list[str]) -> None:
    """Megatron lets the last group be short, but not shorter than the pipeline."""
    pp, batches = values["pp"], values["micro_batches"]
    if "micro_batch_group" in values:
        return
    values["micro_batch_group"] = pp
    if values["schedule"] is PipelineSchedule.INTERLEAVED and batches > pp and batches % pp:
        size = next(n for n in range(pp, batches + 1) if not 0 < batches % n < pp)
        values["micro_batch_group"] = size
        notes.append(
            f"PP = {pp} does not divide {batches} micro-batches, so each chunk takes {size} in a "
            "row (--micro-batch-group)."
        )


def _check_chunk_count(pp: int, vpp: int, layers: int) -> None:
    if pp * vpp > layers + 2:  # The embedding and the head may each have a chunk to themselves.
        raise MismatchError(
            f"PP x VPP = {pp * vpp} leaves chunks with none of the {layers} layers",
            pp=(pp, range(1, max(layers // vpp, 1) + 1)),
            vpp=(vpp, range(1, max(layers // pp, 1) + 1)),
        )


def _spread(layers: int, chunks: int) -> tuple[int, ...]:
    """The last and first chunks also hold the head and the embedding, so they get fewer."""
    most = -(-layers // chunks)
    short = most * chunks - layers
    first, last = short // 2, short - short // 2
    return (most - 1,) * first + (most,) * (chunks - short) + (most - 1,) * last


def _spread_with_ends(layers: int, chunks: int) -> tuple[int, ...]:
    """As PyTorch's pipelines do it: the embedding and the head each count as a layer."""
    each, spare = divmod(layers + 2, chunks)
    counts = [each + (chunk < spare) for chunk in range(chunks)]
    counts[0] -= 1
    counts[-1] -= 1
    return tuple(counts)


def _data_parallel(values: Values) -> None:
    _fill(values, sharding=Sharding.FSDP if values["zero"] > 1 else Sharding.MEGATRON)
    is_fp16 = values["precision"] is Precision.FP16
    keeps_fp32 = values["sharding"] is Sharding.MEGATRON and values["precision"] is Precision.BF16
    is_deepspeed = values["sharding"] is Sharding.DEEPSPEED
    _fill(
        values,
        dp_overlap=values["zero"] > (2 if is_deepspeed else 1),
        gradient_bytes=4 if keeps_fp32 and values["stack"] is not Stack.EAGER else 2,
        bucket=_DEEPSPEED_BUCKET if is_deepspeed else 1_000_000 * max(40, values["dp"]),
    )
    is_delayed = (
        values["precision"] is Precision.FP8 and values["fp8_scaling"] is Fp8Scaling.DELAYED
    )
    has_bf16_weights = not is_fp16 and (is_delayed or not values["precision"].is_quantized)
    is_fsdp = values["sharding"] is Sharding.FSDP and values["zero"] > 1
    _fill(
        values,
        param_overlap=values["dp_overlap"] and not is_deepspeed,
        accumulation_bytes=values["gradient_bytes"],
        master_bytes=2 if values["precision_aware"] and has_bf16_weights else 4,
        defer_sync=values["pp"] > 1,
    )
    values["defer_sync"] &= is_fsdp
    values["quantized_weights"] &= values["precision"].is_quantized
    values["offload_weights"] &= values["zero"] == 3 and not values["defer_sync"]
    _replicas(values)


def _replicas(values: Values) -> None:
    copies = values["dp"] * values["cp"]
    for name in ("dp_shard", "dp_replicate"):
        if copies % values.get(name, 1):
            raise MismatchError(
                f"{flag(name)} = {values[name]} does not divide DP x CP = {copies}",
                **{name: as_divisor(values[name], copies)},
            )
    _fill(values, dp_replicate=copies // values.get("dp_shard", copies))
    _fill(values, dp_shard=copies // values["dp_replicate"])
    if (shard := values["dp_shard"]) * (replicas := values["dp_replicate"]) != copies:
        raise MismatchError(
            f"--dp-shard x --dp-replicate = {shard} x {replicas}, but DP x CP = {copies}",
            dp_shard=(shard, [copies // replicas]),
            dp_replicate=(replicas, [copies // shard]),
        )


@dataclass(frozen=True)
class Job:
    layout: ParallelLayout
    model: Model
    batch: Batch
    parallel: Parallel
    pipeline: Pipeline
    data: DataParallel
    kernels: Kernels

    @property
    def options(self) -> dict[str, Any]:
        topics = (self.model, self.batch, self.parallel, self.pipeline, self.data, self.kernels)
        return {name: value for topic in topics for name, value in vars(topic).items()}

    @property
    def padded_vocab(self) -> int:
        multiple = self.model.vocab_multiple * self.parallel.tp
        return -(-self.model.vocab // multiple) * multiple

    @cached_property
    def chunks(self) -> list[list[int]]:
        """The layers of each chunk, in the model's order."""
        noop, chunks, first = set(self.pipeline.noop_layers), [], 0
        for count in self.pipeline.chunk_layers:
            chunks.append([layer for layer in range(first, first + count) if layer not in noop])
            first += count
        return chunks

    @cached_property
    def slices(self) -> list[int]:
        """The tokens in each slice of a sequence. Outside Seq1F1B there is one."""
        multiple = self.parallel.cp * (self.parallel.tp if self.parallel.sequence_parallel else 1)
        return _slice_tokens(self.model, self.batch.seq, self.pipeline, multiple)

    @cached_property
    def shapes(self) -> list[LayerShape]:
        """By layer."""
        return layer_shapes(self.model)

    @cached_property
    def chunks_by_stage(self) -> list[list[int]]:
        by_stage: list[list[int]] = [[] for _ in range(self.parallel.pp)]
        for chunk in range(len(self.chunks)):
            by_stage[self.stage_of(chunk)].append(chunk)
        return by_stage

    def stage_of(self, chunk: int) -> int:
        """Chunks go round the stages, or under DualPipeV there and back."""
        turn, stage = divmod(chunk, self.parallel.pp)
        comes_back = turn and self.pipeline.schedule is PipelineSchedule.DUALPIPE_V
        return self.parallel.pp - 1 - stage if comes_back else stage

    @property
    def mtp_chunk(self) -> int:
        return max(len(self.chunks) - 1 - self.pipeline.mtp_before_head, 0)

    @property
    def copies_embedding(self) -> bool:
        """Whether a later stage needs the embedding too: for a tied head, or for MTP."""
        is_needed = not self.model.untied_embeddings or self.model.mtp_layers > 0
        return is_needed and self.stage_of(len(self.chunks) - 1) > 0

    @property
    def runs_pairs(self) -> bool:
        """Whether a forward and a backward pass run as one, to hide their all-to-alls."""
        return self.parallel.ep_overlap or self.pipeline.schedule is PipelineSchedule.DUALPIPE_V


def job_of(options: Mapping[str, Any], gpus: int | None) -> tuple[Job, list[str]]:
    """With notes on what was assumed. With no `gpus`, they follow from the layout."""
    given = checked_options(options)

    def works(name: str, value: int) -> bool:
        try:
            _job_of(given, value) if name == "gpus" else _job_of(given | {name: value}, gpus)
        except InputError:
            return False
        return True

    try:
        return _job_of(given, gpus)
    except MismatchError as error:
        error.works = works
        raise


def _job_of(given: dict[str, Any], gpus: int | None) -> tuple[Job, list[str]]:
    values, layout, notes = completed(given, gpus)
    topics: list[Any] = [
        topic(**{each.name: values[each.name] for each in fields(topic)}) for topic in TOPICS
    ]
    check_job(*topics[:5])
    job = Job(layout, *topics)
    _check_slices(job.slices, job.batch.seq)
    return job, notes


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """In their own types, without those that are None."""
    given = {name: value for name, value in options.items() if value is not None}
    record = _record_type()(**given)
    return {name: getattr(record, name) for name in given}


@cache
def _record_type() -> type[Record]:
    definitions: dict[str, Any] = {}
    for name, option in JOB_OPTIONS.items():
        kind: Any = option.type
        if kind in (int, float):
            kind = Annotated[kind, Field(ge=option.metadata["least"], le=option.metadata["most"])]
        elif items := get_args(kind):
            item: Any = Annotated[int, Field(ge=0, le=option.metadata["most"])]
            if items[0] is not int:
                item = Annotated[items[0], BeforeValidator(items[0].parse)]
            kind = Annotated[tuple[item, ...], BeforeValidator(_listed)]
        elif issubclass(kind, Name):
            kind = Annotated[kind, BeforeValidator(kind.parse)]
        definitions[name] = (kind, None)
    return create_model("JobOptions", __base__=Record, **definitions)


def _listed(value: object) -> object:
    """In text, `a*3` stands for `a,a,a`."""
    if isinstance(value, str | int):
        terms = (word.partition("*") for word in str(value).replace(",", " ").split())
        items = (
            [item] * int(count) if re.fullmatch(r"[0-9]{1,4}", count) else [item + star + count]
            for item, star, count in terms
        )
        value = [*islice(chain.from_iterable(items), MAX_LAYERS + 3)]
    if isinstance(value, list | tuple) and len(value) > MAX_LAYERS + 2:
        raise InputError(f"a list has over {MAX_LAYERS:,} entries", "Give one for each layer")
    return value


def _slice_tokens(model: Model, seq: int, pipeline: Pipeline, multiple: int) -> list[int]:
    """How Seq1F1B (github.com/thunlp/Seq1F1B) cuts a sequence.

    Each slice is a multiple of `multiple` tokens. The first takes what rounding leaves.
    """
    count = pipeline.sp_splits
    if pipeline.split_strategy is SplitStrategy.AVERAGE:
        later = [seq // count // multiple * multiple] * (count - 1)
    else:
        later = _of_equal_work(model, seq, count, multiple)
    return [seq - sum(later), *later]


def _of_equal_work(model: Model, seq: int, count: int, multiple: int) -> list[int]:
    """By the fork's estimate: n tokens that end at z cost linear * n + square * (n z - n^2 / 2)."""
    hidden, layers = model.hidden, model.layers
    linear = 4 * hidden * model.vocab + layers * (8 * hidden**2 + 4 * hidden * model.ffn)
    square = layers * (4 * hidden + 3 * model.heads)
    work = (linear * seq + square * seq**2 / 2) / count
    later: list[int] = []
    for _ in range(count - 1):
        slope = linear + square * (seq - sum(later))
        tokens = (slope - math.sqrt(slope**2 - 2 * square * work)) / square
        later.insert(0, int(tokens) // multiple * multiple)
    return later


def _check_slices(slices: list[int], seq: int) -> None:
    if 0 in slices:
        count = len(slices)
        raise MismatchError(
            f"--sp-splits = {count} leaves slices of --seq = {seq} with no tokens",
            sp_splits=(count, [1 << power for power in range(count.bit_length())]),
        )
