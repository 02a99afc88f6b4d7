"""`simflow.run`."""

from simflow.analysis.collisions import with_collision_note
from simflow.analysis.seeds import over_seeds
from simflow.analysis.traffic import check_exportable
from simflow.analysis.workload import run_result
from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.engine.simulate import simulate
from simflow.results.collectives import RunResult
from simflow.topology.fabric import Fabric
from simflow.workload.simai.graph import compile_workload, fabric_for_workload
from simflow.workload.simai.layers import Workload


def run(
    workload: Workload,
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    seeds: int | None = None,
    record_traffic: bool = False,
    on_progress: OnProgress = ignore_progress,
) -> RunResult:
    """Simulate one training step of a SimAI workload.

    Parameters
    ----------
    workload : From `read_workload`, `collective_workload` or `training_workload`.
    fabric : By default, the usual one for the workload's GPU count.
    settings, seeds, record_traffic, on_progress : As for `bench`.

    Returns
    -------
    The total time and its parts, and a row in `ops` for each collective.

    Raises
    ------
    InputError
        If the workload does not fit the fabric, is over a limit, or faults cut the fabric.

    Examples
    --------
    >>> import simflow
    >>> workload = simflow.collective_workload("allreduce", tp=8, dp=4, sizes=["64M"])
    >>> (op,) = simflow.run(workload).ops
    >>> op.group_size, op.servers_spanned
    (4, 4)
    """

    def on(cluster: Cluster) -> RunResult:
        compiled = compile_workload(workload, cluster)
        if record_traffic:
            check_exportable(compiled.graph, cluster)
        simulation = simulate(compiled.graph, cluster)
        result = run_result(compiled, simulation, record_traffic)
        return result if seeds else with_collision_note(result, result.ops, simulation)

    fabric = fabric or fabric_for_workload(workload, {})
    return over_seeds(Cluster(fabric, settings or Settings(), on_progress), seeds, on)
