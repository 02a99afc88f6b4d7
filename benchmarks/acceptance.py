"""How often a scan names exactly the faults that were planted, and how long large inputs take."""

import argparse
import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from planted_faults import FAULT_KINDS, Site, dump_text, log_text
from processes import floor_command, measure

import simflow

SIMFLOW = [sys.executable, "-m", "simflow"]
ROUTINGS = {
    "static, with traces": {"is_adaptive": False, "traces": True},
    "static, no traces": {"is_adaptive": False, "traces": False},
    "adaptive": {"is_adaptive": True, "traces": True},
}


def outcome(folder, is_adaptive, traces, has_faults, seed):
    """Whether the suspects are exact, the kinds that were missed, and how many are false."""
    site, chance = Site(is_adaptive=is_adaptive), random.Random(seed)
    kinds = chance.choices(FAULT_KINDS, k=chance.randint(1, 3) * has_faults)
    planted = {site.plant(kind, chance): kind for kind in kinds}
    with tempfile.TemporaryDirectory() as scan:
        simflow.scan(scan, fabric := simflow.read_topology(folder / "dump.txt"))
        site.write_logs(scan, seed, traces=traces)
        result = simflow.compare(scan, fabric)
    named = {(suspect.kind, suspect.name) for suspect in result.suspects}
    missed = [kind for part, kind in planted.items() if part not in named]
    return named == planted.keys(), missed, len(named - planted.keys()), result.sign_off.verdict


def isolation(folder, seeds):
    (folder / "dump.txt").write_text(dump_text(Site().cables()))
    plan = simflow.scan(folder / "plan", simflow.read_topology(folder / "dump.txt"))
    print(f"128 servers: {plan.tests:,} tests in {plan.rounds} rounds, {seeds} seeds a row.\n")
    print("| Routing | Faults | Exactly right | Missed | False suspects | Verdicts |")
    print("|---|---|---|---|---|---|")
    with ProcessPoolExecutor() as pool:
        for name, routing in ROUTINGS.items():
            for has_faults in (True, False):
                one = partial(outcome, folder, *routing.values(), has_faults)
                exact, missed, false, verdicts = zip(*pool.map(one, range(seeds)), strict=True)
                kinds = Counter(kind for own in missed for kind in own)
                cells = [name, "1 to 3" if has_faults else "none", f"{sum(exact) / seeds:.0%}"]
                cells += [_counts(kinds), str(sum(false)), _counts(Counter(verdicts))]
                print(f"| {' | '.join(cells)} |", flush=True)


def _counts(counts):
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


def speed(folder, dump):
    site, chance = Site(1024, per_leaf=64, spines=64, uplinks=64), random.Random(1)
    (folder / "large.txt").write_text(dump_text(site.cables()))
    plan = simflow.scan(folder / "scan", simflow.read_topology(folder / "large.txt"))
    for kind in FAULT_KINDS:
        site.plant(kind, chance)
    site.write_logs(folder / "scan")
    (folder / "pairs").mkdir()
    for number in range(10_000):
        pair = chance.sample(range(1024), 2)
        ranks = [(site.host(server), gpu) for server in pair for gpu in range(8)]
        gbs, sizes = 82 * chance.gauss(1, 0.05) / (1 + (7 in pair)), [1 << n for n in range(25, 35)]
        (folder / f"pairs/{number}.log").write_text(log_text(ranks, gbs, sizes, "alltoall"))
    page = ["--html", "page.html"]
    cases = {"the floor": floor_command(folder)}
    cases |= (
        {f"`topo` on {dump.name}": [*SIMFLOW, "topo", "--topo", str(dump), *page]} if dump else {}
    )
    cases |= {
        "`scan`, 1,024 servers": [*SIMFLOW, "scan", "--topo", "large.txt", "-o", "again"],
        f"`compare` on its {plan.tests:,} logs": [
            *SIMFLOW,
            "compare",
            "scan",
            "--topo",
            "large.txt",
            *page,
        ],
        "`compare`, 10,000 pairs of servers, 10 sizes each": [*SIMFLOW, "compare", "pairs", *page],
    }
    print("\n| Case | Wall s | x floor | Peak MB | Page MB |\n|---|---|---|---|---|")
    floor_s = None
    for name, command in cases.items():
        costs = [measure(command, folder) for _ in range(3)]
        wall_s = median(cost.wall_s for cost in costs)
        floor_s = floor_s or wall_s
        size = f"{(folder / 'page.html').stat().st_size / 1e6:.2f}" if "--html" in command else ""
        peak_mb = max(cost.peak_mb for cost in costs)
        print(
            f"| {name} | {wall_s:.2f} | {wall_s / floor_s:.1f} | {peak_mb:.0f} | {size} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="For each row; 0 skips them.")
    parser.add_argument("--dump", type=Path, help="An ibnetdiscover dump to time `topo` on.")
    parser.add_argument("--no-speed", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.seeds:
            isolation(Path(folder), arguments.seeds)
        if not arguments.no_speed:
            speed(Path(folder), arguments.dump and arguments.dump.resolve())


if __name__ == "__main__":
    main()
