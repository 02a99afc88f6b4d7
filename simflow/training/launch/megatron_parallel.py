"""Tensor, context, expert and data parallelism from Megatron's and MindSpeed's flags."""

from simflow.training.launch.draft import Draft
from simflow.training.names import ContextAlgorithm, Dispatcher, Sharding
from simflow.training.options import JOB_OPTIONS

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
FSDP_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_MINDSPEED_CP = {
    "megatron_cp_algo": ContextAlgorithm.RING,
    "ulysses_cp_algo": ContextAlgorithm.ULYSSES,
    "hybrid_cp_algo": ContextAlgorithm.HYBRID,
    "kvallgather_cp_algo": ContextAlgorithm.ALLGATHER,
    "adaptive_cp_algo": ContextAlgorithm.RING,
    "hybrid_adaptive_cp_algo": ContextAlgorithm.HYBRID,
}
_MOST_PIECES = JOB_OPTIONS["ep_pieces"].metadata["most"]


def read_parallel(draft: Draft) -> None:
    draft.count("tp", "tensor-model-parallel-size")
    draft.count("pp", "pipeline-model-parallel-size")
    draft.switch("sequence_parallel", "sequence-parallel")
    draft.switch("pp_before_dp", "use-tp-pp-dp-mapping")
    draft.switch("mask_broadcast", "no-create-attention-mask-in-dataloader", to=False)
    _read_tp_overlap(draft)
    _read_context(draft)
    _read_experts(draft)
    _read_sharding(draft)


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
    draft.count("cp", "context-parallel-size")
    draft.state(cp_algo=flags.choice("cp-comm-type", CP_TYPES, "cp_algo"))
    draft.state(cp_algo=flags.choice("context-parallel-algo", _MINDSPEED_CP, "cp_algo"))
    if "adaptive" in (flags.text("context-parallel-algo", option="cp_algo") or ""):
        draft.skip("context-parallel-algo", with_value=True)
    if (ranks := flags.count("ds-sequence-parallel-size", option="cp") or 1) > 1:
        draft.state(cp=ranks, cp_algo=ContextAlgorithm.ULYSSES)
    draft.count("ulysses", "ulysses-degree-in-cp")
    if sizes := flags.counts("hierarchical-context-parallel-sizes"):
        draft.state(ulysses=sizes[0])
    draft.switch("cp_duplex", "use-cp-send-recv-overlap")


def _read_experts(draft: Draft) -> None:
    flags = draft.flags
    draft.count("ep", "expert-model-parallel-size", "moe-expert-parallel-size")
    draft.count("expert_tp", "expert-tensor-parallel-size")
    draft.state(
        dispatcher=flags.choice("moe-token-dispatcher-type", DISPATCHERS, "dispatcher"),
        capacity_factor=flags.number("moe-expert-capacity-factor", option="capacity_factor"),
    )
    draft.switch("dispatcher", "moe-enable-deepep", to=Dispatcher.DEEPEP)
    draft.switch("pad_to_capacity", "moe-pad-expert-input-to-capacity")
    draft.switch("overlap_permute", "moe-permutation-async-comm")
    if flags.on("moe-tp-extend-ep") and draft.value("experts"):
        ep = draft.request.options.get("ep", 1) * draft.value("tp", 1)
        draft.state(ep=ep, expert_tp=1, dispatcher=Dispatcher.ALLTOALL)
    if flags.choice("moe-model-type", {"megatron_moe": False, "deepspeed_moe": True}):
        _read_deepspeed_experts(draft)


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


def _read_sharding(draft: Draft) -> None:
    flags = draft.flags
    draft.switch("zero", "use-distributed-optimizer", to=1)
    if flags.on("use-torch-fsdp2"):
        draft.state(zero=3, sharding=Sharding.FSDP)
    elif flags.on("use-custom-fsdp", "use-megatron-fsdp"):
        stage = flags.choice("data-parallel-sharding-strategy", FSDP_STAGES, "zero")
        draft.state(zero=3 if stage is None else stage, sharding=Sharding.FSDP)
    elif flags.on("overlap-grad-reduce"):
        draft.state(dp_overlap=True, param_overlap=False)
    draft.switch("param_overlap", "overlap-param-gather")
    draft.switch("gradient_bytes", "accumulate-allreduce-grads-in-fp32", to=4)
    draft.switch("gradient_bytes", "grad-reduce-in-bf16", to=2)
    draft.switch("reuse_fp32_param", "reuse-fp32-param")
    draft.count("bucket", "ddp-bucket-size")
