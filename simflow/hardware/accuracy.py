"""How well each kind of prediction has matched measurements from sites left out of the fit."""

import math
import tomllib
from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from simflow.names import Collective, Intra, NicKind

BAND_NAMES = ("< 1 MiB", "1-64 MiB", "> 64 MiB")
USUAL_KINDS = ("one NVSwitch server", "InfiniBand or RoCE")
"""The kinds of cluster that are predicted best."""
# Beyond the largest measured run. No measurement can check this, so it is a convention.
_WIDER_A_DOUBLING = 0.2


def band_of(size_bytes: int) -> int:
    return (size_bytes >= 1 << 20) + (size_bytes > 64 << 20)


def cluster_kind(intra: Intra, nic_kind: NicKind, servers: int, domains: int) -> str:
    """The class of cluster under which a prediction's error is looked up."""
    if domains > 1 and nic_kind not in (NicKind.IB, NicKind.ROCE):
        return {NicKind.SLINGSHOT: "Slingshot"}.get(nic_kind, nic_kind.upper())
    if intra is not Intra.SWITCH:
        return "PCIe" if intra is Intra.PCIE else "NVLink mesh"
    if servers > domains:
        return "NVL72"
    return "InfiniBand or RoCE" if domains > 1 else "one NVSwitch server"


def spread_band_of(size_bytes: int, ranks: int) -> int:
    """On many GPUs a large size is still bound by latency, and as uncertain as a middle one."""
    return min(band_of(size_bytes), 1 + (size_bytes > ranks << 20))


class ExpectedError(NamedTuple):
    median: float
    p90: float


class Validation(NamedTuple):
    """What is known of one collective on one kind of cluster."""

    sites: int = 0
    most_gpus: int = 0
    architectures: Sequence[str] = ()
    algorithms: Sequence[str] = ()
    bands: Sequence[int] = ()
    """Those that hold a measured size."""
    median: Sequence[float] = ()
    """By `spread_band_of`. So is `p90`."""
    p90: Sequence[float] = ()

    def error_at(self, size_bytes: int, ranks: int) -> ExpectedError | None:
        if band_of(size_bytes) not in self.bands:
            return None
        band = spread_band_of(size_bytes, ranks)
        wider = 1 + _WIDER_A_DOUBLING * max(math.log2(ranks / self.most_gpus), 0)
        return ExpectedError(round(self.median[band] * wider, 3), round(self.p90[band] * wider, 3))


def validation_of(kind: str, collective: Collective) -> Validation:
    return Validation(**_table().get(kind, {}).get(collective, {}))


def undetermined_constants() -> list[str]:
    """The keys of the built-in profile that no published run determines."""
    return list(_table()["undetermined"])


@cache
def _table() -> dict[str, Any]:
    file = resources.files(__package__).joinpath("data/accuracy.toml")
    return tomllib.loads(file.read_text(encoding="utf-8"))
