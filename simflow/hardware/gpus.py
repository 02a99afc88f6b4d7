"""GPU types and their usual servers: the catalogue, and users' own TOML files."""

import re
import tomllib
from functools import cache
from importlib import resources
from pathlib import Path

from pydantic import Field, field_validator

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath
from simflow.hardware.validation import Record, SpeedGbps, TomlFile
from simflow.names import Intra, Name, NicKind, folded, unknown_name

GPU_FORMAT_VERSION = 2
DEFAULT_GPU_TYPE = "H100"
MAX_GPUS_PER_SERVER = 1024
MAX_NICS_PER_SERVER = 1024
MAX_NVLINK_DOMAIN = 1 << 20


class Architecture(Name):
    """The generation, which sets what the collective library can do."""

    VOLTA = "volta"
    AMPERE = "ampere"
    HOPPER = "hopper"
    BLACKWELL = "blackwell"
    CDNA = "cdna"
    """AMD Instinct, under RCCL."""
    OTHER = "other"


class GpuType(Record):
    """A GPU and the server that it usually comes in. Speeds are per GPU or NIC, one way."""

    name: str
    architecture: Architecture = Architecture.OTHER
    nvlink: SpeedGbps
    """What kernels can use, which is less than the line rate."""
    nvlink_line_rate: SpeedGbps | None = None
    pcie: SpeedGbps = 384.0
    fastest_pcie: SpeedGbps | None = None
    """Where the GPU can do more than its usual server, which it then does for faster NICs."""
    intra: Intra = Intra.SWITCH
    bridge: int = Field(default=1, ge=1, le=MAX_GPUS_PER_SERVER)
    """How many PCIe cards an NVLink bridge joins in the usual server."""
    sparse_mesh: bool = False
    """Whether the mesh has a few wide links, and not a narrow one to every peer."""
    arm_host: bool = False
    gpus_per_server: int = Field(default=8, ge=1, le=MAX_GPUS_PER_SERVER)
    nvlink_domain: int | None = Field(default=None, ge=1, le=MAX_NVLINK_DOMAIN)
    """GPUs that share NVLink, where that is more than one server."""
    nics_per_server: int = Field(default=8, ge=1, le=MAX_NICS_PER_SERVER)
    nic: SpeedGbps = 400.0
    nic_kind: NicKind = NicKind.IB
    bf16_tflops: float | None = Field(default=None, ge=1e-3, le=1e6)
    """The dense peak. Only training needs this and the next seven."""
    fp8_tflops: float | None = Field(default=None, ge=1e-3, le=1e6)
    fp4_tflops: float | None = Field(default=None, ge=1e-3, le=1e6)
    ultra: bool = False
    """Blackwell Ultra, whose attention is faster than Blackwell's."""
    best_gemm_share: float = Field(default=0.8, ge=1e-3, le=1)
    """Of that peak, in the fastest GEMM that was measured. NVIDIA's GPUs reach 0.73 to 0.87."""
    multiprocessors: int = Field(default=128, ge=1, le=1 << 16)
    memory_gib: float | None = Field(default=None, ge=1e-3, le=1e6)
    memory_tbs: float | None = Field(default=None, ge=1e-3, le=1e6)
    source: str = ""
    inferred: tuple[str, ...] = ()
    """Fields that come from usual practice or from measurements, not from a specification."""

    @field_validator("name")
    @classmethod
    def _fits_a_topology_header(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,63}", name):
            raise InputError(
                f"{quoted(name)} cannot be a GPU type's name, which goes in file names and headers",
                "Write one word of up to 64 ASCII letters, digits and -_.+, like H100-PCIe",
            )
        return name


@cache
def catalogue() -> dict[str, GpuType]:
    """The built-in GPU types by name."""
    text = resources.files(__package__).joinpath("data/gpus.toml").read_text(encoding="utf-8")
    return {name: GpuType(name=name, **table) for name, table in tomllib.loads(text).items()}


def find_gpu_type(name: str) -> GpuType | None:
    """The catalogue's type of that name, in any spelling."""
    return next((gpu for gpu in catalogue().values() if folded(gpu.name) == folded(name)), None)


def load_gpu_type(name_or_path: StrPath) -> GpuType:
    """A catalogue type by name, or the one that a TOML file describes."""
    text = str(name_or_path)
    if text.lower().endswith(".toml") and find_gpu_type(text) is None:
        return _read_gpu_file(Path(text))
    return _catalogue_type(text)


def _catalogue_type(name: str) -> GpuType:
    gpu = find_gpu_type(name)
    if gpu is None:
        raise unknown_name("GPU type", name, [*catalogue(), "FILE.toml"])
    return gpu


def _read_gpu_file(path: Path) -> GpuType:
    file = TomlFile(path, GPU_FORMAT_VERSION)
    defaults = {}
    if "like" in file.values:
        with located(path, file.line_of("like")):
            base = _catalogue_type(str(file.values.pop("like")))
        defaults = base.model_dump(exclude={"source", "inferred"})
    name = re.sub(r"[^A-Za-z0-9]+", "-", path.stem).strip("-")[:64] or "custom"
    return file.build(GpuType, defaults | {"name": name})


def gpu_type_of_device(device_name: str) -> GpuType | None:
    """The type behind a driver's name for a GPU, such as `NVIDIA A100-SXM4-40GB`."""
    return next(iter(gpu_types_named(device_name)), None)


def gpu_types_named(text: str) -> list[GpuType]:
    words = set(re.split(r"[^A-Z0-9]+", re.sub(r"(?<=00)S\b|(?<=40)GB", "", text.upper())))
    named = [gpu for name, gpu in catalogue().items() if set(name.upper().split("-")) <= words]
    # `H100 NVL` names both H100 and H100-NVL, and the one with more words is the closer.
    return [gpu for gpu in named if not any(each.name.startswith(f"{gpu.name}-") for each in named)]
