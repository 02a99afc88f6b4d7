import pytest
from hypothesis import given

import simflow
from simflow.errors import InputError
from simflow.training.launch import reading
from simflow.training.launch.flags import MEGATRON, NOT_MODELLED, by_importance, has_no_effect
from simflow.training.launch.reading import launch_request
from simflow.training.options import JOB_OPTIONS, MAX_LAYERS
from tests.damage import QUICK, damaged

SIZE = "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --bf16"
# Every flag in the test matrix of Ascend/MindSpeed.
MATRIX_FLAGS = """
adaptive-recompute-device-swap alibi-diagonal-opposite alibi-fusion-attn-type ampipe-degree
ampipe-tp-sp-comm-overlap attention-mask-type auto-detect-ckpt-format automated-pipeline
coc-fused-kernel context-parallel-algo context-parallel-size decoupled-lr disable-bias-linear
distribute-saved-activations enable-token-rearrange-opt end-weight-decay eval-interval
exit-duration-in-mins exit-signal-handler expert-model-parallel-size fill-neg-inf global-batch-size
group-query-attention lr-decay-style micro-batch-size moe-adaptive-recompute-activation
moe-aux-loss-coeff moe-dynamic-padding moe-expert-capacity-factor moe-grouped-gemm moe-model-type
moe-no-drop moe-pad-expert-input-to-capacity moe-permutation-async-comm
moe-router-load-balancing-type moe-router-topk moe-token-dispatcher-type moe-token-drop-policy
moe-train-capacity-factor moe-use-sinkhorn no-create-attention-mask-in-dataloader no-mmap-bin-files
no-overlap-p2p-communication no-rope-fusion noisy-gate-policy noop-layers normalization num-experts
num-layers-per-virtual-pipeline-stage num-query-groups optimize-vpp-send-recv-comm
overlap-grad-reduce overlap-param-gather pipe-experts-multi-data pipe-experts-multi-stream
position-embedding-type qk-layernorm recompute-activation-function
recompute-activation-function-num-layers recompute-activations recompute-granularity
recompute-in-advance recompute-in-bubble recompute-method recompute-num-layers reset-attention-mask
reset-position-ids reuse-fp32-param rotary-interleaved sequence-parallel smart-swap
square-alibi-mask start-weight-decay swiglu test-mode ulysses-degree-in-cp
untie-embeddings-and-output-weights use-ascend-coc use-ascend-mc2 use-checkpoint-args
use-cp-send-recv-overlap use-cpu-initialization use-distributed-optimizer use-flash-attn
use-fused-moe-token-permute-and-unpermute use-fused-ring-attention-update use-fused-rmsnorm
use-fused-rotary-pos-emb use-fused-swiglu use-fusion-attn-v2 use-nanopipe use-pipe-experts
weight-decay-incr-style
"""
DEEPSPEED_MOE = "--num-experts 8 --expert-model-parallel-size 2 --moe-model-type deepspeed_moe"
FULL = "--recompute-granularity full --recompute-num-layers 2 --recompute-method"
PP = "--pipeline-model-parallel-size"
MOE = "--num-experts 8"
FLEX = f"{MOE} --moe-token-dispatcher-type flex"


def read(arguments, **given):
    return launch_request(None, arguments, None, given)


def test_every_flag_of_the_mindspeed_matrix_is_classified():
    names = MATRIX_FLAGS.split()
    assert len(set(names)) == 93
    for name in names:
        assert (name in MEGATRON) + (name in NOT_MODELLED) + has_no_effect(name) == 1, name
    assert NOT_MODELLED.intersection(names) == {
        *("adaptive-recompute-device-swap", "automated-pipeline", "smart-swap"),
        *("moe-adaptive-recompute-activation", "moe-dynamic-padding", "reset-attention-mask"),
    }


def test_every_flag_that_is_listed_as_modelled_is_looked_up(monkeypatch):
    asked = set()

    class Watched(dict):
        def __contains__(self, name):
            asked.add(name)
            return super().__contains__(name)

        def __ror__(self, other):
            return Watched({**other, **self})

    flags = reading.Flags
    monkeypatch.setattr(reading, "Flags", lambda by_name, given: flags(Watched(by_name), given))
    read(f"{DEEPSPEED_MOE} --use-pipe-experts --ampipe-degree 2 --use-ascend-coc {FULL} block")
    read("--num-experts 2 --swiglu --group-query-attention --multi-latent-attention --deepspeed")
    read("--recompute-activations --recompute-activation-function --enable-zero-bubble")
    read("--use-custom-fsdp --num-virtual-stages-per-pipeline-rank 2")
    read("--checkpoint-activations --use-torch-fsdp2 --use-precision-aware-optimizer")
    read("--fp8-format e4m3 --first-last-layers-bf16 --optimizer muon --optimizer-cpu-offload")
    read("--fine-grained-activation-offloading --enable-cuda-graph")
    read("--use-mc2 --lora-target-modules dense")
    read("--hybrid-layer-pattern MDE --num-experts 2 --topk-group 1 --dsa-indexer-topk 8")
    read("--linear-attention-type gdn --linear-attention-freq 2 --window-size 8,0")
    for backend in ("deepep", "hybridep"):
        read(f"--moe-flex-dispatcher-backend {backend}")
    assert MEGATRON - asked == set()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {"attention": "flash", "dropout": True, "mask_broadcast": True, "micro_batches": 1}),
        ("--swiglu", {"gated_mlp": True, "norm": "layer", "positions": "learned"}),
        ("--attention-dropout 0.0", {"dropout": True}),
        (
            "--checkpoint-activations --checkpoint-in-cpu --partition-activations",
            {"offload_layers": 8, "distribute_checkpoints": True},
        ),
        ("--checkpoint-in-cpu", {"offload_layers": None}),
        ("--hybrid-attention-ratio 0.0 --hybrid-mlp-ratio 0.0", {"mixers": None}),
        ("--hybrid-attention-ratio 0.0 --spec a mamba_stack_spec", {"mixers": ("mamba",)}),
        (
            "--hybrid-attention-ratio 0.25 --hybrid-mlp-ratio 0.25",  # MM*-M*M-
            {
                "mixers": ("mamba", "mamba", "full", "none", "mamba", "full", "mamba", "none"),
                "mlps": ("none", "none", "none", "dense"),
            },
        ),
        ("--attention-dropout=0 --hidden_dropout 0", {"dropout": False}),
        ("--transformer-impl transformer_engine", {"stack": "tuned", "attention": "flash"}),
        ("--use-mcore-models", {"stack": "tuned", "attention": "flash"}),
        ("--use-mcore-models --transformer-impl local", {"stack": "fused", "attention": "unfused"}),
        ("--use-mcore-models --use-mc2", {"stack": None, "attention": "unfused"}),
        ("--fp8-format hybrid", {"stack": "tuned", "precision": "fp8", "fused_loss": False}),
        ("--num-query-groups 4", {"kv_heads": None}),
        ("--group-query-attention --num-query-groups 4", {"kv_heads": 4}),
        ("--tokenizer-type Llama2Tokenizer", {"vocab": 32000}),
        ("--tokenizer-model /m/Meta-Llama-3-8B/tokenizer.model", {"vocab": 128256}),
        (
            "--num-experts 8 --tensor-model-parallel-size 2 --ffn-hidden-size 96",
            {"dispatcher": "alltoall", "expert_tp": 2, "topk": 2, "ffn": 96},
        ),
        (
            "--num-experts 8 --ffn-hidden-size 96 --moe-ffn-hidden-size 32 --n-shared-experts 2"
            " --moe-layer-freq '([0]*3+[1]*5)'",
            {"ffn": 32, "dense_ffn": 96, "dense_layers": 3, "shared_ffn": 64},
        ),
        (DEEPSPEED_MOE, {"dispatcher": "alltoall", "capacity_factor": 1, "one_hot_dispatch": True}),
        (f"{DEEPSPEED_MOE} --use-pipe-experts --pipe-experts-multi-data 2", {"ep_pieces": 8}),
        (
            f"{DEEPSPEED_MOE} --ampipe-degree 2 --ampipe-tp-sp-comm-overlap",
            {"ep_pieces": 2, "tp_overlap": True, "pad_to_capacity": True},
        ),
        ("--num-experts 8 --use-pipe-experts --moe-train-capacity-factor 2", {"ep_pieces": None}),
        ("--use-ascend-coc --coc-parallel-num 4", {"tp_overlap": True, "tp_pieces": 4}),
        ("--use-ascend-coc --coc-parallel-num 4 --coc-fused-kernel", {"tp_pieces": 0}),
        ("--context-parallel-size 2", {"cp_algo": None, "attention": "flash"}),
        ("--context-parallel-size 2 --use-mc2", {"cp_algo": "ulysses", "cp_duplex": False}),
        ("--swiglu --normalization RMSNorm --use-fused-swiglu", {"fused_norm": False}),
        ("--square-alibi-mask", {"stored_bias": True}),
        ("--square-alibi-mask --alibi-fusion-attn-type 2", {"stored_bias": False}),
        (f"{FULL} block", {"recompute": "full", "recompute_layers": 2}),
        (f"{FULL} uniform", {"recompute_every": 2, "recompute_layers": None}),
        ("--recompute-activation-function", {"recompute_activation": MAX_LAYERS}),
        ("--overlap-grad-reduce", {"dp_overlap": True, "param_overlap": False}),
        (MOE, {"dispatcher": "alltoall", "grouped_gemm": None, "fused_router": False}),
        (f"{MOE} --data-impl mmap", {"dispatcher": "allgather", "attention": "unfused"}),
        (
            f"{MOE} --transformer-impl local --use-flash-attn --moe-grouped-gemm",
            {"stack": "fused", "attention": "unfused", "grouped_gemm": False},
        ),
        ("--transformer-impl local --use-flash-attn --use-legacy-models", {"attention": "flash"}),
        ("--batch-size 4 --model-parallel-size 2", {"micro_batch": 4, "tp": 2, "stack": None}),
        ("--step-batch-size-schedule '0:384 200B:768 400B:1152'", {"global_batch": 1152}),
        ("--rampup-batch-size 16 16 900 --global-batch-size 64", {"global_batch": 64}),
        ("--tokenizer-model /m/nemotron_2_256k.model", {"vocab": 256000}),
        ("--tokenizer-model /m/Unknown-6B-200K-tokenizer", {"vocab": None}),
        ("--window-size 128,0 --window-attn-skip-freq 2", {"mixers": ("window", "full")}),
        ("--window-size '(-1, 0)'", {"window": 0}),
        ("--sliding-window 4096", {"window": 4096, "mixers": None}),
        (
            "--experimental-attention-variant gated_delta_net --linear-attention-freq 4",
            {"mixers": ("linear", "linear", "linear", "full"), "state_groups": 16},
        ),
        (
            f"{PP} 2 --hybrid-override-pattern 'M-M|*'",
            {
                "layers": 4,
                "mixers": ("mamba", "none", "mamba", "full"),
                "mlps": ("none", "dense", "none"),
                "state_heads": 16,
                "chunk_layers": (3, 1),
            },
        ),
        (f"{MOE} --moe-layer-freq 2", {"mlps": ("moe", "dense"), "dense_layers": 0}),
        (f"{MOE} --moe-layer-freq '([0,1]*4)'", {"mlps": ("dense", "moe")}),
        (f"{MOE} --n-group 4 --topk-group 2", {"expert_groups": 4, "group_topk": 2}),
        (f"{MOE} --moe-router-num-groups 4", {"expert_groups": None}),
        (f"{FLEX} --moe-deepep-num-sms 24", {"dispatcher": "deepep", "dispatch_sms": 24}),
        (
            f"{MOE} --moe-token-dispatcher-type alltoall --moe-flex-dispatcher-backend deepep",
            {"dispatcher": "alltoall"},
        ),
        (f"{MOE} --combined-1f1b --split-bw", {"ep_overlap": True, "delay_wgrad": True}),
        ("--external-cuda-graph --cuda-graph-scope attn", {"cuda_graphs": ("attn",)}),
        ("--cuda-graph-impl none --cuda-graph-scope attn", {"cuda_graphs": None}),
        (
            "--cuda-graph-impl local --cuda-graph-scope '<CudaGraphScope.mlp:' '2>'",
            {"cuda_graphs": ("mlp",)},
        ),
        ("--fp8-recipe mxfp8 --fp8-param-gather", {"precision": "bf16", "quantized_weights": None}),
        ("--use-precision-aware-optimizer --exp-avg-dtype torch.bfloat16", {"moment_bytes": 6}),
        ("--optimizer dist_muon --muon-tp-mode duplicated", {"optimizer": "muon", "zero": 1}),
        ("--use-megatron-fsdp", {"zero": 3, "gradient_bytes": 4}),
        ("--use-custom-fsdp", {"zero": 0}),
        ("--moe-layer-recompute", {"recompute": "selective", "recompute_modules": ("moe",)}),
        ("--schedules-method dualpipev", {"schedule": "dualpipe-v"}),
        (
            "--micro-batch-size 1 --lora-r 4 --lora-target-modules linear_qkv linear_fc2",
            {"lora_rank": 4, "lora_targets": ("q", "k", "v", "down")},
        ),
        (
            f"{PP} 2 --pipeline-model-parallel-layout 'Et*8||m|L'",
            {"chunk_layers": (8, 0, 0, 0), "mtp_layers": 1, "mtp_before_head": True},
        ),
        ("--noop-layers 0,7", {"noop_layers": (0, 7)}),
        (f"{PP} 3 --decoder-last-pipeline-num-layers 2", {"chunk_layers": (3, 3, 2)}),
        (f"{PP} 2 --num-layer-list 5,3", {"chunk_layers": (5, 3), "vpp": 1}),
        (
            f"{PP} 2 --num-layers 6 --num-layers-per-virtual-pipeline-stage 2"
            " --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split",
            {"chunk_layers": (1, 2, 2, 1), "vpp": 2, "layers_per_chunk": None},
        ),
        (
            f"{PP} 2 --pipeline-model-parallel-layout 'Et*4|(tt|)*2,L'",
            {"chunk_layers": (4, 2, 2, 0)},
        ),
        ("--pipe-sp-splits 4 --pipe-sp-strategy uniform_comp", {"schedule": "seq1f1b"}),
        ("--pipe-sp-splits 1", {"schedule": None}),
        (
            f"{PP} 4 --enable-zero-bubble --zero-bubble-max-pending-backward 8",
            {"schedule": "zb-2p"},
        ),
    ],
)
def test_flags_become_options(arguments, expected):
    request = read(f"{SIZE} {arguments}")
    assert {name: request.options.get(name) for name in expected} == expected
    assert request.options.keys() <= JOB_OPTIONS.keys()
    assert request.not_modelled == []


def test_a_fragment_only_adds_to_the_options():
    fragment = "--overlap-grad-reduce --fp8-format e4m3 --fp8-recipe mxfp8 --hidden-dropout 0"
    request = read(f"{fragment} --moe-flex-dispatcher-backend hybridep", model="mixtral-8x7b")
    assert request.options == {
        **{"dp_overlap": True, "precision": "mxfp8", "stack": "tuned", "dropout": False},
        "dispatcher": "hybridep",
    }
    request = read("--sequence-parallel", layers=2, hidden=64, heads=2)
    assert (request.options.keys(), request.assumed) == ({"sequence_parallel", "stack"}, {"stack"})


def train(tmp_path, arguments, before=""):
    (tmp_path / "run.sh").write_text(
        f"{before}\ntorchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 8 --hidden-size 1024"
        " --num-attention-heads 8 --seq-length 1024 --micro-batch-size 1 --global-batch-size 16"
        f" --bf16 --vocab-size 32000 {arguments}"
    )
    return simflow.train(script=tmp_path / "run.sh")


def test_the_default_is_transformer_engine(tmp_path):
    size = "--num-layers 32 --hidden-size 2048 --num-attention-heads 32 --seq-length 8192"
    step = train(tmp_path, f"{size} --use-distributed-optimizer --attention-backend auto")
    assert (step.job["stack"], step.job["attention"]) == ("tuned", "flash")
    assert step.peak_memory_gb < 80
    assert sum("Transformer Engine" in note for note in step.warnings) == 1


def test_deepspeeds_bf16_optimizer_is_sharded_at_stage_0(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 0}}')
    arguments = f"{PP} 2 --deepspeed --deepspeed_config ds.json --zero-stage 0"
    step = train(tmp_path, arguments)
    assert (step.job["zero"], step.job["dp"]) == (1, 4)
    assert "shards the optimizer" in " ".join(step.warnings)
    assert train(tmp_path, f"{arguments} --no-pipeline-parallel").job["zero"] == 0


def test_minus_one_dense_layers_are_none(tmp_path):
    step = train(tmp_path, f"--swiglu {MOE} --first-k-dense-replace -1", "export HCCL_BUFFSIZE=1")
    assert (step.job["experts"], step.job["dense_layers"]) == (8, 0)


@pytest.mark.parametrize("flag", ["--gelu-tanh", "--quick-geglu", "--glu-activation geglu"])
def test_other_gated_activations_have_three_matrices(tmp_path, flag):
    step = train(tmp_path, flag)
    # 8 x (4 + 3 x 4) x 1024^2 in the layers, and (32000 + 1024) x 1024 in the embeddings.
    assert step.parameters == pytest.approx(168.0e6, rel=0.002)
    assert step.not_modelled == []


def test_the_padded_vocabulary_is_read():
    request = read(f"{SIZE} --tokenizer-type PretrainedFromHF --pad-vocab-size-to 200704")
    assert request.options["vocab"] == 200704
    assert "tokenizer" not in " ".join(request.warnings)


def test_what_matters_comes_first():
    large = ["--smart-swap", "fp32 training (neither is set)", "--recompute-modules gdn"]
    entries = ["--new", "--use_sharp", large[0], "zero_optimization.odd", *large[1:]]
    assert by_importance(entries) == [*large, "--use_sharp", "--new", "zero_optimization.odd"]


def test_a_value_that_is_not_simulated_is_reported():
    modules = "--recompute-granularity selective --recompute-modules mlp mhc"
    request = read(f"{SIZE} {modules} --optimizer soap --muon-tp-mode blockwise")
    assert request.options["recompute_modules"] == ("mlp",)
    assert set(request.not_modelled) == {
        *("--recompute-modules mhc", "--optimizer soap", "--muon-tp-mode")
    }


def test_defaults_leave_a_named_model_alone():
    options = read('"--micro-batch-size 1 --num-layers 4"', model="deepseek-v3").options
    assert not {"norm", "positions", "topk", "dropout", "vocab"} & options.keys()
    assert (options["layers"], options["dispatcher"]) == (4, "alltoall")


def test_a_named_model_replaces_a_whole_one():
    request = read(f"{SIZE} --ffn-hidden-size 96 --seq-length 64", model="llama2-7b")
    assert {"layers", "ffn", "seq"} & request.options.keys() == {"seq"}
    assert "--model replaces" in request.warnings[0]


def test_an_ascend_device_has_mindspeeds_defaults():
    assert read(f"{SIZE} --swiglu", gpu_type="910B").options["fused_activation"] is False


def test_only_what_may_matter_is_reported():
    everyday = "--lr 1e-4 --min-lr 0 --data-path 1 a 2 b --log-interval 1 --save-interval 9"
    request = read(f"{SIZE} {everyday} --smart-swap --brand_new 3".replace("--bf16", ""))
    assert [each.split()[0] for each in request.not_modelled] == [
        *("fp32", "--smart-swap", "--brand_new")
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--num-layers", "has no value"),
        ("--num-layers 2.5", "whole number"),
        ("--normalization RMS", "Did you mean RMSNorm"),
        ("--data-path 'a", "never closed"),
        ("torchrun a.py", "--from"),
        ("--num-experts 2 --moe-layer-freq print(1)", "a list like"),
        ("--pipeline-model-parallel-layout ((t*9999)*9999)*9999", "at most 4096"),
        (f"{SIZE} {PP} 4 --decoder-first-pipeline-num-layers 1", "7 layers for 3 stages"),
        ("--x " * 40000, "over the limit"),
        (f"{MOE} --moe-layer-freq [1]*4096*4096*4096", "a list like"),
        (f"{MOE} --moe-layer-freq {'[1]+' * 20000}[1]", "a list like"),
        (f"{SIZE} --decoder-num-layers 8", "--decoder-num-layers is for an encoder-decoder"),
        (f"{SIZE} --heterogeneous-layers-config-path a.json", "whose layers are in a file"),
        (f"{SIZE} --hybrid-mlp-ratio 0.6 --hybrid-attention-ratio 0.6", "add up to 1 at most"),
        (f"{SIZE} --hybrid-layer-pattern MKM", "Use up to 4096 of the layers"),
        (f"{SIZE} --spec megatron.core.models.mamba x", "which layers are Mamba's"),
        (f"{SIZE} --experimental-attention-variant dsv4_hybrid", "can simulate only"),
        (f"{SIZE} --step-batch-size-schedule 0:8,1B", "Write it like"),
    ],
    ids=range(18),
)
def test_refusals(arguments, message):
    with pytest.raises(InputError, match=message):
        read(arguments)


@QUICK
@given(damaged(f"{SIZE} {DEEPSPEED_MOE} --moe-layer-freq [0]*3+[1]*5 {PP} 2 --num-layer-list 5,3"))
def test_damaged_arguments_are_read_or_refused(data):
    try:
        said = read(data.decode(errors="replace")).not_modelled
    except InputError as error:
        said = [str(error)]
    assert all(each.isprintable() and len(each) < 400 for each in said)


def test_dense_layers_have_megatrons_own_width_if_only_the_experts_have_one():
    flags = f"{SIZE} --hidden-size 2048 --swiglu --num-experts 4 --moe-ffn-hidden-size 512"
    options = launch_request(None, flags, None, {}).options
    assert (options["ffn"], options["dense_ffn"]) == (512, 5440)
