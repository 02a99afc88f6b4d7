"""Checked records from options and TOML files, with one plain error for a bad one."""

import re
import tomllib
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from simflow.errors import FieldError, InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.units import parse_ratio, parse_speed_gbps

MAX_TOML_MIB = 1
MAX_KEY_PARTS = 32
_MAX_INTEGER = (1 << 63) - 1
# tomllib's time and memory grow with the square of a key's parts.
_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_KEY_PARTS}}}"""
)
_SYNTAX_ERROR = re.compile(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", re.DOTALL)
_SYNTAX_FIX = 'Set each key once, with text in straight quotes, like count = 1.5 or name = "text"'
_CODE_FENCE = re.compile(r"\A(\s*)```\w*[ \t]*(\n.*\n)```\s*\Z", re.DOTALL)

SpeedGbps = Annotated[float, BeforeValidator(lambda speed: parse_speed_gbps(speed))]
"""A link speed, given as a number of Gbps or as text such as `50GB/s`."""
Ratio = Annotated[float, BeforeValidator(lambda ratio: parse_ratio(ratio))]
"""A number, or text such as `4:1` or `2%`."""


class Record(BaseModel):
    """An immutable set of named values. Unknown names and bad values raise InputError."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise _first_problem(error) from None

    # Marks this __init__ as pydantic's own, so that a nested record's error keeps its full key.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some values changed."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | changes)


R = TypeVar("R", bound=Record)


def _first_problem(error: ValidationError) -> InputError:
    # A misspelt key is also a missing one; the misspelling is the cause.
    problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    inner = problem.get("ctx", {}).get("error")
    choices = problem.get("ctx", {}).get("expected")
    if problem["loc"][-1:] == ("[key]",) and choices:
        result = FieldError(f"unknown key {quoted(key)}", f"Its last part should be {choices}")
    elif isinstance(inner, InputError) and inner.path is not None:
        return inner
    elif isinstance(inner, InputError):
        result = FieldError(f"{key}: {inner.cause}" if key else inner.cause, inner.fix)
    elif problem["type"] == "missing":
        result = FieldError(f"{key} is missing", "Add it")
    elif problem["type"] == "extra_forbidden":
        result = FieldError(f"unknown key {quoted(key)}", "Check its spelling, or remove it")
    else:
        fix = problem["msg"].replace("Input should", "It should")
        result = FieldError(f"{key} is {quoted(problem['input'])}", fix)
    result.key = key
    return result


class TomlFile:
    """One of simflow's own TOML formats. `values` has lower-case keys and no `format_version`."""

    def __init__(self, path: StrPath, newest_version: int, limit_mib: int = MAX_TOML_MIB) -> None:
        self.path = path
        self._text = _CODE_FENCE.sub(r"\1\2", read_text(path, limit_mib))
        with located(path):
            self.values = self._parsed()
        version = self.values.pop("format_version", newest_version)
        if str(version).removesuffix(".0") not in map(str, range(1, newest_version + 1)):
            raise InputError(
                f"format_version is {quoted(version)}; this simflow reads up to {newest_version}",
                "Correct it, or upgrade simflow",
                path,
                self.line_of("format_version"),
            )
        self.version = int(float(version))

    def _parsed(self) -> dict[str, Any]:
        if deep := _DEEP_KEY.search(self._text):
            line = self._text.count("\n", 0, deep.start()) + 1
            cause = f"a key is over the limit of {MAX_KEY_PARTS} parts"
            raise InputError(cause, "Correct it", line=line)
        try:
            return self._plain_table(_loads(self._text), "")
        except RecursionError:
            raise InputError("its values are nested too deeply", _SYNTAX_FIX) from None

    def _plain_table(self, table: dict[str, Any], prefix: str) -> dict[str, Any]:
        plain: dict[str, Any] = {}
        for spelling, value in table.items():
            name = spelling.lower().replace("-", "_")
            if name in plain:
                cause = f"{quoted(prefix + name)} is set twice, in two spellings"
                raise InputError(cause, "Remove one", line=self.line_of(prefix + name))
            plain[name] = self._plain(value, prefix + name)
        return plain

    def _plain(self, value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return self._plain_table(value, f"{key}.")
        if isinstance(value, list):
            return [self._plain(item, key) for item in value]
        if isinstance(value, bool):
            # As text it still suits a truth value, but no longer passes for the number 1 or 0.
            return str(value)
        if isinstance(value, int) and abs(value) > _MAX_INTEGER:
            raise InputError(f"{quoted(key)} is too large", "Correct it", line=self.line_of(key))
        return value

    def line_of(self, key: str) -> int | None:
        """The line that sets a dotted key or opens its table, if it is easy to find."""
        *tables, name = key.split(".")
        start = max(self._text.lower().find(f"[{'.'.join(tables)}]"), 0) if tables else 0
        spellings = re.escape(name).replace("_", "[_-]")
        pattern = rf"^[ \t]*(?:{spellings}[ \t]*=|\[{re.escape(key)}\])"
        setting = re.compile(pattern, re.IGNORECASE | re.MULTILINE)
        match = setting.search(self._text, start)
        return self._text.count("\n", 0, match.start()) + 1 if match else None

    def build(self, record: type[R], defaults: Mapping[str, Any] | None = None) -> R:
        """The record that the file describes, with `defaults` for what it leaves out."""
        try:
            return record(**_merged(defaults or {}, self.values))
        except FieldError as error:
            with located(self.path, self.line_of(error.key)):
                raise


def _loads(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        found = _SYNTAX_ERROR.fullmatch(str(error))
        reason, number = found.groups() if found else (str(error), None)
        lines = text.rstrip().split("\n")
        line = min(int(number or len(lines)), len(lines))
        cause = f"{quoted(lines[line - 1].strip())} is not valid TOML ({reason[:100].lower()})"
        raise InputError(cause, _SYNTAX_FIX, line=line) from None
    except ValueError:  # Python refuses to convert thousands of digits.
        raise InputError("a number is too large", "Correct it") from None


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged
