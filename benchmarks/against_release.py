"""Runs the commands of release_commands.txt on this checkout and on another, and compares them.

    python benchmarks/against_release.py OTHER_CHECKOUT [--data DIR] [--repeats N] [--only TEXT]

Every JSON key that the other gives must be here, with figures equal to 1e-9; so must every cell of
a sweep's results. Commands that need --data are skipped without it. The two checkouts take turns,
and each time is the least of its runs. Exits 1 on a difference in a result.
"""

import argparse
import csv
import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TOLERANCE = 1e-9


def answer(checkout: Path, line: str) -> tuple[Any, float]:
    """The last command's JSON, or its error, and its seconds."""
    paths = os.pathsep.join(map(str, (checkout, checkout / "native")))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryDirectory() as folder:
        for command in line.split("&&"):
            start = time.perf_counter()
            done = subprocess.run(
                [sys.executable, "-m", "simflow", *shlex.split(command), "--json"],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
            )
            seconds = time.perf_counter() - start
        if done.returncode:
            return {"error": done.stderr}, seconds
        result = json.loads(done.stdout.replace(folder, ""))
        for table in Path(folder).glob("*/results.csv"):
            rows = csv.DictReader(table.read_text().splitlines())
            result["results.csv"] = [{k: _number(v) for k, v in row.items()} for row in rows]
        return result, seconds


def _number(text: str) -> float | str:
    with suppress(ValueError):
        return float(text)
    return text


def differences(old: Any, new: Any, place: str = "") -> Iterator[str]:
    if place.endswith(".warnings") and isinstance(old, list):  # A release may add some.
        yield from (f"{place} lacks {each!r}" for each in old if each not in new)
    elif isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from differences(value, new.get(key, "absent"), f"{place}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif isinstance(old, float) and isinstance(new, float | int):
        if not math.isclose(old, new, rel_tol=TOLERANCE, abs_tol=TOLERANCE):
            yield f"{place}: {old} is now {new}"
    elif old != new or place == ".error":
        yield f"{place}: {old!r:.200} is now {new!r:.200}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--data", type=Path, help="a folder with nccl/, simai/, aicb/ and launch/")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only", default="", help="text that a command must have")
    given = parser.parse_args()
    listed = (ROOT / "benchmarks/release_commands.txt").read_text().splitlines()
    lines = [each for each in listed if not each.startswith("#") and given.only in each]
    ratios, unequal = [], 0
    for line in (each for each in lines if given.data or "{data}" not in each):
        filled = line.format(root=ROOT, data=given.data and given.data.resolve())
        checkouts = [given.other.resolve(), ROOT] * given.repeats
        results, times_s = zip(*(answer(each, filled) for each in checkouts), strict=True)
        found = list(differences(*results[:2]))
        old_s, new_s = min(times_s[::2]), min(times_s[1::2])
        ratios.append(new_s / old_s)
        unequal += bool(found)
        print(f"{'DIFFERS' if found else 'equal  '} {old_s:6.2f} s {new_s:6.2f} s  {line}")
        print(*(f"    {each}\n" for each in found[:5]), sep="", end="", flush=True)
    print(f"{len(ratios) - unequal} of {len(ratios)} commands are equal.")
    print(f"Time over the other's: {geometric_mean(ratios):.2f}, and {max(ratios):.2f} at worst.")
    return int(unequal > 0)


if __name__ == "__main__":
    sys.exit(main())
