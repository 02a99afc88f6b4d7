"""Fits the built-in profile to published runs."""

import tomllib
from collections import Counter
from pathlib import Path

import numpy as np
from published import Run

from simflow.hardware.accuracy import band_of
from simflow.hardware.profiles import Profile, flattened
from simflow.measure.calibration.fitting import Fit, Method, fit
from simflow.measure.curve import Curve
from simflow.names import NicKind

START = tomllib.loads((Path(__file__).parent / "starting_profile.toml").read_text())
GIVEN = START.pop("given")
KEYS = [key for key, _ in flattened(START) if key not in GIVEN]
_VOLTA_KEYS = [key for key in KEYS if key.startswith("gpu.volta")]
_METHOD = Method(anchor=2e-4, outlier_above=0.15, most_steps=20)
_LEAST_POINTS = 6  # A site's band with fewer points counts for less.
_WEIGHT_IN_SCOPE, _WEIGHT_OF_EXPECTED = 2, 6

# NVIDIA expects 368 to 384 GB/s of a ring on two H100 servers. No run of the table shows that
# plateau, so the middle of the range counts as three sites would. It is fitted but never scored.
_EXPECTED_SIZES = [gib << 30 for gib in (4, 6, 8, 10, 12, 16)]
_EXPECTED = Run(
    {"site": "NVIDIA", "gpu": "H100", "nodes": "2", "gpus_per_node": "8", "total_gpus": "16"}
    | {"intra": "nvswitch", "collective": "allreduce", "health": "healthy"}
    | {"forced_settings": "NCCL_ALGO=Ring"},
    _EXPECTED_SIZES,
    [size * 30 / 16 / 376e3 for size in _EXPECTED_SIZES],
)


def is_fitted(run: Run) -> bool:
    """PCIe servers and joined NVL72 racks are too few to fit; they are only predicted."""
    joined_racks = run.is_nvl72 and run.curve.library.communicator.spans_domains
    return run.is_healthy and run.row["intra"] != "pcie" and not joined_racks


def fit_profile(runs: list[Run]) -> tuple[Profile, list[str]]:
    """Also names the constants that these runs do not determine."""
    runs = [run for run in (*runs, _EXPECTED) if is_fitted(run)]
    volta = [run for run in runs if run.row["gpu"] == "V100"]
    keys = [key for key in KEYS if key not in _VOLTA_KEYS]
    others = [run for run in runs if run not in volta]
    # Left free from the start, the links' efficiencies would take up what the overheads explain.
    overheads = _fit(others, _tied(START), [key for key in keys if not _is_of_a_link(key)])
    general = _fit(others, _tied(START), keys, overheads.values)
    profile = _tied(START, general.values)
    if not volta:
        return profile, general.undetermined + _VOLTA_KEYS
    own = _fit(volta, profile, _VOLTA_KEYS)
    return own.profile, general.undetermined + own.undetermined


def _is_of_a_link(key: str) -> bool:
    return key.endswith((".efficiency", "nvlink_efficiency"))


def _tied(tables: dict, values: dict[str, float] | None = None) -> Profile:
    """With what no run can tell apart taken from Ampere and from InfiniBand."""
    tables = {name: {**table} for name, table in tables.items()}
    for key, value in (values or {}).items():
        table, name, *field = key.split(".")
        tables[table][name] = tables[table][name] | {field[0]: value} if field else value
    gpu, network = tables["gpu"], tables["network"]
    gpu |= {"other": gpu["ampere"], "volta": gpu["ampere"] | gpu["volta"]}
    network["roce"] = network["ib"]
    for kind in NicKind:  # `transfer_setup_us` has taken its place.
        network[kind] = network[kind] | {"message_us": 0}
    return Profile(**tables)


def _fit(runs: list[Run], start: Profile, keys: list[str], guess: dict | None = None) -> Fit:
    """Each site's one-server and multi-server runs count alike in each band of sizes."""
    curves = [_thinned(run.curve) for run in runs]
    points = [(run, size) for run, curve in zip(runs, curves, strict=True) for size in curve.sizes]
    cells = [
        (run.site, run.servers > 1, band_of(int(size)), size >= 4 << 30) for run, size in points
    ]
    counts = Counter(cells)
    weights = np.array([1 / max(counts[cell], _LEAST_POINTS) for cell in cells])
    weights *= [_WEIGHT_IN_SCOPE if run.in_scope else 1 for run, _ in points]
    weights *= [_WEIGHT_OF_EXPECTED if run is _EXPECTED else 1 for run, _ in points]
    # A site's own profile may go beyond the fabric's NVLink speed, but the built-in one may not.
    ceilings = {key: 1.0 for key in keys if key.endswith("efficiency")}
    return fit(curves, start, keys, weights, _METHOD, ceilings, guess)


def _thinned(curve: Curve) -> Curve:
    """Small sizes all take the same time, so a few of them will do."""
    power = np.round(np.log2(curve.sizes))
    return curve.at((power >= 16) | ((power >= 8) & (power % 2 == 0)))
