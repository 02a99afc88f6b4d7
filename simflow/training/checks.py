"""Refuses layouts that cannot run, with both numbers and the nearest values that work."""

from simflow.errors import InputError
from simflow.training.names import ContextAlgorithm, Dispatcher, Schedule
from simflow.training.options import Batch, Model, Parallel, Pipeline
from simflow.workload.groups import nearest_divisors

MAX_PASSES = 2_000_000


def nearest_multiples(step: int, wanted: int) -> str:
    below = wanted - wanted % step
    return " or ".join(str(each) for each in (below, below + step) if each)


def check_divides(name: str, part: int, of: str, whole: int, change_whole: bool = False) -> None:
    if whole % part:
        fix = f"Make {name} {nearest_divisors(whole, part)}"
        raise InputError(
            f"{name} = {part} does not divide {of} = {whole}",
            f"{fix}, or {of} {nearest_multiples(part, whole)}" if change_whole else fix,
        )


def check_job(model: Model, batch: Batch, parallel: Parallel, pipeline: Pipeline) -> None:
    _check_widths(model, parallel)
    if model.experts:
        _check_experts(model, parallel)
    pieces = {
        "2": 2 if parallel.cp > parallel.ulysses and model.causal else 1,
        "CP": parallel.cp,
        "TP": parallel.tp if parallel.sequence_parallel else 1,
    }
    if parallel.cp_algo is not ContextAlgorithm.RING or pieces["TP"] % 2 == 0:
        del pieces["2"]
    name = " x ".join(name for name, count in pieces.items() if count > 1)
    count = pieces.get("2", 1) * pieces["CP"] * pieces["TP"]
    check_divides(name, count, "--seq", batch.seq, change_whole=True)
    _check_chunks(model, parallel.pp, pipeline)
    _check_schedule(batch, parallel, pipeline)


def _check_widths(model: Model, parallel: Parallel) -> None:
    check_divides("--kv-heads", model.kv_heads, "--heads", model.heads)
    check_divides("--tp", parallel.tp, "--heads", model.heads)
    check_divides("--tp", parallel.tp, "--kv-heads", model.kv_heads)
    check_divides("TP x Ulysses ranks", parallel.tp * parallel.ulysses, "--heads", model.heads)
    if not model.experts or model.dense_layers:
        check_divides("--tp", parallel.tp, "--ffn", model.dense_ffn)


def _check_experts(model: Model, parallel: Parallel) -> None:
    check_divides("--ep", parallel.ep, "--experts", model.experts)
    check_divides("--expert-tp", parallel.expert_tp, "--ffn", model.ffn)
    if model.topk > model.experts:
        cause = f"--topk = {model.topk} is more than --experts = {model.experts}"
        raise InputError(cause, f"Use {model.experts} or fewer")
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
        raise InputError(
            f"--chunk-layers has {len(listed)} chunks with {sum(listed)} layers",
            f"List PP x VPP = {chunks} counts that add up to {model.layers}",
        )
    if 0 in listed[1:-1]:  # The embedding and the head may each have a chunk to themselves.
        raise InputError(
            f"PP x VPP = {chunks} leaves chunks with none of the {model.layers} layers",
            f"Make it {nearest_divisors(model.layers, chunks)}",
        )
    if (beyond := max(pipeline.noop_layers, default=0)) >= model.layers:
        raise InputError(f"--noop-layers has {beyond}", f"Use 0 to {model.layers - 1}")


def _check_schedule(batch: Batch, parallel: Parallel, pipeline: Pipeline) -> None:
    pp, vpp, splits, schedule = parallel.pp, pipeline.vpp, pipeline.sp_splits, pipeline.schedule
    if vpp > 1 and (pp == 1 or schedule not in (Schedule.INTERLEAVED, Schedule.SEQ1F1B)):
        fix = "Make --pp 2 or more" if pp == 1 else "Use interleaved or seq1f1b"
        cause = f"--vpp = {vpp} cannot go with {'--pp = 1' if pp == 1 else schedule}"
        raise InputError(cause, f"{fix}, or --vpp 1")
    if splits > 1 and schedule is not Schedule.SEQ1F1B:
        raise InputError(f"--sp-splits = {splits} cannot go with {schedule}", "Use seq1f1b")
    if vpp > 1:
        check_divides("--sp-splits", splits, "--pp", pp)
        if batch.micro_batches * splits % pp:
            step = parallel.dp * batch.micro_batch * pp // splits
            raise InputError(
                f"interleaving needs micro-batches in multiples of {pp // splits}, but there are "
                f"{batch.micro_batches}",
                f"Use a global batch of {nearest_multiples(step, batch.global_batch)}",
            )
    if (passes := 2 * pp * vpp * batch.micro_batches * splits) > MAX_PASSES:
        raise InputError(
            f"over all stages this is {passes:,} passes, over the limit of {MAX_PASSES:,}",
            "Use fewer micro-batches, chunks or slices",
        )
