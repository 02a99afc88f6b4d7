"""The results of `compare` and `calibrate`."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from simflow.hardware.profiles import SeenChoice
from simflow.names import Collective
from simflow.results.acceptance import Change, NextTest, SignOff, Suspect
from simflow.results.base import Result, frame_of
from simflow.results.collectives import TierLoad

if TYPE_CHECKING:
    import pandas as pd


class ComparedSize(Result):
    bytes: int
    measured_us: float
    simulated_us: float
    measured_busbw_gbs: float
    simulated_busbw_gbs: float
    error: float
    """(simulated - measured) / measured time."""
    algorithm: str
    protocol: str
    bottleneck: str
    bound_us: float
    expected_error: float | None
    expected_error_p90: float | None = None
    tiers: list[TierLoad]


class Cause(Result):
    """One explanation of a slow run."""

    cause: str
    """A stable name, such as `tcp_fallback`."""
    summary: str
    evidence: list[str]
    check: str
    """What to look at or run next."""
    misfit: float | None
    """The relative error left when this cause is simulated; None if only the log shows it."""
    alike: list[str]
    """The other causes that this curve cannot tell it from."""


class Check(Result):
    """One thing to run on the cluster."""

    command: str
    look_for: str
    causes: list[str]
    """Those that it confirms or clears; empty if it tells what hardware there is."""


class ComparedRun(Result):
    path: str
    line: int | None
    collective: Collective
    gpus: int
    group_size: int
    servers: int
    gpu_type: str
    """`unknown` if neither the log nor an option names one of the catalogue."""
    nic_under_test: str | None = None
    """The device, for a run of perftest."""
    hosts: list[str]
    verdict: Literal["healthy", "slow", "faster", "unknown"]
    headline: str = ""
    """The verdict in a sentence or two."""
    healthy_if: list[str] = Field(default_factory=list)
    """For an `unknown` run: options, any one string of which makes it healthy."""
    fraction_of_expected: float
    """Measured over simulated bandwidth, at the run's largest sizes, on the assumed hardware."""
    causes: list[Cause]
    """Likeliest first. For an `unknown` run, they hold only if it has the assumed hardware."""
    checks: list[Check] = Field(default_factory=list)
    """What to run next, cheapest first."""
    findings: list[str]
    """What else a reader should know, such as why busbw is above the line rate."""
    median_abs_error: float
    assumptions: list[str]
    """What the log does not state, and what was taken in its place."""
    rows: list[ComparedSize]
    reaches_plateau: bool = True
    """False if the sizes are too small to show the links' full speed, which weakens the verdict."""

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.rows, ComparedSize)


class SuspectHost(Result):
    host: str
    slow_runs: int
    runs: int
    """All the runs that it took part in."""


class Comparison(Result):
    runs: list[ComparedRun]
    suspect_hosts: list[SuspectHost]
    """The hosts that the slow runs share, likeliest first."""
    failures: list[str] = Field(default_factory=list)
    """Logs that are empty, hung or cut short, lack a NIC or show wrong results, at any speed."""
    warnings: list[str]
    suspects: list[Suspect] = Field(default_factory=list)
    """The fewest parts that explain the slow runs. One that may as well be another is left out."""
    next_tests: list[NextTest] = Field(default_factory=list)
    host_groups: list[list[str]] = Field(default_factory=list)
    """Hosts that are fast with each other, and slow with the other groups."""
    host_groups_evidence: str | None = None
    untested_hosts: list[str] = Field(default_factory=list)
    """Of the fabric, the plan, `hosts` or a crashed log, those that finished no run."""
    changes: list[Change] | None = None
    """Since the baseline, if there is one."""
    sign_off: SignOff | None = None
    """For a scan: the runs of three sets of hosts or more."""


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
    choices: list[SeenChoice] = Field(default_factory=list)
    """Where the site's NCCL chose another algorithm or protocol than the modelled tuner."""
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
