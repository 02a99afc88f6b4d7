"""The `simflow` program."""

import gc
import os
import sys
from typing import Annotated

import typer

from simflow import __version__
from simflow.cli import bench, compare, flows, run, topo, workload
from simflow.cli.options import command
from simflow.cli.output import say
from simflow.errors import InputError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Importing rich would double the time of --help.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExample:\n  simflow bench allreduce --gpus 64 --gpu-type H100",
)
for module in (topo, workload, run, bench, compare, flows):
    name = module.__name__.rpartition(".")[2]
    app.command(name, epilog=f"\b\nExample:\n  {module.EXAMPLE}")(command(module.main))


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


def main() -> None:
    # Importing numba makes many objects and no garbage; collecting often only slows the start.
    gc.set_threshold(200_000, 20, 20)
    # No command does linear algebra, and starting BLAS's threads costs time on large machines.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        app(prog_name="simflow")
    except InputError as error:
        say(f"error: {error}")
        sys.exit(2)
    except MemoryError:
        say("error: this case needs more memory than the machine has. Use fewer GPUs or sizes.")
        sys.exit(2)
    finally:
        gc.freeze()  # Spares a last pass over all those objects at exit.
