"""Runs the arguments that simflow writes through Megatron-Core's own parser and checks, on a CPU.

    python benchmarks/megatron_check.py MEGATRON PYTHON [--jobs 2000] [--no-plans]

MEGATRON is the unzipped wheel of megatron-core 0.21, and PYTHON an interpreter with torch and
triton. There is no GPU and no Transformer Engine, so stand-ins answer for their versions and for
which kernels exist. Whatever Megatron checks only while it builds the model is not seen.
"""

import argparse
import contextlib
import io
import json
import os
import random
import shlex
import subprocess
import sys
import traceback
import types
import typing
import warnings
from collections import Counter

# What a user adds to a plan.
RUN = "--mock-data --tokenizer-type NullTokenizer --train-iters 10 --lr 1e-4"
CAPABILITIES = {"ampere": 8, "hopper": 9, "blackwell": 10}
SEARCHES = (
    ("gpt3-1.3b", "A100", 8, 2048, 32, {}),
    ("gpt3-13b", "A100", 16, 2048, 32, {"precision": "fp16"}),
    ("llama3-8b", "H100", 8, 8192, 16, {}),
    ("llama3-8b", "H200", 16, 32768, 8, {"precision": "fp8"}),
    ("llama3-70b", "H100", 64, 4096, 64, {"stack": "tuned"}),
    ("llama3-70b", "B200", 32, 8192, 32, {"precision": "mxfp8", "stack": "tuned"}),
    ("qwen3-32b", "GB300", 16, 4096, 32, {"precision": "nvfp4", "stack": "tuned"}),
    ("mistral-7b", "A100", 8, 8192, 16, {}),
    ("mixtral-8x7b", "H100", 32, 4096, 32, {}),
    ("qwen3-30b-a3b", "H100", 16, 4096, 32, {"stack": "tuned", "precision": "fp8"}),
    ("deepseek-v2-lite", "H800", 8, 4096, 16, {"stack": "tuned"}),
    ("gpt-oss-20b", "GB200", 8, 4096, 16, {"stack": "tuned"}),
)
PLANS_OF_A_SEARCH = 4

_SMALL = {"layers": 8, "hidden": 1024, "heads": 8, "seq": 1024, "global_batch": 96}
_GATED = {"gated_mlp": True, "kv_heads": 4, "ffn": 2048}
_MOE = _GATED | {"experts": 8, "shared_ffn": 512, "dense_ffn": 4096, "ep": 4}
_MLA = _MOE | {"kv_heads": 8, "kv_rank": 128, "q_rank": 256, "dense_layers": 1}
_STATE = {"state_heads": 16, "state_head_dim": 64, "state_groups": 4, "state_size": 64}
MODELS = (
    {},
    _GATED,
    _GATED | {"window": 128, "mixers": "window*2,full", "qk_norm": True},
    _MOE,
    _MOE | {"mlps": "dense,moe", "expert_latent": 256, "topk": 1},
    _MOE | _STATE | {"mixers": "linear*3,full", "attention_gate": True},
    _MOE | _STATE | {"mixers": "mamba,none,full,none", "mlps": "none,moe,none,dense"},
    _MLA | {"expert_groups": 4, "group_topk": 2, "mtp_layers": 1},
    _MLA | {"index_topk": 256, "fused_rope": False},
)
# Each entry is one choice, whose options are set together.
FEATURES = (
    *({"tp": tp, "sequence_parallel": on} for tp in (2, 8) for on in (True, False)),
    {"tp": 2, "tp_overlap": True},
    {"tp": 2, "tp_overlap": True, "sequence_parallel": True},
    *({"cp": 2, "cp_algo": algorithm} for algorithm in ("ring", "ulysses", "allgather")),
    {"cp": 4, "cp_algo": "hybrid", "ulysses": 2},
    *({"pp": pp, "vpp": vpp} for pp in (2, 4) for vpp in (1, 2)),
    {"pp": 2, "vpp": 2, "p2p_overlap": False},
    {"pp": 2, "vpp": 2, "micro_batch_group": 3},
    {"pp": 2, "chunk_layers": "5,3"},
    {"pp": 2, "chunk_layers": "3,2,3,0", "mtp_before_head": True},
    {"pp": 4, "chunk_layers": "1,3,2,2", "mtp_before_head": True},
    *({"pp": 2, "schedule": schedule} for schedule in ("gpipe", "zb-1p", "dualpipe-v")),
    *({"zero": zero, "dp_overlap": True} for zero in range(4)),
    {"zero": 1, "bucket": 1 << 20, "gradient_bytes": 2},
    {"zero": 1, "dp_replicate": 2},
    {"zero": 3, "dp_replicate": 2, "spread_optimizer": True, "gradient_bytes": 4},
    *({"precision": precision} for precision in ("fp16", "fp8", "mxfp8", "nvfp4")),
    *({"precision": "fp8", "fp8_scaling": each} for each in ("tensorwise", "blockwise")),
    {"precision": "fp8", "quantized_weights": True},
    {"precision": "mxfp8", "quantized_weights": True, "zero": 1, "fp8_head": True},
    {"precision": "nvfp4", "quantized_weights": True, "zero": 1},
    {"precision": "mxfp8", "bf16_first_layers": 1, "bf16_last_layers": 3},
    *({name: True} for name in ("fp8_head", "fp8_attention", "shared_overlap", "fused_experts")),
    *({"dispatcher": each} for each in ("alltoall", "allgather", "hybridep")),
    {"ep": 1},
    {"ep_overlap": True},
    {"ep_overlap": True, "delay_wgrad": True},
    {"delay_wgrad": True},
    {"dispatcher": "hybridep", "paged_stash": True, "dispatch_sms": 16},
    {"capacity_factor": 1.5, "pad_to_capacity": True},
    {"grouped_gemm": False},
    {"recompute": "full"},
    {"recompute": "full", "recompute_layers": 1, "distribute_checkpoints": True},
    *(
        {"recompute": "selective", "recompute_modules": modules}
        for modules in ("core_attn", "layernorm,moe_act", "mla_up_proj,mlp", "moe")
    ),
    {"recompute": "selective", "recompute_modules": "shared_experts,gdn_norm_out"},
    *(
        {"cuda_graphs": scopes}
        for scopes in ("attn", "mlp", "moe", "moe_router,moe_preprocess", "moe_preprocess")
    ),
    {"cuda_graphs": "full_iteration"},
    {"cuda_graphs": "attn,mlp,moe,mamba"},
    {"offload_layers": 2},
    *({"offload_modules": each} for each in ("core_attn,attn_proj", "attn_proj", "moe_act")),
    {"zero": 1, "precision_aware": True, "moment_bytes": 4, "gradient_bytes": 2},
    {"zero": 1, "precision_aware": True, "offload_optimizer": 0.5, "offload_overlap": True},
    {"offload_optimizer": 1.0},
    {"zero": 1, "optimizer": "muon", "muon_steps": 6},
    {"mtp_layers": 2},
    {"lora_rank": 8},
    {"stack": "fused", "attention": "unfused", "grouped_gemm": False},
    {"stack": "fused"},
    {"attention": "unfused"},
)


def random_jobs(count, seed=0):
    """Small jobs on 32 GPUs that simflow accepts, each with a few features."""
    from simflow.errors import InputError
    from simflow.training.job import job_of

    chance = random.Random(seed)
    while count:
        options = _SMALL | {"stack": "tuned"} | chance.choice(MODELS)
        for feature in chance.sample(FEATURES, chance.randint(1, 4)):
            options |= feature
        with contextlib.suppress(InputError):
            yield job_of(options, 32)[0]
            count -= 1


def serve(folder):
    """In Megatron's interpreter: for each job on stdin, print why it is refused, or null."""
    import torch
    import typing_extensions
    from packaging.version import Version

    warnings.simplefilter("ignore")
    typing.override = typing_extensions.override
    sys.path.insert(0, folder)
    answers, sys.stdout = sys.stdout, io.StringIO()
    from megatron.core import utils
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer.moe import moe_utils
    from megatron.training import argument_utils, arguments

    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    arguments.add_megatron_arguments = lambda _: parser  # Building it takes half a second.
    utils._te_version = Version("2.19.0")
    for module in (rope_utils, moe_utils):
        for name in [name for name in vars(module) if name.startswith("fused_")]:
            setattr(module, name, getattr(module, name) or object())
    sys.modules["transformer_engine.pytorch.optimizers"] = types.SimpleNamespace(
        FusedAdam=lambda master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad: 0
    )
    gpu = types.SimpleNamespace(major=9, minor=0)
    torch.cuda.get_device_properties = lambda *_: gpu
    torch.cuda.get_device_capability = lambda *_: (gpu.major, gpu.minor)
    clean = {name: each for name, each in os.environ.items() if not name.startswith("CUDA_")}
    for line in sys.stdin:
        words, variables, gpu.major = json.loads(line)
        os.environ.clear()
        os.environ.update(clean | variables)
        sys.argv, cause = ["pretrain_gpt.py", *words], None
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            try:
                args = arguments.validate_args(arguments.parse_args())
                args.padded_vocab_size = -(-args.vocab_size // 1024) * 1024
                argument_utils.core_transformer_config_from_args(args)
                argument_utils.pretrain_cfg_container_from_args(args).validate()
            except SystemExit:
                cause = errors.getvalue().strip().rpartition("\n")[2]
            except Exception as error:  # Megatron refuses with errors of many types.
                cause = f"{type(error).__name__}: {error or traceback.format_exc(-1)}"
        sys.stdout = io.StringIO()  # Megatron prints all its arguments.
        print(json.dumps(cause), file=answers, flush=True)


def causes(options, launches):
    """Why Megatron refuses each (arguments, variables, GPUs, architecture), or None."""
    lines = "".join(
        json.dumps(
            [shlex.split(f"{words} {RUN}"), env | {"WORLD_SIZE": str(gpus)}, CAPABILITIES[kind]]
        )
        + "\n"
        for words, env, gpus, kind in launches
    )
    command = [options.python, __file__, options.megatron, options.python, "--serve"]
    done = subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def check_plans(options):
    import simflow
    from simflow.hardware.gpus import load_gpu_type
    from simflow.training.job import job_of
    from simflow.training.launch.reading import request_of
    from simflow.training.launch.spelling import megatron_environment, megatron_refusal

    launches, jobs = [], []
    for model, gpu_type, gpus, seq, batch, more in SEARCHES:
        asked = {"model": model, "gpu_type": gpu_type, "gpus": gpus, "seq": seq} | more
        kind = str(load_gpu_type(gpu_type).architecture)
        for plan in simflow.plan(**asked, global_batch=batch, top=PLANS_OF_A_SEARCH).plans:
            job = job_of(request_of({}, megatron_args=plan.megatron_args).options, gpus)[0].options
            env = getattr(plan, "env", None) or megatron_environment(job, kind)
            launches.append((plan.megatron_args, dict(env), gpus, kind))
            jobs.append((f"{model} on {gpus} {gpu_type}", megatron_refusal(job)))
    refused = causes(options, launches)
    for (name, foreseen), cause in zip(jobs, refused, strict=True):
        if cause or foreseen:
            print(f"{name}: Megatron: {cause or 'passes'}; simflow: {foreseen or 'passes'}")
    clean = sum(not (cause or foreseen) for (_, foreseen), cause in zip(jobs, refused, strict=True))
    print(f"Plans: {refused.count(None)} of {len(jobs)} pass Megatron's checks", end="; ")
    print(f"{clean} also pass simflow's table of its later limits.")
    return not any(refused)


def check_jobs(options):
    from simflow.training.launch.megatron.limits import ARGUMENT_CHECKS
    from simflow.training.launch.spelling import (
        megatron_arguments,
        megatron_environment,
        megatron_refusal,
    )

    jobs = [job.options for job in random_jobs(options.jobs, options.seed)]
    launches = [
        (megatron_arguments(job), megatron_environment(job, kind), 32, kind)
        for job, kind in zip(jobs, [*CAPABILITIES] * len(jobs), strict=False)
    ]
    tally, wrong = Counter(), {}
    for job, launch, cause in zip(jobs, launches, causes(options, launches), strict=True):
        foreseen = megatron_refusal(job)
        if foreseen and foreseen.partition(": ")[2] not in ARGUMENT_CHECKS:
            tally["are refused for what these checks cannot show"] += 1
        elif bool(foreseen) == bool(cause):
            tally["are refused by both" if cause else "pass both"] += 1
        else:
            tally["DISAGREE"] += 1
            wrong[f"Megatron: {cause or 'passes'}; simflow: {foreseen or 'passes'}"] = launch[0]
    for verdicts, words in wrong.items():
        print(f"{verdicts}\n    {words}")
    print(f"Of {len(jobs)} jobs,", ", ".join(f"{n} {what}" for what, n in tally.most_common()))
    return not wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("megatron", help="the folder of the unzipped wheel")
    parser.add_argument("python", help="an interpreter with torch and triton")
    parser.add_argument("--jobs", type=int, default=2000, help="random jobs to check")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-plans", action="store_true")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.megatron)
    passed = [options.no_plans or check_plans(options), not options.jobs or check_jobs(options)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
