"""Fabrics, collectives, flows and shared links as text for people."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from simflow.hardware.accuracy import BAND_NAMES, band_of
from simflow.report.congestion_text import congestion_text
from simflow.report.table import WIDTH, printable, table, wrapped
from simflow.results.collectives import BenchRow, OpResult, RunResult
from simflow.results.measured import ComparedSize
from simflow.results.network import HotLink, Seeds, ShareResult
from simflow.units import counted, first_few, format_size, format_speed, format_time, format_usd

if TYPE_CHECKING:
    from simflow.results.flow_table import FlowTable
    from simflow.topology.bill import Bill
    from simflow.topology.summary import FabricSummary

COST_REMARK = (
    "A cost is what the repair adds, one way, while the NICs concerned all send to other leaves. "
    "At 0, what is left still carries them."
)

BILL_HEADER = ("Bill of materials", ">count", ">each", ">cost", ">kW")

_MOST_OP_ROWS = 40
_MOST_FLOW_ROWS = 50
_MOST_SPEEDS = 4
_MOST_FINDINGS = 40
_MOST_NAMED = 4


def fabric_text(summary: "FabricSummary") -> list[str]:
    rows = fabric_rows(summary).items()
    title = [printable(summary.path)] if summary.path else []
    lines = [*title, *(f"  {name:<18}{value}" for name, value in rows)]
    if (bill := summary.bill) and bill.items:
        lines += ["", *table(BILL_HEADER, bill_rows(bill)), *wrapped(" ".join(bill.notes))]
    if summary.findings:
        lines += ["", f"{findings_heading(summary)}, costliest first:"]
    elif summary.inventory:
        lines += ["", "The cabling is even: the audit found nothing."]
    for finding in summary.findings[:_MOST_FINDINGS]:
        lines += wrapped(finding.summary, f"  {cost_text(finding.cost_gbps):>9}  ")
    if rest := summary.findings[_MOST_FINDINGS:]:
        lines.append(f"  ... and {len(rest):,} more, which --json and --html list.")
    return lines + [COST_REMARK] * bool(summary.findings)


def bill_rows(bill: "Bill") -> list[tuple[str, ...]]:
    rows = [
        (
            item.description,
            f"{item.count:,}",
            *(
                format_usd(usd) if usd or item.is_quoted else "-"
                for usd in (item.unit_usd, item.cost_usd)
            ),
            f"{item.power_kw:,.1f}" if item.power_kw else "",
        )
        for item in bill.items
    ]
    return [*rows, ("total", "", "", format_usd(bill.cost_usd), f"{bill.power_kw:,.1f}")]


def findings_heading(summary: "FabricSummary") -> str:
    kinds = Counter(finding.kind for finding in summary.findings).most_common()
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds)
    return f"{counted(len(summary.findings), 'finding')} on the cabling ({counts})"


def cost_text(gbps: float | None) -> str:
    return "not known" if gbps is None else total_speed(gbps)


def fabric_rows(summary: "FabricSummary") -> dict[str, str]:
    speeds = [format_speed(gbps) for gbps in summary.nic_gbps]
    shown = " or ".join(speeds) if len(speeds) <= _MOST_SPEEDS else f"{speeds[0]} to {speeds[-1]}"
    inside = {"switch": "NVSwitch", "mesh": "direct links", "pcie": "PCIe"}.get(
        summary.intra, "no links"
    )
    if summary.nvlink_domain > summary.gpus_per_server:
        inside += f", in domains of {summary.nvlink_domain} GPUs"
    per_tier = " + ".join(f"{count:,}" for count in summary.switches_per_tier)
    servers = f"{counted(summary.servers, 'server')} of {summary.gpus_per_server}"
    switches = f"{summary.switches:,} in {counted(summary.tiers, 'tier')}"
    switches += f" ({per_tier})" if summary.tiers > 1 else ""
    switches += f", as {summary.networks} separate networks" if summary.networks > 1 else ""
    switches += f", in {counted(summary.pods, 'pod')}" if summary.pods else ""
    if summary.groups:
        switches = f"{summary.switches:,}, as a dragonfly of {counted(summary.groups, 'group')}"
    rows = {
        "GPUs": f"{summary.gpus:,} x {summary.gpu_type}, in {servers}",
        "In a server": inside,
        "NICs": f"{summary.nics:,} x {shown} {summary.nic_kind}" if summary.nics else "none",
        "Switches": switches if summary.switches else "none",
        "Links": f"{summary.links:,}",
        "Cables": f"{summary.cables:,} outside servers: {summary.copper_cables:,} copper and "
        f"{summary.optical_cables:,} optical",
        "Oversubscription": f"{summary.oversubscription:.3g}:1",
    }
    if summary.tiers == 1 and summary.oversubscription_per_tier:
        one, others = ("group", "groups") if summary.groups else ("leaf", "leaves")
        rows["Oversubscription"] += f" (a {one}'s NICs over its links to other {others})"
    if summary.tiers == 3:
        rows["Oversubscription"] += " (leaves {:.3g}:1, spines {:.3g}:1)".format(
            *summary.oversubscription_per_tier
        )
    if dump := summary.inventory:
        rows["In the dump"] = (
            f"{counted(dump.hosts, 'named host')}, {counted(dump.adapters, 'adapter')}, "
            f"{dump.switch_chassis:,} chassis, {counted(dump.switch_to_switch_cables, 'cable')} "
            "between switches"
        )
    if summary.site_latency_us is not None:
        rows["Sites"] = (
            f"{summary.sites:,}, joined by {counted(summary.site_links, 'link')} with a latency "
            f"of {format_time(summary.site_latency_us)}"
        )
    if summary.bisection_gbps is not None:
        rows["Bisection"] = (
            f"{total_speed(summary.bisection_gbps)} each way, "
            f"{100 * (summary.bisection_fraction or 0):.3g}% of half the NICs' bandwidth"
        )
    return rows


def total_speed(gbps: float) -> str:
    """`409.6Tbps`."""
    value, unit = (gbps / 1000, "Tbps") if gbps >= 1000 else (gbps, "Gbps")
    return f"{value:,.0f}{unit}" if value >= 1e4 else f"{value:,.5g}{unit}"


def run_text(result: RunResult) -> list[str]:
    """One line a collective; in a long workload, one line for those that are alike."""
    alike: dict[object, list[OpResult]] = {}
    for index, op in enumerate(result.ops):
        key = (op.phase, op.collective, op.group, op.bytes)
        alike.setdefault(key if len(result.ops) > _MOST_OP_ROWS else index, []).append(op)
    header = ["name", "phase", "collective", "groups x ranks", ">size", ">time (us)", ">wait (us)"]
    header += [">busbw", "why"]
    lines = table(header, (_op_row(ops) for ops in alike.values())) if alike else []
    if len(alike) < len(result.ops):
        lines.append("Alike collectives (x N) show their slowest; -o and --json list each.")
    if any(op.wait_us for op in result.ops):
        lines.append("Weight-gradient (wg) collectives run one at a time, and so do sends.")
    network_bytes = sum(op.network_bytes for op in result.ops)
    return [
        *lines,
        f"Total {format_time(result.total_us)} on {counted(result.gpus, 'GPU')}, of which compute "
        f"{format_time(result.compute_us)}. NICs sent {format_size(network_bytes)}. "
        "Bandwidths are GB/s.",
        *_where_time_went(result),
        *validated_errors(result.ops),
    ]


def _where_time_went(result: RunResult) -> list[str]:
    parts = {f"exposed {group.upper()}": us for group, us in result.exposed_us.items()}
    if result.bubble_us:
        parts[f"bubble of {result.stages} stages"] = result.bubble_us
    listed = ", ".join(
        f"{name} {format_time(us)} ({us / result.total_us:.0%})" for name, us in parts.items() if us
    )
    return [f"Beside compute: {listed}."] if len(parts) > 1 and listed else []


def _op_row(ops: Sequence[OpResult]) -> tuple[str, ...]:
    op = max(ops, key=lambda each: each.time_us)
    return (
        printable(op.name) + (f" (x {len(ops)})" if ops[1:] else ""),
        op.phase,
        op.collective,
        f"{op.groups} x {op.group} {op.group_size}",
        format_size(op.bytes),
        f"{op.time_us:.2f}",
        f"{op.wait_us:.2f}",
        f"{op.busbw_gbs:.2f}",
        f"{op.algorithm}{f' x {op.channels}' * (op.channels > 1)} on "
        f"{counted(op.servers_spanned, 'server')}, limited by {op.bottleneck}",
    )


def limits_by_size(rows: Sequence[BenchRow] | Sequence[ComparedSize]) -> list[str]:
    """The algorithm and what limits it, for each run of sizes that share them."""
    ranges = []
    sending = (row for row in rows if row.bytes)
    for (algorithm, protocol, limit), same in groupby(
        sending, lambda row: (row.algorithm, row.protocol, row.bottleneck.partition(";")[0])
    ):
        sizes = [format_size(row.bytes) for row in same]
        span = sizes[0] if len(sizes) == 1 else f"{sizes[0]} to {sizes[-1]}"
        ranges.append((span, algorithm, protocol, limit))
    return table(("sizes", "algorithm", "protocol", "limited by"), ranges, WIDTH - len("# "))


def validated_errors(rows: Sequence[BenchRow] | Sequence[ComparedSize]) -> list[str]:
    """For each band of sizes, the worst among these rows."""
    errors: dict[int, tuple[float, float]] = {}
    for row in rows:
        if row.expected_error is not None and row.expected_error_p90 is not None:
            band = band_of(row.bytes)
            errors[band] = max(
                errors.get(band, (0, 0)), (row.expected_error_p90, row.expected_error)
            )
    if not errors:
        return []
    p90, median = (
        ", ".join(f"{errors[band][which]:.0%} ({BAND_NAMES[band]})" for band in sorted(errors))
        for which in (0, 1)
    )
    return [
        f"On healthy clusters, such predictions were off by {median}.",
        f"Nine in ten were within {p90}.",
    ]


def flows_text(result: "FlowTable") -> list[str]:
    count = len(result.flows["src"])
    shown = zip(*(column[:_MOST_FLOW_ROWS] for column in result.flows.values()), strict=True)
    rows = (
        (str(src), str(dst), f"{size:.0f}", f"{start_us:.3f}", f"{finish_us:.3f}", link)
        for src, dst, size, start_us, finish_us, link, *_ in shown
    )
    lines = table((">src", ">dst", ">bytes", ">start_us", ">finish_us", "limited by"), rows)
    if count > _MOST_FLOW_ROWS:
        lines.append(f"... and {count - _MOST_FLOW_ROWS:,} more; -o and --json list them all.")
    return [
        *lines,
        f"{counted(count, 'flow')}; the last ends at {format_time(result.total_us)}.",
        *congestion_text(result),
    ]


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
        *congestion_text(result),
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
