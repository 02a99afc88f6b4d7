"""Hot links, seeds and shared fabrics as text for people."""

from collections.abc import Sequence

from simflow.report.table import WIDTH, printable, table
from simflow.results.network import HotLink, Seeds, ShareResult
from simflow.units import counted, first_few, format_time

_MOST_NAMED = 4


def share_text(result: ShareResult) -> list[str]:
    rows = (
        (
            printable(job.name),
            job.command,
            f"{job.gpus:,}",
            format_time(job.alone_us),
            format_time(job.shared_us),
            f"{job.slowdown:.3f}",
            f"{job.rounds:,}",
            _few([*map(printable, job.shares_links_with)]) or "none",
            job.servers,
        )
        for job in result.jobs
    )
    header = ["job", "command", ">GPUs", ">alone", ">shared", ">slowdown", ">rounds"]
    return [
        *table([*header, "shares links with", "placed on"], rows),
        f"Times are of one step or collective. All jobs started together and repeated for "
        f"{format_time(result.window_us)}.",
        *hot_links_text(result.hot_links),
    ]


def hot_links_text(links: Sequence[HotLink]) -> list[str]:
    rows = [(f"{each.utilization:.1%}", _loaded_by(each), each.link) for each in links]
    header = (">busy", "loaded by", "hottest network links")
    return ["", *table(header, rows, WIDTH - len("# "))] if rows else []


def _loaded_by(link: HotLink) -> str:
    return _few([f"{printable(who)} {part:.1%}" for who, part in link.loaded_by.items()])


def _few(named: list[str]) -> str:
    return first_few(named, _MOST_NAMED)


def seeds_text(seeds: Seeds | None) -> list[str]:
    if seeds is None:
        return []
    rows = (
        (
            row.name,
            *map(format_time, (row.best_us, row.median_us, row.p95_us, row.p99_us, row.worst_us)),
            str(row.worst_seed),
        )
        for row in seeds.rows
    )
    header = ("time of", ">best", ">median", ">p95", ">p99", ">worst", ">its seed")
    return ["", seeds_heading(seeds), *table(header, rows)]


def seeds_heading(seeds: Seeds) -> str:
    text = f"Over {counted(seeds.count, 'seed')} from {seeds.first_seed}"
    if seeds.cut:
        return f"{text}, {seeds.cut:,} cut the fabric. Of the other {seeds.count - seeds.cut:,}:"
    return f"{text}, none of which cut the fabric:"
