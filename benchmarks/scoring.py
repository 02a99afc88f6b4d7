"""Error over many runs: the median within a site, then the mean over sites, by band of sizes."""

from collections import defaultdict

import numpy as np
from published import Run

from simflow.hardware.accuracy import BAND_NAMES, band_of

Errors = dict[Run, np.ndarray]
"""|predicted - measured| / measured at each of a run's sizes; NaN where it was not judged."""


def site_medians(errors: Errors) -> list[list[float]]:
    """For each band, one figure for each site that has a size in it."""
    points: list[dict[str, list[float]]] = [defaultdict(list) for _ in BAND_NAMES]
    for run, values in errors.items():
        for size, error in zip(run.sizes, values, strict=True):
            if not np.isnan(error):
                points[band_of(size)][run.site].append(error)
    return [[float(np.median(site)) for site in band.values()] for band in points]


def row(name: str, errors: Errors) -> list[str]:
    bands = site_medians(errors)
    return [name, *(f"{np.mean(sites):.1%} ({len(sites)})" if sites else "-" for sites in bands)]


def table(title: str, rows: list[list[str]]) -> None:
    print_markdown([title, *BAND_NAMES], rows)
    print()


def print_markdown(header: list[str], rows: list[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
