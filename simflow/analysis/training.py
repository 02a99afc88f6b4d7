"""Turns a simulated training step into a result that says where its time and memory go."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from simflow.analysis.bottlenecks import Explainer
from simflow.analysis.breakdown import exposed_per_task, passes_of, spans_of
from simflow.analysis.congestion import packet_fields
from simflow.analysis.notes import simulation_notes
from simflow.analysis.traffic import hot_links, loads_of
from simflow.engine.simulate import retimed
from simflow.graph.tasks import NONE
from simflow.hardware.gpus import Architecture
from simflow.names import Engine, Group
from simflow.results.network import HotLink
from simflow.results.training import Activity, Pass, Span, StageMemory, TrainMessage, TrainResult
from simflow.training.model.actions import ComputePart, Message
from simflow.training.model.counts import model_flops, parameters
from simflow.training.model.experts import needs_hybridep
from simflow.training.options import (
    Attention,
    Dispatcher,
    Mixer,
    PipelineSchedule,
    Precision,
    Stack,
)
from simflow.training.pipeline.memory import GIB
from simflow.training.pipeline.rows import SLOWED_BY_DP, WorkLabel
from simflow.training.pipeline.schedules import PassKind
from simflow.training.setup import TrainingSetup
from simflow.training.step import TrainingStep
from simflow.workload.crossing import crossing_notes
from simflow.workload.groups import ACROSS_REPLICAS
from simflow.workload.pipeline import Lane, PipelineGraph
from simflow_native.jit import Flags, Floats

_PARTS = ("compute", "bubble", "tp", "cp", "ep", "pp", "dp")
CHARGED_TO = {
    Group.TP: "tp",
    Group.EXPERT_TP: "tp",
    Group.CP: "cp",
    Group.CP_HEADS: "cp",
    Group.EP: "ep",
    Group.TP_EP: "ep",
    Group.PP: "pp",
    **dict.fromkeys(ACROSS_REPLICAS, "dp"),
}
_ROUNDING = 1e-9


_MOST_MEASURED_GPUS = 3072
_MEASURED_GPU_TYPES = ("A100", "A100-40", "H100", "H200", "B200", "GB200", "GB300", "910B")


def train_result(setup: TrainingSetup, step: TrainingStep) -> TrainResult:
    request, constants = setup.request, setup.constants
    job, gpu, time_s = step.job, step.cluster.fabric.gpu_type, step.time_us / 1e6
    assert gpu.bf16_tflops is not None
    assert gpu.memory_gib is not None
    held, per_stage_gb = step.held, (step.held.total / GIB).tolist()
    needed_gb = held.needed(constants.memory, job.layout).max() / GIB
    tflops = model_flops(job) / time_s / job.layout.gpus / 1e12
    notes = [*setup.notes, *step.cluster.fabric.warnings, *simulation_notes(step.probed)]
    notes += [*simulation_notes(step.simulation), *step.notes]
    notes += crossing_notes(step.ranks, step.cluster)
    notes += _beyond_measured(job.layout.gpus, gpu.name)
    if gpu.architecture is Architecture.VOLTA and job.kernels.precision is Precision.BF16:
        notes.append(f"The {gpu.name} has no bf16, so this is the time of --precision fp16.")
    notes += _unchecked_notes(step)
    stage = _busiest_stage(step)
    parts_us, compute_us = _breakdown_us(step, stage)
    return TrainResult(
        model=request.model,
        gpus=job.layout.gpus,
        gpu_type=gpu.name,
        parameters=parameters(job),
        step_time_s=time_s,
        tokens_per_s=job.batch.global_batch * job.batch.seq / time_s,
        tflops_per_gpu=tflops,
        mfu=tflops / gpu.bf16_tflops,
        breakdown_s={name: time_us / 1e6 for name, time_us in parts_us.items()},
        peak_tflops=gpu.bf16_tflops,
        compute_s={each.name.lower(): compute_us[each] / 1e6 for each in ComputePart},
        busiest_stage=stage,
        peak_memory_gb=max(per_stage_gb),
        memory_per_stage_gb=per_stage_gb,
        memory_parts=[
            StageMemory(**dict(zip(StageMemory.model_fields, parts, strict=True)))
            for parts in (np.transpose(held) / GIB).tolist()
        ],
        needed_memory_gb=needed_gb,
        gpu_memory_gb=gpu.memory_gib,
        oom=needed_gb > gpu.memory_gib,
        messages=list(_messages(step)),
        hot_links=_hot_links(step),
        job=job.options,
        not_modelled=list(request.not_modelled),
        warnings=[*dict.fromkeys(notes)],
        notes=notes,
        inputs=request.inputs,
        activity=_activity(step),
        **_packet_fields(setup, step),
    )


def _packet_fields(setup: TrainingSetup, step: TrainingStep) -> dict[str, Any]:
    """The probe counts only if passes were folded, and then each of their kinds counts once."""
    if step.cluster.congestion is None:
        return {}
    fairly = setup._replace(cluster=step.cluster.with_engine(Engine.STREAMS))
    simulations = [step.simulation, *[step.probed] * bool(step.uses_of_probe.any())]
    return packet_fields(simulations, (step.time_us, fairly.simulate(step.placed).time_us))


def _beyond_measured(gpus: int, gpu_type: str) -> list[str]:
    gaps = [f"at most {_MOST_MEASURED_GPUS:,} GPUs"] * (gpus > 2 * _MOST_MEASURED_GPUS)
    gaps += [f"none on the {gpu_type}"] * (gpu_type not in _MEASURED_GPU_TYPES)
    note = (
        f"This goes beyond the published training runs ({'; '.join(gaps)}). "
        "`simflow calibrate` fits to one measured step."
    )
    return [note] if gaps else []


def _unchecked_notes(step: TrainingStep) -> Iterator[str]:
    """On mechanisms that no published run has put to the test."""
    job, gpu = step.job, step.cluster.fabric.gpu_type
    mixers, data = {shape.mixer for shape in job.shapes}, job.data
    unchecked = {
        "Mamba layers": Mixer.MAMBA in mixers,
        "linear attention": Mixer.LINEAR in mixers,
        "sparse attention": Mixer.SPARSE in mixers,
        "DualPipeV": job.pipeline.schedule is PipelineSchedule.DUALPIPE_V,
        "LoRA": data.lora_rank,
        "an optimizer or weights on the host": data.offload_optimizer or data.offload_weights,
    }
    if listed := ", ".join(name for name, is_used in unchecked.items() if is_used):
        yield f"No published run checks the time of {listed}; it follows from FLOPs and bytes."
    is_wide = needs_hybridep(job, gpu.gpus_per_server, step.chunks.gpus_per_domain)
    if is_wide and job.parallel.ep > 1 and job.parallel.dispatcher is Dispatcher.DEEPEP:
        yield "DeepEP cannot use NVLink between servers, so the dispatch is timed as HybridEP's."
    is_flash = job.kernels.attention is Attention.FLASH
    if (
        gpu.architecture is Architecture.BLACKWELL
        and job.kernels.stack is not Stack.TUNED
        and is_flash
    ):
        yield (
            f"Attention on the {gpu.name} has cuDNN's published rate, as in PyTorch's SDPA. The "
            "published runs on Blackwell are all of --stack tuned, and FlashAttention-2 is slower."
        )


def _busiest_stage(step: TrainingStep) -> int:
    in_front_us = step.simulation.timeline.time_us * (step.graph.lane == Lane.FOREGROUND)
    return int(np.bincount(step.graph.stage, in_front_us).argmax())


def _breakdown_us(step: TrainingStep, stage: int) -> tuple[dict[str, float], list[float]]:
    """With the compute by `ComputePart`."""
    graph, probe, labels = step.graph, step.probe, step.programs.writer.labels
    spelled_us = exposed_per_task(graph, step.simulation.timeline, stage)
    folded_us = exposed_per_task(probe, step.probed.timeline, stage) * step.uses_of_probe
    spelled, folded = _by_part(step, graph, spelled_us), _by_part(step, probe, folded_us)
    parts = {name: spelled[name] + folded[name] for name in _PARTS}
    parts["compute"] -= sum(folded.values())  # In the step, a folded pass is one computation.
    shares = np.zeros((len(labels) + 1, len(ComputePart)))  # The spare row is that of NONE.
    for each, label in labels.items():
        if isinstance(each, WorkLabel) and each != SLOWED_BY_DP:
            shares[label + 1] = each.shares
    by_label_us = sum(
        np.bincount(own.tasks.label + 1, task_us, len(shares))
        for own, task_us in ((graph, spelled_us), (probe, folded_us))
    )
    return _with_waits(step, parts, spelled["dp"]), (by_label_us @ shares).tolist()


def _with_waits(step: TrainingStep, parts: dict[str, float], own_dp_us: float) -> dict[str, float]:
    """Of the stage's waiting for others, DP is charged what the step would gain if DP cost nothing,
    and PP what it would then gain if sends took no time. The rest is the bubble."""
    graph, timeline = step.graph, step.simulation.timeline
    idle_us = step.time_us - sum(parts.values())
    if idle_us <= _ROUNDING * step.time_us:
        return parts

    def without_us(is_free: Flags) -> float:
        return step.length_us(retimed(graph, np.where(is_free, 0.0, timeline.time_us)))

    is_dp = graph.runs_on(ACROSS_REPLICAS) | _is_slowed_by_dp(step, graph)
    without_dp_us = without_us(is_dp) if is_dp.any() else step.time_us
    without_both_us = without_us(is_dp | (graph.lane >= Lane.SEND_FORWARD))
    for name, gain_us in (
        ("dp", step.time_us - without_dp_us - own_dp_us),
        ("pp", without_dp_us - without_both_us),
    ):
        charged_us = min(max(gain_us, 0.0), idle_us)
        parts[name] += charged_us
        idle_us -= charged_us
    return parts | {"bubble": idle_us}


def _by_part(step: TrainingStep, graph: PipelineGraph, task_us: Floats) -> dict[str, float]:
    charged = [_PARTS.index(CHARGED_TO[group]) for group in graph.groups]
    part = graph.per_task(charged, _PARTS.index("compute"))
    part[_is_slowed_by_dp(step, graph)] = _PARTS.index("dp")
    return dict(zip(_PARTS, np.bincount(part, task_us, len(_PARTS)).tolist(), strict=True))


def _is_slowed_by_dp(step: TrainingStep, graph: PipelineGraph) -> Flags:
    is_slowed: Flags = graph.tasks.label == step.programs.writer.label(SLOWED_BY_DP)
    return is_slowed


def _hot_links(step: TrainingStep) -> list[HotLink]:
    spelled = loads_of(step.simulation, np.full(len(step.graph), 1 / step.time_us))
    folded = loads_of(step.probed, step.uses_of_probe / step.time_us)
    return hot_links(step.cluster, [*spelled, *folded])


def _messages(step: TrainingStep) -> Iterator[TrainMessage]:
    labels, explainer = step.programs.writer.labels, Explainer(step.cluster)
    shape = (len(labels) + 1, step.graph.stages)
    counts = np.zeros(shape[0] * shape[1])
    for graph, uses in ((step.graph, None), (step.probe, step.uses_of_probe)):
        counts += np.bincount(
            (graph.tasks.label - NONE) * shape[1] + graph.stage, uses, len(counts)
        )
    per_stage = counts.reshape(shape)[1:].round().astype(np.int64).tolist()
    for each, own in zip(labels, per_stage, strict=True):
        if isinstance(each, Message) and any(own):
            sent = each.communication
            communication = step.ranks.communication(sent, step.graph.stages)
            communicator = step.cluster.library(communication.members).communicator
            transfer = step.cluster.transfer(communication)
            assert transfer is not None
            time_us = step.programs.writer.alone_us(sent)
            slowest = int((transfer.lead_us + transfer.alone_us).argmax())
            yield TrainMessage(
                name=each.name,
                collective=sent.collective,
                group=sent.group,
                group_size=communicator.ranks,
                servers_spanned=communicator.servers_spanned,
                bytes=sent.size_bytes,
                why=each.why,
                count=max(own),
                count_per_stage=own,
                time_us=time_us,
                algorithm=str(transfer.schedule.algorithm),
                bottleneck=explainer.bottleneck(communicator, transfer, slowest, time_us),
            )


def _activity(step: TrainingStep) -> Activity:
    pass_of, folded = step.pass_of, step.folded
    order, graph, timeline = step.order, step.graph, step.simulation.timeline
    probe, probed = step.probe, step.probed.timeline
    titles = [each.name for each in step.programs.writer.labels]

    def passes() -> Iterator[Pass]:
        kinds = (PassKind(kind).title for kind in order.kind.tolist())
        listed = zip(pass_of.tolist(), kinds, order.micro_batch.tolist(), strict=True)
        places = zip(order.chunk.tolist(), order.slice.tolist(), strict=True)
        has_chunks, has_slices = step.job.pipeline.vpp > 1, step.job.pipeline.sp_splits > 1
        for each, (chunk, piece) in zip(passes_of(graph, timeline, listed), places, strict=True):
            if each.kind != PassKind.PAIRED_BACKWARD.title:
                yield each._replace(
                    chunk=chunk if has_chunks else None, slice=piece if has_slices else None
                )

    def spans() -> Iterator[Span]:
        spelled = np.flatnonzero(graph.tasks.label != NONE)
        yield from spans_of(graph, timeline, spelled, lambda task: titles[graph.tasks.label[task]])
        for index in np.unique(folded[folded != NONE]):
            tasks = np.arange(*probe.first_task[index : index + 2])
            once = [*spans_of(probe, probed, tasks, lambda task: titles[probe.tasks.label[task]])]
            starts_us = timeline.start_us[graph.first_task[pass_of[folded == index]]]
            for shift_us in (starts_us - probed.start_us[tasks[0]]).tolist():
                yield from (each._replace(start_us=each.start_us + shift_us) for each in once)

    count = np.count_nonzero(timeline.time_us) + step.uses_of_probe[probed.time_us > 0].sum()
    return Activity(passes, spans, int(count))
