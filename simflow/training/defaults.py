"""Fills in the options of a job that follow from the others."""

from dataclasses import MISSING
from math import lcm
from typing import Any

from simflow.errors import InputError
from simflow.training.checks import (
    MismatchError,
    as_divisor,
    as_multiple,
    check_divides,
    check_expert_ranks,
    check_ranks,
)
from simflow.training.names import (
    Attention,
    ContextAlgorithm,
    Dispatcher,
    Norm,
    PipelineSchedule,
    Positions,
    Precision,
    Recompute,
    Sharding,
    Stack,
)
from simflow.training.options import JOB_OPTIONS
from simflow.workload.groups import ParallelLayout

Values = dict[str, Any]

_STATIC = {name: each.default for name, each in JOB_OPTIONS.items() if each.default is not MISSING}
_LEAST_SPLIT_EXPERT = 1024  # Narrower GEMMs are slow, so recipes leave such experts whole.
_DEEPSPEED_BUCKET = 500_000_000


def completed(given: Values, gpus: int | None) -> tuple[Values, ParallelLayout, list[str]]:
    values = _STATIC | given
    if missing := [f"--{name}" for name in ("layers", "hidden", "heads") if name not in values]:
        raise InputError("no model was given", f"Give --model NAME, or {' '.join(missing)}")
    if "seq" not in values:
        raise InputError("the sequence length is not known", "Give --seq")
    notes: list[str] = []
    _model(values)
    layout = _layout(values, gpus, notes)
    _batch(values, notes)
    _pipeline(values, notes)
    _data_parallel(values)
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
    _fill(values, fused_loss=is_tuned, fused_permute=is_tuned)
    _fill(values, dispatcher=Dispatcher.DEEPEP if is_tuned else Dispatcher.ALLTOALL)
    return values, layout, notes


def _fill(values: Values, **defaults: object) -> None:
    values.update(defaults | values)


def _model(values: Values) -> None:
    hidden, gated = values["hidden"], values["gated_mlp"]
    if "head_dim" not in values:
        check_divides("heads", values["heads"], "hidden", hidden)
    _fill(
        values,
        kv_heads=values["heads"],
        head_dim=hidden // values["heads"],
        ffn=max(8 * hidden // 3 // 64 * 64, 64) if gated else 4 * hidden,
        topk=min(2, values["experts"] or 1),
        norm=Norm.RMS if gated else Norm.LAYER,
        positions=Positions.ROPE if gated else Positions.LEARNED,
        dropout=not gated and values["attention"] is Attention.UNFUSED,
    )
    _fill(values, dense_ffn=values["ffn"], v_dim=values["head_dim"])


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
    _fill(values, vpp=by_list or (2 if asked is PipelineSchedule.INTERLEAVED else 1))
    _fill(values, sp_splits=4 if asked is PipelineSchedule.SEQ1F1B else 1)
    if asked in (None, PipelineSchedule.ONE_F_ONE_B, PipelineSchedule.INTERLEAVED):
        plain = PipelineSchedule.INTERLEAVED if values["vpp"] > 1 else PipelineSchedule.ONE_F_ONE_B
        values["schedule"] = PipelineSchedule.SEQ1F1B if values["sp_splits"] > 1 else plain
    _fill(values, p2p_overlap=values["vpp"] > 1 or values["schedule"].is_zero_bubble)
    redoes = values["recompute"] is Recompute.FULL or values["recompute_activation"] > 0
    values["recompute_early"] &= redoes and pp > 1
    values["recompute_in_bubble"] &= values["schedule"] is PipelineSchedule.INTERLEAVED
    if not values["chunk_layers"]:
        _check_chunk_count(pp, values["vpp"], layers)
        values["chunk_layers"] = counts = _spread(layers, pp * values["vpp"])
        if min(counts) < max(counts):
            notes.append(
                f"{layers} layers do not divide over {len(counts)} chunks, so those at the ends "
                f"hold {min(counts)} and the others {max(counts)} (--chunk-layers)."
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


def _data_parallel(values: Values) -> None:
    _fill(values, sharding=Sharding.FSDP if values["zero"] > 1 else Sharding.MEGATRON)
    keeps_fp32 = values["sharding"] is Sharding.MEGATRON and values["precision"] is Precision.BF16
    is_deepspeed = values["sharding"] is Sharding.DEEPSPEED
    _fill(
        values,
        dp_overlap=values["zero"] > (2 if is_deepspeed else 1),
        gradient_bytes=4 if keeps_fp32 and values["stack"] is not Stack.EAGER else 2,
        bucket=_DEEPSPEED_BUCKET if is_deepspeed else 1_000_000 * max(40, values["dp"]),
    )
    _fill(values, param_overlap=values["dp_overlap"] and not is_deepspeed)
