"""simflow beside SimGrid on the same flows and paths: do they agree, and how much faster is it?

    apt-get install g++ libsimgrid-dev
    python benchmarks/against_simgrid.py [--search]

Times are CPU seconds on one thread, without reading or routing. SimGrid runs in the mode that is
fastest for each case; `--search` tries all four again, which takes about ten minutes. Exits 1 if
they disagree or a target is missed.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peer_cases as cases
from processes import measure

import simflow

TOLERANCE = 1e-6
REPEATS = 5
MODES = list(product(("direct", "actors"), ("Lazy", "Full")))


class Race(NamedTuple):
    name: str
    run: Callable[[cases.Flows], np.ndarray]
    least_ratio: float


class Case(NamedTuple):
    flows: cases.Flows
    best_mode: tuple[str, str]
    races: list[Race]
    least_process_ratio: float | None = None


class Peer(NamedTuple):
    mode: tuple[str, str]
    engine_s: float
    process_s: float
    finish_us: np.ndarray


def all_cases() -> list[Case]:
    in_streams = Race("ring allreduce, 1,024 hosts, as streams", cases.as_one_stream, 1000)
    exchange = Race("all-to-all, 256 hosts, as 65,280 flows", cases.as_flows, 20)
    busy = Race("100,000 random flows, 1,024 hosts, load 0.3", cases.as_flows, 20)
    return [
        Case(
            cases.ring(1024),
            ("actors", "Lazy"),
            [in_streams, Race("the same, step by step", cases.as_steps, 10)],
        ),
        Case(cases.all_to_all(256), ("actors", "Full"), [exchange]),
        Case(cases.random_flows(1024, 100_000, 0.3), ("direct", "Full"), [busy], 45),
        Case(
            cases.random_flows(1024, 100_000, 0.1),
            ("direct", "Lazy"),
            [Race("the same at load 0.1", cases.as_flows, 3)],
        ),
    ]


def compile_driver(folder: Path) -> None:
    source = Path(__file__).with_name("simgrid") / "driver.cpp"
    command = ["g++", "-O2", "-std=c++17", str(source), "-lsimgrid", "-o", "driver"]
    try:
        subprocess.run(command, cwd=folder, check=True)
    except (OSError, subprocess.CalledProcessError):
        sys.exit("The SimGrid driver did not compile. Install g++ and libsimgrid-dev (3.32).")


def fastest_peer(flows: cases.Flows, modes: list[tuple[str, str]], folder: Path) -> Peer:
    """A mode is stopped once it has taken longer than the best so far."""
    capacity, routes = flows.router.links.bytes_per_us, flows.routes
    paths = np.split(routes.link, routes.first_entry[1:-1])
    with (folder / "case.txt").open("w") as file:
        print(flows.hosts, len(capacity), len(paths), flows.rounds, *capacity * 1e6, file=file)
        columns = (
            flows.source,
            flows.destination,
            flows.size_bytes.astype(int),
            flows.start_us / 1e6,
        )
        for *values, path in zip(*columns, paths, strict=True):
            print(*values, len(path), *path, file=file)
    best = Peer(modes[0], math.inf, math.inf, np.empty(0))
    for mode in modes:
        command = ["./driver", mode[0], "case.txt", "finish.txt", f"--cfg=network/optim:{mode[1]}"]
        if best.engine_s < math.inf:
            limited = ["timeout", f"{1.2 * best.process_s + 1}", *command]
            if subprocess.run(limited, cwd=folder, check=False).returncode:
                continue
        process_s = measure(command, folder).cpu_s
        engine_s, *finish_s = np.loadtxt(folder / "finish.txt")
        if engine_s < best.engine_s:
            best = Peer(mode, engine_s, process_s, np.array(finish_s) * 1e6)
    return best


def timed(race: Race, flows: cases.Flows) -> tuple[float, np.ndarray]:
    finish_us, times_s = race.run(flows), []
    for _ in range(REPEATS):
        began = time.process_time()
        race.run(flows)
        times_s.append(time.process_time() - began)
    return float(np.median(times_s)), finish_us


def as_process(flows: cases.Flows, folder: Path) -> tuple[float, np.ndarray]:
    """From a CSV file to a CSV file."""
    simflow.write_topology(flows.router.fabric, folder / "topology")
    table = np.c_[flows.source, flows.destination, flows.size_bytes, flows.start_us]
    header = "src,dst,bytes,start_us"
    np.savetxt(folder / "flows.csv", table, "%.17g", ",", header=header, comments="")
    command = [sys.executable, "-m", "simflow", "flows", "flows.csv", "--topo", "topology"]
    times_s = [measure([*command, "-o", "out.csv"], folder).cpu_s for _ in range(3)]
    return float(np.median(times_s)), np.loadtxt(
        folder / "out.csv", delimiter=",", skiprows=1, usecols=4
    )


def report(
    race: Race, flows: cases.Flows, peer: Peer, peer_s: float, own: tuple[float, np.ndarray]
) -> bool:
    """The error is the worst in any flow's duration; for a ring, in the time of the whole."""
    own_s, finish_us = own
    if flows.rounds > 1:
        error = abs(finish_us[0] / peer.finish_us.max() - 1)
    else:
        error = np.abs((finish_us - peer.finish_us) / (peer.finish_us - flows.start_us)).max()
    met = error <= TOLERANCE and peer_s >= race.least_ratio * own_s
    print(
        f"| {race.name} | {peer_s:.3g} ({', '.join(peer.mode)}) | {own_s:.3g} | {error:.0e} "
        f"| {peer_s / own_s:,.0f}x | {race.least_ratio:,}x: {'met' if met else 'MISSED'} |",
        flush=True,
    )
    return bool(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--search", action="store_true")
    searches, met = parser.parse_args().search, []
    print(
        "| Case | SimGrid s | simflow s | Difference | Ratio | Target |\n|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as name:
        compile_driver(folder := Path(name))
        for flows, mode, races, least_process_ratio in all_cases():
            peer = fastest_peer(flows, [*dict.fromkeys([mode, *MODES * searches])], folder)
            met += [report(race, flows, peer, peer.engine_s, timed(race, flows)) for race in races]
            if least_process_ratio:
                whole = Race("the same as whole processes", cases.as_flows, least_process_ratio)
                met.append(report(whole, flows, peer, peer.process_s, as_process(flows, folder)))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
