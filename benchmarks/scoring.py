"""Error over many runs: its middle, its tail, and the 90% band that predictions quote."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from published import Run

from simflow.hardware.accuracy import BAND_NAMES, USUAL_KINDS, band_of, spread_band_of

Errors = Mapping[Run, np.ndarray]
"""|predicted - measured| / measured at each of a run's sizes; NaN where it was not judged."""

_LEAST_SITES = 4  # A kind of cluster with fewer borrows the spread of all the unusual kinds.


def points_of(errors: Errors) -> pd.DataFrame:
    rows = [
        (run.site, run.kind, str(run.collective), run.gpus, run.servers, run.in_scope, *point)
        for run, values in errors.items()
        for size, error in zip(run.sizes, values, strict=True)
        for point in [(band_of(size), spread_band_of(size, run.gpus), error)]
    ]
    columns = [
        "site",
        "kind",
        "collective",
        "gpus",
        "servers",
        "in_scope",
        "band",
        "spread_band",
        "error",
    ]
    return pd.DataFrame(rows, columns=columns).dropna()


def middle(points: pd.DataFrame) -> float:
    """The median within a site, and then the mean over sites."""
    return float(points.groupby("site").error.median().mean())


def tail(points: pd.DataFrame) -> float:
    """What nine points in ten stay within."""
    return float(points.error.quantile(0.9))


def pool_of(points: pd.DataFrame, kind: str) -> pd.DataFrame:
    """The points whose spread stands for a kind of cluster."""
    is_usual, own = points.kind.isin(USUAL_KINDS), points[points.kind == kind]
    if kind in USUAL_KINDS:
        return points[is_usual]
    return own if own.site.nunique() >= _LEAST_SITES else points[~is_usual]


def with_bands(points: pd.DataFrame) -> pd.DataFrame:
    """With the 90% band that each point would get from the other sites alone."""
    p90 = pd.Series(np.nan, points.index)
    for (site, kind, band), own in points.groupby(["site", "kind", "spread_band"]):
        pool = pool_of(points[points.site != site], kind)
        p90[own.index] = tail(pool[pool.spread_band == band])
    return points.assign(p90=p90)


def table(title: str, groups: Iterable[tuple[object, pd.DataFrame]]) -> None:
    """Each cell has the middle, and the tail in brackets."""
    rows = []
    for name, points in groups:
        bands = (points[points.band == band] for band in range(len(BAND_NAMES)))
        cells = (f"{middle(each):.1%} ({tail(each):.0%})" if len(each) else "-" for each in bands)
        rows.append([str(name), str(points.site.nunique()), *cells])
    print_markdown([title, "Sites", *BAND_NAMES], rows)
    print()


def print_markdown(header: list[str], rows: list[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |")
