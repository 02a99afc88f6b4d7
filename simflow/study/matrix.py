"""A sweep's YAML matrix: `spec` is common to all, and each row of `products` is a cross product.

Values stay text, so that `1G`, `010` and `no` mean what they would as flags.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.names import folded, unknown_name
from simflow.study.keys import SECTIONS, SIZE_RANGE, UNUSED, key_named, known_key
from simflow.study.pasted import matrix_in
from simflow.study.yaml_tree import Node, tree_of
from simflow.units import BENCH_SIZE_RANGE, size_ladder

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
