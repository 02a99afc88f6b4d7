"""Simulate GPU-cluster collectives on a flow engine.

The names in `__all__` are the public interface; the modules behind them are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from simflow.engine.bench import bench
    from simflow.engine.flows import run_flows
    from simflow.engine.run import run
    from simflow.engine.settings import Settings
    from simflow.engine.train import train, training_workload
    from simflow.errors import InputError
    from simflow.measure.calibrate import calibrate
    from simflow.measure.calibrate_step import calibrate_step
    from simflow.measure.compare import compare
    from simflow.results.calibration import Calibration, StepCalibration
    from simflow.results.collectives import BenchResult, RunResult
    from simflow.results.comparison import Comparison
    from simflow.results.flows import FlowsResult
    from simflow.results.sharing import ShareResult
    from simflow.results.study import PlanResult, SweepResult
    from simflow.results.training import TrainResult
    from simflow.study.plan import plan
    from simflow.study.share import share
    from simflow.study.sweep import sweep
    from simflow.topology.export import to_networkx
    from simflow.topology.fabric import Fabric
    from simflow.topology.generate import build_fabric
    from simflow.topology.simai_file import read_topology, write_topology
    from simflow.topology.summary import FabricSummary, summarize
    from simflow.workload.micro import collective_workload
    from simflow.workload.simai_file import read_workload, write_workload
    from simflow.workload.trace import Workload

__version__ = "0.1.0"

__all__ = [
    "BenchResult",
    "Calibration",
    "Comparison",
    "Fabric",
    "FabricSummary",
    "FlowsResult",
    "InputError",
    "PlanResult",
    "RunResult",
    "Settings",
    "ShareResult",
    "StepCalibration",
    "SweepResult",
    "TrainResult",
    "Workload",
    "bench",
    "build_fabric",
    "calibrate",
    "calibrate_step",
    "collective_workload",
    "compare",
    "plan",
    "read_topology",
    "read_workload",
    "run",
    "run_flows",
    "share",
    "summarize",
    "sweep",
    "to_networkx",
    "train",
    "training_workload",
    "write_topology",
    "write_workload",
]

# Imported on first use, so that a command pays only for the libraries that it needs.
_NAMES_IN = {
    "engine.bench": ("bench",),
    "engine.flows": ("run_flows",),
    "engine.run": ("run",),
    "engine.settings": ("Settings",),
    "engine.train": ("train", "training_workload"),
    "errors": ("InputError",),
    "measure.calibrate": ("calibrate",),
    "measure.calibrate_step": ("calibrate_step",),
    "measure.compare": ("compare",),
    "results.calibration": ("Calibration", "StepCalibration"),
    "results.collectives": ("BenchResult", "RunResult"),
    "results.comparison": ("Comparison",),
    "results.flows": ("FlowsResult",),
    "results.training": ("TrainResult",),
    "results.sharing": ("ShareResult",),
    "results.study": ("PlanResult", "SweepResult"),
    "study.plan": ("plan",),
    "study.share": ("share",),
    "study.sweep": ("sweep",),
    "topology.export": ("to_networkx",),
    "topology.fabric": ("Fabric",),
    "topology.generate": ("build_fabric",),
    "topology.simai_file": ("read_topology", "write_topology"),
    "topology.summary": ("FabricSummary", "summarize"),
    "workload.micro": ("collective_workload",),
    "workload.simai_file": ("read_workload", "write_workload"),
    "workload.trace": ("Workload",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_IN.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
