"""`replay` on real traces, its speed beside HolisticTraceAnalysis, and its memory.

    python benchmarks/replay.py FOLDER [--hta PYTHON] [--large]

FOLDER holds index.csv, oracles/per-rank.csv and a folder for each run. PYTHON has
HolisticTraceAnalysis installed. `--large` also replays 64 ranks of 100 MB each, which it writes
gzipped to a temporary folder. Exits 1 if a target is missed.
"""

import argparse
import csv
import gzip
import json
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

from processes import measure

import simflow

REPLAY = [sys.executable, "-m", "simflow", "replay"]
LATE_RANKS = {
    "nanogpt-h100x8": [1],
    "megatron-tp8-a100": [0, 6],
    "megatron-tp2-v100/kineto": [0],
    "dlrm-v100x8": [7],
    "torchrec-v100x4/plain": [2],
    "torchrec-v100x4/qcomm": [2],
}
MAIN, SLOWED = list(LATE_RANKS)[:2], 1.3
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
traces = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
traces.get_temporal_breakdown(visualize=False)
traces.get_comm_comp_overlap(visualize=False)
"""
LARGE_RANKS, LARGE_MB, MOST_MB = 64, 100, 2000


def load(path: Path) -> dict:
    return json.loads(gzip.decompress(path.read_bytes()))


def replayed_copy(folder: Path, change: Callable[[int, list[dict]], None], *what_ifs: dict) -> list:
    with tempfile.TemporaryDirectory() as copy:
        for path in folder.glob("*.json.gz"):
            trace = load(path)
            change(trace["distributedInfo"]["rank"], trace["traceEvents"])
            Path(copy, path.stem).write_text(json.dumps(trace))
        return [simflow.replay(copy, **each) for each in what_ifs or [{}]]


def shift_clock(rank: int, events: list[dict]) -> None:
    shift_us = random.Random(rank).randrange(-1_000_000, 1_000_000)
    for event in events:
        event["ts"] += shift_us


def print_sets(folder: Path) -> bool:
    with (folder / "oracles/per-rank.csv").open() as file:
        exposed = {
            (r["run"], int(r["rank"])): float(r["exposed_comm_us"]) for r in csv.DictReader(file)
        }
    with (folder / "index.csv").open() as file:
        names = [row["name"] for row in csv.DictReader(file) if row["format"] == "kineto"]
    print("| Set | Ranks | Span ms | Simulated | Free network | Exposed off | Late | Shifted |")
    print("|---|---|---|---|---|---|---|---|")
    is_met = True
    for name in names:
        found = simflow.replay(folder / name)
        error = found.simulated_us / found.measured_us - 1
        off_us = max(abs(each.exposed_comm_us - exposed[name, each.rank]) for each in found.ranks)
        results = [
            found,
            *(replayed_copy(folder / name, shift_clock) if name in LATE_RANKS else ()),
        ]
        late = [[each.rank for each in own.stragglers] for own in results]
        known = LATE_RANKS.get(name, [])
        is_met &= off_us < 0.01 and all(own[: len(known)] == known for own in late)
        is_met &= name not in MAIN or abs(error) < 0.05
        print(
            f"| {name} | {len(found.ranks)} of {found.gpus} | {found.measured_us / 1e3:.1f} "
            f"| {error:+.1%} | {found.free_network_us / found.measured_us - 1:+.1%} | {off_us:.3f} "
            f"| {late[0]} | {late[-1]} |"
        )
    return is_met


def print_slowed(folder: Path) -> bool:
    """Only the kernels' durations change in the copy, and not the timestamps after them."""
    print(
        "\n| Set | Slowed rank | Its place | Cause | Span | Without it |\n|---|---|---|---|---|---|"
    )
    is_met = True
    for name in MAIN:
        original_us = simflow.replay(folder / name).simulated_us
        for slow in range(8):

            def slow_down(rank: int, events: list[dict], slow: int = slow) -> None:
                for event in events if rank == slow else ():
                    if event.get("cat") == "kernel" and not event["name"].startswith("nccl"):
                        event["dur"] *= SLOWED

            found, fixed = replayed_copy(folder / name, slow_down, {}, {"no_straggler": slow})
            late = {
                each.rank: (place, each.cause) for place, each in enumerate(found.stragglers, 1)
            }
            changes = [each.simulated_us / original_us - 1 for each in (found, fixed)]
            is_met &= slow in late and abs(changes[1]) < 0.03
            place, cause = late.get(slow, ("not found", ""))
            print(
                f"| {name} | {slow} | {place} | {cause} | {changes[0]:+.1%} | {changes[1]:+.1%} |"
            )
    return is_met


def print_speed(folder: Path, hta_python: str, scratch: Path) -> bool:
    commands = {"simflow": REPLAY, "HolisticTraceAnalysis": [hta_python, "-c", HTA]}
    runs = [
        [measure([*each, str(folder)], scratch) for each in commands.values()] for _ in range(5)
    ]
    costs = [[*map(median, zip(*own, strict=True))] for own in zip(*runs, strict=True)]
    print(f"\n| {folder.name} | Wall s | CPU s | Peak MB |\n|---|---|---|---|")
    for name, (wall_s, cpu_s, peak_mb) in zip(commands, costs, strict=True):
        print(f"| {name} | {wall_s:.2f} | {cpu_s:.2f} | {peak_mb:.0f} |")
    wall, cpu = (costs[1][index] / costs[0][index] for index in (0, 1))
    print(f"\nsimflow is {wall:.1f} times as fast, and takes {cpu:.1f} times less CPU.")
    return wall >= 3


def print_memory(path: Path, scratch: Path) -> bool:
    """Each rank is one real rank's steps, repeated to that size."""
    trace, events = load(path), []
    step = [each for each in trace["traceEvents"] if each["ph"] == "X"]
    period_us = max(e["ts"] + e["dur"] for e in step) - min(e["ts"] for e in step)
    for turn in range(-(-LARGE_MB * 10**6 // len(json.dumps(step)))):
        for event in step:
            args = dict(event.get("args", {}))
            args |= (
                {"correlation": args["correlation"] + turn * 10**7} if "correlation" in args else {}
            )
            args |= {"Group size": LARGE_RANKS} if "Group size" in args else {}
            events.append(event | {"ts": event["ts"] + turn * period_us, "args": args})
    text = json.dumps(events).encode()
    packed = gzip.compress(b'"traceEvents":' + text + b"}", 1)
    for rank in range(LARGE_RANKS):
        info = json.dumps({"rank": rank, "world_size": LARGE_RANKS})
        head = gzip.compress(f'{{"distributedInfo":{info},'.encode())
        (scratch / f"rank{rank}.json.gz").write_bytes(head + packed)
    cost = measure([*REPLAY, ".", "--gpu-type", "H100"], scratch)
    count = LARGE_RANKS * sum(e["cat"] in ("kernel", "gpu_memcpy", "gpu_memset") for e in events)
    print(
        f"\n{LARGE_RANKS} ranks of {len(text) / 1e6:.0f} MB, with {count:,} GPU events: "
        f"{cost.wall_s:.0f} s and {cost.peak_mb:.0f} MB."
    )
    return cost.peak_mb <= MOST_MB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--hta", metavar="PYTHON")
    parser.add_argument("--large", action="store_true")
    given = parser.parse_args()
    largest, results = given.folder.resolve() / MAIN[0], []
    with tempfile.TemporaryDirectory() as scratch:
        # First, since a child's peak memory is at least that of its parent when it was started.
        results += [print_speed(largest, given.hta, Path(scratch))] if given.hta else []
        results += [print_memory(largest / "rank0.json.gz", Path(scratch))] if given.large else []
    results += [print_sets(given.folder), print_slowed(given.folder)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
