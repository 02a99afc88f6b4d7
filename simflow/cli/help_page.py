"""A command's --help, with its options in sections."""

import re
from typing import Any

from typer.core import TyperCommand

RARE = ", less often"
"""Ends the title of a section that goes after all others."""
_SWITCH = re.compile(r"--(\S+) / --no-\1")


class SectionedCommand(TyperCommand):
    """Typer shows an option's `rich_help_panel` only through rich, which is slow to import."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                plain = "Arguments" if parameter.param_type_name == "argument" else "Options"
                title = getattr(parameter, "rich_help_panel", None) or plain
                names = _SWITCH.sub(r"--[no-]\1", record[0])
                sections.setdefault(title, []).append((names, record[1]))
        for title in sorted(sections, key=lambda title: title.endswith(RARE)):
            if sections[title]:
                with formatter.section(title):
                    formatter.write_dl(sections[title])
