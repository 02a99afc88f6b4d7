"""Hot links, seeds and shared fabrics as text for people."""

from collections.abc import Sequence

from simflow.report.table import printable, table
from simflow.results.network import HotLink, Seeds
from simflow.units import counted, format_time

_MOST_NAMED = 4


def hot_links_text(links: Sequence[HotLink]) -> list[str]:
    rows = [(f"{each.utilization:.1%}", loaded_by_text(each), each.link) for each in links]
    return ["", *table((">busy", "loaded by", "hottest network links"), rows)] if rows else []


def loaded_by_text(link: HotLink) -> str:
    named = [f"{printable(who)} {part:.1%}" for who, part in link.loaded_by.items()]
    more = f" and {len(named) - _MOST_NAMED} more" if named[_MOST_NAMED:] else ""
    return ", ".join(named[:_MOST_NAMED]) + more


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
