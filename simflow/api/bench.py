"""`simflow.bench`."""

from collections.abc import Sequence

from simflow.analysis.benchmark import bench_result
from simflow.analysis.collisions import with_collision_note
from simflow.analysis.seeds import over_seeds
from simflow.analysis.traffic import check_exportable
from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.engine.simulate import simulate
from simflow.errors import InputError
from simflow.names import Collective
from simflow.results.collectives import BenchResult
from simflow.topology.fabric import Fabric
from simflow.units import BENCH_SIZE_RANGE, MAX_LADDER_SIZES, size_ladder
from simflow.workload.benchmark import compile_benchmark


def bench(
    collective: str,
    fabric: Fabric,
    sizes: Sequence[int | str] | None = None,
    settings: Settings | None = None,
    *,
    seeds: int | None = None,
    record_traffic: bool = False,
    on_progress: OnProgress = ignore_progress,
) -> BenchResult:
    """Predict what nccl-tests would measure on all the GPUs of a fabric.

    Parameters
    ----------
    collective : allreduce, allgather, reducescatter, alltoall, broadcast, reduce or sendrecv.
    fabric : From `build_fabric` or `read_topology`.
    sizes : Bytes, or text such as "16M"; by default 8 B to 8 GiB. They are rounded down as
        nccl-tests rounds them.
    settings : Routing, faults, placement, the profile and NCCL's variables.
    seeds : Repeat over this many seeds, and give the spread in the result's `seeds`.
    record_traffic : Keep what the result's `flows` and `traffic_matrix` need.
    on_progress : Called during long work with the activity and the fraction that is done.

    Returns
    -------
    A row for each size, with its time, bandwidths, algorithm and bottleneck.

    Raises
    ------
    InputError
        If a name or size is bad, a forced algorithm cannot run, or faults cut the fabric.

    Examples
    --------
    >>> import simflow
    >>> result = simflow.bench("allgather", simflow.build_fabric(16), ["1M", "1G"])
    >>> [row.bytes for row in result.rows]
    [1048576, 1073741824]
    """
    kind = Collective.parse(collective)
    if sizes is None:
        sizes = size_ladder(*BENCH_SIZE_RANGE)
    if isinstance(sizes, str) or not 0 < len(sizes) <= MAX_LADDER_SIZES:
        raise InputError(f"sizes must be a list of 1 to {MAX_LADDER_SIZES:,} sizes")

    def on(cluster: Cluster) -> BenchResult:
        benchmark = compile_benchmark(kind, sizes, cluster)
        if record_traffic:
            check_exportable(benchmark.graph, cluster)
        simulation = simulate(benchmark.graph, cluster)
        result = bench_result(benchmark, simulation, record_traffic)
        return result if seeds else with_collision_note(result, result.rows, simulation)

    return over_seeds(Cluster(fabric, settings or Settings(), on_progress), seeds, on)
