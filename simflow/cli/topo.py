"""`simflow topo`."""

import hashlib
import shlex
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

import simflow
from simflow.cli.options.common import FaultFlags, Json, PricesFile, option
from simflow.cli.options.fabric import FabricFlags
from simflow.cli.output import say, show
from simflow.files import atomic_write, check_outputs
from simflow.names import Routing

EXAMPLE = "simflow topo --gpus 2048 --gpu-type H100"


def main(
    fabric_flags: FabricFlags,
    fault_flags: FaultFlags,
    seed: Annotated[int, option("N", "Of --fail-fraction (0).")] = 0,
    routing: Annotated[
        str | None, option("NAME", "Passed on to the next command; no file holds it.")
    ] = None,
    prices: PricesFile = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FILE", help="Where to write; by default, SimAI's name."),
    ] = None,
    graphml: Annotated[
        Path | None, Option(metavar="FILE", help="Also write GraphML, for networkx or Gephi.")
    ] = None,
    html_file: Annotated[
        Path | None,
        Option("--html", metavar="FILE", help="Also draw it on a page that works offline."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Price a fabric and write it as a SimAI topology file, or audit one given with --topo.

    With faults, it describes what is left of the fabric, and writes that only with -o.
    """
    from simflow.report.text import fabric_text
    from simflow.topology.formats.graphml import write_graphml
    from simflow.topology.formats.sidecar import sidecar_path
    from simflow.topology.generate import usual_file_name
    from simflow.topology.options import design_of

    before, routed = None, f" --routing {Routing.parse(routing)}" if routing else ""
    if not (output or fabric_flags.topo or fabric_flags.hosts or fault_flags.faults):
        design = design_of(fabric_flags.required_gpus(), fabric_flags.options)
        output = Path(usual_file_name(design))
        before = _checksum(output)
    check_outputs(
        [output, output and sidecar_path(output), graphml, html_file],
        [*fabric_flags.inputs, prices],
    )
    fabric = fabric_flags.fabric()
    if fault_flags.faults:
        fabric = _damaged(fabric, simflow.Settings(seed=seed, **fault_flags.faults))
    path = str(output or fabric_flags.topo or "") or None
    summary = simflow.summarize(fabric, prices).model_copy(update={"path": path})
    with ExitStack() as stack:
        if graphml:
            write_graphml(fabric, stack.enter_context(atomic_write(graphml)))
        if html_file:
            from simflow.report.html.page import write_html

            write_html(summary, page := stack.enter_context(atomic_write(html_file)))
            page.flush()  # A full disk must show before the topology takes its place.
        if output:
            simflow.write_topology(fabric, output)
    if output and before and before != _checksum(output):
        summary.warnings.append(
            f"This replaced a different {output}. SimAI's names leave out some options; -o gives "
            "each fabric its own."
        )
    if output and (sidecar := Path(sidecar_path(output))).exists():
        summary.warnings.append(
            f"What SimAI's format cannot hold is in {sidecar}; keep the two files together."
        )
    show(summary, summary.warnings, None if as_json else fabric_text(summary))
    if path and (output or not fault_flags.faults):
        same = shlex.join(["--topo", path] if output else fabric_flags.arguments)
        say(f"Next: simflow bench allreduce {same}{routed}")
        other = f"scan {same} -o scan" if fabric.names else f"workload --dp {fabric.gpus} allreduce"
        say(f"  or: simflow {other}")


def _checksum(path: Path) -> bytes | None:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return None


def _damaged(fabric: "simflow.Fabric", settings: "simflow.Settings") -> "simflow.Fabric":
    from simflow.topology.blame import check_whole
    from simflow.topology.faults import with_faults

    check_whole(fabric := with_faults(fabric, settings, settings.seed))
    note = "A topology cannot hold failed or slow GPUs: give those to the command that simulates."
    notes = [note] * bool(settings.fail_gpu or settings.slow_gpu)
    return replace(fabric, warnings=(*fabric.warnings, *notes))
