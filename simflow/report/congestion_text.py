"""What happened in the packet engine's queues, as lines of text."""

from simflow.names import CongestionControl
from simflow.report.table import table
from simflow.results.congestion import CongestedLink, CongestionReport, ResultWithPackets, Victim
from simflow.units import counted, format_size, format_time

_MOST_LINKS, _MOST_VICTIMS = 12, 5
_NOTABLE = 0.02


def congestion_text(result: ResultWithPackets) -> list[str]:
    if (report := result.congestion) is None:
        return []
    lines = ["", packets_summary(result, report)]
    if report.links:
        rows = (
            (
                format_size(each.peak_queue_bytes),
                f"{each.marks:,}",
                f"{each.pauses:,}",
                format_time(each.paused_us) if each.pauses else "-",
                f"{each.drops:,}",
                each.link,
            )
            for each in _varied(report)
        )
        lines += table((">peak queue", ">marks", ">pauses", ">paused for", ">drops", "link"), rows)
    if report.victims:
        lines.append(f"Held up by congestion that is not their own: {report.victim_count:,}.")
        lines += (f"  {victim_text(each)}" for each in report.victims[:_MOST_VICTIMS])
    return lines


def _varied(report: CongestionReport) -> list[CongestedLink]:
    """The report lists one kind of link after another, so a cut from its end would lose a kind."""
    paused = [each for each in report.links if each.pauses][: _MOST_LINKS // 3]
    return [*dict.fromkeys([*report.links[: _MOST_LINKS - len(paused)], *paused])]


def is_slowed(report: CongestionReport) -> bool:
    return report.packets_us > (1 + _NOTABLE) * report.fair_share_us


def is_faster(report: CongestionReport) -> bool:
    return report.packets_us < (1 - _NOTABLE) * report.fair_share_us


def packets_summary(result: ResultWithPackets, report: CongestionReport) -> str:
    ratio = report.packets_us / report.fair_share_us
    beside = f"{ratio:.2f} times as long as" if abs(ratio - 1) > _NOTABLE else "close to"
    control = "no rate control" if report.cc is CongestionControl.NONE else report.cc.upper()
    counts = ((result.pauses, "pause"), (result.marks, "mark"), (result.drops, "drop"))
    listed = ", ".join(counted(count or 0, noun) for count, noun in counts)
    if report.resent_bytes:
        timeouts = counted(report.timeouts, "timeout")
        listed += f" ({format_size(report.resent_bytes)} sent again, {timeouts})"
    return (
        f"Packets with {control} take {format_time(report.packets_us)}, {beside} the "
        f"{format_time(report.fair_share_us)} of fair sharing: {listed}."
    )


def victim_text(victim: Victim) -> str:
    slowed = f", and took {victim.slowdown:.1f} times as long" if victim.slowdown else ""
    return (
        f"{victim.name}: paused for {format_time(victim.held_us)} at {victim.held_at}{slowed}. "
        f"The congestion is at {victim.congestion_at}."
    )
