"""A benchmark in the layout of nccl-tests, so that its parsers read ours."""

from collections.abc import Iterator
from statistics import fmean

from simflow.names import Average, Collective
from simflow.report.table import printable
from simflow.report.text import limits_by_size, validated_errors
from simflow.results.collectives import BenchResult, BenchRow
from simflow.units import counted

# Each collective's reduction and root.
_COLUMNS = {
    Collective.ALLREDUCE: ("sum", -1),
    Collective.ALLGATHER: ("none", -1),
    Collective.REDUCESCATTER: ("sum", -1),
    Collective.ALLTOALL: ("none", -1),
    Collective.BROADCAST: ("none", 0),
    Collective.REDUCE: ("sum", 0),
    Collective.SENDRECV: ("sum", -1),
}
_NAMES = ("size", "count", "type", "redop", "root", *("time", "algbw", "busbw", "#wrong") * 2)
_UNITS = ("(B)", "(elements)", "", "", "", *("(us)", "(GB/s)", "(GB/s)", "") * 2)
_MOST_RANKS_LISTED = 128


def nccl_table(result: BenchResult, factor: float, list_ranks: bool | None) -> Iterator[str]:
    """`factor` is shown in the header as the ratio between sizes. With `list_ranks` None, a large
    run's ranks are listed only if one line cannot say where they are."""
    program = result.collective.program
    sizes = [row.bytes for row in result.rows]
    yield (
        f"# Simulated by simflow: {counted(result.gpus // result.group_size, 'group')} of "
        f"{result.group_size} x {result.gpu_type}, on {counted(result.servers, 'server')}"
    )
    for name, value in result.nccl.items():
        yield printable(f"# NCCL INFO {name} set by environment to {value}")
    if result.nccl_version:
        yield f"# NCCL version {result.nccl_version}"
    if result.average is not Average.AVG:
        yield f"# {program} -a {list(Average).index(result.average)}"
    yield f"# Collective test starting: {program}"
    yield (
        f"# nThread 1 nGpus {result.gpus_per_thread} minBytes {min(sizes)} maxBytes {max(sizes)} "
        f"step: {factor:g}(factor) warmup iters: 1 iters: {result.iterations}"
    )
    yield "#"
    if list_ranks or (list_ranks is None and _needs_list(result)):
        yield from _rank_lines(result)
    elif list_ranks is None:
        yield (
            f"# Devices in rank order: {result.gpus_per_server} x {result.gpu_type} on each of "
            f"server0 to server{result.servers - 1}"
        )
    rows = [_NAMES, _UNITS, *(_cells(result, row) for row in result.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [" ".join(["", *map(str.rjust, row, widths)]).rstrip() for row in rows]
    place = sum(widths[5:9]) + 4
    yield f"#{'out-of-place':>{sum(widths[:5]) + 4 + place}}{'in-place':>{place}}"
    yield from (f"#{line[1:]}" for line in lines[:2])
    yield from lines[2:]
    yield "# Out of bounds values : 0 OK"
    yield f"# Avg bus bandwidth    : {fmean(row.busbw_gbs for row in result.rows):g}"
    yield "#"
    yield f"# Collective test concluded: {program}"
    yield "#"
    yield from (f"# {line}" for line in limits_by_size(result.rows) + validated_errors(result.rows))


def _needs_list(result: BenchResult) -> bool:
    in_order = result.gpu_of_rank == [*range(result.servers * result.gpus_per_server)]
    in_order = in_order and not result.hosts
    return result.gpus <= _MOST_RANKS_LISTED or result.group_size < result.gpus or not in_order


def _rank_lines(result: BenchResult) -> Iterator[str]:
    gpus = result.gpu_of_rank or range(result.gpus)
    yield "# Using devices"
    for rank, group in enumerate(result.group_of_rank):
        server, device = divmod(gpus[rank], result.gpus_per_server)
        host = printable(result.hosts[server]) if result.hosts else f"server{server}"
        process = rank // result.gpus_per_thread + 1
        yield (
            f"#  Rank {rank:2} Group {group:2} Pid {process:6} on {host:>10} "
            f"device {device:2} [0000:{device:02x}:00] {result.gpu_type}"
        )
    yield "#"


def _cells(result: BenchResult, row: BenchRow) -> tuple[str, ...]:
    collective = result.collective
    reduction, root = _COLUMNS[collective]
    count = (
        row.bytes
        // result.datatype.element_bytes
        // (result.group_size if collective.splits_buffer else 1)
    )
    decimals = 2 if row.time_us < 1e4 else 1 if row.time_us < 1e5 else 0
    figures = [f"{row.time_us:.{decimals}f}"]
    figures += [f"{gbs:.{2 if gbs < 999.99 else 1}f}" for gbs in (row.algbw_gbs, row.busbw_gbs)]
    # nccl-tests cannot check these two in place, and parsers tell them from the others by that.
    in_place = "N/A" if collective in (Collective.ALLTOALL, Collective.SENDRECV) else 0
    return tuple(
        map(
            str,
            (
                row.bytes,
                count,
                result.datatype,
                result.op if collective.reduces else reduction,
                root,
                *figures,
                0,
                *figures,
                in_place,
            ),
        )
    )
