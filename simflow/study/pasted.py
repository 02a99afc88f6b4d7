"""Finds a matrix in text that was copied from a web page, a chat or a word processor."""

import re
from difflib import get_close_matches

from simflow.names import folded
from simflow.study.keys import LABELS, SECTIONS, known_key

_TOP_KEY = re.compile(r"""^["']?([A-Za-z][\w-]{0,63})["']?[ \t]*:(?=\s|\Z)""", re.M | re.A)
_HOLDS_MORE = re.compile(r"[ \t]*+(?:[&{]|(?:#.*)?\n\s*?^(?:[ \t]+\S|- ))", re.M)
_PROSE = re.compile(r"""^(?![\s#{}\[\]-])(?![\w"'-]++[ \t]*+:(?:\s|$)).+""", re.M | re.A)
_MORE_YAML = re.compile(r"^[ \t]*+(-\s|[\w-]++:\s)", re.M | re.A)
_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def matrix_in(text: str) -> tuple[str, list[str]]:
    """With what is around it blanked, so that lines keep their numbers; and warnings."""
    text = text.expandtabs(2)
    if not re.search(r"""["']""", text):  # Beside straight quotes, curly ones are just text.
        text = text.translate(_PLAIN_QUOTES)
    keys = list(_TOP_KEY.finditer(text))
    sections = [each for each in keys if folded(each[1]) in map(folded, SECTIONS)]
    if not sections or text.lstrip().startswith("{"):
        return text, []
    start = next(each.start() for each in keys if each is sections[0] or _is_meant(each, text))
    end, warnings = len(text), []
    prose = _PROSE.search(text, sections[-1].start())
    # Prose with more of the matrix after it is a mistake, which the parser then locates.
    if prose and not _MORE_YAML.search(text, prose.start()):
        end = prose.start()
        if not prose[0].startswith(("```", "...")):
            warnings.append(f"the text from line {_line(text, end)} on is not part of the matrix.")
    return "\n" * text.count("\n", 0, start) + text[start:end], warnings


def _is_meant(key: re.Match[str], text: str) -> bool:
    """A misspelt section or a stray option must get its error, and not be skipped."""
    is_section = get_close_matches(key[1].lower(), SECTIONS, cutoff=0.8)
    is_option = known_key(key[1]) not in (None, *LABELS)
    return bool(is_section or is_option or _HOLDS_MORE.match(text, key.end()))


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
