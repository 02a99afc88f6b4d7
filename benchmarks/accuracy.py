"""How close simflow comes to published nccl-tests runs, on sites that the fit has not seen.

    python benchmarks/accuracy.py
    python benchmarks/accuracy.py FOLDER [--refit] [--jobs N] [--keep PROFILES]

Alone, it scores the runs in `measurements/published`, each under a stored profile that was fitted
without its site. FOLDER holds more runs, as `runs.csv` and `points.csv`; the profile is then fitted
afresh without each site. `--refit` also rewrites the built-in profile, fitted to all sites, the
table of errors that predictions quote, and `measurements/published`. `--keep` writes the profile
without each site to a folder, for `diagnosis.py`.
"""

import argparse
import sys
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import pandas as pd
from built_in import BORROWED, write_accuracy, write_left_out, write_profile, write_shipped
from profile_fit import KEYS, fit_profile
from published import SHIPPED, Run, read_runs
from scoring import Errors, points_of, print_markdown, table, with_bands

from simflow.hardware.accuracy import BAND_NAMES
from simflow.hardware.profiles import Profile, load_profile
from simflow.measure.calibration.collectives import fit_site, left_out_errors

_MANY_GPUS = 128
_LEAST_SIZES = 4
runs_in = cache(read_runs)


def shipped_points() -> pd.DataFrame:
    runs = [run for run in read_runs(SHIPPED) if run.is_healthy]
    profiles = {path.stem: load_profile(path) for path in (SHIPPED / "left_out").glob("*.toml")}
    return points_of({run: run.curve.errors(profiles[run.site]) for run in runs})


def fit_without(folder: Path, site: str | None) -> tuple[Profile, list[str]]:
    fitted = fit_profile([run for run in runs_in(folder) if run.site != site])
    print(f"Fitted without {site}" if site else "Fitted to all sites", file=sys.stderr)
    return fitted


def calibrated_errors(runs: list[Run], without: Mapping[str, Profile]) -> Errors:
    """Each run alone: fitted to every other size and judged on the rest, both ways round."""
    chosen = (run for run in runs if run.in_scope and len(run.sizes) >= _LEAST_SIZES)
    return {run: left_out_errors([run.curve], without[run.site]) for run in chosen}


def scaling_errors(runs: list[Run], without: Mapping[str, Profile]) -> Errors:
    """One profile from a site's runs on 1 and 2 servers, judged on its larger ones."""
    errors = {}
    for site in dict.fromkeys((run.row["site"], run.row["gpu"]) for run in runs):
        own = [run for run in runs if (run.row["site"], run.row["gpu"]) == site]
        small = [run for run in own if run.servers <= 2 and len(run.sizes) >= _LEAST_SIZES]
        if any(run.servers == 2 for run in small) and (large := [r for r in own if r.servers > 2]):
            profile = fit_site([run.curve for run in small], without[own[0].site]).profile
            errors |= {run: run.curve.errors(profile) for run in large}
    return errors


def report(unseen: pd.DataFrame, more: Mapping[str, pd.DataFrame]) -> None:
    scope = unseen[unseen.in_scope]
    main_rows = {
        "in scope": scope,
        "every healthy run": unseen,
        f"{_MANY_GPUS} GPUs and more": unseen[unseen.gpus >= _MANY_GPUS],
    }
    table("Runs", (main_rows | more).items())
    table("Site, in scope", scope.groupby("site", sort=False))
    table("Collective, in scope", scope.groupby("collective", sort=False))
    table("Kind of cluster", unseen.groupby("kind", sort=False))


def report_bands(unseen: pd.DataFrame) -> None:
    points = with_bands(unseen).eval("held = error <= p90")
    rows = [
        [name, *(f"{each.held.mean():.0%}" for _, each in [*own.groupby("band"), (None, own)])]
        for name, own in (("in scope", points[points.in_scope]), ("every healthy run", points))
    ]
    print_markdown(["Inside the 90% band", *BAND_NAMES, "All"], rows)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--refit", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    if arguments.folder is None:
        return report(shipped_points(), {})
    runs = [run for run in runs_in(arguments.folder) if run.is_healthy]
    sites = [None, *dict.fromkeys(run.site for run in runs)]
    with ProcessPoolExecutor(arguments.jobs) as pool:
        fits = list(pool.map(partial(fit_without, arguments.folder), sites))
    general, undetermined = fits[0]
    without = {site: profile for site, (profile, _) in zip(sites, fits, strict=True) if site}
    unseen = points_of({run: run.curve.errors(without[run.site]) for run in runs})
    if arguments.keep:
        write_left_out(arguments.keep, without)
    if arguments.refit:
        write_profile(general, runs)
        write_accuracy(runs, unseen, undetermined + BORROWED)
        write_shipped(runs_in(arguments.folder), without)
    fitted = {run: run.curve.errors(general) for run in runs if run.in_scope}
    more = {
        "in scope, calibrated": points_of(calibrated_errors(runs, without)),
        "in scope, with the site in the fit": points_of(fitted),
    }
    report(unseen, more)
    report_bands(unseen)
    table("Calibrated on 1 and 2 servers", points_of(scaling_errors(runs, without)).groupby("site"))
    print(
        f"{len(KEYS)} constants are fitted. No run determines {', '.join(undetermined + BORROWED)}."
    )
    for site, (_, doubtful) in zip(sites[1:], fits[1:], strict=True):
        if doubtful:
            print(f"Only {site} determines {', '.join(doubtful)}.")
    return None


if __name__ == "__main__":
    main()
