"""JSON configuration files as people edit them, and typed access to their keys.

DeepSpeed reads its file as Hjson, so comments and trailing commas are common in it.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import rapidjson

from simflow.errors import InputError, located, quoted
from simflow.files import StrPath, read_text
from simflow.training.launch.shell.state import require_known

MAX_JSON_MIB = 4
_FIX = "Correct the JSON"
_LENIENT = rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS
_STRING_OR_COMMENT = re.compile(
    r'"(?:[^"\\\n]|\\.)*+"?|//[^\n]*+|/\*.*?(?:\*/|\Z)|(#|^[ \t]*+```)[^\n]*+',
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True)
class Section:
    """A JSON object. A key that is null or "auto" counts as absent."""

    values: dict[str, Any]
    text: str
    path: StrPath | None
    first_line: int = 1
    parents: tuple[str, ...] = ()
    """The keys that lead to this object, by which an error finds its line."""

    def get(self, key: str) -> Any:
        value = self.values.get(key)
        return None if isinstance(value, str) and value.strip().lower() == "auto" else value

    def section(self, key: str) -> "Section":
        value = self.get(key)
        if value is not None and not isinstance(value, dict):
            raise self.error(key, "Write an object in braces")
        return replace(self, values=value or {}, parents=(*self.parents, key))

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
        tokens = _STRING_OR_COMMENT.finditer(self.text)
        for step in (*self.parents, *key.split(".")):
            found = next((each for each in tokens if each[0] == f'"{step}"'), None)
        line = self.first_line + self.text.count("\n", 0, found.start()) if found else None
        return InputError(f"`{key}` is {quoted(self.values.get(key))}", fix, self.path, line)


def read_json(path: StrPath) -> Section:
    return parse_json(read_text(path, MAX_JSON_MIB), path)


def parse_json(text: str, path: StrPath | None, first_line: int = 1) -> Section:
    # The library knows neither `#` comments nor the fences of a paste from Markdown.
    text = _STRING_OR_COMMENT.sub(lambda found: "" if found[1] else found[0], text)
    data = text.encode(errors="replace")
    with located(path):
        try:
            values = rapidjson.loads(data, parse_mode=_LENIENT)
        except rapidjson.JSONDecodeError as error:
            place, _, reason = str(error).partition(": ")
            line = first_line + data.count(b"\n", 0, int(place.split()[-1]))
            cause = f"the JSON is not valid ({reason.rstrip('.').lower()})"
            raise InputError(cause, _FIX, line=line) from None
        except (RecursionError, ValueError):
            raise InputError("the JSON nests too deeply or has a huge number", _FIX) from None
        if not isinstance(values, dict):
            raise InputError("the JSON is not an object in braces", "Check the path")
    return Section(values, text, path, first_line)
