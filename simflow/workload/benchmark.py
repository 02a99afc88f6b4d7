"""The task graph of nccl-tests: one collective at each of some sizes, in groups of its ranks."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from simflow.engine.cluster import Cluster
from simflow.engine.transfer import Transfer
from simflow.errors import InputError, quoted
from simflow.graph.tasks import Communication, Members, TaskGraph, task_table
from simflow.names import Average, Collective, Group
from simflow.units import parse_size
from simflow.workload.placement import Placed, place
from simflow_native.jit import Floats

_SHARE_ALIGNMENT_BYTES = 16
_RULE = re.compile(r"(and|or|mod|div|[&|%/])\s*(0x[0-9a-f]{1,8}|0b[01]{1,32}|\d{1,9})", re.ASCII)
_OPERATIONS = {"and": operator.and_, "or": operator.or_, "mod": operator.mod}
_OPERATIONS |= {"&": operator.and_, "|": operator.or_, "%": operator.mod}
_OVER_GROUPS: Mapping[Average, Callable[[Floats], float]] = {
    Average.RANK0: operator.itemgetter(0),
    Average.AVG: np.mean,
    Average.MIN: np.min,
    Average.MAX: np.max,
}


class CompiledBenchmark(NamedTuple):
    graph: TaskGraph
    placed: Placed
    ranks: NDArray[np.int32]
    """Of each group, in a row."""
    sizes: list[int]
    unit_bytes: int
    """Sizes were rounded down to a multiple of this."""


def compile_benchmark(
    collective: Collective,
    sizes: Sequence[int | str],
    cluster: Cluster,
    placed: Placed | None = None,
) -> CompiledBenchmark:
    placed = placed or place(cluster)
    if cluster.settings.across:
        unused = "A benchmark has no parallel dimensions, so --across has no effect."
        placed = placed._replace(notes=[*placed.notes, unused])
    per_server, per_thread = cluster.fabric.gpus_per_server, cluster.tuning.gpus_per_thread
    if per_server % per_thread:
        raise InputError(
            f"a thread cannot drive {per_thread} GPUs in servers of {per_server}",
            f"Make --gpus-per-thread a divisor of {per_server}",
        )
    ranks = split_ranks(len(placed.gpus), cluster.settings.nccl, per_thread)
    members = benchmark_members(placed.gpus[ranks])
    shared_bytes = _SHARE_ALIGNMENT_BYTES * ranks.shape[1]
    unit = shared_bytes if collective.splits_buffer else cluster.tuning.data_type.element_bytes
    rounded = [parse_size(size) // unit * unit for size in sizes]
    if reason := cluster.library(members).cannot_run(collective):
        raise InputError(f"the forced algorithm or protocol cannot run {collective}: {reason}")
    # An empty all-to-all still greets every peer. NCCL skips any other empty collective.
    least = ranks.shape[1] if collective is Collective.ALLTOALL else 0
    graph = sizes_in_turn(collective, members, [max(size, least) for size in rounded])
    return CompiledBenchmark(graph, placed, ranks, rounded, unit)


def printed_time_us(call_us: float, communication: Communication, cluster: Cluster) -> float:
    """What nccl-tests prints, where a backend gives `call_us` for one call's slowest rank."""
    differs = len(communication.members.gpus) > 1 or communication.collective.is_rooted
    if not differs or (transfer := cluster.transfer(communication)) is None:
        return call_us
    over_streams = call_us / float(transfer.lead_us[0] + transfer.alone_us[0])
    return printed_alone_us(transfer, communication, cluster) * over_streams


def printed_alone_us(transfer: Transfer, communication: Communication, cluster: Cluster) -> float:
    """nccl-tests times some calls in a row on each rank, and by default prints the mean over ranks.

    Along a chain those calls follow each other, so that only the first waits for it to fill.
    """
    tuning, groups = cluster.tuning, len(communication.members.gpus)
    timing, costs = transfer.timing, transfer.schedule.costs
    stream_us = timing.stream_us
    if communication.collective.is_rooted and cluster.profile.version > 1 and not cluster.simai:
        first = 0.0 if communication.collective is Collective.BROADCAST else 1.0
        along = {Average.RANK0: first, Average.AVG: 0.5, Average.MIN: 0.0, Average.MAX: 1.0}
        filling_us = stream_us - timing.steady_us
        stream_us = timing.steady_us + filling_us * along[tuning.average] / tuning.iterations
    group_us = np.maximum(costs.fixed_us + stream_us.reshape(groups, -1).max(1), costs.least_us)
    return float(_OVER_GROUPS[tuning.average](group_us) if groups > 1 else group_us[0])


def benchmark_members(gpus: NDArray[np.int32]) -> Members:
    """Results name a benchmark's groups as DP's, which also hold all the ranks."""
    return Members(gpus, Group.DP)


def sizes_in_turn(collective: Collective, members: Members, sizes: Sequence[int]) -> TaskGraph:
    tasks = task_table(len(sizes), communication=np.arange(len(sizes)))
    return TaskGraph(tasks, [Communication(collective, members, size) for size in sizes])


def split_ranks(
    ranks: int, variables: Mapping[str, str], gpus_per_thread: int
) -> NDArray[np.int32]:
    """The ranks of each group in a row, under `NCCL_TESTS_SPLIT_MASK` or `NCCL_TESTS_SPLIT`.

    Processes of one colour form a group, and a process has `gpus_per_thread` ranks.
    """
    given = {name.upper().removeprefix("NCCL_"): text.strip() for name, text in variables.items()}
    name = "TESTS_SPLIT_MASK" if "TESTS_SPLIT_MASK" in given else "TESTS_SPLIT"
    text = given.get(name, "and 0").lower()
    rule = _RULE.fullmatch(f"and 0x{text.removeprefix('0x')}" if name.endswith("MASK") else text)
    value = int(rule[2], 10 if rule[2].isdigit() else 0) if rule else 0
    if rule is None or (value == 0 and rule[1] in ("mod", "%", "div", "/")):
        raise InputError(
            f"NCCL_{name} is {quoted(given[name])}",
            "Write it like NCCL_TESTS_SPLIT_MASK=0x7, or NCCL_TESTS_SPLIT='MOD 8'",
        )
    colour = _OPERATIONS.get(rule[1], operator.floordiv)(np.arange(ranks) // gpus_per_thread, value)
    sizes = np.unique(colour, return_counts=True)[1]
    if sizes.min() != sizes.max():
        raise InputError(
            f"NCCL_{name} makes groups of {sizes.min()} and {sizes.max()} ranks",
            "Split them evenly",
        )
    return np.argsort(colour, kind="stable").astype(np.int32).reshape(len(sizes), -1)
