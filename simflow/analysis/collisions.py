"""Says what the routing costs, where another would be much faster."""

from collections.abc import Sequence
from operator import attrgetter
from typing import TypeVar

from simflow.engine.cluster import Cluster
from simflow.engine.simulate import Simulation, collective_time_us
from simflow.names import Routing
from simflow.results.collectives import BenchResult, BenchRow, RunResult
from simflow.topology.faults import DamagedFabric
from simflow.units import bandwidth_gbs, format_size

R = TypeVar("R", BenchResult, RunResult)

_LEAST_COST = 1 / 3
_BUSY = 0.7
_MOST_GPUS = 16_384  # The answer takes a second simulation, which would be felt above this.
# For each routing: what may slow it, and the routing that is spared that.
_REMEDIES = {
    Routing.ECMP: ("Hash collisions", Routing.ADAPTIVE),
    Routing.STATIC: ("Collisions of static routes", Routing.ADAPTIVE),
    Routing.ADAPTIVE: ("Even splits over paths of unequal capacity", Routing.BALANCED),
}


def with_collision_note(result: R, rows: Sequence[BenchRow], simulation: Simulation) -> R:
    notes = [*result.notes, *_notes(simulation, rows)]
    return result.model_copy(update={"warnings": notes, "notes": notes})


def _notes(simulation: Simulation, rows: Sequence[BenchRow]) -> list[str]:
    """For the longest of `rows`, which is simulated again under the better routing."""
    cluster, row = simulation.cluster, max(rows, key=attrgetter("time_us"), default=None)
    if row is None or not _may_gain(cluster) or cluster.simai:
        return []
    if cluster.congestion:  # The answer would take two more runs of packets.
        return []
    fills_uplinks = any(t.tier.startswith("tier") and t.peak_utilization > _BUSY for t in row.tiers)
    is_far_from_bound = row.bound_us < (1 - _LEAST_COST) * row.time_us
    if not (fills_uplinks and is_far_from_bound) or cluster.fabric.gpus > _MOST_GPUS:
        return []
    alike = [each for each in simulation.graph.communications if each.size_bytes == row.bytes]
    if not alike:
        return []
    times_us = [float(collective_time_us(each, cluster).max()) for each in alike]
    own_us, sent = max(times_us), alike[times_us.index(max(times_us))]
    cause, better = _REMEDIES[cluster.settings.routing]
    better_us = float(collective_time_us(sent, cluster.with_routing(better)).max())
    if (cost := 1 - better_us / own_us) < _LEAST_COST:
        return []
    factor = sent.collective.bus_factor(sent.members.gpus.shape[1])
    return [
        f"{cause} cost {cost:.0%} of the bandwidth of the {sent.collective} of "
        f"{format_size(row.bytes)}: with --routing {better}, its busbw would be "
        f"{factor * bandwidth_gbs(row.bytes, better_us):.1f} GB/s."
    ]


def _may_gain(cluster: Cluster) -> bool:
    """A healthy fabric that was built from options has no paths for balanced routing to favour."""
    if cluster.fabric.switches_per_group:
        return False
    if cluster.settings.routing is Routing.ADAPTIVE:
        return isinstance(cluster.fabric, DamagedFabric) or cluster.fabric.path is not None
    return cluster.settings.routing in _REMEDIES
