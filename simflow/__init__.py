"""Simulate GPU-cluster collectives on a flow engine.

The names in `__all__` are the public interface; the modules behind them are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from simflow.version import __version__ as __version__

if TYPE_CHECKING:
    from simflow.api.bench import bench
    from simflow.api.calibrate import calibrate
    from simflow.api.calibrate_step import calibrate_step
    from simflow.api.compare import compare
    from simflow.api.flows import run_flows
    from simflow.api.plan import plan
    from simflow.api.run import run
    from simflow.api.share import share
    from simflow.api.sweep import sweep
    from simflow.api.train import train, training_workload
    from simflow.engine.settings import Settings
    from simflow.errors import InputError
    from simflow.results.calibration import Calibration, StepCalibration
    from simflow.results.collectives import BenchResult, RunResult
    from simflow.results.comparison import Comparison
    from simflow.results.flows import FlowsResult
    from simflow.results.network import ShareResult
    from simflow.results.study import PlanResult, SweepResult
    from simflow.results.training import TrainResult
    from simflow.topology.fabric import Fabric
    from simflow.topology.formats.graphml import to_networkx
    from simflow.topology.formats.simai import read_topology, write_topology
    from simflow.topology.generate import build_fabric
    from simflow.topology.summary import FabricSummary, summarize
    from simflow.workload.simai.file import read_workload, write_workload
    from simflow.workload.simai.generate import collective_workload
    from simflow.workload.simai.layers import Workload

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
    "api.bench": ("bench",),
    "api.flows": ("run_flows",),
    "api.run": ("run",),
    "engine.settings": ("Settings",),
    "api.train": ("train", "training_workload"),
    "errors": ("InputError",),
    "api.calibrate": ("calibrate",),
    "api.calibrate_step": ("calibrate_step",),
    "api.compare": ("compare",),
    "results.calibration": ("Calibration", "StepCalibration"),
    "results.collectives": ("BenchResult", "RunResult"),
    "results.comparison": ("Comparison",),
    "results.flows": ("FlowsResult",),
    "results.training": ("TrainResult",),
    "results.network": ("ShareResult",),
    "results.study": ("PlanResult", "SweepResult"),
    "api.plan": ("plan",),
    "api.share": ("share",),
    "api.sweep": ("sweep",),
    "topology.formats.graphml": ("to_networkx",),
    "topology.fabric": ("Fabric",),
    "topology.generate": ("build_fabric",),
    "topology.formats.simai": ("read_topology", "write_topology"),
    "topology.summary": ("FabricSummary", "summarize"),
    "workload.simai.generate": ("collective_workload",),
    "workload.simai.file": ("read_workload", "write_workload"),
    "workload.simai.layers": ("Workload",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_IN.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
