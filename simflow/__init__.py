"""Simulate GPU-cluster collectives on a flow engine.

The names in `__all__` are the public interface; the modules behind them are not.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from simflow.version import __version__ as __version__

if TYPE_CHECKING:
    from simflow.api.bench import bench as bench
    from simflow.api.calibrate import calibrate as calibrate
    from simflow.api.calibrate_step import calibrate_step as calibrate_step
    from simflow.api.compare import compare as compare
    from simflow.api.design import design as design
    from simflow.api.flows import run_flows as run_flows
    from simflow.api.plan import plan as plan
    from simflow.api.replay import replay as replay
    from simflow.api.replay import trace_workload as trace_workload
    from simflow.api.run import run as run
    from simflow.api.scan import scan as scan
    from simflow.api.share import share as share
    from simflow.api.summarize import summarize as summarize
    from simflow.api.sweep import sweep as sweep
    from simflow.api.train import train as train
    from simflow.api.train import training_workload as training_workload
    from simflow.engine.settings import Settings as Settings
    from simflow.errors import InputError as InputError
    from simflow.results.acceptance import Scan as Scan
    from simflow.results.collectives import BenchResult as BenchResult
    from simflow.results.collectives import RunResult as RunResult
    from simflow.results.design import DesignResult as DesignResult
    from simflow.results.flows import FlowsResult as FlowsResult
    from simflow.results.measured import Calibration as Calibration
    from simflow.results.measured import Comparison as Comparison
    from simflow.results.measured import StepCalibration as StepCalibration
    from simflow.results.network import ShareResult as ShareResult
    from simflow.results.replay import ReplayResult as ReplayResult
    from simflow.results.study import PlanResult as PlanResult
    from simflow.results.study import SweepResult as SweepResult
    from simflow.results.training import TrainResult as TrainResult
    from simflow.topology.fabric import Fabric as Fabric
    from simflow.topology.formats.graphml import to_networkx as to_networkx
    from simflow.topology.formats.reading import read_topology as read_topology
    from simflow.topology.formats.simai import write_topology as write_topology
    from simflow.topology.generate import build_fabric as build_fabric
    from simflow.topology.summary import FabricSummary as FabricSummary
    from simflow.workload.simai.file import read_workload as read_workload
    from simflow.workload.simai.file import write_workload as write_workload
    from simflow.workload.simai.generate import collective_workload as collective_workload
    from simflow.workload.simai.layers import Workload as Workload

# Imported on first use, so that a command pays only for the libraries that it needs.
_NAMES_IN = {
    "api.bench": "bench",
    "api.calibrate": "calibrate",
    "api.calibrate_step": "calibrate_step",
    "api.compare": "compare",
    "api.design": "design",
    "api.flows": "run_flows",
    "api.plan": "plan",
    "api.replay": "replay trace_workload",
    "api.run": "run",
    "api.scan": "scan",
    "api.share": "share",
    "api.summarize": "summarize",
    "api.sweep": "sweep",
    "api.train": "train training_workload",
    "engine.settings": "Settings",
    "errors": "InputError",
    "results.acceptance": "Scan",
    "results.collectives": "BenchResult RunResult",
    "results.design": "DesignResult",
    "results.measured": "Calibration Comparison StepCalibration",
    "results.network": "ShareResult",
    "results.replay": "ReplayResult",
    "results.study": "PlanResult SweepResult",
    "results.flows": "FlowsResult",
    "results.training": "TrainResult",
    "topology.fabric": "Fabric",
    "topology.formats.graphml": "to_networkx",
    "topology.formats.reading": "read_topology",
    "topology.formats.simai": "write_topology",
    "topology.generate": "build_fabric",
    "topology.summary": "FabricSummary",
    "workload.simai.file": "read_workload write_workload",
    "workload.simai.layers": "Workload",
    "workload.simai.generate": "collective_workload",
}
_MODULE_OF = {name: module for module, names in _NAMES_IN.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*_MODULE_OF, "__version__"]
