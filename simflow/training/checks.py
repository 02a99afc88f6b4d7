"""Refuses a job that cannot run, with the numbers that clash and the nearest values that work."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

from simflow.errors import InputError
from simflow.names import flag
from simflow.training.options import (
    JOB_OPTIONS,
    Batch,
    DataParallel,
    Dispatcher,
    Mixer,
    Mlp,
    Model,
    Optimizer,
    Parallel,
    Pipeline,
    PipelineSchedule,
)
from simflow.training.shapes import LayerShape, layer_shapes
from simflow.units import counted, divisors

_MOST_TRIED = 32  # On each side of a value.

_STATE = ("state_heads", "state_head_dim", "state_groups", "state_size")
_NEEDED = {
    Mixer.WINDOW: ("window",),
    Mixer.CHUNKED: ("window",),
    Mixer.SPARSE: ("index_topk",),
    Mixer.LINEAR: _STATE,
    Mixer.MAMBA: _STATE,
}

_MOST_PASSES = 2_000_000
# These are built one by one in Python, so they have lower limits than the engine's.
_MOST_ZERO_BUBBLE_PASSES = 300_000
_MOST_SLICED_LAYERS = _MOST_SLICED_RING_STEPS = 1 << 15


class MismatchError(InputError):
    """Numbers that do not fit each other.

    `tries` has, for each option that could change, its value and others that may work.
    """

    def __init__(self, cause: str, **tries: tuple[int, Sequence[int]]) -> None:
        super().__init__(cause)
        del self.fix  # A search of layouts meets thousands of these, and reads hardly any.
        self._tries = tries
        self.works: Callable[[str, int], bool] = _any_value
        """Whether the whole job is valid with one option changed."""

    @cached_property
    def fix(self) -> str:  # type: ignore[override]
        if fixes := _nearest(self._tries, self.works):
            return f"Use {fixes}"
        return f"No single change is enough; start with {_nearest(self._tries, _any_value)}"

    def __reduce__(self) -> tuple[type[InputError], tuple[str, str]]:
        return InputError, (self.cause, self.fix)


def as_divisor(value: int, whole: int) -> tuple[int, Sequence[int]]:
    return value, divisors(whole)


def as_multiple(value: int, unit: int) -> tuple[int, Sequence[int]]:
    count = value // unit
    return value, range(max(count - _MOST_TRIED, 1) * unit, (count + _MOST_TRIED) * unit, unit)


def check_divides(name: str, part: int, of: str, whole: int) -> None:
    """For two options, by their names."""
    if whole % part:
        cause = f"{flag(name)} = {part} does not divide {flag(of)} = {whole}"
        raise MismatchError(cause, **{name: as_divisor(part, whole)})


def _any_value(name: str, value: int) -> bool:
    return True


def _nearest(
    tries: Mapping[str, tuple[int, Sequence[int]]], works: Callable[[str, int], bool]
) -> str:
    fixes = []
    for name, (value, others) in tries.items():
        most = JOB_OPTIONS[name].metadata["most"] if name in JOB_OPTIONS else max(others)
        below = [each for each in reversed(others) if each < value][:_MOST_TRIED]
        above = [each for each in others if value < each <= most][:_MOST_TRIED]
        found = [next((each for each in side if works(name, each)), 0) for side in (below, above)]
        if any(found):
            fixes.append(f"{flag(name)} {' or '.join(str(each) for each in found if each)}")
    return ", or ".join(fixes)


def check_ranks(gpus: int, tp: int, cp: int, pp: int, dp: int | None) -> None:
    sizes = {"tp": tp, "cp": cp, "pp": pp} | ({"dp": dp} if dp else {})
    ranks = tp * cp * pp * (dp or 1)
    if gpus % ranks == 0 and (dp is None or ranks == gpus):
        return
    names = " x ".join(name.upper() for name in sizes if name != "cp" or cp > 1)
    tries = {name: as_divisor(size, gpus) for name, size in sizes.items() if size > 1}
    if dp:
        cause = f"{names} = {ranks}, but there are {gpus} GPUs"
        raise MismatchError(cause, gpus=(gpus, [ranks]), **tries | {"dp": as_divisor(dp, gpus)})
    cause = f"{names} = {ranks} does not divide {gpus} GPUs"
    raise MismatchError(cause, gpus=as_multiple(gpus, ranks), **tries)


def check_expert_ranks(gpus: int, pp: int, ep: int, expert_tp: int) -> None:
    if gpus % (ranks := expert_tp * ep * pp):
        raise MismatchError(
            f"expert TP x EP x PP = {expert_tp} x {ep} x {pp} does not divide {gpus} GPUs",
            ep=as_divisor(ep, gpus // pp),
            expert_tp=as_divisor(expert_tp, gpus // pp),
            gpus=as_multiple(gpus, ranks),
        )


def check_job(
    model: Model,
    batch: Batch,
    parallel: Parallel,
    pipeline: Pipeline,
    data: DataParallel,
) -> None:
    for shape in dict.fromkeys(layer_shapes(model)):
        _check_layer(model, shape, parallel)
    if model.experts:
        _check_experts(model, parallel)
    _check_sequence(model, batch, parallel)
    _check_chunks(model, parallel.pp, pipeline)
    _check_schedule(batch, parallel, pipeline)
    for is_wrong, cause, fix in _clashes(parallel, pipeline, data):
        if is_wrong:
            raise InputError(cause, fix)
    _check_size(model, batch, parallel, pipeline)


def _check_layer(model: Model, shape: LayerShape, parallel: Parallel) -> None:
    tp = parallel.tp
    needed = [*_NEEDED.get(shape.mixer, ()), *["experts"] * (shape.mlp is Mlp.MOE)]
    if missing := " ".join(flag(name) for name in needed if not getattr(model, name)):
        kind = shape.mlp if missing == "--experts" else shape.mixer
        raise InputError(f"the model has {kind} layers, but not their sizes", f"Give {missing}")
    if shape.mixer is Mixer.NONE and shape.mlp is Mlp.NONE:
        raise InputError("a layer has no mixer and no MLP", "Leave it out, or use --noop-layers")
    if shape.mixer.is_attention:
        _check_heads(shape, parallel)
    if shape.mlp is Mlp.DENSE:
        check_divides("tp", tp, "dense_ffn" if model.experts else "ffn", shape.ffn)
    if shape.mixer.is_recurrent:
        check_divides("tp", tp, "state_groups", model.state_groups)
        check_divides("tp", tp, "state_heads", model.state_heads)
        check_divides("cp", parallel.cp, "state_heads", model.state_heads // tp)


def _check_heads(shape: LayerShape, parallel: Parallel) -> None:
    tp, ulysses = parallel.tp, parallel.ulysses
    check_divides("kv_heads", shape.kv_heads, "heads", shape.heads)
    check_divides("tp", tp, "heads", shape.heads)
    if tp % shape.kv_heads:  # Several ranks may share one KV head.
        check_divides("tp", tp, "kv_heads", shape.kv_heads)
    if shape.heads % (tp * ulysses):
        raise MismatchError(
            f"TP x Ulysses ranks = {tp} x {ulysses} does not divide --heads = {shape.heads}",
            tp=as_divisor(tp, shape.heads),
            **{"ulysses" if ulysses < parallel.cp else "cp": as_divisor(ulysses, shape.heads)},
        )


def _clashes(
    parallel: Parallel, pipeline: Pipeline, data: DataParallel
) -> Iterator[tuple[object, str, str]]:
    """Whether two options cannot go together, the cause and the fix."""
    schedule, is_v = pipeline.schedule, pipeline.schedule is PipelineSchedule.DUALPIPE_V
    pairing = "--schedule dualpipe-v" if is_v else "--ep-overlap" if parallel.ep_overlap else None
    yield (
        parallel.ep_overlap
        and schedule
        is not (PipelineSchedule.INTERLEAVED if parallel.pp > 1 else PipelineSchedule.ONE_F_ONE_B),
        f"--ep-overlap cannot go with {schedule} on {counted(parallel.pp, 'stage')}",
        "Use --vpp 2 or more under a pipeline, and 1f1b without one",
    )
    for name in ("nanopipe", "recompute_early"):
        yield (
            pairing and getattr(pipeline, name),
            f"{pairing} cannot go with {flag(name)}",
            "Drop one",
        )
    yield (
        data.lora_rank and data.optimizer is Optimizer.MUON,
        "--optimizer muon on LoRA's adapters is not modelled",
        "Use --optimizer adam",
    )


def _check_sequence(model: Model, batch: Batch, parallel: Parallel) -> None:
    """Under a causal mask, each rank of a ring holds an early and a late piece."""
    tp = parallel.tp if parallel.sequence_parallel else 1
    is_halved = parallel.cp > parallel.ulysses and model.causal and tp % 2
    factors = {"2": 2 if is_halved else 1, "CP": parallel.cp, "TP": tp}
    if batch.seq % (pieces := factors["2"] * parallel.cp * tp):
        names = " x ".join(name for name, count in factors.items() if count > 1)
        sizes = {"cp": parallel.cp, "tp": tp}
        raise MismatchError(
            f"{names} = {pieces} does not divide --seq = {batch.seq}",
            seq=as_multiple(batch.seq, pieces),
            **{name: as_divisor(size, batch.seq) for name, size in sizes.items() if size > 1},
        )


def _check_experts(model: Model, parallel: Parallel) -> None:
    check_divides("ep", parallel.ep, "experts", model.experts)
    check_divides("expert_tp", parallel.expert_tp, "ffn", model.ffn)
    if model.topk > model.experts:
        cause = f"--topk = {model.topk} is more than --experts = {model.experts}"
        raise InputError(cause, f"Use {model.experts} or fewer")
    check_divides("expert_groups", model.expert_groups, "experts", model.experts)
    if (
        not model.topk * model.expert_groups / model.experts
        <= model.group_topk
        <= model.expert_groups
    ):
        raise InputError(
            f"--group-topk = {model.group_topk} of {counted(model.expert_groups, 'group')} cannot "
            f"hold --topk = {model.topk}",
            f"Use {-(-model.topk * model.expert_groups // model.experts)} to {model.expert_groups}",
        )
    if parallel.pad_to_capacity and not parallel.capacity_factor:
        raise InputError("--pad-to-capacity needs a capacity", "Give --capacity-factor, such as 1")
    if parallel.dispatcher is Dispatcher.ALLTOALL_SEQ and parallel.expert_tp != parallel.tp:
        cause = f"alltoall-seq splits experts over TP = {parallel.tp}, not {parallel.expert_tp}"
        raise InputError(cause, "Drop --expert-tp")
    if min(parallel.tp, parallel.ep) > 1 and not (
        parallel.sequence_parallel or parallel.pad_to_capacity
    ):
        cause = f"TP = {parallel.tp} with EP = {parallel.ep} needs sequence parallelism"
        raise InputError(cause, "Add --sequence-parallel, or use a TP of 1")


def _check_chunks(model: Model, pp: int, pipeline: Pipeline) -> None:
    chunks, listed = pp * pipeline.vpp, pipeline.chunk_layers
    if (len(listed), sum(listed)) != (chunks, model.layers):
        found = f"{counted(len(listed), 'chunk')} with {counted(sum(listed), 'layer')}"
        raise InputError(
            f"--chunk-layers has {found}",
            f"List PP x VPP = {chunks} counts that add up to {model.layers}",
        )
    if 0 in listed[1 : -2 if model.mtp_layers and pipeline.mtp_before_head else -1]:
        cause = f"--chunk-layers leaves chunk {listed.index(0, 1)} with no layers"
        raise InputError(cause, "Only the first, the last and that of MTP may have none")
    if (beyond := max(pipeline.noop_layers, default=0)) >= model.layers:
        raise InputError(f"--noop-layers has {beyond}", f"Use 0 to {model.layers - 1}")


def _check_schedule(batch: Batch, parallel: Parallel, pipeline: Pipeline) -> None:
    pp, vpp, splits, schedule = parallel.pp, pipeline.vpp, pipeline.sp_splits, pipeline.schedule
    if splits > 1 and schedule is not PipelineSchedule.SEQ1F1B:
        raise InputError(f"--sp-splits = {splits} cannot go with {schedule}", "Use seq1f1b")
    if schedule is PipelineSchedule.DUALPIPE_V:
        _check_dualpipe(batch, parallel, vpp)
        return
    if vpp > 1 and (
        pp == 1 or schedule not in (PipelineSchedule.INTERLEAVED, PipelineSchedule.SEQ1F1B)
    ):
        fix = "Make --pp 2 or more" if pp == 1 else "Use interleaved or seq1f1b"
        cause = f"--vpp = {vpp} cannot go with {'--pp = 1' if pp == 1 else schedule}"
        raise InputError(cause, f"{fix}, or --vpp 1")
    if vpp == 1:
        return
    check_divides("sp_splits", splits, "pp", pp)
    group, items = pipeline.micro_batch_group, batch.micro_batches * splits
    if group < pp or (splits > 1 and group > pp):
        raise InputError(f"--micro-batch-group is {group}, with {pp} stages", f"Use {pp}")
    if 0 < items % group < pp or items < group:
        raise MismatchError(
            f"interleaving needs micro-batches in multiples of {group // splits}, but there are "
            f"{batch.micro_batches}",
            global_batch=as_multiple(
                batch.global_batch, parallel.dp * batch.micro_batch * group // splits
            ),
        )


def _check_dualpipe(batch: Batch, parallel: Parallel, vpp: int) -> None:
    if vpp != 2 or parallel.pp == 1:
        raise InputError("dualpipe-v has two chunks a stage", "Use --vpp 2, and --pp 2 or more")
    if batch.micro_batches < 2 * parallel.pp:
        raise MismatchError(
            f"dualpipe-v needs 2 x PP = {2 * parallel.pp} micro-batches, but there are "
            f"{batch.micro_batches}",
            global_batch=(batch.global_batch, [2 * parallel.pp * parallel.dp * batch.micro_batch]),
        )


def _check_size(model: Model, batch: Batch, parallel: Parallel, pipeline: Pipeline) -> None:
    splits, chunks = pipeline.sp_splits, parallel.pp * pipeline.vpp
    passes, most_passes = 2 * chunks * splits * batch.micro_batches, _MOST_PASSES
    if pipeline.schedule.is_zero_bubble or pipeline.schedule is PipelineSchedule.DUALPIPE_V:
        passes, most_passes = passes * 3 // 2, _MOST_ZERO_BUBBLE_PASSES
    ring_steps = parallel.cp // parallel.ulysses * splits
    for count, most, noun, fewer in (
        (passes, most_passes, "passes over all stages", "micro-batches, chunks or slices"),
        (model.layers * splits, _MOST_SLICED_LAYERS, "slices of layers", "layers or slices"),
        (ring_steps, _MOST_SLICED_RING_STEPS, "ring steps in a layer", "CP ranks or slices"),
    ):
        if count > most:
            cause = f"this is {count:,} {noun}, over the limit of {most:,}"
            raise InputError(cause, f"Use fewer {fewer}")
