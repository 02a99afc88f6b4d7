"""What many cases need: fabrics, profiles and workloads. Each is made once, on the client."""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from simflow.engine.settings import Settings
from simflow.errors import InputError
from simflow.files import StrPath, read_text
from simflow.hardware.gpus import DEFAULT_GPU_TYPE, load_gpu_type
from simflow.hardware.profiles import load_profile
from simflow.study.sweep.identity import digest, own_identity
from simflow.topology.fabric import Fabric
from simflow.topology.formats.simai import read_topology
from simflow.topology.generate import fabric_of
from simflow.topology.options import Design
from simflow.workload.simai.file import read_workload

T = TypeVar("T")

MOST_KEPT = 16
"""Of each kind that may be large."""
_MOST_SMALL = 256
_MAX_LOG_MIB = 512


class Shared:
    """Each has a key that follows from its content. It is made when a case first runs on it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._recipes: dict[str, Callable[[], Any]] = {}
        self.fetch = _remembered(lambda key: self._recipes[key](), MOST_KEPT)
        self.topology = _remembered(read_topology, MOST_KEPT)
        self.placement = _remembered(lambda name: Settings(placement=name).placement, MOST_KEPT)
        self.calibrated = _remembered(self._calibrated, _MOST_SMALL)
        self._workload = _remembered(lambda path: _keyed(read_workload(path)), MOST_KEPT)
        self._profile = _remembered(lambda path: _keyed(load_profile(path)), _MOST_SMALL)
        self._content_key = lru_cache(MOST_KEPT)(lambda fabric: digest(*_contents(fabric)))

    def fabric_key(self, hardware: Fabric | Design) -> str:
        if isinstance(hardware, Design):
            return self._offer(digest(hardware), lambda: fabric_of(hardware))
        return self._offer(self._content_key(hardware), lambda: hardware)

    def profile_key(self, path: StrPath) -> str:
        key, profile = self._profile(path)
        return self._offer(key, lambda: profile)

    def workload_key(self, path: StrPath) -> tuple[str, int | None]:
        """With its GPUs."""
        key, workload = self._workload(path)
        return self._offer(key, lambda: workload), workload.gpus

    def _offer(self, key: str, make: Callable[[], Any]) -> str:
        self._recipes[key] = self._recipes.pop(key, make)
        if len(self._recipes) > MOST_KEPT:  # A task is run or sent before the next is made.
            del self._recipes[next(iter(self._recipes))]
        return key

    def _calibrated(
        self, logs: tuple[str, ...], start: str | Path, server: tuple[tuple[str, Any], ...]
    ) -> Path:
        """The profile that fits these logs. It is kept on disk for the next run."""
        from simflow.api.calibrate import calibrate
        from simflow.api.calibrate_step import calibrate_step
        from simflow.measure.logs.megatron_log import is_megatron_log

        hardware = dict(server)
        gpu_type = load_gpu_type(str(hardware.get("gpu_type", DEFAULT_GPU_TYPE)))
        texts = [digest(read_text(log, _MAX_LOG_MIB)) for log in logs]
        key = digest(own_identity(), texts, self._profile(start)[0], server, gpu_type)
        path = self._folder / f"calibration-{key[:16]}.toml"
        if not path.exists():
            if len(logs) == 1 and is_megatron_log(logs[0]):
                calibrate_step(logs[0], path, None, Settings(profile=start), **hardware)
            else:
                calibrate(list(logs), path, None, Settings(profile=start), **hardware)
        return path


def _remembered(make: Callable[..., T], most: int) -> Callable[..., T]:
    """A refusal is remembered too, or each case would read the bad file again."""

    @lru_cache(most)
    def outcome(*arguments: Any) -> T | InputError:
        try:
            return make(*arguments)
        except InputError as error:
            return error

    def recall(*arguments: Any) -> T:
        if isinstance(made := outcome(*arguments), InputError):
            raise made.with_traceback(None)
        return made

    return recall


def _keyed(value: T) -> tuple[str, T]:
    return digest(value), value


def _contents(value: Any) -> Iterator[object]:
    """The text of a large array leaves out its middle."""
    if is_dataclass(value):
        for each in fields(value):
            yield from _contents(getattr(value, each.name))
    else:
        yield value.tobytes() if isinstance(value, np.ndarray) else value
