"""A training step as a SimAI workload, which holds one stage's rows and few kinds of group."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from simflow.errors import InputError
from simflow.names import Collective, Group
from simflow.training.model.actions import Action, Compute, Message, Start
from simflow.training.model.layers import COPY_GROUPS, OuterLayer
from simflow.training.options import PipelineSchedule
from simflow.training.pipeline.chunks import Chunks, Slot
from simflow.training.pipeline.data_parallel import Around, DataParallelActions
from simflow.training.pipeline.passes import redone_actions
from simflow.workload.simai.file import MAX_ROWS
from simflow.workload.simai.layers import (
    HELD_COLLECTIVES,
    GroupCollective,
    RowPhase,
    Workload,
    WorkloadRow,
)


def workload_of(chunks: Chunks, warnings: Sequence[str], inputs: Sequence[str]) -> Workload:
    job, parallel = chunks.job, chunks.job.parallel
    stage = max(range(parallel.pp), key=lambda each: _forward_us(chunks, each))
    rows = _Rows(chunks)
    block = [row for chunk in chunks.on_stage(stage) for row in rows.of_chunk(chunk)]
    if (count := len(block) * job.batch.micro_batches) > MAX_ROWS:
        cause = f"the workload would have {count:,} rows, over the limit of {MAX_ROWS:,}"
        raise InputError(cause, "Use fewer micro-batches")
    layers = (*rows.once(stage), *block * job.batch.micro_batches)
    sends = (
        chunks.activations("", Collective.SENDRECV, Group.PP, i) for i in range(len(job.slices))
    )
    lost = [*_lost(chunks, stage), *rows.lost]
    note = [f"SimAI's format cannot hold all of this step: {'; '.join(lost)}."] if lost else []
    ranks = {"tp": parallel.tp, "cp": parallel.cp, "ep": parallel.ep, "pp": parallel.pp}
    split = "".join(f"_{name}{count}" for name, count in ranks.items() if count > 1)
    return Workload(
        layers,
        job.layout.gpus,
        tp=parallel.tp,
        ep=parallel.ep if rows.holds_experts else 1,
        pp=parallel.pp,
        layers_per_stage=max(sum(len(job.chunks[chunk]) for chunk in chunks.on_stage(stage)), 1),
        micro_batches=job.batch.micro_batches,
        pipeline_send_bytes=sum(each.communication.size_bytes for each in sends)
        * (parallel.pp > 1),
        warnings=(*map(str, warnings), *note),
        inputs=tuple(inputs),
        file_name=f"train{split}_dp{job.layout.dp}.txt",
    )


def _forward_us(chunks: Chunks, stage: int) -> float:
    layers = (layer for chunk in chunks.on_stage(stage) for layer in chunks.layers(chunk))
    actions = (action for layer in layers for each in layer.operators for action in each.forward)
    return sum(action.time_us for action in actions if isinstance(action, Compute))


def _lost(chunks: Chunks, stage: int) -> Iterator[str]:
    job = chunks.job
    if job.parallel.pp > 1:
        yield f"all stages get the rows of the slowest, stage {stage}"
        if job.pipeline.schedule is not PipelineSchedule.ONE_F_ONE_B:
            yield f"it has no {job.pipeline.schedule} schedule, so simflow runs it as 1f1b"
        if job.batch.micro_batches == 1:
            yield "the optimizer counts as part of the only micro-batch"
        if job.copies_embedding:
            yield "the tied embedding's allreduce between the first and last stage is left out"
    if job.parallel.ep_overlap:
        yield "all-to-alls are not hidden behind another micro-batch"
    if job.kernels.offload_layers or job.kernels.offload_modules:
        yield "copies of activations to the host are left out"
    if job.parallel.pp_before_dp:
        yield "its ranks are always in the order tp-dp-pp"
    if job.data.dp_overlap and job.data.zero < 2 and job.layout.size(Group.DP) > 1:
        yield "gradients are reduced after the last micro-batch, not in buckets beside it"
    if job.data.param_overlap and job.data.zero == 1 and job.layout.size(Group.DP) > 1:
        yield "weights are gathered at the end, not beside the first micro-batch"


class _Rows:
    def __init__(self, chunks: Chunks) -> None:
        self._chunks, job = chunks, chunks.job
        self._data = DataParallelActions(chunks, overlaps=False)
        self.lost: dict[str, None] = {}
        parallel = job.parallel
        self.holds_experts = job.layout.size(Group.DP) % parallel.ep == 0
        self._groups = {Group.TP: Group.TP, Group.DP: Group.DP, Group.DP_EP: Group.DP}
        if self.holds_experts:
            self._groups |= {Group.EP: Group.EP, Group.DP_EP: Group.DP_EP}
        if parallel.expert_tp == parallel.tp:
            self._groups[Group.EXPERT_TP] = Group.TP
        elif job.model.experts:
            self.lost["its EP and DP-EP groups are those of experts that are split over TP"] = None

    def once(self, stage: int) -> Iterator[WorkloadRow]:
        """The backward pass meets these last, from the bottom up. Nothing can wait for a DP
        collective, so the optimizer goes forward, where it stands for that of the step before."""
        actions = [*self._data.update(stage)]
        yield from self._rows("optimizer", [a for a in actions if isinstance(a, Compute)], [])
        yield from self._rows("param_gather", [], [a for a in actions if isinstance(a, Message)])
        yield from self._rows("grad_reduce", [], self._data.reduce(stage))

    def of_chunk(self, chunk: int) -> Iterator[WorkloadRow]:
        forward = self._data.forward(chunk, is_first=False)
        backward = self._data.backward(chunk, False, gathers=True, reduces=True)[::-1]
        host = [Compute(self._chunks.roofline.pass_us)]
        for piece in range(len(self._chunks.makers)):
            yield from self._rows("host", host, host)
            for each in zip(self._chunks.contents[chunk], forward, backward, strict=True):
                yield from self._of_layer(piece, *each)

    def _of_layer(
        self, piece: int, slot: Slot, forward: Around, backward: Around
    ) -> Iterator[WorkloadRow]:
        # SimAI has DP only in the weight-gradient column, so forward gathers go there too.
        sharded = [*forward.before, *backward.before, *backward.after]
        if rows := [*self._rows("sharded_weights", [], sharded)]:
            self.lost["a layer's DP collectives all run beside the backward pass"] = None
        yield from rows
        kind = slot.kind
        prefix = (
            kind.name.lower()
            if isinstance(kind, OuterLayer)
            else str(kind.mlp).replace("none", kind.mixer)
        )
        for each in self._chunks.layer(slot.kind, piece).operators:
            name = prefix if each.name == prefix else f"{prefix}_{each.name}".replace(" ", "_")
            yield from self._rows(name, each.forward, each.backward)
        yield from self._rows(f"{prefix}_recompute", [], redone_actions(self._chunks, slot, piece))

    def _rows(
        self, name: str, forward: Iterable[Action], backward: Iterable[Action]
    ) -> Iterator[WorkloadRow]:
        phases = zip_longest(
            self._phases(forward), self._phases(backward)[::-1], fillvalue=RowPhase()
        )
        for there, back in phases:
            if back.communication and back.communication.group in COPY_GROUPS:
                yield WorkloadRow(name, there, weight_gradient=back)
            else:
                yield WorkloadRow(name, there, back)

    def _phases(self, actions: Iterable[Action]) -> list[RowPhase]:
        """Each is a computation, and then a collective."""
        phases, compute_us = [], 0.0
        for action in actions:
            if isinstance(action, Compute):
                compute_us += action.time_us
            elif isinstance(action, Start | Message) and (sent := self._held(action)):
                phases.append(RowPhase(round(compute_us * 1e3), sent))
                compute_us = 0.0
        return phases + [RowPhase(round(compute_us * 1e3))] * (compute_us > 0)

    def _held(self, action: Start | Message) -> GroupCollective | None:
        sent = action.message if isinstance(action, Start) else action
        each, layout = sent.communication, self._chunks.job.layout
        if not each.size_bytes or layout.size(each.group) == 1:
            return None
        group = self._groups.get(each.group)
        if each.group is Group.TP_EP and 1 in (layout.ep, layout.size(Group.EXPERT_TP)):
            group = self._groups.get(Group.EP if layout.ep > 1 else Group.EXPERT_TP)
        if group is None or each.collective not in HELD_COLLECTIVES:
            self.lost[f"each {each.collective} over {each.group.upper()} is left out"] = None
            return None
        if isinstance(action, Start):
            self.lost[
                f"{each.group.upper()} collectives block the compute that they would overlap"
            ] = None
        return GroupCollective(each.collective, group, each.size_bytes)
