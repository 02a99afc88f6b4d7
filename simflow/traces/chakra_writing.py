"""Writes a training step as Chakra files, one for each rank."""

import io
import json
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.proto import serialize_length_prefixed

from simflow.errors import InputError
from simflow.files import StrPath
from simflow.graph.tasks import NONE
from simflow.names import Collective, Group
from simflow.traces.chakra_format import COMM_TYPES, EXACT_TIME, RING, NodeType, message_types
from simflow.traces.reading import MAX_CALLS, MAX_TRACED_RANKS
from simflow.training.step import TrainingStep
from simflow.workload.pipeline import Lane

MAX_WRITTEN_NODES = 10_000_000
_OWN_FILES = re.compile(r"step\.\d+\.et|groups\.json")
_COMM_TYPE = {collective: number for number, collective in reversed(COMM_TYPES.items())}


class _Node(NamedTuple):
    """Of a stage."""

    name: str
    type: NodeType
    deps: list[int]
    attributes: dict[str, Any]
    group: Group | None = None
    peer_stage: int | None = None


def check_folder(folder: StrPath) -> None:
    """It will be replaced, so it must hold nothing but an earlier step."""
    path = Path(folder)
    try:
        names = [each.name for each in path.iterdir()] if path.exists() else []
    except (OSError, ValueError) as error:
        cause = f"cannot use it as a folder: {getattr(error, 'strerror', error)}"
        raise InputError(cause, "Name a new or empty folder", folder) from None
    if not all(map(_OWN_FILES.fullmatch, names)):
        raise InputError("this folder holds other files", "Name a new or empty folder", folder)


def write_chakra(step: TrainingStep, folder: StrPath) -> None:
    """`step` has no folded pass. A rank's number is its GPU's place in the job's placement."""
    layout, stages = step.job.layout, _stages(step)
    per_stage = layout.gpus // layout.pp
    calls = per_stage * sum(node.type is not NodeType.COMPUTE for own in stages for node in own)
    for count, limit, things in (
        (layout.gpus, MAX_TRACED_RANKS, "ranks"),
        (per_stage * sum(map(len, stages)), MAX_WRITTEN_NODES, "nodes"),
        (calls, MAX_CALLS, "calls"),
    ):
        if count > limit:
            cause = f"as Chakra files this step has {count:,} {things}, over the limit of {limit:,}"
            raise InputError(cause, "Use fewer GPUs or micro-batches")
    target = Path(os.path.realpath(folder))
    try:
        with tempfile.TemporaryDirectory(prefix=".simflow-", dir=target.parent) as scratch:
            (new := Path(scratch, "new")).mkdir()
            for name, data in _files(step, stages):
                (new / name).write_bytes(data)
            if target.exists():
                shutil.move(target, Path(scratch, "old"))
            new.rename(target)
    except OSError as error:
        raise InputError(
            f"cannot write it: {error.strerror}", "Choose another place", folder
        ) from None


def _stages(step: TrainingStep) -> list[list[_Node]]:
    """A wait for another stage becomes a send and a receive, of no bytes if nothing is sent."""
    graph, tasks = step.graph, step.graph.tasks
    names, groups = [each.name for each in step.programs.writer.labels], graph.groups
    stage, lane = graph.stage.tolist(), graph.lane.tolist()
    local: dict[int, list[int]] = defaultdict(list)
    remote: dict[int, list[tuple[int, int]]] = defaultdict(list)
    signalled: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for tag, (before, after) in enumerate(np.unique(graph.edges, axis=1).T.tolist()):
        if stage[before] == stage[after]:
            local[after].append(before)
        else:
            remote[after].append((before, tag))
            signalled[before].append((stage[after], tag))
    stages: list[list[_Node]] = [[] for _ in range(graph.stages)]
    node_of: dict[int, int] = {}

    def message(task: int) -> int:
        """The bytes that a task sends to the next or the last stage."""
        is_send = lane[task] >= Lane.SEND_FORWARD and tasks.communication[task] != NONE
        return graph.communications[tasks.communication[task]].size_bytes if is_send else 0

    for task in range(len(graph)):
        own, deps = stages[stage[task]], [node_of[each] for each in local[task]]
        if task == graph.first_task[-2]:  # The graph has tied embeddings on the first stage only.
            own += [node._replace(deps=[]) for node in stages[0] if node.group is Group.EMBEDDING]
        for before, tag in remote[task]:
            values = {"comm_size": message(before), "comm_tag": tag}
            deps.append(len(own))
            own.append(_Node("recv", NodeType.RECEIVE, [], values, peer_stage=stage[before]))
        index, label = int(tasks.communication[task]), tasks.label[task]
        name, values = names[label] if label != NONE else "pass", {"stream": lane[task]}
        if index == NONE or message(task):
            time_us = float(tasks.duration_us[task])
            own.append(_Node(name, NodeType.COMPUTE, deps, values | {EXACT_TIME: time_us}))
        else:
            own.append(_collective(step, name, deps, values, index, groups[index]))
        if tail_us := float(tasks.tail_us[task]):
            waiting = values | {EXACT_TIME: tail_us}
            own.append(_Node(f"{name}: skew", NodeType.COMPUTE, [len(own) - 1], waiting))
        node_of[task] = ready = len(own) - 1
        for peer, tag in signalled[task]:
            values = {"comm_size": message(task), "comm_tag": tag}
            own.append(_Node("send", NodeType.SEND, [ready], values, peer_stage=peer))
            node_of[task] = len(own) - 1 if message(task) else ready
    return stages


def _collective(
    step: TrainingStep, name: str, deps: list[int], values: dict[str, Any], index: int, group: Group
) -> _Node:
    sent = step.graph.communications[index]
    ranks = sent.members.gpus.shape[1]
    # The format's size is that of the input, and it has no collective for a ring's shift.
    size = sent.size_bytes // ranks if sent.collective is Collective.ALLGATHER else sent.size_bytes
    values = values | {"comm_size": size, "pg_desc": group.value}
    if sent.collective is Collective.SENDRECV:
        return _Node(name, NodeType.SEND, deps, values | {"comm_tag": (1 << 30) + index}, group)
    return _Node(
        name, NodeType.COLLECTIVE, deps, values | {"comm_type": _COMM_TYPE[sent.collective]}, group
    )


def _files(step: TrainingStep, stages: list[list[_Node]]) -> Iterator[tuple[str, bytes]]:
    layout, types = step.job.layout, message_types()
    order = np.argsort(step.placed.gpus)
    number = order[np.searchsorted(step.placed.gpus[order], step.ranks.gpus)]
    by_stage = number[layout.members(Group.PP)[: layout.gpus, 0]].reshape(layout.pp, -1)
    listed: list[list[int]] = []
    group_of: dict[tuple[Group, int], int] = {}
    for group in dict.fromkeys(node.group for own in stages for node in own if node.group):
        for row in number[layout.members(group)].tolist():
            listed.append(row)
            group_of |= {(group, rank): len(listed) for rank in row}
    yield "groups.json", json.dumps({str(at): row for at, row in enumerate(listed, 1)}).encode()
    about = {"world_size": layout.gpus, "device": step.cluster.fabric.gpu_type.name, "steps": 1}
    head = _encoded(types["Metadata"](version="0.0.4"), about)

    def encoded(at: int, node: _Node, more: dict[str, Any]) -> bytes:
        whole = round(node.attributes.get(EXACT_TIME, 0))
        own = types["Node"](
            id=at, name=node.name, type=node.type, data_deps=node.deps, duration_micros=whole
        )
        return _encoded(own, {"is_cpu_op": False} | node.attributes | more)

    for stage, nodes in enumerate(stages):
        nodes = _with_shifts(nodes)
        common = {
            at: encoded(at, n, {}) for at, n in enumerate(nodes) if n.type is NodeType.COMPUTE
        }
        for place, rank in enumerate(by_stage[stage].tolist()):
            parts = [head]
            for at, node in enumerate(nodes):
                more: dict[str, Any] = {}
                if node.type is NodeType.COLLECTIVE and node.group:
                    more = {"pg_name": str(group_of[node.group, rank])}
                elif node.type is not NodeType.COMPUTE:
                    is_send = node.type is NodeType.SEND
                    if node.group:
                        more[RING] = str(group_of[node.group, rank])
                        ring = listed[group_of[node.group, rank] - 1]
                        peer = ring[(ring.index(rank) + (1 if is_send else -1)) % len(ring)]
                    else:
                        peer = int(by_stage[node.peer_stage, place])
                    more["comm_src"], more["comm_dst"] = (rank, peer) if is_send else (peer, rank)
                parts.append(common.get(at) or encoded(at, node, more))
            yield f"step.{rank}.et", b"".join(parts)


def _with_shifts(nodes: list[_Node]) -> list[_Node]:
    """A ring's shift becomes a send, a receive beside it, and a node that waits for both."""
    spelled: list[_Node] = []
    number: list[int] = []
    for node in nodes:
        node = node._replace(deps=[number[each] for each in node.deps])
        if node.type is NodeType.SEND and node.group:
            values = {key: node.attributes[key] for key in ("comm_size", "comm_tag")}
            spelled += [
                node._replace(type=kind, attributes=values)
                for kind in (NodeType.SEND, NodeType.RECEIVE)
            ]
            both = [len(spelled) - 2, len(spelled) - 1]
            node = _Node(node.name, NodeType.COMPUTE, both, {"stream": node.attributes["stream"]})
        number.append(len(spelled))
        spelled.append(node)
    return spelled


def _encoded(message: Any, values: dict[str, Any]) -> bytes:
    kinds = {bool: "bool_val", int: "int64_val", float: "double_val", str: "string_val"}
    for name, value in values.items():
        is_small = name in ("comm_src", "comm_dst", "comm_tag")  # As ASTRA-sim reads them.
        message.attr.add(name=name, **{"int32_val" if is_small else kinds[type(value)]: value})
    serialize_length_prefixed(message, output := io.BytesIO())
    return output.getvalue()
