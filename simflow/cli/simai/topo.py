"""`simflow simai topo`."""

from inspect import Parameter, Signature
from typing import Annotated

from typer import Option

import simflow
from simflow.cli.options.common import Json, option
from simflow.cli.output import show
from simflow.files import check_outputs
from simflow.simai.topo_flags import FLAGS, SWITCHES

EXAMPLE = "simflow simai topo -topo Spectrum-X -g 128 -gt A100 -bw 100Gbps -nvbw 2400Gbps"


def main(as_json: bool, **values: str | bool | None) -> None:
    """Stand in for gen_Topo_Template.py: write its file into the working directory."""
    from simflow.report.text import fabric_text
    from simflow.simai.topo import request_of, requested_fabric, write_requested

    # argparse reads `-g=16` as 16, where typer keeps the sign after a one-letter flag.
    request = request_of(
        {name: v.removeprefix("=") if isinstance(v, str) else v for name, v in values.items()}
    )
    check_outputs([request.file_name])
    fabric = requested_fabric(request)
    summary = simflow.summarize(fabric).model_copy(update={"path": request.file_name})
    write_requested(request, fabric)
    show(summary, summary.warnings, None if as_json else fabric_text(summary))


def _signature() -> Signature:
    """The options for typer, from the table that `fabric_for` also parses by."""
    options: list[tuple[str, object, object]] = [
        (name, Annotated[bool, Option(f"--{name}", help=text)], False)
        for name, text in SWITCHES.items()
    ]
    options += [
        (name, Annotated[str | None, option(metavar, text, short, f"--{name}")], None)
        for name, (short, metavar, text) in FLAGS.items()
    ]
    return Signature(
        [
            Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
            for name, annotation, default in [*options, ("as_json", Json, False)]
        ]
    )


main.__signature__ = _signature()  # type: ignore[attr-defined]
