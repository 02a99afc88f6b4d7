"""A profile's constants as commented TOML."""

import textwrap
from collections.abc import Mapping

from simflow.hardware.profiles import PROFILE_FORMAT_VERSION, field_of


def profile_text(
    heading: str, values: Mapping[str, float], remarks: Mapping[str, str] | None = None
) -> str:
    """`values` and `remarks` are by dotted key. A constant is explained where it first occurs."""
    lines = [*_comment(heading), f"format_version = {PROFILE_FORMAT_VERSION}"]
    tables: dict[str, list[str]] = {}
    for key in values:
        tables.setdefault(key.rpartition(".")[0], []).append(key)
    explained = set()
    for table, keys in tables.items():
        lines += ["", f"[{table}]"]
        for key in keys:
            meaning = field_of(key).description or ""
            lines += _comment("" if meaning in explained else meaning)
            lines += _comment((remarks or {}).get(key, ""))
            explained.add(meaning)
            lines.append(f"{key.rpartition('.')[2]} = {values[key]!r}")
    return "\n".join(lines) + "\n"


def _comment(text: str) -> list[str]:
    # File names may hold anything, and a line break or control character would end the comment.
    plain = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(plain, 100, initial_indent="# ", subsequent_indent="# ")
