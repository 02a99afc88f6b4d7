"""A sweep's YAML matrix: `spec` is common to all, and each row of `products` is a cross product.

Values stay text, so that `1G`, `010` and `no` mean what they would as flags.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path

import yaml

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.names import folded, unknown_name
from simflow.study.keys import SIZE_RANGE, UNUSED, key_named
from simflow.units import BENCH_SIZE_RANGE, size_ladder

MATRIX_FORMAT_VERSION = 1
MAX_MATRIX_MIB = 4
MAX_CASES = 1_000_000
MAX_VALUE_CHARACTERS = 1 << 16
LAYOUTS = ("seq1f1b",)

Axes = dict[str, list[str]]

_SECTIONS = ("spec", "products", "layout", "format_version")
_SECTION = re.compile(
    r"""^["']?(spec|products|layout|format[_-]version)["']?[ \t]*:""", re.I | re.M
)
_NOT_YAML = re.compile(r"^(?![\s#{}\[\]-])(?![\w\"'-]+[ \t]*:(?:\s|$)).+", re.M | re.A)
_DEEP = re.compile(r"(?:[\[{]\s*+){32}|(?:-[ ]+){32}")
_NOTHING = ("", "~", "null", "Null", "NULL")


@dataclass(frozen=True)
class Matrix:
    path: Path
    rows: list[Axes]
    """With `spec` filled in. An empty value leaves its key out."""
    layout: str | None
    warnings: list[str]

    @property
    def count(self) -> int:
        return sum(prod(map(len, row.values())) for row in self.rows)

    def cases(self) -> Iterator[dict[str, str]]:
        """The last key of a row changes fastest."""
        for row in self.rows:
            for values in product(*row.values()):
                yield {key: value for key, value in zip(row, values, strict=True) if value}


def read_matrix(path: StrPath) -> Matrix:
    text, warnings = _without_noise(read_text(path, MAX_MATRIX_MIB))
    with located(path):
        sections = _sections(text)
        version = _text(sections["format_version"]) if "format_version" in sections else "1"
        if version not in map(str, range(1, MATRIX_FORMAT_VERSION + 1)):
            cause = (
                f"format_version is {quoted(version)}, but the newest is {MATRIX_FORMAT_VERSION}"
            )
            raise InputError(cause, "Upgrade simflow", line=_line(sections["format_version"]))
        layout = layout_named(_text(sections["layout"])) if "layout" in sections else None
        return Matrix(Path(path), _rows(sections), layout, [f"{path}: {each}" for each in warnings])


def layout_named(name: str) -> str:
    if folded(name) not in LAYOUTS:
        raise unknown_name("layout", name, LAYOUTS)
    return folded(name)


def _without_noise(text: str) -> tuple[str, list[str]]:
    """Blanks what a web page or a code fence leaves around the matrix, and keeps line numbers."""
    start = first.start() if (first := _SECTION.search(text)) else 0
    if anchors := re.search(r"^[\w-]+:[ \t]*&", text[:start], re.M):
        start = anchors.start()
    before, rest = text.count("\n", 0, start), text[start:]
    last = max((each.start() for each in _SECTION.finditer(rest)), default=0)
    noise, warnings = _NOT_YAML.search(rest, last) if first else None, []
    # Text with more of the matrix after it is a mistake, which the parser then locates.
    if noise and not re.search(r"^\s*(-\s|[\w-]+:\s)", rest[noise.start() :], re.M | re.A):
        if not noise[0].startswith("```"):
            line = before + rest.count("\n", 0, noise.start()) + 1
            warnings.append(f"the text from line {line} on is not part of the matrix.")
        rest = rest[: noise.start()]
    return "\n" * before + rest.expandtabs(2), warnings


def _sections(text: str) -> dict[str, yaml.Node]:
    try:
        if _DEEP.search(text):
            raise RecursionError
        root = yaml.compose(text, yaml.BaseLoader)
    except RecursionError:
        raise InputError("its values are nested too deeply", "A value is text or a list") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = (
            f"this is not YAML: {getattr(error, 'problem', None) or 'it has a control character'}"
        )
        raise InputError(
            cause, "Check its indents and brackets", line=mark and mark.line + 1
        ) from None
    sections = {}
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        name = next((each for each in _SECTIONS if folded(each) == folded(_text(key))), None)
        if name in sections:
            raise InputError(f"{name} is here twice", "Join the two", line=_line(key))
        if name:
            sections[name] = value
        elif not re.search(
            rf"^{re.escape(_text(key))}:\s*&", text, re.M
        ):  # It only holds an anchor.
            with located(None, _line(key)):
                raise unknown_name("section", _text(key), _SECTIONS)
    if not sections.keys() & {"spec", "products"}:
        raise InputError(
            "it has neither spec nor products", "Add a row, like: products: [{tp: [1, 2]}]"
        )
    return sections


def _rows(sections: dict[str, yaml.Node]) -> list[Axes]:
    spec, products = _axes(sections["spec"]) if "spec" in sections else {}, sections.get("products")
    if products is not None and not (isinstance(products, yaml.SequenceNode) and products.value):
        raise InputError(
            "products is not a list of rows", "Start each row with -", line=_line(products)
        )
    rows, count = [], 0
    for node in products.value if products else [None]:
        own = _axes(node) if node else {}
        with located(None, node and _line(node)):
            rows.append(_with_sizes({key: spec[key] for key in spec if key not in own} | own))
        if (count := count + prod(map(len, rows[-1].values()))) > MAX_CASES:
            cause = f"it has over {MAX_CASES:,} cases, which is the limit"
            raise InputError(cause, "Split the sweep", line=node and _line(node))
    return rows


def _axes(node: yaml.Node, depth: int = 0) -> Axes:
    if isinstance(node, yaml.ScalarNode) and node.value in _NOTHING:
        return {}
    if not isinstance(node, yaml.MappingNode) or depth > 4:
        raise InputError(
            "this is not a set of keys", "Write it like {tp: [1, 2]}", line=_line(node)
        )
    axes: Axes = {}
    merged: Axes = {}
    for name, value in node.value:
        with located(None, _line(name)):
            if _text(name) == "<<":
                merged = _axes(value, depth + 1)
            elif (key := key_named(_text(name))) in axes:
                raise InputError(f"{key} is here twice", "List its values together")
            elif key not in UNUSED:
                items = value.value if isinstance(value, yaml.SequenceNode) else [value]
                if not items:
                    raise InputError(f"{key} has no value", "Give one, or remove the key")
                axes[key] = [_value(item) for item in items]
    return merged | axes


def _value(node: yaml.Node) -> str:
    """An inner list or set of keys is one value, such as the layers of each chunk."""
    if isinstance(node, yaml.SequenceNode):
        text = " ".join(map(_text, node.value))
    elif isinstance(node, yaml.MappingNode):
        text = " ".join(f"{_text(name)}={_text(value)}" for name, value in node.value)
    else:
        text = "" if not node.style and node.value in _NOTHING else _text(node)  # type: ignore[attr-defined]
    if len(text) > MAX_VALUE_CHARACTERS:
        raise InputError(f"a value is over {MAX_VALUE_CHARACTERS:,} characters", "Shorten it")
    return text


def _with_sizes(row: Axes) -> Axes:
    if not (given := {key: row[key] for key in SIZE_RANGE if key in row}):
        return row
    if "size" in row or any(values[1:] for values in given.values()):
        raise InputError("sizes are given in two ways", "Give size, or one minbytes and maxbytes")
    first, last, factor = (
        given.get(k, [usual])[0]
        for k, usual in zip(SIZE_RANGE, map(str, (*BENCH_SIZE_RANGE, 2)), strict=False)
    )
    if not re.fullmatch(r"\d{1,9}(\.\d*)?", factor, re.A):
        raise InputError(f"stepfactor is {quoted(factor)}", "Give a number, such as 2")
    sizes = [str(size) for size in size_ladder(first, last, float(factor))]
    return {key: values for key, values in row.items() if key not in given} | {"size": sizes}


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise InputError(
            "a plain value is needed here", "Remove a level of brackets", line=_line(node)
        )
    return str(node.value).strip().encode(errors="replace").decode()


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
