"""Checked records from options and TOML files, with one plain error for a bad one."""

import re
import tomllib
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from simflow.errors import FieldError, InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.units import parse_speed_gbps

MAX_TOML_MIB = 1
_CODE_FENCE = re.compile(r"\A(\s*)```\w*[ \t]*(\n.*\n)```\s*\Z", re.DOTALL)

SpeedGbps = Annotated[float, BeforeValidator(lambda speed: parse_speed_gbps(speed))]
"""A link speed, given as a number of Gbps or as text such as `50GB/s`."""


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


def _first_problem(error: ValidationError) -> FieldError:
    # A misspelt key is also a missing one; the misspelling is the cause.
    problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    inner = problem.get("ctx", {}).get("error")
    if isinstance(inner, InputError):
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

    def __init__(self, path: StrPath, newest_version: int) -> None:
        self.path = path
        self._text = _CODE_FENCE.sub(r"\1\2", read_text(path, MAX_TOML_MIB))
        try:
            self.values = _lower_keys(tomllib.loads(self._text))
        except (ValueError, RecursionError) as error:
            raise InputError(f"this is not valid TOML: {error}", path=path) from None
        version = self.values.pop("format_version", 1)
        if str(version).removesuffix(".0") not in map(str, range(1, newest_version + 1)):
            raise InputError(
                f"format_version is {quoted(version)}; this simflow reads up to {newest_version}",
                "Correct it, or upgrade simflow",
                path,
                self.line_of("format_version"),
            )

    def line_of(self, key: str) -> int | None:
        """The line that sets a dotted key, if it is easy to find."""
        *tables, name = key.split(".")
        start = max(self._text.lower().find(f"[{'.'.join(tables)}]"), 0)
        setting = re.compile(rf"^[ \t]*{re.escape(name)}[ \t]*=", re.IGNORECASE | re.MULTILINE)
        match = setting.search(self._text, start)
        return self._text.count("\n", 0, match.start()) + 1 if match else None

    def build(self, record: type[R], defaults: Mapping[str, Any] | None = None) -> R:
        """The record that the file describes, with `defaults` for what it leaves out."""
        try:
            return record(**_merged(defaults or {}, self.values))
        except FieldError as error:
            with located(self.path, self.line_of(error.key)):
                raise


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key.lower().replace("-", "_"): _lower_keys(value) if isinstance(value, dict) else value
        for key, value in table.items()
    }


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged
