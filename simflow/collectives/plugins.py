"""What a network's plugin changes in NCCL: its buffers, the latency that its tuner assumes, and
on AWS the choice itself. The figures are from aws-ofi-nccl's platform-aws.cpp."""

import math
import tomllib
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from simflow.hardware.gpus import Architecture
from simflow.names import Algorithm, Collective, NicKind, Protocol
from simflow.topology.fabric import Fabric

_LEAST_TUNED_SERVERS = 3
_FIRST_POWER = 10


class Choice(NamedTuple):
    algorithm: Algorithm
    protocol: Protocol


class Plugin(NamedTuple):
    """The defaults are those of NCCL's own transport."""

    platform: str = ""
    latency_us: float = 0
    buffer_bytes: int = 4 << 20
    network_chunk_bytes: int | None = None
    nvls_chunk_bytes: int | None = None

    def choice(self, collective: Collective, ranks: int, servers: int, size: int) -> Choice | None:
        """By the table's nearest rank count. None leaves it to NCCL."""
        tables = _tuner_tables()
        rows = tables.get(self.platform, {}).get(collective, {}).get(str(ranks // servers))
        if rows is None or servers < _LEAST_TUNED_SERVERS:
            return None
        row = rows[min(rows, key=lambda listed: abs(math.log2(int(listed) / ranks)))]
        letter = row[min(max(size.bit_length() - 1 - _FIRST_POWER, 0), len(row) - 1)]
        names = tables["letters"].get(letter, "").split()
        return Choice(Algorithm(names[0]), Protocol(names[1])) if names else None


def plugin_of(fabric: Fabric, nic_gbs: float) -> Plugin:
    """An instance type follows from its GPU, and from its NICs where two have the same GPU."""
    gpu = fabric.gpu_type
    if fabric.nic_kind is not NicKind.EFA or gpu.arm_host:
        return Plugin()
    platform, latency_us = {
        Architecture.AMPERE: ("p4d", 75),
        Architecture.HOPPER: ("p5en", 35) if nic_gbs == 25 else ("p5", 75),
        Architecture.BLACKWELL: ("p6-b300" if gpu.name == "B300" else "p6", 35),
    }.get(gpu.architecture, ("", 0))
    if not platform:
        return Plugin()
    nvls_chunk_bytes = None if platform == "p4d" else 512 << 10
    return Plugin(platform, latency_us, 8 << 20, 512 << 10, nvls_chunk_bytes)


@cache
def _tuner_tables() -> dict[str, Any]:
    file = resources.files("simflow.hardware").joinpath("data/aws_tuner.toml")
    return tomllib.loads(file.read_text(encoding="utf-8"))
