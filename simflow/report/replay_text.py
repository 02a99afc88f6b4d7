"""A replayed trace in words, for the terminal and for its page."""

from collections import defaultdict
from collections.abc import Iterator

from simflow.report.table import printable, table, wrapped
from simflow.results.replay import AlikeCalls, CriticalStep, ReplayResult, Straggler
from simflow.units import counted, format_size, format_time

SPAN_HEADER = ("The span of its GPU work", ">time", ">a step", ">change")
LATE_HEADER = (">late rank", ">kept all waiting", ">its fix gains", "because")
CALL_HEADER = (
    "collective",
    ">size",
    ">ranks",
    ">calls",
    ">waiting",
    ">transfer",
    ">expected",
    "verdict",
)
PATH_HEADER = ("On the critical path", ">time", ">share")
RANK_HEADER = (">rank", ">compute", ">in NCCL", ">of it waiting", ">exposed", "file")
CALL_KEY = (
    "A transfer is the shortest kernel of a call, and the median of its calls. Waiting is the mean "
    "of the rest. Expected is alone on this fabric."
)

_MOST_CALL_ROWS, _MOST_PATH_ROWS = 12, 6
_CAUSES = {
    "gpu": "its GPU is slow",
    "host": "its host launches late",
    "idle": "its GPU stands idle, for no cause that the trace shows",
    "start": "it was already late when the trace began",
    "unknown": "no cause can be told, since no other traced rank does the same work",
    "several": "of several things together",
}
_PATH_NAMES = {
    "compute": "compute on",
    "host": "the host of",
    "idle": "idle gaps on",
    "start": "the late start of",
}


def replay_text(result: ReplayResult) -> list[str]:
    lines = [*wrapped(title_text(result)), "", *table(SPAN_HEADER, span_rows(result)), ""]
    lines += wrapped(waiting_text(result))
    lines += table(LATE_HEADER, late_rows(result)) if result.stragglers else []
    if rows := call_rows(result, _MOST_CALL_ROWS):
        more = len(result.alike_calls) - len(rows)
        rest = f" --json and --html have {counted(more, 'more kind')}." * bool(more)
        lines += [
            "",
            *table(CALL_HEADER, rows),
            *wrapped(f"{CALL_KEY}{rest} {doubts_text(result)}"),
        ]
    return [*lines, "", *table(PATH_HEADER, path_rows(result, _MOST_PATH_ROWS))]


def title_text(result: ReplayResult) -> str:
    steps = f"{counted(result.steps, 'step')} and " * bool(result.steps)
    return (
        f"{counted(len(result.ranks), 'traced rank')}, with {steps}"
        f"{counted(len(result.collectives), 'call')}, on {result.gpus:,} x {result.gpu_type}."
    )


def span_rows(result: ReplayResult) -> list[tuple[str, ...]]:
    """Each change is from the row that it builds on."""
    rows = [
        ("measured", result.measured_us, None),
        ("with the measured transfers", result.rebuilt_us, result.measured_us),
        ("  and no straggler", result.without_stragglers_us, result.rebuilt_us),
        ("simulated on this fabric", result.unchanged_us, result.measured_us),
        (
            f"  with {', '.join(result.what_ifs)}",
            result.simulated_us if result.what_ifs else None,
            result.unchanged_us,
        ),
        (
            f"{'  ' * bool(result.what_ifs)}  and a network that takes no time",
            result.free_network_us,
            result.simulated_us,
        ),
    ]
    return [
        (
            name,
            format_time(time_us),
            format_time(time_us / result.steps) if result.steps else "",
            f"{time_us / base_us - 1:+z.1%}" if base_us else "",
        )
        for name, time_us, base_us in rows
        if time_us is not None
    ]


def _is_whole(result: ReplayResult) -> bool:
    return all(each.ranks_traced == each.group_size for each in result.collectives)


def waiting_text(result: ReplayResult) -> str:
    if result.wait_share is None:
        return "The trace has no measured calls, so it shows no waiting."
    if not (result.wait_share or _is_whole(result)):
        return "How much of NCCL's time is waiting cannot be told from these files."
    share = f"{'' if _is_whole(result) else 'At least '}{result.wait_share:.0%}"
    text = f"{share} of NCCL's time is waiting for a late rank, and not the network."
    if result.without_stragglers_us is None:
        return f"{text} Which rank cannot be told from these files."
    joint_us = (result.rebuilt_us or 0) - result.without_stragglers_us
    if result.stragglers and joint_us > 2 * sum(each.gain_us or 0 for each in result.stragglers):
        return f"{text} Several ranks are nearly as late, so fixing one alone gains little."
    return text + " No single rank keeps the others waiting long." * (not result.stragglers)


def late_rows(result: ReplayResult) -> Iterator[tuple[str, ...]]:
    bound = "" if _is_whole(result) else "at most "
    for each in result.stragglers:
        gain = "?" if each.gain_us is None else bound + format_time(each.gain_us)
        yield str(each.rank), format_time(each.cost_us), gain, _cause_text(each)


def _cause_text(late: Straggler) -> str:
    is_slow = late.cause == "gpu" or (late.compute_ratio or 1) > 1.05
    kernels = (
        f"; it takes {late.compute_ratio:.2f} times as long as its peers' GPUs" if is_slow else ""
    )
    return _CAUSES[late.cause] + kernels


def call_rows(result: ReplayResult, most: int) -> list[tuple[str, ...]]:
    return [*map(_call_cells, result.alike_calls[:most])]


def _call_cells(calls: AlikeCalls) -> tuple[str, ...]:
    times_us = calls.wait_us, calls.transfer_us, calls.expected_us
    return (
        printable(calls.collective),
        "?" if calls.bytes is None else format_size(calls.bytes),
        "?" if calls.group_size is None else f"{calls.group_size:,}",
        f"{calls.calls:,}",
        *("-" if each is None else format_time(each) for each in times_us),
        calls.verdict,
    )


def doubts_text(result: ReplayResult) -> str:
    reasons = dict.fromkeys(each.reason for each in result.alike_calls if each.reason)
    return f"Unknown is where {', or '.join(reasons)}." if reasons else ""


def step_name(step: CriticalStep) -> str:
    if step.kind == "transfer":
        return f"{printable(step.name)} transfers"
    return f"{_PATH_NAMES[step.kind]} rank {step.rank}"


def path_rows(result: ReplayResult, most: int) -> list[tuple[str, str, str]]:
    times_us: dict[str, float] = defaultdict(float)
    for step in result.critical_path:
        times_us[step_name(step)] += step.time_us
    ranked = sorted(times_us.items(), key=lambda each: -each[1])
    if ranked[most:]:
        ranked[most - 1 :] = [("the rest", sum(time_us for _, time_us in ranked[most - 1 :]))]
    return [(name, format_time(us), f"{us / result.simulated_us:.1%}") for name, us in ranked]


def rank_rows(result: ReplayResult) -> Iterator[tuple[str, ...]]:
    for each in result.ranks:
        times_us = each.compute_us, each.nccl_us, each.wait_us, each.exposed_comm_us
        yield (
            str(each.rank),
            *("-" if us is None else format_time(us) for us in times_us),
            each.path,
        )
