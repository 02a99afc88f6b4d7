"""Writes the data files that come out of a fit."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from profile_fit import KEYS, START, is_fitted
from published import SHIPPED, Run
from scoring import middle, pool_of, tail

import simflow.hardware
from simflow.hardware.accuracy import BAND_NAMES, band_of
from simflow.hardware.profiles import Profile, flattened, profile_text

DATA = Path(simflow.hardware.__file__).parent / "data"
_WRITER = "Written by `benchmarks/accuracy.py --refit`; docs/accuracy.md has the method."
_AMPERE = [key for key in KEYS if key.startswith("gpu.ampere")]
BORROWED = [
    key
    for table in ("volta", "other")
    for key in (each.replace("ampere", table) for each in _AMPERE)
    if key not in KEYS
]
"""From Ampere, for want of runs."""
_SHIPPED_COLUMNS = [
    "run_id",
    "site",
    "gpu",
    "gpus_per_node",
    "nodes",
    "total_gpus",
    "intra",
    "nic_kind",
    "nics_per_node",
    "nic_gbps",
    "collective",
    "nccl_version",
    "dtype",
    "launch",
    "hardware_certainty",
    "source",
]


def write_profile(profile: Profile, runs: list[Run]) -> None:
    used = [run for run in runs if is_fitted(run)]
    heading = (
        f"What a healthy cluster gives under NCCL: {len(KEYS)} constants, fitted to {len(used)} "
        f"published nccl-tests runs from {len({run.site for run in used})} sites. [gpu.other] and "
        "most of [gpu.volta] repeat [gpu.ampere], and [network.roce] repeats [network.ib]. "
        f"{_WRITER}"
    )
    (DATA / "nccl.toml").write_text(_text(heading, profile))


def _text(heading: str, profile: Profile) -> str:
    keys = [key for key, _ in flattened(START)]
    keys += [*BORROWED, *(key.replace(".ib.", ".roce.") for key in keys)]
    keys += [f"network.{kind}.message_us" for kind in profile.network]
    return profile_text(heading, {key: float(f"{profile.value(key):.3g}") for key in keys})


def write_accuracy(runs: list[Run], points: pd.DataFrame, undetermined: list[str]) -> None:
    groups: dict[tuple[str, str], list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.kind, run.collective].append(run)
    lines = [
        "# What was measured on each kind of cluster, and the built-in profile's error for small,",
        "# middle and large sizes on sites left out of its fit.",
        f"# {_WRITER}",
        f"undetermined = {json.dumps(undetermined, indent=4)}",
    ]
    for (kind, collective), alike in sorted(groups.items()):
        pool = pool_of(points, kind)
        bands = [pool[pool.spread_band == band] for band in range(len(BAND_NAMES))]
        fields = {
            "sites": len({run.site for run in alike}),
            "most_gpus": max(run.gpus for run in alike),
            "architectures": sorted({run.curve.library.paths.architecture for run in alike}),
            "algorithms": sorted({name for run in alike for name in run.algorithms}),
            "bands": sorted({band_of(size) for run in alike for size in run.sizes}),
            "median": [round(middle(each), 3) for each in bands],
            "p90": [round(tail(each), 3) for each in bands],
        }
        lines += [
            f'\n["{kind}".{collective}]',
            *(f"{k} = {json.dumps(v)}" for k, v in fields.items()),
        ]
    (DATA / "accuracy.toml").write_text("\n".join(lines) + "\n")


def write_shipped(runs: list[Run], without: Mapping[str, Profile]) -> None:
    """The runs whose figures the project may carry, and the profiles that never saw them."""
    runs = [run for run in runs if run.row["may_ship"] == "yes"]
    SHIPPED.mkdir(parents=True, exist_ok=True)
    rows = (
        {name: run.row[name] for name in _SHIPPED_COLUMNS}
        | {"health": run.row["health"].partition(":")[0]}
        | {"forced_settings": " ".join(map("=".join, run.variables.items()))}
        for run in runs
    )
    pd.DataFrame(rows).to_csv(SHIPPED / "runs.csv", index=False)
    points = [
        (run.row["run_id"], *point)
        for run in runs
        for point in zip(run.sizes, run.times_us, strict=True)
    ]
    pd.DataFrame(points, columns=["run_id", "bytes", "time_us"]).to_csv(
        SHIPPED / "points.csv", index=False
    )
    sites = {run.site for run in runs if run.is_healthy}
    write_left_out(SHIPPED / "left_out", {site: without[site] for site in sites})


def write_left_out(folder: Path, without: Mapping[str, Profile]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for site, profile in without.items():
        heading = f"The built-in profile, fitted afresh without the site {site}. {_WRITER}"
        (folder / f"{site}.toml").write_text(_text(heading, profile))
