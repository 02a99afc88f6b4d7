"""YAML as a tree of text with line numbers, within limits of depth and size.

It is built from the parser's events, so that nothing recurses on a user's nesting.

Finds a matrix in text that was copied from a web page, a chat or a word processor.

A sweep's YAML matrix: `spec` is common to all, and each row of `products` is a cross product.

Values stay text, so that `1G`, `010` and `no` mean what they would as flags.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import yaml

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.names import folded, unknown_name
from simflow.study.sweep.keys import LABELS, SECTIONS, SIZE_RANGE, UNUSED, key_named, known_key
from simflow.units import BENCH_SIZE_RANGE, size_ladder

MAX_DEPTH = 16
MAX_EXPANDED_CHARACTERS = 1 << 23

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(slots=True)
class Node:
    line: int
    anchor: str | None
    scalar: str | None = None
    """Empty for a null."""
    is_mapping: bool = False
    children: list["Node"] = field(default_factory=list)
    """A mapping's keys and values take turns."""
    characters: int = 1
    """With every alias spelt out."""

    @property
    def is_list(self) -> bool:
        return self.scalar is None and not self.is_mapping

    @property
    def text(self) -> str:
        if self.scalar is None:
            cause = "a plain value is needed here"
            raise InputError(cause, "Remove a level of brackets", line=self.line)
        return self.scalar

    @property
    def pairs(self) -> Iterable[tuple["Node", "Node"]]:
        return zip(self.children[::2], self.children[1::2], strict=True) if self.is_mapping else ()


def tree_of(text: str) -> Node | None:
    """None if the text holds nothing."""
    try:
        documents = [each for each in _documents(yaml.parse(text, _LOADER)) if each.scalar != ""]
    except yaml.reader.ReaderError as error:
        # The two parsers count positions differently.
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        raise InputError("this line has a control character", "Remove it", line=line) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error) from None
    except ValueError as error:  # The parser's own, for an escape that is no character.
        if isinstance(error, InputError):
            raise
        raise InputError("it has a bad escape", "Put that text in single quotes") from None
    if documents[1:]:
        raise InputError("a second document starts here", "Join the two", line=documents[1].line)
    return documents[0] if documents else None


def _documents(events: Iterable[Any]) -> list[Node]:
    root = Node(0, None)
    unclosed, anchors = [root], dict[str | None, Node]()
    characters = 0
    for event in events:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.CollectionStartEvent):
            if len(unclosed) > MAX_DEPTH:
                cause = f"its values are nested over {MAX_DEPTH} deep"
                raise InputError(cause, "A value is text or a list", line=line)
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            unclosed.append(Node(line, event.anchor, is_mapping=is_mapping))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            node = unclosed.pop()
            characters += 1
        elif isinstance(event, yaml.ScalarEvent):
            node = Node(line, event.anchor, _scalar(event), characters=1 + len(event.value))
            characters += node.characters
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                cause = f"the alias {quoted(event.anchor)} has no anchor above it"
                raise InputError(cause, "Define it first, or put the text in quotes", line=line)
            node = anchors[event.anchor]
            characters += node.characters
        else:
            continue
        if characters > MAX_EXPANDED_CHARACTERS:
            cause = f"its aliases expand to over {MAX_EXPANDED_CHARACTERS:,} characters"
            raise InputError(cause, "Put what rows share in spec", line=line)
        anchors[node.anchor] = node
        unclosed[-1].children.append(node)
        unclosed[-1].characters += node.characters
    return root.children


def _scalar(event: Any) -> str:
    if not event.style and event.value in _NULLS:
        return ""
    return str(event.value).strip().encode(errors="replace").decode()


def _syntax_error(error: yaml.MarkedYAMLError) -> InputError:
    """An unclosed bracket or quote shows only on a later line, so both are named."""
    found, opened = error.problem_mark, error.context_mark
    cause = f"this is not YAML: {repr(error.problem)[1:-1][:100]}"
    if found and opened and opened.line < found.line and "block" not in str(error.context):
        cause += f", for what begins on line {opened.line + 1}"
    line = found.line + 1 if found else None
    return InputError(cause, "Check its indents, brackets and quotes", line=line)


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


MATRIX_FORMAT_VERSION = 1
MAX_MATRIX_MIB = 4
MAX_CASES = 1_000_000
MAX_ROWS = 50_000
MAX_VALUE_CHARACTERS = 1 << 16
LAYOUTS = ("seq1f1b",)

Axes = dict[str, list[str]]

_SECTION_NAMED = {folded(name): name for name in SECTIONS}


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
    text, warnings = matrix_in(read_text(path, MAX_MATRIX_MIB))
    with located(path):
        sections = _sections(tree_of(text))
        layout = None
        if node := sections.get("layout"):
            with located(None, node.line):
                layout = layout_named(node.text)
        rows = _rows(sections.get("spec"), sections.get("products"))
    notes = [f"{path}: {each}" for each in warnings]
    return Matrix(Path(path), rows, sum(map(_count, rows)), layout, notes)


def layout_named(name: str) -> str:
    if folded(name) not in LAYOUTS:
        raise unknown_name("layout", name, LAYOUTS)
    return folded(name)


def _sections(root: Node | None) -> dict[str, Node]:
    pairs = list(root.pairs) if root else []
    for key, value in pairs:  # First, since a newer format may have other sections.
        if _SECTION_NAMED.get(folded(key.text)) == "format_version":
            _check_version(value)
    sections: dict[str, Node] = {}
    for key, value in pairs:
        name = _SECTION_NAMED.get(folded(key.text))
        with located(None, key.line):
            if name in sections:
                raise InputError(f"{name} is here twice", "Join the two")
            if name:
                sections[name] = value
            elif value.anchor:  # It only holds values for aliases.
                continue
            elif known_key(key.text):
                raise InputError(f"{quoted(key.text)} is in no section", "Indent it under spec")
            else:
                raise unknown_name("section", key.text, SECTIONS)
    if not any(sections[name].scalar != "" for name in sections.keys() & {"spec", "products"}):
        raise InputError("it has no spec or products", "Add a row, like products: [{tp: [1, 2]}]")
    return sections


def _check_version(node: Node) -> None:
    if node.text.removesuffix(".0") not in map(str, range(1, MATRIX_FORMAT_VERSION + 1)):
        raise InputError(
            f"format_version is {quoted(node.text)}; this simflow reads up to "
            f"{MATRIX_FORMAT_VERSION}",
            "Correct it, or upgrade simflow",
            line=node.line,
        )


def _rows(spec: Node | None, products: Node | None) -> list[Axes]:
    if products and not (products.is_list and products.children):
        cause = "products is not a list of rows"
        raise InputError(cause, "Start each row with -", line=products.line)
    nodes = products.children if products else [Node(spec.line if spec else 1, None, "")]
    if len(nodes) > MAX_ROWS:
        cause = f"products is over the limit of {MAX_ROWS:,} rows"
        raise InputError(cause, "Join rows with lists of values", line=nodes[MAX_ROWS].line)
    common, rows, count = _axes(spec) if spec else {}, [], 0
    for node in nodes:
        own = _axes(node)
        with located(None, node.line):
            rows.append(_with_sizes({key: common[key] for key in common if key not in own} | own))
            if (count := count + _count(rows[-1])) > MAX_CASES:
                raise InputError(f"it is over the limit of {MAX_CASES:,} cases", "Split the sweep")
    return rows


def _count(row: Axes) -> int:
    return prod(map(len, row.values()))


def _axes(node: Node) -> Axes:
    if not node.is_mapping and node.scalar != "":
        raise InputError("this is not a set of keys", "Write it like {tp: [1, 2]}", line=node.line)
    axes: Axes = {}
    merged: Axes = {}
    for name, value in node.pairs:
        items = value.children if value.is_list else [value]
        with located(None, name.line):
            if name.text == "<<":
                for each in items:
                    merged = _axes(each) | merged
            elif (key := key_named(name.text)) in axes:
                raise InputError(f"{key} is here twice", "List its values together")
            elif not items:
                raise InputError(f"{key} has no value", "Give one, or remove the key")
            elif key not in UNUSED:
                axes[key] = [_value(item) for item in items]
    return merged | axes


def _value(node: Node) -> str:
    """An inner list or set of keys is one value, such as the layers of each chunk."""
    if node.characters > MAX_VALUE_CHARACTERS:
        cause = f"a value is over the limit of {MAX_VALUE_CHARACTERS:,} characters"
        raise InputError(cause, "Shorten it")
    if node.is_mapping:
        return " ".join(f"{name.text}={value.text}" for name, value in node.pairs)
    return " ".join(each.text for each in node.children) if node.is_list else node.text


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
