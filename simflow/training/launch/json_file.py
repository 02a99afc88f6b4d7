"""JSON configuration files as people edit them, and typed access to their keys.

DeepSpeed reads its file as Hjson, so comments and trailing commas are common in it.
"""

import json
import math
import re
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

from json_comments import strip_json

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.training.launch.shell.unknown import require_known

MAX_JSON_MIB = 4
_FIX = "Correct the JSON"
_FENCE = re.compile(r"^[ \t]*```", re.MULTILINE)


@dataclass(frozen=True)
class Section:
    """A JSON object. A key that is null or "auto" counts as absent."""

    values: dict[str, Any]
    text: str
    plain: str
    """`text` with a space for each byte of its comments, line ends included."""
    path: StrPath | None
    first_line: int = 1

    def get(self, key: str) -> Any:
        value = self.values.get(key)
        return None if isinstance(value, str) and value.strip().lower() == "auto" else value

    def section(self, key: str) -> "Section":
        value = self.get(key)
        if value is not None and not isinstance(value, dict):
            raise self.error(key, "Write an object in braces")
        return replace(self, values=value or {})

    def number(self, *keys: str) -> float | None:
        """The value of the first of `keys` that is present."""
        key = next((key for key in keys if self.get(key) is not None), None)
        if key is None:
            return None
        try:
            number = math.nan if isinstance(self.get(key), bool) else float(self.get(key))
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not 0 <= number < 2**53:
            raise self.error(key, "Write a number that is not negative")
        return number

    def count(self, *keys: str, least: int = 1) -> int | None:
        for key in keys:
            if (number := self.number(key)) is None:
                continue
            if not number.is_integer() or number < least:
                raise self.error(key, f"Write a whole number, {least} or more")
            return int(number)
        return None

    def switch(self, key: str) -> bool | None:
        value = self.get(key)
        if value is None:
            return None
        if str(value).strip().lower() not in ("true", "false", "1", "0"):
            raise self.error(key, "Write true or false")
        return str(value).strip().lower() in ("true", "1")

    def error(self, key: str, fix: str) -> InputError:
        if isinstance(value := self.values.get(key), str):
            require_known(value, f"`{key}`")
        position = self.plain.find(f'"{key}"')
        line = self.line_at(position) if position >= 0 else None
        return InputError(f"`{key}` is {quoted(self.values.get(key))}", fix, self.path, line)

    def line_at(self, position: int) -> int:
        offset = len(self.plain[:position].encode())
        return self.first_line + self.text.encode(errors="replace").count(b"\n", 0, offset)


def read_json(path: StrPath) -> Section:
    return parse_json(read_text(path, MAX_JSON_MIB), path)


def parse_json(text: str, path: StrPath | None, first_line: int = 1) -> Section:
    text = _FENCE.sub("#", text)
    if (plain := _stripped(text + "\n")) is None:
        # The library refuses a stray slash without saying where. Cut there, json gives the line.
        end = bisect_left(range(len(text) + 1), True, key=lambda end: _stripped(text[:end]) is None)
        plain = f"{_stripped(text[: end - 2])}/"
    file = Section({}, text, plain, path, first_line)
    with located(path):
        try:
            values = json.loads(plain)
        except json.JSONDecodeError as error:
            cause = f"the JSON is not valid ({error.msg.removesuffix(' at').lower()})"
            raise InputError(cause, _FIX, line=file.line_at(error.pos)) from None
        except (RecursionError, ValueError):
            raise InputError("the JSON nests too deeply or has a huge number", _FIX) from None
        if not isinstance(values, dict):
            raise InputError("the JSON is not an object in braces", "Check the path")
    return replace(file, values=values)


def _stripped(text: str) -> str | None:
    try:
        return strip_json(text)
    except ValueError:
        return None
