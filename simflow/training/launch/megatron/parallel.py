"""Tensor, context and expert parallelism in Megatron's flags."""

from simflow.training.launch.flags import Draft
from simflow.training.options import JOB_OPTIONS, ContextAlgorithm, Dispatcher

CP_TYPES = {
    "p2p": ContextAlgorithm.RING,
    "a2a": ContextAlgorithm.ULYSSES,
    "a2a+p2p": ContextAlgorithm.HYBRID,
    "all_gather": ContextAlgorithm.ALLGATHER,
}
DISPATCHERS = {
    "allgather": Dispatcher.ALLGATHER,
    "alltoall": Dispatcher.ALLTOALL,
    "alltoall_seq": Dispatcher.ALLTOALL_SEQ,
    "flex": Dispatcher.DEEPEP,
}
_FLEX_BACKENDS = {"deepep": Dispatcher.DEEPEP, "hybridep": Dispatcher.HYBRIDEP}
_MINDSPEED_CP = {
    "megatron_cp_algo": ContextAlgorithm.RING,
    "ulysses_cp_algo": ContextAlgorithm.ULYSSES,
    "hybrid_cp_algo": ContextAlgorithm.HYBRID,
    "kvallgather_cp_algo": ContextAlgorithm.ALLGATHER,
    "adaptive_cp_algo": ContextAlgorithm.RING,
    "hybrid_adaptive_cp_algo": ContextAlgorithm.HYBRID,
}
_MOST_PIECES = JOB_OPTIONS["ep_pieces"].metadata["most"]
_COUNTS = {
    "tp": "tensor-model-parallel-size model-parallel-size",
    "pp": "pipeline-model-parallel-size",
    "cp": "context-parallel-size",
    "ulysses": "ulysses-degree-in-cp",
    "ep": "expert-model-parallel-size moe-expert-parallel-size",
    "expert_tp": "expert-tensor-parallel-size",
}
_SWITCHES = {
    "sequence_parallel": "sequence-parallel",
    "pp_before_dp": "use-tp-pp-dp-mapping",
    "cp_duplex": "use-cp-send-recv-overlap",
    "pad_to_capacity": "moe-pad-expert-input-to-capacity",
    "overlap_permute": "moe-permutation-async-comm",
    "ep_overlap": "overlap-moe-expert-parallel-comm combined-1f1b moe-fb-overlap",
    "delay_wgrad": "delay-wgrad-compute split-bw",
    "shared_overlap": "moe-shared-expert-overlap",
    "paged_stash": "moe-paged-stash",
}


def read_parallel(draft: Draft) -> None:
    draft.read(_COUNTS, _SWITCHES)
    draft.switch("mask_broadcast", "no-create-attention-mask-in-dataloader", to=False)
    _read_tp_overlap(draft)
    _read_context(draft)
    _read_experts(draft)


def _read_tp_overlap(draft: Draft) -> None:
    flags = draft.flags
    if flags.on("tp-comm-overlap", "use-ascend-mc2", "use-mc2"):
        draft.state(tp_overlap=True, tp_pieces=0)
    elif flags.on("use-ascend-coc"):
        is_fused = flags.on("coc-fused-kernel")
        pieces = 0 if is_fused else flags.count("coc-parallel-num", option="tp_pieces")
        draft.state(tp_overlap=True, tp_pieces=1 if pieces is None else pieces)


def _read_context(draft: Draft) -> None:
    flags = draft.flags
    draft.state(cp_algo=flags.choice("cp-comm-type", CP_TYPES, "cp_algo"))
    draft.state(cp_algo=flags.choice("context-parallel-algo", _MINDSPEED_CP, "cp_algo"))
    if "adaptive" in (flags.text("context-parallel-algo", option="cp_algo") or ""):
        draft.skip("context-parallel-algo", with_value=True)
    if (ranks := flags.count("ds-sequence-parallel-size", option="cp") or 1) > 1:
        draft.state(cp=ranks, cp_algo=ContextAlgorithm.ULYSSES)
    if sizes := flags.counts("hierarchical-context-parallel-sizes"):
        draft.state(ulysses=sizes[0])


def _read_experts(draft: Draft) -> None:
    flags = draft.flags
    draft.state(
        dispatcher=flags.choice("moe-token-dispatcher-type", DISPATCHERS, "dispatcher"),
        capacity_factor=flags.number("moe-expert-capacity-factor", option="capacity_factor"),
    )
    if flags.on("moe-enable-deepep"):
        draft.state(dispatcher=Dispatcher.DEEPEP)
    elif draft.request.options.get("dispatcher", Dispatcher.DEEPEP).is_fused:
        _read_flex_backend(draft)
    if (dispatcher := draft.value("dispatcher")) in _FLEX_BACKENDS.values():
        draft.count("dispatch_sms", "moe-flex-dispatcher-num-sms", f"moe-{dispatcher}-num-sms")
    if "moe-expert-rank-capacity-factor" in flags and not draft.value("paged_stash"):
        draft.skip("moe-expert-rank-capacity-factor")
    if flags.on("moe-tp-extend-ep") and draft.value("experts"):
        ep = draft.request.options.get("ep", 1) * draft.value("tp", 1)
        draft.state(ep=ep, expert_tp=1, dispatcher=Dispatcher.ALLTOALL)
    if flags.choice("moe-model-type", {"megatron_moe": False, "deepspeed_moe": True}):
        _read_deepspeed_experts(draft)


def _read_flex_backend(draft: Draft) -> None:
    name = "moe-flex-dispatcher-backend"
    if (backend := draft.flags.text(name, option="dispatcher")) is None:
        return
    # The others are newer libraries that do DeepEP's job.
    draft.state(dispatcher=_FLEX_BACKENDS.get(backend, Dispatcher.DEEPEP))
    if backend not in _FLEX_BACKENDS:
        draft.skip(name, with_value=True)
    if draft.flags.choice("moe-dispatch-fwd-dtype", {"bf16": False, "mxfp8": True, "nvfp4": True}):
        draft.state(fp8_dispatch=True)


def _read_deepspeed_experts(draft: Draft) -> None:
    flags = draft.flags
    factor = flags.number("moe-train-capacity-factor", option="capacity_factor") or 1.0
    # Without dropping, the capacity is the busiest expert's load, which `imbalance` gives.
    if flags.on("moe-no-drop"):
        factor = float(draft.value("imbalance", 1.0))
    draft.state(
        dispatcher=Dispatcher.ALLTOALL,
        capacity_factor=factor,
        pad_to_capacity=True,
        one_hot_dispatch=not flags.on("enable-token-rearrange-opt"),
    )
    pieces = flags.count("ampipe-degree", option="ep_pieces", least=0) or 1
    if pieces > 1:
        draft.switch("tp_overlap", "ampipe-tp-sp-comm-overlap")
    if flags.on("use-pipe-experts"):
        local_experts = draft.value("experts", 1) // max(draft.value("ep", 1), 1)
        slices = flags.count("pipe-experts-multi-data", option="ep_pieces") or 1
        pieces = max(pieces, local_experts * slices)
    draft.state(ep_pieces=min(pieces, _MOST_PIECES))
