"""Puts a result, its plots and the scripts that draw them into one file."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from typing import TextIO

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from simflow.report import (
    comparison_text,
    congestion_text,
    design_text,
    replay_text,
    study_text,
    training_text,
)
from simflow.report.html import (
    congestion_plots,
    design_plots,
    fabric_picture,
    heat_map,
    plan_plots,
    replay_plots,
)
from simflow.report.html.cases import CaseTable, case_plots
from simflow.report.html.flow_plots import finish_plots
from simflow.report.html.plotting import time_text, with_micro_sign
from simflow.report.html.size_plots import SizeSeries, series_of_ops, size_plots
from simflow.report.html.timeline import breakdown_plot, memory_plot, pipeline_timeline, timeline
from simflow.report.origin import COMMAND_LINE
from simflow.report.table import printable
from simflow.report.text import (
    BILL_HEADER,
    COST_REMARK,
    bill_rows,
    cost_text,
    fabric_rows,
    findings_heading,
    seeds_heading,
    total_speed,
)
from simflow.results.base import Result
from simflow.results.collectives import BenchResult, RunResult
from simflow.results.design import DesignResult
from simflow.results.flow_summary import FlowSummary
from simflow.results.measured import Comparison
from simflow.results.network import ShareResult
from simflow.results.replay import ReplayResult
from simflow.results.study import PlanResult, SweepResult
from simflow.results.training import TrainResult
from simflow.topology.bill import COPPER_REACH_GPUS
from simflow.topology.host_list import compressed
from simflow.topology.naming import listed
from simflow.topology.summary import FabricSummary
from simflow.units import counted, format_seconds, format_size, format_usd
from simflow.version import __version__

_TEMPLATES: dict[type[Result | FabricSummary], str] = {
    BenchResult: "bench.html",
    RunResult: "run.html",
    Comparison: "compare.html",
    TrainResult: "train.html",
    SweepResult: "sweep.html",
    PlanResult: "plan.html",
    DesignResult: "design.html",
    ReplayResult: "replay.html",
    ShareResult: "share.html",
    FlowSummary: "flows.html",
    FabricSummary: "fabric.html",
}


def write_html(
    result: Result | FabricSummary, file: TextIO, cases: CaseTable | None = None
) -> None:
    """Write the page to a file that is open as UTF-8. `cases` are a sweep's."""
    scripts = _plotting_scripts() if _has_plots(result) else []
    scripts += [_asset(__package__, "static/cases.js")] if cases else []
    template = _environment().get_template(_TEMPLATES[type(result)])
    file.write(
        template.render(
            result=result,
            cases=cases,
            version=__version__,
            command=COMMAND_LINE.get(),
            style=_asset(__package__, "static/page.css"),
            scripts=scripts,
            script_hashes=[b64encode(sha256(code.encode()).digest()).decode() for code in scripts],
        )
    )


def _has_plots(result: Result | FabricSummary) -> bool:
    if isinstance(result, Comparison):
        return not comparison_text.is_large_scan(result)
    if isinstance(result, ShareResult):
        return result.congestion is not None
    return not isinstance(result, FabricSummary)


def _plotting_scripts() -> list[Markup]:
    return [
        _asset("plotly", "package_data/plotly.min.js"),
        _asset(__package__, "static/plots.js"),
        _asset(__package__, "static/links.js"),
    ]


def _asset(package: str, path: str) -> Markup:
    return Markup(files(package).joinpath(path).read_text(encoding="utf-8"))


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(
        counted=counted,
        size=format_size,
        time=time_text,
        micro=with_micro_sign,
        seconds=format_seconds,
        usd=format_usd,
        fixed=_fixed,
        percent=_percent,
    )
    environment.globals.update(
        enumerate=enumerate,
        case_plots=case_plots,
        seeds_heading=seeds_heading,
        size_plots=size_plots,
        series_of=SizeSeries.of,
        series_of_ops=series_of_ops,
        timeline=timeline,
        pipeline_timeline=pipeline_timeline,
        training=training_text,
        study=study_text,
        congestion_text=congestion_text,
        congestion_plots=congestion_plots,
        finish_plots=finish_plots,
        design_text=design_text,
        design_plots=design_plots,
        replay_text=replay_text,
        replay_plots=replay_plots,
        plan_plots=plan_plots,
        comparison=comparison_text,
        breakdown_plot=breakdown_plot,
        memory_plot=memory_plot,
        picture=fabric_picture,
        heat_map=heat_map,
        compressed=compressed,
        listed=listed,
        cost_text=cost_text,
        findings_heading=findings_heading,
        cost_remark=COST_REMARK,
        bill_header=BILL_HEADER,
        bill_rows=bill_rows,
        fabric_rows=fabric_rows,
        total_speed=total_speed,
        copper_reach_gpus=COPPER_REACH_GPUS,
    )
    return environment


def _visible(value: object) -> object:
    """A path may hold control characters, or bytes that UTF-8 cannot encode."""
    return printable(value) if type(value) is str and not value.isprintable() else value


def _fixed(number: float) -> str:
    return f"{number:,.2f}"


def _percent(fraction: float | None, digits: int = 0, sign: str = "") -> str:
    return "" if fraction is None else f"{fraction:{sign}z.{digits}%}"
