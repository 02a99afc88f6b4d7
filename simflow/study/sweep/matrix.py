"""A sweep's YAML matrix: `spec` is common to all, and each row of `products` is a cross product.

Values stay text, so that `1G`, `010` and `no` mean what they would as flags.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode
from yaml.composer import Composer

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.names import folded, unknown_name
from simflow.study.sweep.keys import LABELS, SECTIONS, SIZE_RANGE, UNUSED, key_named, known_key
from simflow.units import BENCH_SIZE_RANGE, size_ladder

MATRIX_FORMAT_VERSION = 1
MAX_MATRIX_MIB = 4
MAX_CASES = 1_000_000
MAX_ROWS = 50_000
MAX_DEPTH = 16
MAX_VALUE_CHARACTERS = 1 << 16
MAX_EXPANDED_CHARACTERS = 1 << 23
LAYOUTS = ("seq1f1b",)

Axes = dict[str, list[str]]

_SECTION_NAMED = {folded(name): name for name in SECTIONS}
_NULLS = ("", "~", "null", "Null", "NULL")
_TOP_KEY = re.compile(r"""^["']?([A-Za-z][\w-]{0,63})["']?[ \t]*:(?=\s|\Z)""", re.M | re.A)
_HOLDS_MORE = re.compile(r"[ \t]*+(?:[&{]|(?:#.*)?\n\s*?^(?:[ \t]+\S|- ))", re.M)
_PROSE = re.compile(r"""^(?![\s#{}\[\]-])(?![\w"'-]++[ \t]*+:(?:\s|$)).+""", re.M | re.A)
_MORE_YAML = re.compile(r"^[ \t]*+(-\s|[\w-]++:\s)", re.M | re.A)
_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


@dataclass(frozen=True)
class Matrix:
    path: Path
    rows: list[Axes]
    """With `spec` filled in. An empty value leaves its key out."""
    count: int
    layout: str | None
    warnings: list[str]

    def cases(self) -> Iterator[dict[str, str]]:
        """The last key of a row changes fastest."""
        for row in self.rows:
            for values in product(*row.values()):
                yield {key: value for key, value in zip(row, values, strict=True) if value}


def read_matrix(path: StrPath) -> Matrix:
    text, warnings = _without_prose(read_text(path, MAX_MATRIX_MIB))
    with located(path):
        sections = _sections(_root(text))
        layout = None
        if node := sections.get("layout"):
            with located(None, _line(node)):
                layout = layout_named(_text(node))
        rows = _rows(sections.get("spec"), sections.get("products"))
    notes = [f"{path}: {each}" for each in warnings]
    return Matrix(Path(path), rows, sum(map(_count, rows)), layout, notes)


def layout_named(name: str) -> str:
    if folded(name) not in LAYOUTS:
        raise unknown_name("layout", name, LAYOUTS)
    return folded(name)


def _without_prose(text: str) -> tuple[str, list[str]]:
    """A pasted matrix, with its surroundings blanked so that lines keep their numbers."""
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
            line = _line_at(text, end)
            warnings.append(f"the text from line {line} on is not part of the matrix.")
    return "\n" * text.count("\n", 0, start) + text[start:end], warnings


def _is_meant(key: re.Match[str], text: str) -> bool:
    """A misspelt section or a stray option must get its error, and not be skipped."""
    is_section = get_close_matches(key[1].lower(), SECTIONS, cutoff=0.8)
    is_option = known_key(key[1]) not in (None, *LABELS)
    return bool(is_section or is_option or _HOLDS_MORE.match(text, key.end()))


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


class _Loader(Composer, yaml.CBaseLoader):
    """PyYAML's composer over libyaml's parser, within limits of depth and size."""

    def __init__(self, text: str) -> None:
        yaml.CBaseLoader.__init__(self, text)
        self.anchors, self._depth, self._characters = {}, 0, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Gives each node its `anchor`, and its `characters` with every alias spelt out."""
        event: Any = self.peek_event()
        before = self._characters
        if isinstance(event, yaml.AliasEvent):
            if not hasattr(self.anchors.get(str(event.anchor)), "characters"):
                cause = f"the alias {quoted(event.anchor)} has no anchor above it"
                raise _error(event, cause, "Define it first, or put the text in quotes")
            node: Any = super().compose_node(parent, index)
        elif self._depth >= MAX_DEPTH and isinstance(event, yaml.CollectionStartEvent):
            cause = f"its values are nested over {MAX_DEPTH} deep"
            raise _error(event, cause, "A value is text or a list")
        else:
            self.anchors.pop(event.anchor, None)  # YAML allows an anchor to be used again.
            self._depth += 1
            node = super().compose_node(parent, index)
            self._depth, node.anchor = self._depth - 1, event.anchor
            node.characters = self._characters - before + 1 + len(getattr(event, "value", ""))
        self._characters = before + node.characters
        if self._characters > MAX_EXPANDED_CHARACTERS:
            cause = f"its aliases expand to over {MAX_EXPANDED_CHARACTERS:,} characters"
            raise _error(event, cause, "Put what rows share in spec")
        return node


def _root(text: str) -> Node | None:
    try:
        documents = [each for each in yaml.compose_all(text, _Loader) if not _is_null(each)]
    except yaml.reader.ReaderError as error:
        line = _line_at(text, max(text.find(chr(error.character)), 0))
        raise InputError("this line has a control character", "Remove it", line=line) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error) from None
    if documents[1:]:
        raise _error(documents[1], "a second document starts here", "Join the two")
    return documents[0] if documents else None


def _syntax_error(error: yaml.MarkedYAMLError) -> InputError:
    """An unclosed bracket or quote shows only on a later line, so both are named."""
    found, opened = error.problem_mark, error.context_mark
    cause = f"this is not YAML: {repr(error.problem)[1:-1][:100]}"
    if found and opened and opened.line < found.line and "block" not in str(error.context):
        cause += f", for what begins on line {opened.line + 1}"
    line = found.line + 1 if found else None
    return InputError(cause, "Check its indents, brackets and quotes", line=line)


def _error(node: Node | yaml.Event, cause: str, fix: str) -> InputError:
    return InputError(cause, fix, line=_line(node))


def _line(node: Any) -> int:
    return int(node.start_mark.line) + 1


def _text(node: Node) -> str:
    """Empty for a null."""
    if not isinstance(node, ScalarNode):
        raise _error(node, "a plain value is needed here", "Remove a level of brackets")
    return "" if not node.style and node.value in _NULLS else str(node.value).strip()


def _is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not _text(node)


def _pairs(node: Node | None) -> list[tuple[Node, Any]]:
    return node.value if isinstance(node, MappingNode) else []


def _items(node: Node) -> list[Node]:
    return node.value if isinstance(node, SequenceNode) else [node]


def _sections(root: Node | None) -> dict[str, Node]:
    pairs = _pairs(root)
    for key, value in pairs:  # First, since a newer format may have other sections.
        if _SECTION_NAMED.get(folded(_text(key))) == "format_version":
            _check_version(value)
    sections: dict[str, Node] = {}
    for key, value in pairs:
        name = _SECTION_NAMED.get(folded(_text(key)))
        with located(None, _line(key)):
            if name in sections:
                raise InputError(f"{name} is here twice", "Join the two")
            if name:
                sections[name] = value
            elif value.anchor:  # It only holds values for aliases.
                continue
            elif known_key(_text(key)):
                raise InputError(f"{quoted(_text(key))} is in no section", "Indent it under spec")
            else:
                raise unknown_name("section", _text(key), SECTIONS)
    if not any(not _is_null(sections[name]) for name in sections.keys() & {"spec", "products"}):
        raise InputError("it has no spec or products", "Add a row, like products: [{tp: [1, 2]}]")
    return sections


def _check_version(node: Node) -> None:
    if _text(node).removesuffix(".0") not in map(str, range(1, MATRIX_FORMAT_VERSION + 1)):
        cause = f"format_version is {quoted(_text(node))}; this simflow reads up to "
        raise _error(node, f"{cause}{MATRIX_FORMAT_VERSION}", "Correct it, or upgrade simflow")


def _rows(spec: Node | None, products: Node | None) -> list[Axes]:
    if products and not (isinstance(products, SequenceNode) and products.value):
        raise _error(products, "products is not a list of rows", "Start each row with -")
    nodes: list[Any] = products.value if products else [spec]
    if len(nodes) > MAX_ROWS:
        cause = f"products is over the limit of {MAX_ROWS:,} rows"
        raise _error(nodes[MAX_ROWS], cause, "Join rows with lists of values")
    common, rows, count = _axes(spec) if spec else {}, [], 0
    for node in nodes:
        own = _axes(node)
        with located(None, _line(node)):
            rows.append(_with_sizes({key: common[key] for key in common if key not in own} | own))
            if (count := count + _count(rows[-1])) > MAX_CASES:
                raise InputError(f"it is over the limit of {MAX_CASES:,} cases", "Split the sweep")
    return rows


def _count(row: Axes) -> int:
    return prod(map(len, row.values()))


def _axes(node: Node) -> Axes:
    if not isinstance(node, MappingNode) and not _is_null(node):
        raise _error(node, "this is not a set of keys", "Write it like {tp: [1, 2]}")
    axes: Axes = {}
    merged: Axes = {}
    for name, value in _pairs(node):
        items = _items(value)
        with located(None, _line(name)):
            if _text(name) == "<<":
                for each in items:
                    merged = _axes(each) | merged
            elif (key := key_named(_text(name))) in axes:
                raise InputError(f"{key} is here twice", "List its values together")
            elif not items:
                raise InputError(f"{key} has no value", "Give one, or remove the key")
            elif key not in UNUSED:
                axes[key] = [_value(item) for item in items]
    return merged | axes


def _value(node: Any) -> str:
    """An inner list or set of keys is one value, such as the layers of each chunk."""
    if node.characters > MAX_VALUE_CHARACTERS:
        cause = f"a value is over the limit of {MAX_VALUE_CHARACTERS:,} characters"
        raise InputError(cause, "Shorten it")
    if isinstance(node, MappingNode):
        return " ".join(f"{_text(name)}={_text(value)}" for name, value in node.value)
    return " ".join(map(_text, _items(node)))


def _with_sizes(row: Axes) -> Axes:
    """nccl-tests' range of sizes becomes a list of them."""
    given = {key: row[key] for key in SIZE_RANGE if key in row}
    if not given:
        return row
    if "size" in row or any(values[1:] for values in given.values()):
        raise InputError("sizes are given in two ways", "Give size, or one minbytes and maxbytes")
    usual = dict(zip(SIZE_RANGE, map(str, (*BENCH_SIZE_RANGE[:2], 2)), strict=True))
    first, last, factor = (given.get(key, [""])[0] or usual[key] for key in SIZE_RANGE)
    if not re.fullmatch(r"\d{1,9}(\.\d*)?", factor, re.A):
        raise InputError(f"stepfactor is {quoted(factor)}", "Give a number, such as 2")
    sizes = [str(size) for size in size_ladder(first, last, float(factor))]
    return {key: values for key, values in row.items() if key not in given} | {"size": sizes}
