"""A sweep's cases by column, for a page's script to sort and show a screenful at a time."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from simflow.report.html.plotting import Json, plotted
from simflow.report.study_text import HEADLINE_COLUMNS
from simflow.report.table import printable

MAX_CASES_SHOWN = 100_000


class CaseTable:
    """`inputs` name the columns that came from the matrix."""

    def __init__(
        self, title: str, inputs: Sequence[str], records: Iterable[Mapping[str, Any]]
    ) -> None:
        self.title = title
        self.cells: dict[str, list[Any]] = {}
        for record in islice(records, MAX_CASES_SHOWN):
            for name, value in record.items():
                cell = sys.intern(value) or None if isinstance(value, str) else value
                self.cells.setdefault(name, []).append(cell)
        self.count = len(self.cells["case"])
        self.varied = [name for name in inputs if len(set(self.cells[name])) > 1]
        self.common = {name: self.cells[name][0] for name in inputs if name not in self.varied}

    def having(self, *names: str) -> list[int]:
        """The indices of the cases with all these results."""
        if not all(name in self.cells for name in names):
            return []
        columns = [self.cells[name] for name in names]
        return [i for i in range(self.count) if all(each[i] is not None for each in columns)]

    def columns(self) -> list[Json]:
        """The main results first, so that they show without scrolling."""
        first = ["case", "status", *HEADLINE_COLUMNS, *self.varied, "reason"]
        names = [name for name in dict.fromkeys([*first, *self.cells]) if name in self.cells]
        return [
            _column(name, self.cells[name])
            for name in names
            if name not in self.common and any(cell is not None for cell in self.cells[name])
        ]


def _column(name: str, cells: list[Any]) -> Json:
    """A column of text lists each text once, and its cells are indices into those."""
    if not any(isinstance(cell, str | bool) for cell in cells):
        return {"name": name, "cells": [plotted(c) if isinstance(c, float) else c for c in cells]}
    index = {text: number for number, text in enumerate(dict.fromkeys(cells))}
    return {
        "name": name,
        "texts": ["" if text is None else printable(str(text)) for text in index],
        "cells": [None if cell is None else index[cell] for cell in cells],
    }
