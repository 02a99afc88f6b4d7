"""A scan's tests, and the names of its files."""

from enum import StrEnum
from typing import NamedTuple

from simflow.names import Collective

SCAN_FORMAT_VERSION = 1
SCAN_TABLE, SCAN_SCRIPT = "tests.csv", "scan.sbatch"
SCAN_LOGS, SCAN_JOB_OUTPUT = "logs", "scan-job-"


class ScanStage(StrEnum):
    SERVERS = "servers"
    PAIRS = "pairs"
    INSIDE_LEAVES = "inside_leaves"
    ACROSS_LEAVES = "across_leaves"
    LEAVES = "leaves"
    WHOLE = "whole"


class PlannedTest(NamedTuple):
    """A row of a scan's table."""

    round: int
    stage: ScanStage
    log: str
    """Relative to the table."""
    collective: Collective
    hosts: tuple[str, ...]
    gpus: tuple[int, ...] = ()
    """One for each host, whose NIC is under test. Empty for all of each host's."""
    uplink_share: float = 1.0
    """Of a NIC's speed, what the design leaves it while the whole round runs."""
