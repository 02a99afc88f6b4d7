"""YAML, TOML and command-line overrides as one flat set of dotted keys, and `${…}` in values.

A key is held as a `Flag`, with its spelling, file and line. A null has no values.
"""

import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.hardware.validation import TomlFile
from simflow.training.launch.flags import Flag, parse_flags
from simflow.training.launch.shell.state import first_mark, known_part, unknown

MAX_FILE_MIB = 1
MAX_YAML_KEYS = 20_000
MAX_TOML_KEYS = 1_000  # The line of each is found by a search.
MAX_FILES = 32
MAX_REFERENCES = 10_000
MAX_REFERENCE_DEPTH = 32
MAX_VALUE_CHARACTERS = 1 << 14

Keys = dict[str, Flag]

_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)
_TOML_TABLE = re.compile(r"^[ \t]*+\[[A-Za-z_][\w.]*+\][ \t]*+(?:#|$)", re.MULTILINE)
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.]*+)=(.*)|~([\w.]++)(?:=.*)?", re.DOTALL)
_REFERENCE = re.compile(r"\$\{([^${}]*+)\}|\$([A-Z_][A-Z0-9_]*+)")
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "multiply": operator.mul,
    **dict.fromkeys(("sum", "add"), operator.add),
    "subtract": operator.sub,
    **dict.fromkeys(("int_div", "floor_div", "divide_floor"), operator.floordiv),
    **dict.fromkeys(("ceil_div", "divide_ceil"), lambda a, b: -(-a // b)),
}


def key_name(written: str) -> str:
    return re.sub(r"(?<![^.])-+", "", known_part(written).strip().lower()).replace("-", "_")


def read_keys(path: StrPath, files: list[str]) -> Keys:
    """Every file that is read is added to `files`."""
    files.append(str(path))
    if len(files) > MAX_FILES:
        raise InputError(f"it takes in over {MAX_FILES} files", "Join them in one", files[0])
    text, suffix = read_text(path, MAX_FILE_MIB), Path(path).suffix.lower()
    if suffix == ".toml" or (suffix not in (".yaml", ".yml") and _TOML_TABLE.search(text)):
        file = TomlFile(path, newest_version=1)
        keys = _limited(flattened(file.values, path), MAX_TOML_KEYS, path)
        return {name: replace(key, line=file.line_of(name)) for name, key in keys.items()}
    keys = yaml_keys(text, path)
    return _with_defaults(keys, path, files) if "defaults" in keys else keys


def flattened(values: Mapping[str, Any], path: StrPath | None, start: str = "") -> Iterator[Flag]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, path, f"{start}{name}.")
        else:
            items = value if isinstance(value, list) else [value]
            yield Flag(f"{start}{name}", [str(x) for x in items if x not in (None, "")], path)


def yaml_keys(text: str, path: StrPath, first_line: int = 1) -> Keys:
    from yaml import MappingNode, ScalarNode

    from simflow.yaml_nodes import line_of, root_node, scalar_text

    def texts(node: Any) -> list[str]:
        if isinstance(node, ScalarNode):
            return [text] if (text := scalar_text(node)) else []
        if isinstance(node, MappingNode):
            return [f"{''.join(texts(name))}: {' '.join(texts(each))}" for name, each in node.value]
        return [text for each in node.value for text in texts(each)]

    def walk(node: Any, start: str) -> Iterator[Flag]:
        # What `<<` merges in yields to the mapping's own keys, wherever it stands.
        for name, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            written = start + "".join(texts(name))[:200]
            if name.value == "<<":
                merged = [value] if isinstance(value, MappingNode | ScalarNode) else value.value
                for each in reversed(merged):
                    yield from walk(each, start) if isinstance(each, MappingNode) else ()
            elif isinstance(value, MappingNode) and (value.value or not start):
                yield from walk(value, f"{written}.")
            else:  # Inside a section, `{}` switches something on with its defaults.
                values = ["true"] if isinstance(value, MappingNode) else texts(value)
                yield Flag(written, values, path, line_of(name))

    with located(path):
        root = root_node("\n" * (first_line - 1) + _FENCE.sub("", text.expandtabs(2)))
    return _limited(walk(root, "") if isinstance(root, MappingNode) else (), MAX_YAML_KEYS, path)


def _limited(keys: Iterable[Flag], most: int, path: StrPath) -> Keys:
    listed = list(islice(keys, most + 1))
    if len(listed) > most:
        raise InputError(f"it is over the limit of {most:,} keys", "Remove the lists of data", path)
    return {key_name(key.written): key for key in listed}


def _with_defaults(own: Keys, path: StrPath, files: list[str]) -> Keys:
    """Hydra's `defaults` list names other files, like `base` or `group@section: choice`."""
    listed, keys = own.pop("defaults"), Keys()
    for item in [*listed.values, *["_self_"] * ("_self_" not in listed.values)]:
        place, _, choice = item.partition(":") if ":" in item else ("", "", item)
        group, _, section = "".join(place.split()[-1:]).partition("@")
        part = Path(path).parent / group.lstrip("/") / choice.strip().removesuffix(".yaml")
        if item == "_self_":
            keys |= own
        elif os.path.isfile(name := f"{part}.yaml"):  # noqa: PTH113  (Path raises on a long name)
            if re.search(r"# *@package +_global_", read_text(name, MAX_FILE_MIB)):
                section = "_global_"
            start = key_name(section or group).replace("_global_", "").strip("/").replace("/", ".")
            keys |= {f"{start}.{k}".lstrip("."): v for k, v in read_keys(name, files).items()}
        elif choice.strip() and not place.startswith("optional") and "hydra" not in group:
            cause = f"`defaults` takes in {quoted(item)}, which is not here"
            fix = "Put that file in its place, or give the whole file that --cfg job prints"
            raise InputError(cause, fix, path, listed.line)
    return keys


def override_keys(words: list[str], path: StrPath | None, line: int | None) -> Keys:
    """From `a.b=1` as in Hydra, and from `--a.b 1`, `--a.b` and `--a.no-b` as in torchtitan."""
    keys, rest = {}, list[str]()
    for word in words:
        if found := _OVERRIDE.fullmatch(word):
            value = (found[2] or "").strip("'\"")
            values = [value] * (value not in ("", "null"))
            keys[key_name(found[1] or found[3])] = Flag(found[1] or found[3], values, path, line)
        else:
            rest.append(word)
    for name, flag in parse_flags(rest).items():
        name, is_off = (
            (key_name(name), 0) if flag.values else re.subn(r"\.no_", ".", key_name(name))
        )
        keys[name] = Flag(flag.written, flag.values or ["false" if is_off else "true"], path, line)
    return keys


class Interpolation:
    """OmegaConf's `${a.b}` and `${multiply:x, y}`, and the shell's `$X` and `${X:-default}`.

    What cannot be worked out becomes a mark, which is an error only where the value is needed.
    """

    def __init__(self, find: Callable[[str], Flag | None], variables: Mapping[str, str]) -> None:
        self._find, self._variables = find, variables
        self._references = 0

    def __call__(self, key: Flag) -> Flag:
        values = (self._text(value, (key,)) for value in key.values)
        return replace(key, values=[value for value in values if value not in ("", "null")])

    def _text(self, text: str, chain: tuple[Flag, ...]) -> str:
        key = chain[-1]
        if text == "???":
            return _mark("???", key)
        while "$" in text and len(text) <= MAX_VALUE_CHARACTERS:
            if (found := _REFERENCE.search(text)) is None:
                break
            self._references += 1
            if self._references > MAX_REFERENCES or len(chain) > MAX_REFERENCE_DEPTH:
                cause = f"{chain[0].shown} goes through too many references"
                raise InputError(cause, "Write its value", chain[0].path, chain[0].line)
            value = self._value((found[2] or found[1]).strip(), chain)
            text = text[: found.start()] + value + text[found.end() :]
        return text if len(text) <= MAX_VALUE_CHARACTERS else _mark("too long a text", key)

    def _value(self, inner: str, chain: tuple[Flag, ...]) -> str:
        name, _, rest = inner.partition(":")
        arguments = [each.strip(" '\"") for each in rest.split(",", 1)]
        if name == "oc.decode":
            return rest.strip(" '\"")
        if name in ("oc.env", "oc.select"):
            name, *default = arguments
        elif name in _OPERATIONS:
            numbers = rest.split(",", 8)
            if all(re.fullmatch(r" *-?[0-9]{1,18} *", each) for each in numbers):
                with suppress(ZeroDivisionError):
                    return str(reduce(_OPERATIONS[name], map(int, numbers)))
            return first_mark(rest) or _mark(f"${{{inner[:40]}}}", chain[-1])
        elif rest[:1] in ("", "-", "="):
            default = [rest[1:]] * bool(rest)
        else:
            return _mark(f"${{{known_part(inner)[:40]}}}", chain[-1])
        if name in self._variables:
            return self._variables[name]
        is_variable = name.isupper() or inner.startswith("oc.env")
        if ups := len(name) - len(name.lstrip(".")):
            name = ".".join([*chain[-1].written.split(".")[:-ups], name[ups:]])
        other = self._find(key_name(f"env_vars.{name}" if is_variable else name))
        if other is not None and other not in chain:
            return self._text(",".join(other.values), (*chain, other))
        name = known_part(name)[:40]
        return default[0] if default else _mark(f"${name}" if is_variable else name, chain[-1])


def _mark(cause: str, key: Flag) -> str:
    return unknown(ascii(cause)[1:-1], key.path or "", key.line or 0)
