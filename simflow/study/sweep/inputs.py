"""What many cases need: fabrics, profiles and workloads. Each is made once, on the client."""

from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from cachetools import LRUCache

from simflow.engine.settings import Settings
from simflow.errors import InputError
from simflow.files import StrPath
from simflow.hardware.prices import load_prices
from simflow.hardware.profiles import load_profile
from simflow.study.sweep.identity import digest
from simflow.topology.fabric import Fabric
from simflow.topology.formats.conf import read_conf
from simflow.topology.formats.reading import read_topology
from simflow.topology.generate import fabric_of
from simflow.topology.options import Design
from simflow.workload.simai.file import read_workload

T = TypeVar("T")

MOST_KEPT = 16
"""Of each kind that may be large."""
_MOST_SMALL = 256


def _refuse_to_calibrate(*_: object) -> Path:
    raise InputError("a job cannot calibrate", "Run calibrate, and give its profile")


class Shared:
    """Each has a key that follows from its content. It is made when a case first runs on it."""

    def __init__(self, calibrate: Callable[..., Path] = _refuse_to_calibrate) -> None:
        # A case is run or sent before the next is made, so only the latest recipes are needed.
        self._recipes: LRUCache[str, Callable[[], Any]] = LRUCache(MOST_KEPT)
        self.fetch = _remembered(lambda key: self._recipes[key](), MOST_KEPT)
        self.topology = _remembered(lambda path, own: read_topology(path, **dict(own)), MOST_KEPT)
        self.placement = _remembered(lambda name: Settings(placement=name).placement, MOST_KEPT)
        self.conf = _remembered(read_conf, _MOST_SMALL)
        self.prices = _remembered(load_prices, _MOST_SMALL)
        self.calibrated = _remembered(calibrate, _MOST_SMALL)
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
        self._recipes.setdefault(key, make)
        return key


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
