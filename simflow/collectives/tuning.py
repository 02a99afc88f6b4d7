"""The settings of NCCL and of nccl-tests that change what a collective does."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from simflow.errors import InputError, quoted
from simflow.names import Algorithm, Average, Collective, DataType, Name, Protocol, Reduction

MAX_CHANNELS = 64
MAX_QUEUE_PAIRS = 128
NEWEST_RELEASE = (2, 30)

N = TypeVar("N", bound=Name)


@dataclass(frozen=True)
class Tuning:
    algorithms: Mapping[Collective, frozenset[Algorithm]] = field(default_factory=dict)
    """Those allowed, for the collectives that are restricted."""
    protocols: Mapping[Collective, frozenset[Protocol]] = field(default_factory=dict)
    min_channels: int = 1
    max_channels: int = MAX_CHANNELS
    min_ctas: int = 1
    """Unlike the two above, these two hold for NVLS as well."""
    max_ctas: int = MAX_CHANNELS
    buffer_bytes: int | None = None
    """None leaves it to the network plugin. So it does for the chunks below."""
    network_chunk_bytes: int | None = None
    nvls_chunk_bytes: int | None = None
    nvls_tree_chunk_bytes: int | None = None
    plugin: bool = True
    """Whether a network's own plugin changes NCCL's defaults and choices."""
    nvls: bool = True
    nvls_tree: bool = True
    pat: bool = True
    sharp: bool = False
    cross_nic: int = 2
    pxn: bool = True
    queue_pairs: int = 1
    channels_per_network_peer: int | None = None
    release: tuple[int, int] | None = None
    """None if it is not known."""
    data_type: DataType = DataType.FLOAT
    reduction: Reduction = Reduction.SUM
    average: Average = Average.AVG
    iterations: int = 20
    gpus_per_thread: int = 1
    cuda_graph: bool = False

    def before(self, major: int, minor: int) -> bool:
        """Whether the release is older than that one."""
        return (self.release or NEWEST_RELEASE) < (major, minor)

    def for_version(self, version: str | None) -> "Tuning":
        """With the rules of that release of NCCL, and without the algorithms that came later."""
        match = re.match(r"(\d{1,3})\.(\d{1,3})", version or "")
        if match is None:
            return self
        release = (int(match[1]), int(match[2]))
        return replace(
            self,
            release=release,
            pxn=self.pxn and release >= (2, 12),
            nvls=self.nvls and release >= (2, 17),
            nvls_tree=self.nvls_tree and release >= (2, 18),
            pat=self.pat and release >= (2, 23),
        )


# Each variable's field, and its least and greatest value.
_COUNTS = {
    "MIN_NCHANNELS": ("min_channels", 1, MAX_CHANNELS),
    "MIN_CTAS": ("min_ctas", 1, MAX_CHANNELS),
    "MIN_NRINGS": ("min_channels", 1, MAX_CHANNELS),
    "MAX_NCHANNELS": ("max_channels", 1, MAX_CHANNELS),
    "MAX_CTAS": ("max_ctas", 1, MAX_CHANNELS),
    "MAX_NRINGS": ("max_channels", 1, MAX_CHANNELS),
    "BUFFSIZE": ("buffer_bytes", 64 << 10, 1 << 30),
    "IB_QPS_PER_CONNECTION": ("queue_pairs", 1, MAX_QUEUE_PAIRS),
    "NCHANNELS_PER_NET_PEER": ("channels_per_network_peer", 1, MAX_CHANNELS),
    "P2P_NET_CHUNKSIZE": ("network_chunk_bytes", 1 << 10, 1 << 30),
    "NVLS_CHUNKSIZE": ("nvls_chunk_bytes", 16 << 10, 1 << 30),
    "NVLSTREE_MAX_CHUNKSIZE": ("nvls_tree_chunk_bytes", 16 << 10, 1 << 30),
}
_SWITCHES = {
    "NVLS_ENABLE": "nvls",
    "PAT_ENABLE": "pat",
    "COLLNET_ENABLE": "sharp",
    "P2P_PXN_LEVEL": "pxn",
}
# Logging, bootstrap, addressing and error recovery; and how a message is dealt over queue pairs,
# which gives each an equal share either way.
_NO_EFFECT = re.compile(
    r"DEBUG.*|SOCKET_(IFNAME|FAMILY)|COMM_ID|HOSTID|IB_(TIMEOUT|RETRY_CNT|GID_INDEX|ADDR_.*|PKEY)"
    r"|IB_SPLIT_DATA_ON_QPS|TOPO_DUMP_FILE|GRAPH_DUMP_FILE|VERSION|HOME|ROOT|TESTS_.*|RAS_.*"
    r"|ASYNC_ERROR_HANDLING|BLOCKING_WAIT|CUMEM_.*|SET_THREAD_NAME|CONF_FILE"
)
_DEFAULTS = {"IB_DISABLE": "0", "P2P_DISABLE": "0", "SHM_DISABLE": "0", "IB_MERGE_NICS": "1"}


def tuning_from(variables: Mapping[str, str], base: Tuning) -> tuple[Tuning, list[str]]:
    """Apply `NCCL_*` variables. Also returns those that may change timing and are not modelled."""
    changes: dict[str, Any] = {}
    not_modelled = []
    for variable, text in variables.items():
        name, value = variable.upper().removeprefix("NCCL_"), text.strip()
        if name == "ALGO":
            changes["algorithms"] = allowed_by_collective(value, Algorithm)
        elif name == "PROTO":
            changes["protocols"] = allowed_by_collective(value, Protocol)
        elif name in _COUNTS:
            key, least, greatest = _COUNTS[name]
            count = _integer(name, value)
            if least <= count <= greatest:
                changes[key] = count
            elif count:  # 0 leaves the choice to NCCL.
                not_modelled.append(f"NCCL_{name}={value} (outside {least} to {greatest})")
        elif name in _SWITCHES:
            changes[_SWITCHES[name]] = _integer(name, value) != 0
        elif name == "CROSS_NIC":
            changes["cross_nic"] = min(abs(_integer(name, value)), 2)
        elif name == "PXN_DISABLE":
            if _integer(name, value):
                changes["pxn"] = False
        elif not _NO_EFFECT.fullmatch(name) and _DEFAULTS.get(name) != value:
            not_modelled.append(f"NCCL_{name}={value[:60]}")
    return replace(base, **changes), not_modelled


def allowed_by_collective(text: str, kind: type[N]) -> dict[Collective, frozenset[N]]:
    """NCCL's lists: `Ring,Tree`, `^LL128`, or `ring;allreduce:tree`."""
    allowed: dict[Collective, frozenset[N]] = {}
    for part in filter(str.strip, text.split(";")):
        scope, _, names = part.strip().rpartition(":")
        listed = frozenset(kind.parse(name) for name in names.lstrip("^").split(",") if name)
        chosen = frozenset(kind) - listed if names.startswith("^") else listed
        allowed |= dict.fromkeys([Collective.parse(scope)] if scope else Collective, chosen)
    return allowed


def _integer(name: str, value: str) -> int:
    if not re.fullmatch(r"-?\d{1,12}|0[xX][0-9a-fA-F]{1,10}", value, re.ASCII):
        raise InputError(f"NCCL_{name} is {quoted(value)}", "Give a whole number")
    return int(value, 16 if "x" in value.lower() else 10)
