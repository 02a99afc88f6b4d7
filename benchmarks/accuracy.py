"""How close simflow comes to published nccl-tests runs, on sites that the fit has not seen.

    python benchmarks/accuracy.py FOLDER [--refit] [--jobs N]

FOLDER holds `runs.csv` and `points.csv`. For each site, the profile is fitted afresh without it and
then predicts it. `--refit` also rewrites the built-in profile, fitted to all sites, and the table
of errors that predictions quote.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import diagnosis
import numpy as np
from built_in import write_accuracy, write_profile
from profile_fit import fit_profile, is_fitted, network_of
from published import Run, read_runs
from scoring import Errors, row, table

from simflow.hardware.profiles import Profile
from simflow.measure.calibration.collectives import fit_site, left_out_errors

SCALING_SITES = ("xxrjun01", "cscs-alps", "issue309a")
runs_in = cache(read_runs)


def profile_without(folder: Path, general: Profile | None, site: str | None) -> Profile:
    """`general` is the fit to all sites. It is reused where the site had no part in it."""
    runs = runs_in(folder)
    had_part = any(run.site == site and is_fitted(run) and network_of(run) == "ib" for run in runs)
    profile = fit_profile([run for run in runs if run.site != site], None if had_part else general)
    print(f"Fitted without {site}" if site else "Fitted to all sites", file=sys.stderr)
    return profile


def calibrated_errors(run: Run, profile: Profile) -> np.ndarray:
    """Fitted to every other size and judged on the rest, both ways round."""
    return left_out_errors([run.curve], profile) if run.sizes[1:] else np.array([np.nan])


def scaling_errors(runs: list[Run], profile: Profile) -> Errors:
    """Calibrated on one site's runs of 1 and 2 servers, and judged on its larger ones."""
    fitted = fit_site([run.curve for run in runs if run.servers <= 2], profile).profile
    return {run: run.curve.errors(fitted) for run in runs if run.servers > 2}


def grouped(errors: Errors, key: str) -> Iterable[tuple[str, Errors]]:
    groups: dict[str, Errors] = defaultdict(dict)
    for run, values in errors.items():
        groups[str(getattr(run, key))][run] = values
    return groups.items()


def report(unseen: Errors, calibrated: Errors, scaling: Errors, fitted: Errors) -> None:
    scope = {run: values for run, values in unseen.items() if run.in_scope}
    several = {run: values for run, values in scope.items() if run.servers > 1}
    table(
        "In scope",
        [
            row("uncalibrated", scope),
            row("uncalibrated, several servers", several),
            row("calibrated", calibrated),
            row("calibrated, several servers", {run: calibrated[run] for run in several}),
            row("uncalibrated, site included in the fit", {run: fitted[run] for run in scope}),
        ],
    )
    table("Site, in scope", [row(*group) for group in grouped(scope, "site")])
    table("Collective, in scope", [row(*group) for group in grouped(scope, "collective")])
    table("Kind of cluster", [row(*group) for group in grouped(unseen, "kind")])
    table("Larger runs, calibrated on 1 and 2 servers", [row(*g) for g in grouped(scaling, "site")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--refit", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    runs = [run for run in runs_in(arguments.folder) if run.is_healthy]
    sites = list(dict.fromkeys(run.site for run in runs))
    general = profile_without(arguments.folder, None, None)
    with ProcessPoolExecutor(arguments.jobs) as pool:
        fits = pool.map(partial(profile_without, arguments.folder, general), sites)
        without = dict(zip(sites, fits, strict=True))
    unseen = {run: run.curve.errors(without[run.site]) for run in runs}
    if arguments.refit:
        write_profile(general, runs)
        write_accuracy(unseen)
    calibrated = {run: calibrated_errors(run, without[run.site]) for run in runs if run.in_scope}
    scaling: Errors = {}
    for site in filter(without.__contains__, SCALING_SITES):
        scaling |= scaling_errors([run for run in runs if run.site == site], without[site])
    report(unseen, calibrated, scaling, {run: run.curve.errors(general) for run in runs})
    diagnosis.report(runs_in(arguments.folder), lambda run: without.get(run.site, general))


if __name__ == "__main__":
    main()
