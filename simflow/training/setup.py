"""From a user's options and files to a job on its cluster, with notes on unused options."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError
from simflow.hardware.gpus import find_gpu_type, gpu_type_of_device, load_gpu_type
from simflow.names import Group, flag
from simflow.notes import Note, NoteKind, kind_of_note
from simflow.topology.fabric import Fabric
from simflow.topology.generate import fabric_of
from simflow.topology.options import Design, FabricOptions, design_of
from simflow.training.job import Job, job_of
from simflow.training.launch.logs.log import TrainingLog
from simflow.training.launch.logs.reading import (
    find_log,
    logged_request,
    read_log,
    require_whole_job,
)
from simflow.training.launch.reading import request_of
from simflow.training.launch.request import Request
from simflow.training.model.roofline import Constants, built_in_constants
from simflow.training.options import (
    JOB_OPTIONS,
    ContextAlgorithm,
    Mixer,
    Mlp,
    Norm,
    Optimizer,
    PipelineSchedule,
    Positions,
    Precision,
    Recompute,
    Sharding,
    Stack,
)
from simflow.training.step import Folding, TrainingStep, simulate_step
from simflow.units import counted
from simflow.workload.placement import Placed

_OF_EXPERTS = (
    "topk shared_ffn dense_layers expert_tp dispatcher capacity_factor pad_to_capacity "
    "fused_permute grouped_gemm one_hot_dispatch fused_router fused_experts paged_stash "
    "expert_latent expert_groups group_topk"
)
_OVERRULED_BY = {
    "micro_batches": "--global-batch",
    "schedule": "--vpp or --sp-splits",
    "imbalance": "what EP and top-k allow",
}
SOURCES = ("gpus", "model", "script", "script_args", "env", "megatron_args", "deepspeed", "log")


def unused_notes(job: Job, given: Mapping[str, Any]) -> list[str]:
    """`given` are checked options. One that is off or at its default asks for nothing."""
    asked = {name for name, value in given.items() if value != JOB_OPTIONS[name].default}
    asked -= {name for name in asked if not given[name] and JOB_OPTIONS[name].default is not True}
    notes = []
    for names, is_used, need in _needs(job):
        unused = [] if is_used else [name for name in names.split() if name in asked]
        asked -= set(unused)
        if unused:
            flags = ", ".join(_flag(name, given[name]) for name in unused)
            notes.append(f"{flags} {'have' if unused[1:] else 'has'} no effect without {need}.")
    options = job.options
    return notes + [
        f"{_flag(name, given[name])} is {options[name]}, not {given[name]}, because of {cause}."
        for name, cause in _OVERRULED_BY.items()
        if name in asked and given[name] != options[name]
    ]


def _needs(job: Job) -> Iterator[tuple[str, object, str]]:
    """Some options, whether the job uses them, and what they need for that."""
    model, parallel, pipeline, kernels = job.model, job.parallel, job.pipeline, job.kernels
    mixers, mlps = ({getattr(shape, part) for shape in job.shapes} for part in ("mixer", "mlp"))
    has_experts = Mlp.MOE in mlps
    yield _OF_EXPERTS, model.experts, "--experts"
    yield "imbalance", parallel.ep > 1, "--ep"
    yield "imbalance", not parallel.pad_to_capacity, "--no-pad-to-capacity"
    dispatches = has_experts and parallel.ep * parallel.expert_tp > 1
    yield "dispatcher ep_pieces overlap_permute", dispatches, "--ep or --expert-tp"
    yield "overlap_permute", parallel.ep_pieces == 1, "--ep-pieces 1"
    yield (
        "dispatch_sms",
        dispatches and parallel.dispatcher.is_fused,
        "--dispatcher deepep or hybridep",
    )
    yield "fp8_dispatch ep_overlap shared_overlap", parallel.ep > 1, "--ep"
    yield "ep_overlap", parallel.ep_overlap, "a schedule other than dualpipe-v, which has its own"
    yield "delay_wgrad", job.runs_pairs, "--ep-overlap"
    yield "shared_overlap", model.shared_ffn, "--shared-ffn"
    yield "dense_ffn layer_ffn", Mlp.DENSE in mlps, "--dense-layers"
    yield "rope_dim", model.kv_rank, "--kv-rank"
    yield "out_groups", model.out_rank, "--out-rank"
    has_window = mixers & {Mixer.WINDOW, Mixer.CHUNKED} or model.layer_compression
    yield "window", has_window, "window or chunked layers in --mixers"
    yield "index_topk index_heads index_dim", Mixer.SPARSE in mixers, "sparse layers"
    state = "state_heads state_head_dim state_groups state_size"
    yield state, mixers & {Mixer.LINEAR, Mixer.MAMBA}, "linear or mamba layers in --mixers"
    yield "mtp_before_head", model.mtp_layers and parallel.pp > 1, "--mtp-layers and --pp"
    quantized = "quantized_weights fp8_attention fp8_head bf16_first_layers bf16_last_layers"
    yield quantized, kernels.precision.is_quantized, "--precision fp8, mxfp8 or nvfp4"
    yield "fp8_scaling", kernels.precision is Precision.FP8, "--precision fp8"
    yield "fp8_attention", kernels.stack is Stack.TUNED, "--stack tuned"
    yield "fused_norm", model.norm is Norm.RMS, "--norm rms"
    yield "fused_activation", model.gated_mlp, "--gated-mlp"
    yield "fused_rope", model.positions is Positions.ROPE, "--positions rope"

    split = "sequence_parallel tp_overlap mask_broadcast distribute_checkpoints parallel_loss"
    yield split, parallel.tp > 1, "--tp"
    yield "tp_pieces", parallel.tp_overlap and parallel.tp > 1, "--tp-overlap"
    yield "cp_algo", parallel.cp > 1, "--cp"
    is_hybrid = parallel.cp > 1 and parallel.cp_algo is ContextAlgorithm.HYBRID
    yield "ulysses", is_hybrid, "--cp and --cp-algo hybrid"
    has_ring = parallel.cp > parallel.ulysses and parallel.cp_algo is not ContextAlgorithm.ALLGATHER
    yield "cp_duplex fused_ring_update", has_ring, "a CP ring"

    yield "p2p_overlap nanopipe recompute_early pp_before_dp", parallel.pp > 1, "--pp"
    yield "pp_before_dp", parallel.dp > 1, "--dp"
    yield "layers_per_chunk", pipeline.layers_per_chunk, "leaving out --vpp"
    yield "micro_batch_group", pipeline.schedule is PipelineSchedule.INTERLEAVED, "--vpp"
    yield "split_strategy", pipeline.sp_splits > 1, "--schedule seq1f1b"
    yield "nanopipe", not pipeline.schedule.is_zero_bubble, "a schedule other than zero-bubble"
    yield (
        "recompute_in_bubble",
        pipeline.schedule is PipelineSchedule.INTERLEAVED,
        "--schedule interleaved",
    )
    is_full = kernels.recompute is Recompute.FULL
    yield "recompute_early", pipeline.recompute_early, "--recompute full"
    of_full = "recompute_layers recompute_every recompute_interval distribute_checkpoints"
    yield of_full, is_full, "--recompute full"
    yield "recompute_modules", kernels.recompute_modules, "--recompute selective"
    yield "distribute_checkpoints", not parallel.sequence_parallel, "--no-sequence-parallel"
    keeps_layers = not is_full or kernels.recompute_layers
    yield "recompute_activation", keeps_layers, "layers that are not recomputed whole"
    yield from _data_needs(job)


def _data_needs(job: Job) -> Iterator[tuple[str, object, str]]:
    data, is_deepspeed = job.data, job.data.sharding is Sharding.DEEPSPEED
    has_copies = max(map(job.layout.size, (Group.DP, Group.DP_EP))) > 1
    yield "zero dp_overlap param_overlap bucket", has_copies, "--dp or --cp"
    gathers_layers = data.gathers_layers
    yield "param_overlap", data.zero, "--zero"
    yield "param_overlap", data.dp_overlap or not gathers_layers, "--dp-overlap"
    has_buckets = is_deepspeed or (not gathers_layers and (data.dp_overlap or data.param_overlap))
    yield "bucket", has_buckets, "--dp-overlap at --zero 0 or 1"
    is_fsdp = data.sharding is Sharding.FSDP and data.zero > 1
    yield "reuse_fp32_param", not is_fsdp, "--sharding megatron or deepspeed"
    yield "defer_sync", is_fsdp, "--sharding fsdp at --zero 2 or 3"
    yield "dp_replicate dp_shard", data.zero, "--zero"
    yield "spread_optimizer", data.zero and data.dp_replicate > 1, "--dp-replicate"
    is_sharded = data.zero == 3 and not data.defer_sync
    yield "persistent_size offload_weights", is_sharded, "--zero 3 and --no-defer-sync"
    yield "offload_overlap", data.offload_optimizer, "--offload-optimizer"
    yield "muon_steps", data.optimizer is Optimizer.MUON, "--optimizer muon"
    yield "lora_targets", data.lora_rank, "--lora-rank"


def _flag(name: str, value: object) -> str:
    return flag(f"no_{name}" if value is False else name)


class TrainingSetup(NamedTuple):
    job: Job
    cluster: Cluster
    request: Request
    notes: list[str]
    constants: Constants

    def simulate(
        self, placed: Placed | None = None, folding: Folding = Folding.ANY
    ) -> TrainingStep:
        return simulate_step(self.job, self.cluster, self.constants, placed, folding)


class JobInputs(NamedTuple):
    """What a user asks of a job, with every file read and nothing yet built."""

    request: Request
    fabric: Fabric | None
    fabric_options: FabricOptions
    settings: Settings
    fabric_gpus: int | None = None
    """Of a fabric to be built that is larger than the job."""

    @property
    def gpus(self) -> int | None:
        """None leaves them to the layout."""
        if self.request.gpus is None and self.fabric and "dp" not in self.request.options:
            return self.fabric.gpus
        return self.request.gpus

    def hardware(self, gpus: int) -> tuple[Fabric | Design, list[str]]:
        """For a job of that many GPUs, with notes on all that was assumed."""
        notes = list(self.request.warnings)
        if listed := ", ".join(self.request.not_modelled):
            notes.append(f"These may change timing or memory and are not modelled: {listed}.")
        whole = self.fabric.gpus if self.fabric else self.fabric_gpus or gpus
        if gpus > whole:
            cause, path = (
                f"the job has {gpus} GPUs, but the fabric has {whole}",
                self.fabric.path if self.fabric else None,
            )
            raise InputError(cause, "Use a larger fabric or a smaller job", path)
        if gpus < whole:
            text = f"The job ran on {counted(gpus, 'GPU')} of {whole:,}."
            notes.append(Note(text, NoteKind.PLACEMENT))
        return self.fabric or self._design(whole, notes), notes

    def cluster(self, gpus: int, on_progress: OnProgress) -> tuple[Cluster, list[str]]:
        hardware, notes = self.hardware(gpus)
        fabric = hardware if isinstance(hardware, Fabric) else fabric_of(hardware)
        return Cluster(fabric, self.settings, on_progress), notes

    def _design(self, gpus: int, notes: list[str]) -> Design:
        design = design_of(gpus, self.fabric_options, fill_servers=True)
        if "gpu_type" not in self.fabric_options:
            notes.append(f"No --gpu-type was given, so these are {design.gpu_type.name}s.")
        if "nvlink_domain" in self.fabric_options or not (used := _used_domain(design)):
            return design
        notes.append(
            f"The job takes {used} of each NVLink domain's {design.nvlink_domain} GPUs, so that "
            "its groups lie inside one (--nvlink-domain)."
        )
        return replace(design, nvlink_domain=used)


def read_job_inputs(
    fabric: Fabric | None, settings: Settings | None, options: Mapping[str, Any]
) -> JobInputs:
    given = {name: value for name, value in options.items() if value is not None}
    hardware = {name: given.pop(name) for name in FabricOptions.__annotations__ if name in given}
    sources = {name: given.pop(name) for name in SOURCES if name in given}
    if fabric and hardware:
        raise InputError("both a fabric and options to build one were given", "Give only one")
    log = _take_log(sources)
    logged_gpu = gpu_type_of_device(log.device) if log and log.device else None
    if logged_gpu and not fabric:
        hardware.setdefault("gpu_type", logged_gpu.name)
    gpu_type = fabric.gpu_type.name if fabric else hardware.get("gpu_type")
    settings, fabric_gpus = settings or Settings(), None
    if settings.job_gpus:
        fabric_gpus, sources["gpus"] = sources.get("gpus"), settings.job_gpus
    if log is None:
        request = request_of(given, gpu_type=gpu_type, **sources)
    else:
        request = logged_request(log, given, sources | {"gpu_type": gpu_type})
        require_whole_job(request, has_fabric=fabric is not None)
        own = fabric.gpu_type if fabric else gpu_type and load_gpu_type(gpu_type)
        # A driver's name does not tell a GB200 from a B200, and a file may describe any GPU.
        if logged_gpu and own and find_gpu_type(own.name) and logged_gpu.name not in own.name:
            log.differences.append(f"the log's GPU is {log.device}, but the job's is {own.name}")
    _check_count(request, "script" in sources, has_fabric=fabric is not None)
    if request.nccl:
        settings = settings.replace(nccl=request.nccl | dict(settings.nccl))
    if request.gpus_per_server:
        hardware.setdefault("gpus_per_server", request.gpus_per_server)
    return JobInputs(request, fabric, cast(FabricOptions, hardware), settings, fabric_gpus)


def _take_log(sources: dict[str, Any]) -> TrainingLog | None:
    """Takes it out of the sources, whether it is the `log` or the `script`."""
    log = find_log(sources["script"]) if "script" in sources else None
    if log is None:
        log = sources.pop("log", None)
        return log if log is None or isinstance(log, TrainingLog) else read_log(log)
    if "log" in sources:
        raise InputError("two logs were given", "Give one; --from may be the run's script")
    del sources["script"]
    return log


def _check_count(request: Request, is_imported: bool, has_fabric: bool) -> None:
    """A launcher's GPUs are never taken to be just those of one replica."""
    uncounted = [note for note in request.warnings if kind_of_note(note) is NoteKind.UNCOUNTED]
    request.warnings = [note for note in request.warnings if note not in uncounted]
    if has_fabric or request.gpus or "dp" in request.options:
        return
    if uncounted:
        raise InputError(uncounted[0], "Give --gpus")
    if is_imported:
        request.warnings.append("No --gpus was given or found, so the job has one replica.")


def training_setup(
    fabric: Fabric | None,
    settings: Settings | None,
    options: Mapping[str, Any],
    on_progress: OnProgress = ignore_progress,
) -> TrainingSetup:
    inputs = read_job_inputs(fabric, settings, options)
    job, assumed = job_of(inputs.request.options, inputs.gpus)
    cluster, notes = inputs.cluster(job.layout.gpus, on_progress)
    notes += [*assumed, *unused_notes(job, inputs.request.given)]
    if log := inputs.request.log:
        log.has_gpu_type = fabric is not None or "gpu_type" in inputs.fabric_options
    return TrainingSetup(job, cluster, inputs.request, notes, built_in_constants())


def _used_domain(design: Design) -> int | None:
    """A job of 256 GPUs takes 64 in each rack of 72."""
    size, server = design.nvlink_domain, design.gpus_per_server
    used = server << (size // server).bit_length() - 1
    return used if design.gpus > size and design.gpus % size and design.gpus % used == 0 else None
