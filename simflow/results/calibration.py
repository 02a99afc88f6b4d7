"""The result of `calibrate`."""

from typing import Any

from simflow.results.base import Result


class SiteConstant(Result):
    key: str
    """As in a profile: `gpu.hopper.launch_us`."""
    before: float
    after: float
    determined: bool
    """False where the logs do not depend on it, or cannot tell it from another."""


class BandError(Result):
    sizes: str
    points: int
    error_before: float
    error_after: float


class Calibration(Result):
    path: str
    runs: int
    error_before: float
    """The median relative error in time over all sizes."""
    error_after: float
    """The same, with each size predicted by a fit that left it out."""
    bands: list[BandError]
    constants: list[SiteConstant]
    warnings: list[str]


class StepCalibration(Result):
    path: str
    measured_s: float
    predicted_s: float
    """With the profile that the fit started from."""
    error_before: float
    error_after: float
    """On the very step that was fitted, so it says nothing of other jobs."""
    constants: list[SiteConstant]
    job: dict[str, Any]
    """Every job option, as given, read from the log or assumed."""
    warnings: list[str]
