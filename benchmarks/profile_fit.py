"""Fits the built-in profile to published runs, with or without one site."""

import tomllib
from collections import Counter
from pathlib import Path

import numpy as np
from published import Run

from simflow.hardware.accuracy import band_of
from simflow.hardware.profiles import Profile, flattened
from simflow.measure.calibration.collectives import Method, fit
from simflow.measure.curve import Curve

START = tomllib.loads((Path(__file__).parent / "starting_profile.toml").read_text())
_METHOD = Method(anchor=5e-4, outlier_above=0.1, most_steps=25)
_LEAST_POINTS = 6  # A site's band with fewer points counts for less.


def fitted_keys() -> list[str]:
    return [key for key, _ in flattened(START)]


def network_of(run: Run) -> str:
    """The network whose constants a run helps to fit. InfiniBand's go with the GPUs'."""
    return run.options.get("nic_kind", "ib")


def is_fitted(run: Run) -> bool:
    """PCIe servers and joined NVL72 racks are too few to fit; they are only predicted."""
    joined_racks = run.is_nvl72 and run.curve.library.communicator.spans_domains
    return run.is_healthy and run.row["intra"] != "pcie" and not joined_racks


def fit_profile(runs: list[Run], general: Profile | None = None) -> Profile:
    """First GPUs, kernels and InfiniBand, unless `general` has them; then each other network."""
    keys = list(fitted_keys())
    own_keys = {
        kind: [f"network.{kind}.{name}" for name in table]
        for kind, table in START["network"].items()
    }
    del own_keys["ib"]
    others = [key for listed in own_keys.values() for key in listed]
    profile = _tied(START)
    if general is None:
        profile = _fit(runs, "ib", profile, [key for key in keys if key not in others])
    else:
        profile = general.with_values({key: profile.value(key) for key in others})
    for kind, listed in own_keys.items():
        # These networks are erratic at middle sizes, which must not set their bandwidth.
        bandwidth = [key for key in listed if key.endswith("efficiency")]
        profile = _fit(runs, kind, profile, bandwidth, least_bytes=1 << 30)
        profile = _fit(runs, kind, profile, [key for key in listed if key not in bandwidth])
    return _tied(profile.model_dump(mode="json"))


def _tied(tables: dict) -> Profile:
    gpu, network = tables["gpu"], tables["network"]
    tied = {"gpu": gpu | {"other": gpu["ampere"]}, "network": network | {"roce": network["ib"]}}
    return Profile(**tables | tied)


def _fit(
    runs: list[Run], network: str, start: Profile, keys: list[str], least_bytes: int = 0
) -> Profile:
    """Each site's one-server and multi-server runs count alike in each band of sizes."""
    runs = [run for run in runs if is_fitted(run) and network_of(run) == network]
    if not runs:
        return start
    curves = [_thinned(run.curve.at(run.curve.sizes >= least_bytes)) for run in runs]
    cells = [
        (run.site, run.servers > 1, band_of(size), size >= 1 << 30)
        for run, curve in zip(runs, curves, strict=True)
        for size in curve.sizes.tolist()
    ]
    counts = Counter(cells)
    weights = np.array([1 / max(counts[cell], _LEAST_POINTS) for cell in cells])
    # A site's own profile may go beyond the fabric's NVLink speed, but the built-in one may not.
    ceilings = {key: 1.0 for key in keys if key.endswith("efficiency")}
    return fit(curves, start, keys, weights, _METHOD, ceilings).profile


def _thinned(curve: Curve) -> Curve:
    """Small sizes all take the same time, so a few of them will do."""
    power = np.round(np.log2(curve.sizes))
    return curve.at((power >= 16) | ((power >= 8) & (power % 2 == 0)))
