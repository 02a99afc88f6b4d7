"""What a fabric is designed for: a training step, one collective, or a SimAI workload."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from simflow.analysis.benchmark import bench_result
from simflow.analysis.bottlenecks import Explainer
from simflow.analysis.training import CHARGED_TO, train_result
from simflow.analysis.workload import run_result
from simflow.engine.cluster import Cluster
from simflow.engine.settings import Settings
from simflow.engine.simulate import simulate
from simflow.errors import InputError
from simflow.names import Collective, flag
from simflow.results.collectives import TierLoad
from simflow.topology.options import Design, FabricOptions, design_of
from simflow.training.job import job_of
from simflow.training.model.roofline import built_in_constants
from simflow.training.setup import TrainingSetup, read_job_inputs, unused_notes
from simflow.units import format_size, parse_size
from simflow.workload.benchmark import compile_benchmark
from simflow.workload.simai.graph import compile_workload
from simflow.workload.simai.layers import GroupCollective, Workload

_TIER_NAMES = {
    "NIC": "NICs",
    "tier 1-2": "leaf uplinks",
    "tier 2-3": "spine uplinks",
    "tier 3-4": "links between sites",
    "local": "links inside groups",
    "global": "links between groups",
}
_BUSY, _TIE = 0.5, 0.98
_LEAST_EXPOSED = 0.005


class Timed(NamedTuple):
    time_s: float
    limit: str
    notes: Sequence[str]


class FabricWork(NamedTuple):
    title: str
    hardware: dict[str, Any]
    """The fabric's options that were given."""
    settings: Settings
    design_with: Callable[[FabricOptions], Design]
    run_on: Callable[[Cluster], Timed]
    tokens: int | None = None
    inputs: Sequence[str] = ()


def work_of(
    workload: Workload | None,
    collective: str | None,
    size: int | str | None,
    settings: Settings,
    options: dict[str, Any],
) -> FabricWork:
    options = {name: value for name, value in options.items() if value is not None}
    of_job = [name for name in options if name not in ("gpus", *FabricOptions.__annotations__)]
    given = {"a workload": workload, "--collective": collective or size is not None}
    given |= {flag("from" if name == "script" else name): True for name in of_job[:1]}
    if len(named := [name for name, is_given in given.items() if is_given]) != 1:
        cause = f"both {named[0]} and {named[1]} were given" if named else "no work was given"
        raise InputError(cause, "Give a job such as --model, a --collective, or a workload file")
    if of_job:
        return _training(settings, options)
    if (gpus := options.pop("gpus", workload and workload.gpus)) is None:
        raise InputError("a design needs the number of GPUs", "Give --gpus N")
    title, run_on = _replay(workload) if workload else _benchmark(collective, size)
    return FabricWork(title, options, settings, lambda own: design_of(gpus, own), run_on)


def _training(settings: Settings, options: dict[str, Any]) -> FabricWork:
    inputs = read_job_inputs(None, settings, options)
    if inputs.gpus is None and "dp" not in inputs.request.options:
        raise InputError("a design needs the number of GPUs", "Give --gpus N")
    job, assumed = job_of(inputs.request.options, inputs.gpus)
    gpus, request = job.layout.gpus, inputs.request
    notes = [*inputs.hardware(gpus)[1], *assumed, *unused_notes(job, request.given)]

    def design_with(own: FabricOptions) -> Design:
        design = inputs._replace(fabric_options=own).hardware(gpus)[0]
        assert isinstance(design, Design)
        return design

    def run_on(cluster: Cluster) -> Timed:
        setup = TrainingSetup(job, cluster, request, notes, built_in_constants())
        result = train_result(setup, step := setup.simulate())
        too_large = [
            f"This layout needs {result.needed_memory_gb:,.0f} GiB of a GPU's "
            f"{result.gpu_memory_gb:,.0f}, so it would not run. `simflow plan` finds one that fits."
        ]
        own, limit = [*too_large * result.oom, *result.warnings], "compute"
        remote = [each for each in result.messages if each.servers_spanned > 1]
        exposed_s = {CHARGED_TO[each.group]: 0.0 for each in remote}
        part = max(exposed_s, key=result.breakdown_s.__getitem__, default=None)
        if part and (share := result.breakdown_s[part] / result.step_time_s) >= _LEAST_EXPOSED:
            of_part = (each for each in remote if CHARGED_TO[each.group] == part)
            longest = max(of_part, key=lambda each: each.count * each.time_us)
            sent = GroupCollective(longest.collective, longest.group, longest.bytes)
            transfer = cluster.transfer(step.ranks.communication(sent, step.graph.stages))
            assert transfer is not None
            tiers = Explainer(cluster).tiers(transfer, None, longest.time_us)
            limit = f"{part.upper()} on {_busiest(tiers)}, exposed for {share:.1%}"
        return Timed(result.step_time_s, limit, own)

    sizes = (f"{name.upper()} {job.options[name]:,}" for name in ("tp", "cp", "ep", "pp", "dp"))
    layout = ", ".join(text for text in sizes if not text.endswith(" 1"))
    title = f"a step of {request.model or 'this model'}{f' ({layout})' * bool(layout)}"
    tokens, hardware = job.batch.global_batch * job.batch.seq, dict(inputs.fabric_options)
    return FabricWork(title, hardware, inputs.settings, design_with, run_on, tokens, request.inputs)


def _benchmark(name: str | None, size: int | str | None) -> tuple[str, Callable[[Cluster], Timed]]:
    if name is None or size is None:
        raise InputError("--collective and --size go together", "Give both")
    collective, size_bytes = Collective.parse(name), parse_size(size)

    def run_on(cluster: Cluster) -> Timed:
        benchmark = compile_benchmark(collective, [size_bytes], cluster)
        result = bench_result(benchmark, simulate(benchmark.graph, cluster))
        return Timed(result.rows[0].time_us / 1e6, _busiest(result.rows[0].tiers), result.warnings)

    return f"{collective} of {format_size(size_bytes)}", run_on


def _replay(workload: Workload) -> tuple[str, Callable[[Cluster], Timed]]:
    def run_on(cluster: Cluster) -> Timed:
        compiled = compile_workload(workload, cluster)
        result, limit = run_result(compiled, simulate(compiled.graph, cluster)), "compute"
        by_limit = Counter[str]()
        for op in result.ops:
            by_limit[f"{op.group.upper()} on {_busiest(op.tiers)}"] += round(op.time_us)
        if sum(result.exposed_us.values()) > _LEAST_EXPOSED * result.total_us and by_limit:
            limit = by_limit.most_common(1)[0][0]
        return Timed(result.total_us / 1e6, limit, result.warnings)

    return workload.path or "the workload", run_on


def _busiest(tiers: Sequence[TierLoad]) -> str:
    """The lowest of those that are about as busy as any."""
    most = max((each.peak_utilization for each in tiers), default=0)
    if most < _BUSY:
        return "latency or NCCL's kernels"
    name = next(each.tier for each in tiers if each.peak_utilization >= _TIE * most)
    return _TIER_NAMES.get(name, name)
