"""How many GPUs a job needs to fit in memory. Links do not matter to that, so none are built."""

from collections.abc import Iterator, Mapping
from typing import Any

from simflow.engine.cluster import Cluster
from simflow.study.candidates import Candidates
from simflow.study.layouts import Space, Values
from simflow.training.constants import Constants
from simflow.training.names import Recompute

MOST_GPUS_TRIED = 1 << 17
_FRUGAL = {"micro_batch": 1, "recompute": Recompute.FULL}


def gpus_needed(
    cluster: Cluster, fixed: Mapping[str, Any], gpus: int, constants: Constants
) -> int | None:
    """The least that fits among 1, 2, 3, 4, 5, 6, 8, 10, 12... servers and doublings of `gpus`."""
    server = cluster.fabric.gpus_per_server
    starts = (gpus, server, 3 * server, 5 * server)
    counts = {start << power for start in starts for power in range(MOST_GPUS_TRIED.bit_length())}
    frugal = {} if "micro_batches" in fixed else _FRUGAL
    for count in sorted(each for each in counts if gpus < each <= MOST_GPUS_TRIED):
        space = Space({**frugal, **fixed}, count, cluster.fabric)
        candidates = Candidates(cluster, space, constants)
        for member in _frugal_members(space):
            if (chunks := candidates.chunks_of(member)) and candidates.surely_fits(chunks):
                return count
    return None


def _frugal_members(space: Space) -> Iterator[Values]:
    """For each depth of a pipeline: its plainest schedule, with the highest ZeRO stage."""
    for family in reversed([*space.families()]):
        by_depth: dict[int, Values] = {}
        for member in space.members(family):
            if member["zero"] > by_depth.setdefault(member["pp"], member)["zero"]:
                by_depth[member["pp"]] = member
        yield from by_depth.values()
