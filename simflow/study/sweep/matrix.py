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

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.names import folded, unknown_name
from simflow.study.sweep.keys import LABELS, SECTIONS, SIZE_RANGE, UNUSED, key_named, known_key
from simflow.units import BENCH_SIZE_RANGE, size_ladder
from simflow.yaml_nodes import error_at, is_null, line_at, line_of, root_node, scalar_text

MATRIX_FORMAT_VERSION = 1
MAX_MATRIX_MIB = 4
MAX_CASES = 1_000_000
MAX_ROWS = 50_000
MAX_VALUE_CHARACTERS = 1 << 16
LAYOUTS = ("seq1f1b",)

Axes = dict[str, list[str]]

_SECTION_NAMED = {folded(name): name for name in SECTIONS}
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
        sections = _sections(root_node(text))
        layout = None
        if node := sections.get("layout"):
            with located(None, line_of(node)):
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
            line = line_at(text, end)
            warnings.append(f"the text from line {line} on is not part of the matrix.")
    return "\n" * text.count("\n", 0, start) + text[start:end], warnings


def _is_meant(key: re.Match[str], text: str) -> bool:
    """A misspelt section or a stray option must get its error, and not be skipped."""
    is_section = get_close_matches(key[1].lower(), SECTIONS, cutoff=0.8)
    is_option = known_key(key[1]) not in (None, *LABELS)
    return bool(is_section or is_option or _HOLDS_MORE.match(text, key.end()))


def _text(node: Node) -> str:
    """Empty for a null."""
    if not isinstance(node, ScalarNode):
        raise error_at(node, "a plain value is needed here", "Remove a level of brackets")
    return scalar_text(node)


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
        with located(None, line_of(key)):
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
    if not any(not is_null(sections[name]) for name in sections.keys() & {"spec", "products"}):
        raise InputError("it has no spec or products", "Add a row, like products: [{tp: [1, 2]}]")
    return sections


def _check_version(node: Node) -> None:
    if _text(node).removesuffix(".0") not in map(str, range(1, MATRIX_FORMAT_VERSION + 1)):
        cause = f"format_version is {quoted(_text(node))}; this simflow reads up to "
        raise error_at(node, f"{cause}{MATRIX_FORMAT_VERSION}", "Correct it, or upgrade simflow")


def _rows(spec: Node | None, products: Node | None) -> list[Axes]:
    if products and not (isinstance(products, SequenceNode) and products.value):
        raise error_at(products, "products is not a list of rows", "Start each row with -")
    nodes: list[Any] = products.value if products else [spec]
    if len(nodes) > MAX_ROWS:
        cause = f"products is over the limit of {MAX_ROWS:,} rows"
        raise error_at(nodes[MAX_ROWS], cause, "Join rows with lists of values")
    common, rows, count = _axes(spec) if spec else {}, [], 0
    for node in nodes:
        own = _axes(node)
        with located(None, line_of(node)):
            rows.append(_with_sizes({key: common[key] for key in common if key not in own} | own))
            if (count := count + _count(rows[-1])) > MAX_CASES:
                raise InputError(f"it is over the limit of {MAX_CASES:,} cases", "Split the sweep")
    return rows


def _count(row: Axes) -> int:
    return prod(map(len, row.values()))


def _axes(node: Node) -> Axes:
    if not isinstance(node, MappingNode) and not is_null(node):
        raise error_at(node, "this is not a set of keys", "Write it like {tp: [1, 2]}")
    axes: Axes = {}
    merged: Axes = {}
    for name, value in _pairs(node):
        items = _items(value)
        with located(None, line_of(name)):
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
