"""Schedules of the algorithms that pipeline chunks along rings, chains and trees."""

import math
from functools import partial

from simflow.collectives import pat
from simflow.collectives.context import Context
from simflow.collectives.pattern import CollectiveSchedule, Pattern
from simflow.collectives.ring import lay_out_chains, lay_out_rings
from simflow.collectives.tree import Inner, Outer, lay_out_hierarchy
from simflow.hardware.gpus import Architecture
from simflow.hardware.profiles import KernelKind
from simflow.names import Algorithm, Collective, Protocol

_LEAST_SLICE_BYTES = 32 << 10
_SLOTS_PER_RING_CHUNK = 4
_HEADS_AT_ONCE = 8  # That an NVLS channel serves for one overhead. A rack has more.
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
    # Inside a server the channels take that step together, so the links stand idle, until the
    # channels drift apart as in a random walk.
    in_step = context.profile.version > 1 and not communicator.spans_domains
    end_bytes = chunk_bytes * (math.sqrt(rounds) if in_step else 1)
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
        context.costs(KernelKind(protocol), channels, channel_bytes, end_bytes, in_ring=True),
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
    chunk_bytes = context.slot_bytes(protocol)
    if context.profile.version == 1:  # Small chunks stood in for calls that overlap.
        share_bytes = context.size_bytes / channels
        chunk_bytes = _halved(chunk_bytes, share_bytes, 8 * context.paths.ranks, 32 << 10)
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
    in_tree = algorithm is Algorithm.NVLS_TREE
    channels, chunk_bytes = _nvls_channels_and_chunk(context, in_tree)
    limits = ((16, 128), (4, 64), (1, 32)) if in_tree else ((64, 64), (8, 32), (2, 16))
    for least_steps, smaller in limits:
        if size_bytes < least_steps * channels * heads * chunk_bytes:
            chunk_bytes = min(chunk_bytes, smaller << 10)
    steps = math.ceil(size_bytes / (channels * heads * chunk_bytes))
    lanes = max(heads, paths.nics)
    streams = lanes * (2 if in_tree else 1)
    turn_bytes = size_bytes / (steps * channels)
    turns = max(1, heads / _HEADS_AT_ONCE) if context.profile.version > 1 else 1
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
        context.costs(KernelKind.NVLS, channels, turn_bytes, turns=turns),
    )


def _nvls_channels_and_chunk(context: Context, in_tree: bool) -> tuple[int, int]:
    """The chunk is the largest, in bytes. The rules are those of NCCL's transport/nvls.cc."""
    paths, tuning, local = context.paths, context.tuning, context.paths.ranks_per_server
    channels, tree_kib = 16, 64 if paths.servers >= 4 else 128
    if paths.architecture is Architecture.BLACKWELL:
        channels = 32 if paths.servers == 2 else 24
        nic_gbs, behind_switch = paths.head_outer_gbs, not paths.arm_host
        if context.profile.version == 1 or nic_gbs < 48 or paths.servers == 1:
            pass
        elif paths.servers == 2:
            is_small = local >= 16 or (local <= 8 and behind_switch and nic_gbs < 96)
            tree_kib = 256 if local <= 4 else 64 if is_small else 128
        elif nic_gbs >= 96:
            channels, tree_kib = (24, 256) if local <= 8 else (32, 64 if local >= 32 else 128)
        else:
            tree_kib = 64 if behind_switch else 128
    plugin_bytes = paths.plugin.nvls_chunk_bytes
    chunk_bytes = tuning.nvls_chunk_bytes or plugin_bytes or max(128, tree_kib) << 10
    if in_tree:
        chunk_bytes = min(
            chunk_bytes, tuning.nvls_tree_chunk_bytes or plugin_bytes or tree_kib << 10
        )
    return max(min(channels, tuning.max_ctas), tuning.min_ctas), chunk_bytes


def pat_schedule(context: Context) -> CollectiveSchedule:
    """Every shard takes a logarithmic number of hops, but a channel handles them one by one."""
    paths, communicator = context.paths, context.communicator
    channels = min(paths.channels, math.ceil(context.size_bytes / (32 << 10)))
    least_chunks = 32 if context.collective is Collective.ALLGATHER else 16
    chunk_bytes = _halved(512 << 10, context.size_bytes / channels, least_chunks, 64 << 10)
    shard_bytes = context.size_bytes / (channels * paths.ranks)
    steps = math.ceil(shard_bytes * paths.ranks / 2 / chunk_bytes)
    # A step here takes a piece of every shard, but a channel's overhead is for a chunk of one.
    payload_bytes, turns = shard_bytes / steps, math.ceil(shard_bytes / chunk_bytes) / steps
    listed = CollectiveSchedule(
        Algorithm.PAT,
        Protocol.SIMPLE,
        channels,
        (Algorithm.PAT, context.collective, channels),
        partial(
            pat.lay_out_pat, communicator, channels, context.collective is Collective.ALLGATHER
        ),
        communicator.members.size * channels * (paths.ranks - 1).bit_length(),
        steps,
        1,
        payload_bytes,
        context.costs(KernelKind.SIMPLE, channels, payload_bytes, payload_bytes, turns=turns),
    )
    if listed.hops <= pat.MOST_LISTED_HOPS:
        return listed
    return listed._replace(
        pattern_key=(Algorithm.PAT, "summed", channels),
        lay_out=partial(pat.lay_out_summed_pat, communicator, channels),
        hops=listed.hops // (paths.ranks * channels),
        connections_per_hop=channels,
        listed=listed,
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
        context.costs(KernelKind(protocol), channels, payload_bytes, payload_bytes, passes),
    )


def _halved(chunk_bytes: int, share_bytes: float, least_chunks: float, floor_bytes: int) -> int:
    """NCCL halves the chunk until a channel has enough of them to fill its pipeline."""
    while share_bytes // chunk_bytes < least_chunks and chunk_bytes > floor_bytes:
        chunk_bytes //= 2
    return chunk_bytes
