"""Groups of options that several commands take."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import simflow
from simflow.cli.output import discard_stdout
from simflow.errors import FieldError, InputError, quoted
from simflow.names import flag, folded

_BROKEN_PIPE_EXIT = 141  # As a shell reports it; typer would use 1, which is for failed checks.
_SIMAI_VARIABLE = re.compile("AS_(SEND|PXN|NVLS|LOG)|SIMAI_(PAT|FORCE|PROTO)")

Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Logs = Annotated[
    list[Path],
    Argument(metavar="LOG...", help="nccl-tests text or JSON, a CSV, a folder, or - for stdin."),
]
CollectiveName = Annotated[
    str | None, Option(metavar="NAME", help="The collective, if the log does not tell.")
]
FlowsFile = Annotated[
    Path | None,
    Option("--flows", metavar="CSV", help="Write each connection's bytes, start and finish."),
]
TraceFiles = Annotated[
    list[Path],
    Argument(metavar="TRACES...", help="PyTorch's JSON traces or Chakra's .et files, or a folder."),
]
GroupsFile = Annotated[
    Path | None,
    Option("--groups", metavar="FILE", help="Chakra's groups, if not beside the .et files."),
]
HtmlFile = Annotated[
    Path | None, Option("--html", metavar="FILE", help="Write a page of plots that works offline.")
]
MatrixFile = Annotated[
    Path | None,
    Option("--traffic-matrix", metavar="CSV", help="Write the bytes between each pair of GPUs."),
]
PricesFile = Annotated[
    Path | None,
    Option("--prices", metavar="FILE", help="Your quotes as TOML, in place of rough prices."),
]
SeedCount = Annotated[
    int | None,
    Option("--seeds", metavar="N", help="Repeat over N seeds, for the median and the tail."),
]
TraceFile = Annotated[
    Path | None, Option("--trace", metavar="FILE", help="Write each op for ui.perfetto.dev.")
]


def simai_variables() -> dict[str, str]:
    return {name: text for name, text in sorted(os.environ.items()) if _SIMAI_VARIABLE.match(name)}


def option(metavar: str, text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=text, show_default=False)


def _fault(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, show_default=False, rich_help_panel="Faults")


Texts = list[str] | None


@dataclass(frozen=True)
class FaultFlags:
    fail_link: Annotated[Texts, _fault("A-B", "By names or node ids. Each fault may repeat.")] = (
        None
    )
    fail_switch: Annotated[Texts, _fault("ID", "A switch or an NVSwitch.")] = None
    fail_nic: Annotated[Texts, _fault("GPU", "The NIC that this GPU uses, or HOST:NIC.")] = None
    fail_gpu: Annotated[Texts, _fault("ID", "No job is placed on this GPU's server.")] = None
    fail_fraction: Annotated[
        str | None, _fault("F", "Of the links between switches, chosen by --seed.")
    ] = None
    degrade_link: Annotated[
        Texts, _fault("A-B=FACTOR", "A factor is the speed left: 0.5 is half.")
    ] = None
    slow_switch: Annotated[Texts, _fault("ID=FACTOR", "Slows all its links.")] = None
    slow_nic: Annotated[Texts, _fault("GPU=FACTOR", "Slows the NIC that this GPU uses.")] = None
    slow_gpu: Annotated[Texts, _fault("ID=FACTOR", "Slows its compute and its copies.")] = None

    @property
    def faults(self) -> dict[str, Any]:
        """Those given, as keywords of `Settings`."""
        given = {each.name: getattr(self, each.name) for each in fields(FaultFlags)}
        return {name: value for name, value in given.items() if value is not None}


@dataclass(frozen=True)
class SimulationFlags(FaultFlags):
    SECTION = "Simulation"

    routing: Annotated[
        str | None,
        option("NAME", "ecmp (default), static, adaptive, balanced, or minimal on a dragonfly."),
    ] = None
    seed: Annotated[int | None, option("N", "Of ECMP and all that is random (0).")] = None
    placement: Annotated[
        str | None, option("NAME", "packed (default), spread, random, or a host file.")
    ] = None
    across: Annotated[
        str | None, option("NAME", "What crosses sites or pods: pp, dp, cp or ep.")
    ] = None
    job_gpus: Annotated[
        int | None, option("N", "Run on only N GPUs; --gpus is then the fabric's size.")
    ] = None
    profile: Annotated[str | None, option("NAME", "nccl (default), simai, or a TOML file.")] = None
    engine: Annotated[
        str | None,
        option("NAME", "streams (default); steps, message by message; or packets, with queues."),
    ] = None
    cc: Annotated[
        str | None, option("NAME", "For packets: dcqcn (default), hpcc, timely, dctcp or none.")
    ] = None
    conf: Annotated[str | None, option("FILE", "For packets: a SimAI.conf.")] = None
    congestion: Annotated[
        Texts, option("KEY=VALUE", "For packets: a key of SimAI.conf. May repeat.")
    ] = None

    @property
    def inputs(self) -> list[str | None]:
        """The files that these options may name."""
        return [self.profile, self.placement, self.conf]

    def settings(self, library: "LibraryFlags | None" = None) -> "simflow.Settings":
        given = asdict(self) | (library.values() if library else {})
        if folded(self.profile or "") == "simai":
            given["simai"] = simai_variables()
        return simflow.Settings(
            **{name: value for name, value in given.items() if value is not None}
        )


@dataclass(frozen=True)
class LibraryFlags:
    SECTION = "Simulation"

    algo: Annotated[
        str | None,
        option("NAME", "Force ring, tree, nvls, nvls-tree, pat, collnet-chain or collnet-direct."),
    ] = None
    proto: Annotated[str | None, option("NAME", "Force ll, ll128 or simple.")] = None
    nccl: Annotated[
        list[str] | None, option("NAME=VALUE", "An NCCL_* variable, as if set. May repeat.")
    ] = None
    nccl_version: Annotated[
        str | None, option("RELEASE", "Follow this release's rules, such as 2.27 (2.30).")
    ] = None
    gpus_per_thread: Annotated[
        int | None, option("G", "GPUs that one thread launches on.", "-g", "--gpus-per-thread")
    ] = None

    def values(self) -> dict[str, Any]:
        for setting in self.nccl or ():
            if "=" not in setting:
                raise InputError(f"--nccl is {quoted(setting)}", "Write it like NCCL_NVLS_ENABLE=0")
        return asdict(self) | {"nccl": dict(setting.split("=", 1) for setting in self.nccl or ())}


@dataclass(frozen=True)
class BenchmarkFlags(LibraryFlags):
    """With those of nccl-tests' options that only a benchmark has."""

    datatype: Annotated[
        str | None, option("TYPE", "float (default), half, bfloat16, int8...", "-d", "--datatype")
    ] = None
    op: Annotated[str | None, option("NAME", "sum (default), prod, min, max, avg or mulsum.")] = (
        None
    )
    average: Annotated[
        str | None,
        option(
            "N",
            "Whose time: 0 rank 0's, 1 the mean (default), 2 the least, 3 the most.",
            "-a",
            "--average",
        ),
    ] = None


@dataclass(frozen=True)
class SizeFlags:
    size: Annotated[
        list[str] | None, option("SIZE", "A buffer size: 1024, 64K, 16M, 1G. May repeat.")
    ] = None
    minbytes: Annotated[str | None, option("SIZE", "First size.", "-b", "--minbytes")] = None
    maxbytes: Annotated[str | None, option("SIZE", "Last size.", "-e", "--maxbytes")] = None
    stepfactor: Annotated[
        float | None, option("F", "Factor between sizes (2).", "-f", "--stepfactor")
    ] = None

    @property
    def factor(self) -> float:
        return 2 if self.stepfactor is None else self.stepfactor

    def sizes(self, first: int, last: int) -> list[int] | None:
        """None if no size was asked for. `first` and `last` stand in for a missing -b or -e."""
        from simflow.units import parse_size, size_ladder

        if (self.minbytes, self.maxbytes, self.stepfactor) == (None, None, None):
            return [parse_size(size) for size in self.size] if self.size else None
        if self.size:
            raise InputError("--size and -b, -e or -f were both given", "Use one or the other")
        end = None if self.maxbytes is None else parse_size(self.maxbytes)
        begin = min(first, end or first) if self.minbytes is None else parse_size(self.minbytes)
        return size_ladder(begin, max(last, begin) if end is None else end, self.factor)


def command(function: Callable[..., None]) -> Callable[..., None]:
    """For typer: show each dataclass parameter as its fields, and name flags in errors."""
    own = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = {key: p for name in own for key, p in members.get(name, {name: own[name]}).items()}
    for name, group in groups.items():
        for declared in (each.annotation.__metadata__[0] for each in members[name].values()):
            declared.rich_help_panel = declared.rich_help_panel or getattr(group, "SECTION", None)

    @functools.wraps(function)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{key: values.pop(key) for key in members[name]})
        try:
            function(**values)
            sys.stdout.flush()
        except BrokenPipeError:
            discard_stdout()
            raise Exit(_BROKEN_PIPE_EXIT) from None
        except InputError as error:
            # The key of a list's item is like chunk_layers.2.
            if not isinstance(error, FieldError) or error.key.partition(".")[0] not in flat:
                raise
            name, _, item = error.key.partition(".")
            cause = f"{'an item of ' * item.isdigit()}{_declared_flag(flat[name])}"
            cause += error.cause.removeprefix(error.key)
            raise InputError(cause, error.fix) from None

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat.values()]
    call.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    return call


def _declared_flag(parameter: inspect.Parameter) -> str:
    """SimAI's flags, such as --dp_overlap, are not spelt as `flag` would."""
    declared = getattr(parameter.annotation, "__metadata__", ())
    names = (name for each in declared for name in (each.default, *(each.param_decls or ())))
    long = (name.partition("/")[0] for name in names if str(name).startswith("--"))
    return next(long, flag(parameter.name))
