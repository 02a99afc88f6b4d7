"""The fixed vocabularies of the interface. Names ignore case, `-` and `_`."""

import difflib
from collections.abc import Iterable
from enum import StrEnum
from typing import Self

from simflow.errors import InputError, quoted


def folded(name: str) -> str:
    """The form in which names are compared."""
    return name.strip().lower().replace("-", "").replace("_", "")


def flag(name: str) -> str:
    """An option's name as it is typed."""
    return "--" + name.replace("_", "-")


def unknown_name(kind: str, name: object, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among `choices`, with the nearest one if any is near."""
    by_folded = {folded(choice): choice for choice in choices}
    nearest = difflib.get_close_matches(folded(str(name))[:64], by_folded, n=1)
    hint = f"Did you mean {by_folded[nearest[0]]}? " if nearest else ""
    listed = ", ".join(by_folded.values())
    return InputError(f"unknown {kind} {quoted(name)}", f"{hint}Choose from {listed}")


class Name(StrEnum):
    """An enumeration that accepts any spelling of its values."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return next((item for item in cls if folded(item) == folded(str(value))), None)

    @classmethod
    def parse(cls, name: str) -> Self:
        try:
            return cls(name)
        except ValueError:
            kind = "".join(f" {c}" if c.isupper() else c for c in cls.__name__).strip().lower()
            raise unknown_name(kind, name, cls) from None


class Collective(Name):
    ALLREDUCE = "allreduce"
    ALLGATHER = "allgather"
    REDUCESCATTER = "reducescatter"
    ALLTOALL = "alltoall"
    BROADCAST = "broadcast"
    REDUCE = "reduce"
    SENDRECV = "sendrecv"

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        # nccl-tests' programs are named all_reduce_perf, or all_reduce_perf_mpi.
        return super()._missing_(folded(str(value)).removesuffix("mpi").removesuffix("perf"))

    @property
    def program(self) -> str:
        """The one in nccl-tests that measures it."""
        words = {
            "allreduce": "all_reduce",
            "allgather": "all_gather",
            "reducescatter": "reduce_scatter",
        }
        return f"{words.get(self, self)}_perf"

    @property
    def splits_buffer(self) -> bool:
        """Whether the buffer is one share a rank, which nccl-tests counts and rounds."""
        return self in (Collective.ALLGATHER, Collective.REDUCESCATTER, Collective.ALLTOALL)

    @property
    def reduces(self) -> bool:
        return self in (Collective.ALLREDUCE, Collective.REDUCESCATTER, Collective.REDUCE)

    @property
    def is_rooted(self) -> bool:
        return self in (Collective.BROADCAST, Collective.REDUCE)

    def bus_factor(self, ranks: int) -> float:
        """busbw / algbw, as nccl-tests defines it."""
        if self is Collective.ALLREDUCE:
            return 2 * (ranks - 1) / ranks
        return (ranks - 1) / ranks if self.splits_buffer else 1.0


class Group(Name):
    TP = "tp"
    DP = "dp"
    EP = "ep"
    DP_EP = "dp-ep"
    PP = "pp"
    CP = "cp"
    """The ranks of a context-parallel ring."""
    CP_HEADS = "cp-heads"
    """Those that exchange heads for tokens, as in Ulysses."""
    EXPERT_TP = "expert-tp"
    TP_EP = "tp-ep"
    """Those that hold one copy of the experts."""
    EMBEDDING = "embedding"
    """A rank of the first stage and its counterpart in the last."""
    DP_SHARD = "dp-shard"
    """Under HSDP, the DP ranks that share one copy of the state."""
    DP_REPLICA = "dp-replica"
    """Those that hold the same shard."""
    DP_EP_SHARD = "dp-ep-shard"
    DP_EP_REPLICA = "dp-ep-replica"


class Phase(Name):
    """The three column groups of a SimAI workload row."""

    FORWARD = "fwd"
    INPUT_GRADIENT = "ig"
    WEIGHT_GRADIENT = "wg"


class NicKind(Name):
    IB = "ib"
    ROCE = "roce"
    EFA = "efa"
    SLINGSHOT = "slingshot"
    TCPX = "tcpx"


class Intra(Name):
    """How the GPUs of one server are joined."""

    SWITCH = "switch"
    MESH = "mesh"
    PCIE = "pcie"


class Family(Name):
    RAIL = "rail"
    NON_RAIL = "non-rail"
    RAIL_ONLY = "rail-only"
    DRAGONFLY = "dragonfly"


class Template(Name):
    """The networks that SimAI's generator knows by name."""

    SPECTRUM_X = "Spectrum-X"
    ALIBABA_HPN = "AlibabaHPN"
    DCN_PLUS = "DCN+"


class Routing(Name):
    ECMP = "ecmp"
    ADAPTIVE = "adaptive"
    STATIC = "static"
    BALANCED = "balanced"
    MINIMAL = "minimal"
    """As `ADAPTIVE`, but with no detours on a dragonfly."""

    @property
    def sprays(self) -> bool:
        """Whether a connection's packets take several paths."""
        return self in (Routing.ADAPTIVE, Routing.BALANCED, Routing.MINIMAL)


class Policy(Name):
    """How a job's servers are chosen."""

    PACKED = "packed"
    SPREAD = "spread"
    RANDOM = "random"


class Dimension(Name):
    """A kind of parallelism that may be laid across sites or pods."""

    PP = "pp"
    DP = "dp"
    CP = "cp"
    EP = "ep"


class Engine(Name):
    STREAMS = "streams"
    STEPS = "steps"
    PACKETS = "packets"


class CongestionControl(Name):
    NONE = "none"
    DCQCN = "dcqcn"
    HPCC = "hpcc"
    TIMELY = "timely"
    DCTCP = "dctcp"


class Algorithm(Name):
    """NCCL's algorithms, in the order in which its tuner breaks ties."""

    TREE = "tree"
    RING = "ring"
    COLLNET_DIRECT = "collnet-direct"
    COLLNET_CHAIN = "collnet-chain"
    NVLS = "nvls"
    NVLS_TREE = "nvls-tree"
    PAT = "pat"

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        in_network = folded(str(value)) in ("sharp", "collnet")
        return super()._missing_("collnet-chain" if in_network else value)


class DataType(Name):
    """As nccl-tests names them."""

    INT8 = "int8"
    UINT8 = "uint8"
    F8E4M3 = "f8e4m3"
    F8E5M2 = "f8e5m2"
    HALF = "half"
    BFLOAT16 = "bfloat16"
    INT32 = "int32"
    UINT32 = "uint32"
    FLOAT = "float"
    INT64 = "int64"
    UINT64 = "uint64"
    DOUBLE = "double"

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return super()._missing_(_DATA_TYPE_ALIASES.get(folded(str(value)), value))

    @property
    def element_bytes(self) -> int:
        """The members are listed by size: four of one byte, two of two, and then in threes."""
        return (1, 1, 1, 1, 2, 2, 4, 4, 4, 8, 8, 8)[list(DataType).index(self)]


_DATA_TYPE_ALIASES = {
    alias: name
    for name, aliases in {
        "int8": "char",
        "f8e4m3": "fp8e4m3 fp8",
        "f8e5m2": "fp8e5m2",
        "half": "float16 fp16",
        "bfloat16": "bf16",
        "int32": "int",
        "float": "float32 fp32",
        "double": "float64 fp64",
    }.items()
    for alias in aliases.split()
}


class Reduction(Name):
    SUM = "sum"
    PROD = "prod"
    MIN = "min"
    MAX = "max"
    AVG = "avg"
    MULSUM = "mulsum"


class Average(Name):
    """Whose time nccl-tests prints. Its `-a` takes their numbers, from 0."""

    RANK0 = "rank0"
    AVG = "avg"
    MIN = "min"
    MAX = "max"

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        numbered = {str(number): member for number, member in enumerate(cls)}
        return super()._missing_((numbered | {"mean": "avg"}).get(str(value), value))


class Protocol(Name):
    LL = "ll"
    LL128 = "ll128"
    SIMPLE = "simple"
