"""The `simflow` program."""

import gc
import os
import re
import signal
import sys
from types import ModuleType
from typing import Annotated

import typer

from simflow import __version__
from simflow.cli import bench, calibrate, compare, flows, run, topo, workload
from simflow.cli.options import command
from simflow.cli.output import discard_stdout, say
from simflow.cli.simai import analytical, simulator
from simflow.cli.simai import topo as simai_topo
from simflow.errors import InputError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Importing rich would double the time of --help.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExample:\n  simflow bench allreduce --gpus 64 --gpu-type H100",
)
simai = typer.Typer(
    help="Stand in for SimAI's programs, with their flags, variables and files.",
    no_args_is_help=True,
    rich_markup_mode=None,
    epilog=f"\b\nExample:\n  {simai_topo.EXAMPLE}",
)


def _add_commands(group: typer.Typer, *modules: ModuleType) -> None:
    for module in modules:
        name = module.__name__.rpartition(".")[2]
        group.command(name, epilog=f"\b\nExample:\n  {module.EXAMPLE}")(command(module.main))


_add_commands(app, topo, workload, run, bench, compare, calibrate, flows)
_add_commands(simai, simai_topo, simulator, analytical)
app.add_typer(simai, name="simai")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"simflow {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """What a GPU cluster's collectives should achieve, and why yours fall short."""


def _with_each_size_flagged(arguments: list[str]) -> list[str]:
    """Lets `--size 1M 2M` stand for `--size 1M --size 2M`."""
    flagged: list[str] = []
    for argument in arguments:
        follows_size = flagged[-2:-1] == ["--size"] and re.fullmatch(
            r"[\d.]+[A-Za-z]{0,3}", argument
        )
        flagged += ["--size", argument] if follows_size else [argument]
    return flagged


def main() -> None:
    # Importing numba makes many objects and no garbage; collecting often only slows the start.
    gc.set_threshold(200_000, 20, 20)
    # No command does linear algebra, and starting BLAS's threads costs time on large machines.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Ending by an exception removes the outputs that are only partly written.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(_with_each_size_flagged(sys.argv[1:]), prog_name="simflow")
    except InputError as error:
        say(f"error: {error}")
        sys.exit(2)
    except OSError as error:
        discard_stdout()
        say(f"error: {error.filename or 'cannot write the output'}: {error.strerror or error}.")
        sys.exit(2)
    except MemoryError:
        say("error: this case needs more memory than the machine has. Use fewer GPUs or sizes.")
        sys.exit(2)
    finally:
        gc.freeze()  # Spares a last pass over all those objects at exit.
