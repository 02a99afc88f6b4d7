"""What many cases need: fabrics, profiles and workloads. Each is made once, on the client."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from simflow.engine.settings import Settings
from simflow.files import StrPath, read_text
from simflow.hardware.profiles import load_profile
from simflow.study.identity import digest, own_identity
from simflow.topology.fabric import Fabric
from simflow.topology.generate import fabric_of
from simflow.topology.options import Design
from simflow.topology.simai_file import read_topology
from simflow.workload.simai_file import read_workload
from simflow.workload.trace import Workload

_MOST_RECIPES = 256
_MOST_FILES = 16
_MAX_LOG_MIB = 512


class Shared:
    """Each has a key that follows from its content. It is made when a case first runs on it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._recipes: dict[str, Callable[[], Any]] = {}
        self.topology = lru_cache(_MOST_FILES)(read_topology)
        self.workload = lru_cache(_MOST_FILES)(self._workload)
        self.profile = lru_cache(_MOST_RECIPES)(self._profile)
        self._content_key = lru_cache(_MOST_FILES)(_content_key)
        self._log_key = lru_cache(_MOST_RECIPES)(lambda log: digest(read_text(log, _MAX_LOG_MIB)))
        self.fetch = lru_cache(_MOST_FILES)(lambda key: self._recipes[key]())

    def offer(self, key: str, make: Callable[[], Any]) -> str:
        self._recipes[key] = self._recipes.pop(key, make)
        if len(self._recipes) > _MOST_RECIPES:
            del self._recipes[next(iter(self._recipes))]
        return key

    def fabric_key(self, hardware: Fabric | Design) -> str:
        if isinstance(hardware, Design):
            return self.offer(digest(hardware), lambda: fabric_of(hardware))
        return self.offer(self._content_key(hardware), lambda: hardware)

    def calibrated(self, logs: list[str], settings: Settings, hardware: Mapping[str, Any]) -> Path:
        """The profile that fits these logs. It is kept on disk for the next run."""
        from simflow.measure.calibrate import calibrate
        from simflow.measure.calibrate_step import calibrate_step
        from simflow.measure.megatron_log import is_megatron_log

        start = self.profile(settings.profile)[0]
        key = digest(own_identity(), [*map(self._log_key, logs)], start, sorted(hardware.items()))
        path = self._folder / f"calibration-{key[:16]}.toml"
        if not path.exists():
            plain = Settings(profile=settings.profile)
            if len(logs) == 1 and is_megatron_log(logs[0]):
                calibrate_step(logs[0], path, None, plain, **hardware)
            else:
                calibrate(logs, path, None, plain, **hardware)
        return path

    def _workload(self, path: StrPath) -> tuple[str, Workload]:
        workload = read_workload(path)
        return digest(workload), workload

    def _profile(self, name_or_path: StrPath) -> tuple[str, Any]:
        profile = load_profile(name_or_path)
        return digest(profile.values()), profile


def _content_key(fabric: Fabric) -> str:
    arrays = (fabric.node_kind, fabric.cables.ends, fabric.cables.gbps, fabric.cables.latency_us)
    return digest(repr(fabric), *(array.tobytes() for array in arrays))
