"""The results of `scan`, and what `compare` makes of many hosts' runs."""

from typing import Literal, NamedTuple

from pydantic import Field

from simflow.results.base import Result
from simflow.results.scan_plan import PlannedTest


class Scan(Result):
    path: str
    rounds: int
    tests: int
    hosts: int
    warnings: list[str]
    planned: list[PlannedTest] = Field(exclude=True, repr=False)
    """Not public."""


class Suspect(Result):
    kind: Literal["host", "nic", "cable", "switch"]
    name: str
    """As a fault option takes it."""
    evidence: str
    host: str | None = None
    """Of a host or a NIC."""


class NextTest(Result):
    """Slow runs that point to no single part."""

    between: list[str]
    """The parts of which any one would explain them. Empty if there is none."""
    why: str
    test: str


class Change(Result):
    """Since a baseline."""

    kind: Literal["slower", "faster", "new_suspect", "cleared", "absent", "added"]
    name: str
    summary: str


class Coverage(Result):
    part: str
    tested: int
    total: int
    untested: list[str]


class HeatCell(NamedTuple):
    row: int
    column: int
    gbs: float
    """0 if the test failed."""
    is_slow: bool


class HeatMap(NamedTuple):
    title: str
    rows: list[str]
    columns: list[str]
    cells: list[HeatCell]
    typical_gbs: float
    groups: list[tuple[int, str]]
    """Each group's first column, and its name."""


class SignOff(Result):
    verdict: Literal["passed", "open", "failed"]
    headline: str
    hosts: int
    coverage: list[Coverage]
    cabling: list[str]
    """What the audit of the fabric found."""
    heat_maps: list[HeatMap] = Field(exclude=True, repr=False)
    """For the page; not public."""
