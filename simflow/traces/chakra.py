"""Reads one rank's Chakra `.et` file.

A generated graph is followed as it is. In one that was converted from a profile, nothing waits for
a GPU node, so its timeline is rebuilt from its order and its waits are inferred as a profile's are.
"""

import heapq
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.proto import parse_length_prefixed

from simflow.errors import InputError
from simflow.names import Collective
from simflow.traces.chakra_format import (
    COMM_TYPES,
    EXACT_TIME,
    RING,
    NodeType,
    attributes,
    message_types,
)
from simflow.traces.inference import HostEvents, Launched, SyncKind, program_of
from simflow.traces.rank import BARRIER_BYTES, Call, OpKind, Program, RankTrace, calls_of
from simflow.units import MAX_SIZE_BYTES, counted

Groups = Mapping[str, tuple[int, ...]]
"""By name. One with no ranks has them all."""

_GROUP = re.compile(r'"pg_name":\s*"?([\w-]+)"?[^{}]*?"ranks":\s*\[([\d,\s]*)\]([^{}]*)')
_GROUP_SIZE = re.compile(r'"group_size":\s*(\d{1,7})\b')
_BARRIER = 9
_MOST_US = 1e13


class _Node(NamedTuple):
    id: int
    name: str
    kind: OpKind
    time_us: float
    deps: Sequence[int]
    stream: object
    call: Call | None


def read_chakra(data: bytes, path: str, rank: int | None, groups: Groups) -> RankTrace:
    reader = _Reader(path, rank, groups)
    nodes = [*reader.nodes(data)]
    if not nodes:
        raise InputError("this file has no nodes", "Copy or convert it again", path)
    on_gpu = {node.id for node in nodes if node.kind is not OpKind.HOST}
    is_converted = 0 < len(on_gpu) < len(nodes) and all(on_gpu.isdisjoint(n.deps) for n in nodes)
    names: dict[str, int] = {}
    start_us = None
    if is_converted:
        ops, syncs, waits, nodes = _reconstructed(sorted(nodes, key=lambda node: node.id), names)
        program, start_us = (
            program_of(ops, syncs, waits, np.empty((2, 0), np.int64), 0),
            ops.start_us,
        )
        reader.notes.append(
            "In this converted Chakra trace nothing waits for the GPU, and nodes have no start "
            "times. So its timeline is rebuilt from their order, and there is no measured span."
        )
    else:
        program, nodes = _as_given(nodes, names, path)
    calls = calls_of([(node.call, op, -1) for op, node in enumerate(nodes) if node.call])
    nccl_us = sum(node.time_us for node in nodes if node.call)
    return RankTrace(
        path,
        rank,
        reader.world,
        program,
        [*names],
        calls,
        start_us,
        nccl_us=nccl_us,
        steps=reader.steps,
        device=reader.device,
        notes=reader.notes,
    )


class _Reader:
    def __init__(self, path: str, rank: int | None, groups: Groups) -> None:
        self._path, self._rank, self._groups = path, rank, dict(groups)
        self.world: int | None = None
        self.device: str | None = None
        self.steps, self.notes = 0, list[str]()

    def nodes(self, data: bytes) -> Iterator[_Node]:
        types, stream, untimed = message_types(), io.BytesIO(data), 0
        try:
            metadata = parse_length_prefixed(types["Metadata"], stream)
            about = attributes(metadata) if metadata is not None else {}
            world, steps = (about.get(key) for key in ("world_size", "steps"))
            self.world = world if isinstance(world, int) else None
            self.steps, self.device = int(steps == 1), str(about.get("device", "")) or None
            while (node := parse_length_prefixed(types["Node"], stream)) is not None:
                own = attributes(node)
                untimed += (
                    bool(own.get("num_ops")) and not node.duration_micros and "tid" not in own
                )
                yield self._node(node, own)
        except (DecodeError, ValueError, OverflowError) as error:
            if isinstance(error, InputError):
                raise
            cause = "this is cut short, or is no Chakra trace"
            raise InputError(cause, "Copy or convert it again", self._path) from None
        if untimed:
            self.notes.append(
                f"{counted(untimed, 'node')} with only a count of operations take no time."
            )

    def _node(self, node: Any, own: Mapping[str, Any]) -> _Node:
        if node.type == NodeType.METADATA or "process_group" in node.name:
            self._read_groups(node.inputs.values)
        self.steps += node.name.startswith("ProfilerStep#")
        time_us, call = own.get(EXACT_TIME, node.duration_micros), None
        if not (isinstance(time_us, int | float) and 0 <= time_us < _MOST_US):
            raise InputError(f"node {node.id} has a bad duration", "Correct it", self._path)
        is_pair = node.type in (NodeType.SEND, NodeType.RECEIVE)
        is_copy = node.type in (NodeType.LOAD, NodeType.STORE) or node.name.startswith("Mem")
        kind, stream = OpKind.COPY if is_copy else OpKind.COMPUTE, own.get("stream", "compute")
        if own.get("is_cpu_op") and "comm_type" not in own and not (is_pair and "comm_size" in own):
            kind, stream = OpKind.HOST, ("thread", own.get("tid"))
        elif node.type == NodeType.RECEIVE and RING in own:  # The send stands for both.
            stream = "node", node.id
        elif is_pair or "comm_type" in own:
            kind, call = OpKind.NCCL, self._call(node, own, is_pair)
            stream = own.get("stream", ("node", node.id) if is_pair else ("group", call.group))
        return _Node(node.id, node.name, kind, time_us, node.data_deps[:], stream, call)

    def _read_groups(self, text: str) -> None:
        for name, listed, rest in _GROUP.findall(text):
            ranks = tuple(map(int, re.findall(r"\d{1,7}", listed)))
            self._groups.setdefault(name, ranks)
            if not ranks and (size := _GROUP_SIZE.search(rest)):
                self.world = int(size[1])

    def _call(self, node: Any, own: Mapping[str, Any], is_pair: bool) -> Call:
        group, size = str(own.get("pg_name", own.get("pg_id", ""))), own.get("comm_size")
        size = size if isinstance(size, int) and 0 <= size <= MAX_SIZE_BYTES else None
        if is_pair and RING in own:
            ring = str(own[RING])
            members = self._groups.get(ring)
            return Call(Collective.SENDRECV, "sendrecv", ring, size, members, is_shift=True)
        if is_pair:
            is_send = node.type == NodeType.SEND
            peer = own.get("comm_dst" if is_send else "comm_src")
            is_known = isinstance(peer, int) and self._rank is not None and peer != self._rank
            pair = (self._rank, peer)[:: 1 if is_send else -1] if is_known else None
            name, tag = "send" if is_send else "recv", f"tag {own.get('comm_tag', 0)}"
            return Call(Collective.SENDRECV, name, tag, size, pair, 2)  # type: ignore[arg-type]
        collective = COMM_TYPES.get(own["comm_type"])
        return Call(
            collective,
            collective or f"comm_type {own['comm_type']}",
            group,
            BARRIER_BYTES if own["comm_type"] == _BARRIER else size,
            self._groups.get(group, None if group else ()),
            is_shard=collective is Collective.ALLGATHER,
            description=str(own.get("pg_desc", "")),
        )


def _as_given(nodes: list[_Node], names: dict[str, int], path: str) -> tuple[Program, list[_Node]]:
    """The nodes go in an order that their dependencies allow, the lowest ids first."""
    index = {node.id: number for number, node in enumerate(nodes)}
    if len(index) < len(nodes):
        raise InputError("two nodes have the same id", "Convert it again", path)
    pairs = [(index[dep], at) for at, node in enumerate(nodes) for dep in node.deps if dep in index]
    edges, order = np.array(pairs, np.int64).reshape(-1, 2).T, list(range(len(nodes)))
    if (edges[0] >= edges[1]).any():
        order = _sorted(len(nodes), pairs, path)
        edges = np.argsort(order)[edges]
    nodes, streams = [nodes[each] for each in order], dict[object, int]()
    stream = np.array([streams.setdefault(node.stream, len(streams)) for node in nodes], np.int32)
    program = Program(
        time_us=np.array([node.time_us for node in nodes], np.float64),
        lag_us=np.zeros(len(nodes)),
        stream=stream,
        kind=np.array([node.kind for node in nodes], np.int8),
        name=np.array([names.setdefault(node.name, len(names)) for node in nodes], np.int32),
        launch_us=np.zeros(len(nodes)),
        syncs_before=np.zeros(len(nodes), np.int32),
        edges=edges[:, stream[edges[0]] != stream[edges[1]]],
        sync_us=np.empty(0),
        sync_edges=np.empty((2, 0), np.int64),
        held_until_us=np.zeros(len(streams)),
    )
    return program, nodes


def _sorted(count: int, edges: list[tuple[int, int]], path: str) -> list[int]:
    import networkx as nx

    graph: nx.DiGraph[int] = nx.DiGraph(edges)
    graph.add_nodes_from(range(count))
    try:
        return [*nx.lexicographical_topological_sort(graph)]
    except nx.NetworkXUnfeasible:
        raise InputError("its nodes depend on each other in a cycle", "Correct it", path) from None


def _reconstructed(
    nodes: list[_Node], names: dict[str, int]
) -> tuple[Launched, HostEvents, HostEvents, list[_Node]]:
    """The host runs its nodes in turn, and each GPU node starts as soon as it can. A record that
    launches nothing is a wait for the oldest open collective, and a copy to the host is a sync."""
    streams: dict[object, int] = {}
    free_us: dict[object, float] = defaultdict(float)
    now_us = began_us = held_us = computed_us = 0.0
    rows: list[tuple[Any, ...]] = []
    syncs, waits, open_ends_us = [], [], list[float]()
    for node, after in zip(nodes, [*nodes[1:], nodes[-1]], strict=True):
        if node.kind is OpKind.HOST:
            began_us, now_us = now_us, now_us + node.time_us
            is_wait = node.name.startswith("record_param_comms") and not after.name.startswith(
                "nccl"
            )
            if is_wait and open_ends_us:
                held_us = max(held_us, heapq.heappop(open_ends_us))
                waits.append((began_us, now_us, 0, 0))
            continue
        is_sync = "DtoH" in node.name or "Pageable" in node.name
        launch_us = max(began_us if is_sync else now_us, rows[-1][5] + 1e-3 if rows else 0)
        start_us = max(launch_us, free_us[node.stream], computed_us if node.call else held_us)
        free_us[node.stream] = end_us = start_us + node.time_us
        if node.call:
            heapq.heappush(open_ends_us, end_us)
        else:
            computed_us = end_us
        if is_sync:
            began_us = now_us = max(now_us, end_us)
            syncs.append((launch_us, now_us, 0, SyncKind.STREAM))
        stream, name = (
            streams.setdefault(node.stream, len(streams)),
            names.setdefault(node.name, len(names)),
        )
        rows.append((start_us, node.time_us, stream, node.kind, name, launch_us, 0, 0))
    types = ["f8", "f8", "i4", "i1", "i4", "f8", "f8", "i8"]
    ops = Launched._make(
        np.array(column, kind) for column, kind in zip(zip(*rows, strict=True), types, strict=True)
    )
    return ops, _events(syncs), _events(waits), [n for n in nodes if n.kind is not OpKind.HOST]


def _events(rows: Sequence[tuple[float, float, int, int]]) -> HostEvents:
    start_us, end_us, thread, kind = np.array(rows, np.float64).reshape(-1, 4).T
    return HostEvents(start_us, end_us, thread.astype(np.int64), kind.astype(np.int32))
