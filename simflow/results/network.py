"""What a result says of the fabric's links, and of many seeds."""

from simflow.results.base import Result


class HotLink(Result):
    link: str
    """With the node ids of the topology file, and any fault that bears on it."""
    utilization: float
    """Its payload over what it could carry in that time."""
    loaded_by: dict[str, float]
    """Each job's or collective's part of that utilization, largest first."""


class SeedSpread(Result):
    """One time, over the seeds that left the fabric whole. Percentiles are by nearest rank."""

    name: str
    best_us: float
    median_us: float
    p95_us: float
    p99_us: float
    worst_us: float
    worst_seed: int
    times_us: list[float]
    """In the order of the seeds."""


class Seeds(Result):
    count: int
    first_seed: int
    cut: int
    """How many seeds cut the fabric, so that the job could not run."""
    cut_seeds: list[int]
    rows: list[SeedSpread]
