"""The servers that people commonly have, besides each GPU type's usual one."""

import tomllib
from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from simflow.hardware.gpus import GpuType
from simflow.names import NicKind

_FULL_SERVER = 8


class NetworkBuild(NamedTuple):
    nics: int
    """That a run's GPUs use in each server."""
    gbps: float
    kind: NicKind | None
    """None for InfiniBand or RoCE."""
    instances: tuple[str, ...]


class Inside(NamedTuple):
    name: str
    options: dict[str, Any]


def networks_for(gpu: GpuType, is_card: bool, gpus_used: int) -> Iterator[NetworkBuild]:
    for row in _rows("network", gpu, is_card, gpus_used):
        kind = NicKind(row["kind"]) if "kind" in row else None
        for nics in row["nics"]:
            used = min(nics, gpus_used * max(nics // _FULL_SERVER, 1))
            yield NetworkBuild(used, row["nic"], kind, tuple(row.get("instances", ())))


def insides_for(gpu: GpuType, is_card: bool, gpus_used: int) -> Iterator[Inside]:
    for row in _rows("inside", gpu, is_card, gpus_used):
        if ("card" in row["gpus"]) == is_card:
            yield Inside(row["name"], row["options"])


def _rows(table: str, gpu: GpuType, is_card: bool, gpus_used: int) -> Iterator[dict[str, Any]]:
    names = {gpu.name, gpu.architecture.value, *["card"] * is_card}
    for row in _tables()[table]:
        if names & set(row["gpus"]) and gpus_used <= row.get("most_gpus", gpus_used):
            yield row


@cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(
        resources.files(__package__).joinpath("data/builds.toml").read_text("utf-8")
    )
