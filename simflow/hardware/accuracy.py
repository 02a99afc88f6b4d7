"""How well each kind of prediction has matched measurements from sites left out of the fit."""

import tomllib
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from simflow.names import Collective, Intra, NicKind

BAND_NAMES = ("< 1 MiB", "1-64 MiB", "> 64 MiB")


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


class Validation(NamedTuple):
    """What is known of one collective on one kind of cluster."""

    errors: tuple[float | None, ...] = (None,) * len(BAND_NAMES)
    sites: int = 0
    most_gpus: int = 0
    architectures: tuple[str, ...] = ()
    algorithms: tuple[str, ...] = ()


def validation_of(kind: str, collective: Collective) -> Validation:
    table = _table().get(kind, {}).get(collective)
    if table is None:
        return Validation()
    errors = tuple(table["errors"].get(band) for band in BAND_NAMES)
    lists = (tuple(table[name]) for name in ("architectures", "algorithms"))
    return Validation(errors, table["sites"], table["most_gpus"], *lists)


@cache
def _table() -> dict[str, Any]:
    file = resources.files(__package__).joinpath("data/accuracy.toml")
    return tomllib.loads(file.read_text(encoding="utf-8"))
