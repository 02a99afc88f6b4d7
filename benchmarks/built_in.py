"""Writes the data files that come out of a fit."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from profile_fit import fitted_keys, is_fitted
from published import Run
from scoring import Errors, site_medians

import simflow.hardware
from simflow.hardware.accuracy import BAND_NAMES
from simflow.hardware.profiles import Profile, profile_text

DATA = Path(simflow.hardware.__file__).parent / "data"
_WRITER = "Written by `benchmarks/accuracy.py --refit`; docs/accuracy.md has the method."


def write_profile(profile: Profile, runs: list[Run]) -> None:
    used = [run for run in runs if is_fitted(run)]
    keys = list(fitted_keys())
    copies = [key.replace("ampere", "other").replace(".ib.", ".roce.") for key in keys]
    heading = (
        f"What a healthy cluster gives under NCCL: {len(keys)} constants, fitted to {len(used)} "
        f"published nccl-tests runs from {len({run.site for run in used})} sites. [gpu.other] "
        f"repeats [gpu.ampere], and [network.roce] repeats [network.ib]. {_WRITER}"
    )
    values = {key: float(f"{profile.value(key):.3g}") for key in [*keys, *copies]}
    (DATA / "nccl.toml").write_text(profile_text(heading, values))


def write_accuracy(unseen: Errors) -> None:
    groups: dict[tuple[str, str], Errors] = defaultdict(dict)
    for run, values in unseen.items():
        groups[run.kind, run.collective][run] = values
    lines = [
        "# Leave-one-site-out error of the built-in profile, by kind of cluster.",
        f"# {_WRITER}",
    ]
    for (kind, collective), errors in sorted(groups.items()):
        bands = zip(BAND_NAMES, site_medians(errors), strict=True)
        cells = ", ".join(f'"{name}" = {np.mean(sites):.3f}' for name, sites in bands if sites)
        curves = [run.curve for run in errors]
        lines += [
            f'\n["{kind}".{collective}]',
            f"errors = {{ {cells} }}",
            f"sites = {len({run.site for run in errors})}",
            f"most_gpus = {max(curve.library.paths.ranks for curve in curves)}",
            f"architectures = {json.dumps(sorted({c.library.paths.architecture for c in curves}))}",
            f"algorithms = {json.dumps(sorted({name for c in curves for name in c.algorithms()}))}",
        ]
    (DATA / "accuracy.toml").write_text("\n".join(lines) + "\n")
