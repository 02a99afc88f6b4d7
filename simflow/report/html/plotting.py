"""What all plots share. A plot is Plotly's JSON, which static/plots.js styles and draws."""

import math
from html import escape
from typing import Any

from simflow.report.table import printable
from simflow.units import format_time

Json = dict[str, Any]

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, VERMILION, GREEN, PURPLE = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
PALETTE = (BLUE, "#e69f00", GREEN, PURPLE, "#56b4e9", VERMILION, "#000000")
GREY = "#6b7280"


def literal(text: str) -> str:
    """Text in which Plotly finds neither tags nor %{templates}."""
    shown = text if text.isprintable() else printable(text)
    return escape(shown, quote=False).replace("%{", "&#37;{")


def plotted(number: float | None) -> float | None:
    """Six digits keep a page small. None is a gap; JSON has no infinity."""
    return float(f"{number:.6g}") if number is not None and math.isfinite(number) else None


def time_text(time_us: float) -> str:
    return format_time(time_us).replace("us", "µs")
