"""Reads the jobs that share a fabric. Each is a case of a matrix."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from simflow.engine.settings import Settings
from simflow.errors import InputError, quoted
from simflow.files import StrPath
from simflow.hardware.congestion import MODELLED_KEYS
from simflow.hardware.profiles import Profile
from simflow.names import flag
from simflow.study.sweep.cases import Cases
from simflow.study.sweep.inputs import Shared
from simflow.study.sweep.keys import FABRIC_KEYS, count_of
from simflow.study.sweep.matrix import Matrix, read_matrix
from simflow.study.sweep.runner import Benchmark, Training
from simflow.topology.fabric import Fabric
from simflow.topology.fault_options import Faults
from simflow.workload.simai.layers import Workload

MAX_JOBS = 256

_COMMON_KEYS = (
    "topo",
    "hosts",
    "server_topo",
    *FABRIC_KEYS,
    *Faults.model_fields,
    "routing",
    "seed",
    "engine",
    "cc",
    "conf",
    "congestion",
    *MODELLED_KEYS,
)


class ListedJob(NamedTuple):
    name: str
    work: Training | Benchmark | Workload
    settings: Settings
    profile: Profile | None
    notes: list[str]


def jobs_of(matrix: Matrix, fabric: Fabric, settings: Settings) -> Iterator[ListedJob]:
    """`settings` fill in what a job leaves out."""
    if matrix.count > MAX_JOBS:
        raise InputError(f"it has {matrix.count:,} jobs, over the limit of {MAX_JOBS}", "Use fewer")
    shared, seen = Shared(), Counter[str]()
    shared.topology = lambda *_: fabric
    cases = Cases(
        matrix, {key: getattr(settings, key) for key in settings.model_fields_set}, shared
    )
    for number, inputs in enumerate(matrix.cases(), 1):
        name = stem = inputs.get("name") or inputs.get("id") or f"job {number}"
        while seen[name]:
            seen[stem] += 1
            name = f"{stem} ({seen[stem]})"
        seen[name] += 1
        with in_job(name):
            case = cases.prepared(_on_common_fabric(inputs))
        work = shared.fetch(case.work) if isinstance(case.work, str) else case.work
        profile = shared.fetch(case.profile) if case.profile else None
        yield ListedJob(name, work, case.settings, profile, case.notes)


def files_of(path: StrPath) -> set[str]:
    """A file of jobs, and those that it names."""
    return Cases(read_matrix(path), {}, Shared()).files


@contextmanager
def in_job(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        place = ", line ".join(str(each) for each in (error.path, error.line) if each)
        cause = f"job {quoted(name)}: {f'{place}: ' * bool(place)}{error.cause}"
        raise InputError(cause, error.fix) from None


def _on_common_fabric(inputs: dict[str, str]) -> dict[str, str]:
    if common := [key for key in _COMMON_KEYS if key in inputs]:
        key = common[0]
        option = f"--congestion {key}=VALUE" if key in MODELLED_KEYS else flag(key)
        raise InputError(f"{key} is the same for all jobs", f"Give it as an option: {option}")
    if "gpus" in inputs:
        if "job_gpus" in inputs:
            raise InputError("both gpus and job_gpus are given", "Keep gpus, the job's size")
        inputs["job_gpus"] = str(count_of("gpus", inputs.pop("gpus")))
    return inputs | {"topo": "the common fabric"}
