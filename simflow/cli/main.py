"""The `simflow` program."""

import gc
import os
import re
import shlex
import signal
import sys
from itertools import pairwise
from types import ModuleType
from typing import Annotated

import typer

from simflow import __version__
from simflow.cli import (
    bench,
    calibrate,
    compare,
    design,
    flows,
    plan,
    replay,
    run,
    scan,
    share,
    sweep,
    topo,
    train,
    workload,
    workload_trace,
    workload_train,
)
from simflow.cli.help_page import SectionedCommand
from simflow.cli.options.common import command
from simflow.cli.output import discard_stdout, escape_unshowable_text, say
from simflow.cli.simai import analytical, simulator
from simflow.cli.simai import topo as simai_topo
from simflow.errors import InputError
from simflow.names import folded
from simflow.report.origin import COMMAND_LINE

_COMMANDS = (
    topo,
    workload,
    workload_train,
    workload_trace,
    run,
    bench,
    scan,
    compare,
    calibrate,
    flows,
    train,
    sweep,
    plan,
    design,
    share,
    replay,
)


def _app(asked: str) -> typer.Typer:
    """Typer builds every command's options, which takes time, so it gets only the one asked for."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Importing rich would double the time of --help.
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        epilog=_epilog("simflow bench allreduce --gpus 64 --gpu-type H100"),
        callback=_program,
    )
    simai = typer.Typer(
        help="Stand in for SimAI's programs, with their flags, variables and files.",
        no_args_is_help=True,
        rich_markup_mode=None,
        epilog=_epilog(simai_topo.EXAMPLE),
    )
    named = [module for module in _COMMANDS if _name(module) == asked]
    _add_commands(app, *(named if named or asked == "simai" else _COMMANDS))
    if not named:
        _add_commands(simai, simai_topo, simulator, analytical)
        app.add_typer(simai, name="simai")
    return app


def _add_commands(group: typer.Typer, *modules: ModuleType) -> None:
    for module in modules:
        add = group.command(_name(module), cls=SectionedCommand, epilog=_epilog(module.EXAMPLE))
        add(command(module.main))


def _name(module: ModuleType) -> str:
    return module.__name__.rpartition(".")[2].replace("_", " ")


def _epilog(example: str) -> str:
    return f"\b\nExample:\n  {example}"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"simflow {__version__}")
        raise typer.Exit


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


def _with_workload_kind_joined(arguments: list[str]) -> list[str]:
    """`workload train` and `workload trace` are commands of their own, with other options."""
    if arguments[:1] == ["workload"]:
        for index, (before, word) in enumerate(pairwise(arguments), start=1):
            is_value = before.startswith("-") and "=" not in before and before != "--json"
            if folded(word) in ("train", "trace") and not is_value:
                return [f"workload {folded(word)}", *arguments[1:index], *arguments[index + 1 :]]
    return arguments


def _with_bare_html_filled(arguments: list[str]) -> list[str]:
    """A sweep's `--html` needs no file, which typer cannot express."""
    if arguments[:1] != ["sweep"]:
        return arguments
    pairs = pairwise([*arguments, "--"])
    return ["--html=" if word == "--html" and after[:1] == "-" else word for word, after in pairs]


def main() -> None:
    # Importing numba makes many objects and no garbage; collecting often only slows the start.
    gc.set_threshold(200_000, 20, 20)
    # No command does linear algebra, and starting BLAS's threads costs time on large machines.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Ending by an exception removes the outputs that are only partly written.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    escape_unshowable_text()
    arguments = _with_workload_kind_joined(_with_each_size_flagged(sys.argv[1:]))
    arguments = _with_bare_html_filled(arguments)
    token = COMMAND_LINE.set(shlex.join(["simflow", *sys.argv[1:]]))
    try:
        _app("".join(arguments[:1]))(arguments, prog_name="simflow")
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
        COMMAND_LINE.reset(token)
        gc.freeze()  # Spares a last pass over all those objects at exit.
