"""Schedules of the algorithms that pipeline chunks along rings, chains and trees."""

import math
from functools import partial

from simflow.collectives.context import Context
from simflow.collectives.pat import lay_out_pat
from simflow.collectives.pattern import CollectiveSchedule, Pattern
from simflow.collectives.ring import lay_out_chains, lay_out_rings
from simflow.collectives.tree import Inner, Outer, lay_out_hierarchy
from simflow.hardware.gpus import Architecture
from simflow.hardware.profiles import KernelKind
from simflow.names import Algorithm, Collective, Protocol

_LEAST_SLICE_BYTES = 32 << 10
_SLOTS_PER_RING_CHUNK = 4
# LL and LL128 flag every line, so along a chain of NVLinks a receiver need not wait for the whole
# chunk. Cutting it into this many messages comes close to that.
_FLAGGED_PASSES = 8


def ring_schedule(context: Context, protocol: Protocol) -> CollectiveSchedule:
    """A channel works through its share in rounds of one chunk for each rank."""
    communicator, ranks = context.communicator, context.paths.ranks
    channels, is_simple = context.channels_used(protocol, True), protocol is Protocol.SIMPLE
    most_bytes = context.slot_bytes(protocol) * (_SLOTS_PER_RING_CHUNK if is_simple else 1)
    rounds = math.ceil(context.size_bytes / (channels * ranks * most_bytes))
    chunk_bytes = context.size_bytes / (channels * ranks * rounds)
    # Simple sends a chunk as two slices, so that one is in flight while the other is copied.
    # Measurements show no such gain inside one server, where all channels wait at the same time.
    slices = (
        2 if is_simple and chunk_bytes > _LEAST_SLICE_BYTES and communicator.spans_domains else 1
    )
    payload_bytes = chunk_bytes / slices
    steps = rounds * (ranks - 1) * (2 if context.collective is Collective.ALLREDUCE else 1)
    # A round ends with a step that only receives. The last round's follows the last message.
    channel_bytes = payload_bytes * (1 + (rounds - 1) / steps)
    return CollectiveSchedule(
        Algorithm.RING,
        protocol,
        channels,
        (Algorithm.RING, channels),
        partial(lay_out_rings, communicator, channels, context.tuning.cross_nic),
        communicator.members.size * channels,
        steps,
        slices,
        payload_bytes,
        context.costs(KernelKind(protocol), channel_bytes, chunk_bytes),
    )


def chain_schedule(context: Context, protocol: Protocol) -> CollectiveSchedule:
    """Broadcast and reduce pass one slot after another along the ring."""
    channels, to_root = (
        context.channels_used(protocol, True),
        context.collective is Collective.REDUCE,
    )
    lay_out = partial(
        lay_out_chains, context.communicator, channels, context.tuning.cross_nic, to_root
    )
    # Measured chains fill far sooner than whole slots would allow, as if a channel had at least
    # eight chunks for each rank.
    chunk_bytes = _halved(
        context.slot_bytes(protocol),
        context.size_bytes / channels,
        8 * context.paths.ranks,
        32 << 10,
    )
    return _slot_by_slot(context, Algorithm.RING, protocol, channels, chunk_bytes, lay_out)


def tree_schedule(context: Context, algorithm: Algorithm, protocol: Protocol) -> CollectiveSchedule:
    """Tree, and the two algorithms that reduce in the network's switches without NVLS."""
    paths, channels = context.paths, context.channels_used(protocol, False)
    chunk_bytes = context.slot_bytes(protocol)
    share_bytes = context.size_bytes / channels
    if protocol is Protocol.LL128:
        local = paths.ranks_per_server
        depth = (1 + paths.tree_depth + 0.1 * local) / local
        chunk_bytes = _halved(chunk_bytes, share_bytes, 64 * depth, 128 << 10)
        chunk_bytes = _halved(chunk_bytes, share_bytes, 16 * depth, 32 << 10) // 1920 * 1920
    elif algorithm is not Algorithm.TREE:
        chunk_bytes = _halved(chunk_bytes, share_bytes, 8 * paths.ranks_per_server, 32 << 10)
    lay_out = partial(
        lay_out_hierarchy,
        context.communicator,
        context.collective,
        Inner.DIRECT if algorithm is Algorithm.COLLNET_DIRECT else Inner.CHAIN,
        Outer.TREE if algorithm is Algorithm.TREE else Outer.SHARP,
        channels,
        first_mirrored=(paths.channels + 1) // 2,
        balanced=not paths.since_hopper and paths.ranks_per_server > 1,
    )
    return _slot_by_slot(context, algorithm, protocol, channels, chunk_bytes, lay_out)


def nvls_schedule(context: Context, algorithm: Algorithm) -> CollectiveSchedule:
    """Each head takes an equal share, and all channels work on every head's share in step."""
    paths, size_bytes, heads = context.paths, context.size_bytes, context.paths.heads
    channels = 16 if paths.architecture is Architecture.HOPPER else 32 if paths.servers == 2 else 24
    channels = min(channels, context.tuning.max_channels)
    in_tree = algorithm is Algorithm.NVLS_TREE
    chunk_bytes = 64 << 10 if in_tree and paths.servers >= 4 else 128 << 10
    for turns, smaller in ((4, 64), (1, 32)) if in_tree else ((64, 64), (8, 32), (2, 16)):
        if size_bytes < turns * channels * heads * chunk_bytes:
            chunk_bytes = min(chunk_bytes, smaller << 10)
    steps = math.ceil(size_bytes / (channels * heads * chunk_bytes))
    lanes = max(heads, paths.nics)
    streams = lanes * (2 if in_tree else 1)
    turn_bytes = size_bytes / (steps * channels)
    outer = Outer.TREE if in_tree else Outer.SHARP
    return CollectiveSchedule(
        algorithm,
        Protocol.SIMPLE,
        channels,
        (algorithm, context.collective),
        partial(
            lay_out_hierarchy,
            context.communicator,
            context.collective,
            Inner.SWITCH,
            outer,
            streams,
            first_mirrored=lanes,
        ),
        4 * streams * len(context.communicator.segment_size),
        steps,
        1,
        size_bytes / (steps * streams),
        context.costs(KernelKind.NVLS, turn_bytes),
    )


def pat_schedule(context: Context) -> CollectiveSchedule:
    """Every shard takes a logarithmic number of hops, but a channel handles them one by one."""
    paths, communicator = context.paths, context.communicator
    channels = min(paths.channels, math.ceil(context.size_bytes / (32 << 10)))
    turns = 32 if context.collective is Collective.ALLGATHER else 16
    chunk_bytes = _halved(512 << 10, context.size_bytes / channels, turns, 64 << 10)
    shard_bytes = context.size_bytes / (channels * paths.ranks)
    steps = math.ceil(shard_bytes * paths.ranks / 2 / chunk_bytes)
    return CollectiveSchedule(
        Algorithm.PAT,
        Protocol.SIMPLE,
        channels,
        (Algorithm.PAT, context.collective, channels),
        partial(lay_out_pat, communicator, channels, context.collective is Collective.ALLGATHER),
        communicator.members.size * channels * (paths.ranks - 1).bit_length(),
        steps,
        1,
        shard_bytes / steps,
        context.costs(KernelKind.SIMPLE, shard_bytes / steps, shard_bytes / steps),
    )


def _slot_by_slot(
    context: Context,
    algorithm: Algorithm,
    protocol: Protocol,
    channels: int,
    most_chunk_bytes: int,
    lay_out: "partial[Pattern]",
) -> CollectiveSchedule:
    chunks = math.ceil(context.size_bytes / (channels * most_chunk_bytes))
    chunk_bytes = context.size_bytes / (channels * chunks)
    passes = 1 if protocol is Protocol.SIMPLE else _FLAGGED_PASSES
    payload_bytes = chunk_bytes / passes
    return CollectiveSchedule(
        algorithm,
        protocol,
        channels,
        (algorithm, context.collective, channels),
        lay_out,
        context.communicator.members.size * channels * (1 if algorithm is Algorithm.RING else 2),
        chunks,
        passes,
        payload_bytes,
        context.costs(KernelKind(protocol), payload_bytes, payload_bytes, passes),
    )


def _halved(chunk_bytes: int, share_bytes: float, least_chunks: float, floor_bytes: int) -> int:
    """NCCL halves the chunk until a channel has enough of them to fill its pipeline."""
    while share_bytes // chunk_bytes < least_chunks and chunk_bytes > floor_bytes:
        chunk_bytes //= 2
    return chunk_bytes
