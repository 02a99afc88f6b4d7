"""Faults as a user gives them: by name, or by the node ids of the topology file."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer

from simflow.errors import InputError, quoted
from simflow.hardware.validation import Ratio, Record
from simflow.units import parse_ratio

LEAST_FACTOR = 1e-6
_ID = re.compile("[0-9]{1,9}")
_NAME = re.compile(r"(?=.{0,300}[A-Za-z])\w.{0,300}")
_AROUND_SIGNS = re.compile(r" ?([-=]) ?")


def _items(given: Any) -> list[str]:
    """As text, from text that lists them, a mapping to factors, or a list of either."""
    if isinstance(given, Mapping):
        return [f"{_joined(key)}={factor}" for key, factor in given.items()]
    listed = given if isinstance(given, list | tuple | set | range) else [given]
    text = " ".join(" ".join(map(_joined, listed)).replace(",", " ").replace(";", " ").split())
    return [item for item in _AROUND_SIGNS.sub(r"\1", text).split() if item.lower() != "none"]


def _joined(item: Any) -> str:
    if not isinstance(item, list | tuple):
        return str(item)
    if len(item) > 1 and (len(item) == 3 or isinstance(item[-1], float)):
        return f"{_joined(item[:-1])}={item[-1]}"
    return "-".join(map(str, item))


def _parsed(given: Any, ids: int, slows: bool, like: str) -> tuple[Any, ...]:
    found: dict[tuple[int | str, ...], Any] = {}
    for item in _items(given):
        name, sign, factor = item.partition("=")
        parts, is_name = name.split("-"), bool(_NAME.fullmatch(name))
        are_ids = len(parts) == ids and all(map(_ID.fullmatch, parts))
        if not (are_ids or is_name) or bool(sign) != slows:
            raise InputError(f"cannot read {quoted(item)}", f"Write it like {like}")
        key = tuple(sorted(map(int, parts))) if are_ids else (name,)
        value = (*key, _factor(factor, item)) if slows else key if ids > 1 else key[0]
        if found.setdefault(key, value) != value:
            raise InputError(f"{name} is given two factors", "Give it once")
    return tuple(found.values())


def _factor(text: str, item: str) -> float:
    try:
        factor = parse_ratio(text)
    except InputError:
        factor = 0
    if not LEAST_FACTOR <= factor <= 1:
        raise InputError(
            f"the factor in {quoted(item)} is not between {LEAST_FACTOR:f} and 1",
            "Give the speed that is left, so 0.5 for half; for none, make it a failure",
        )
    return factor


def _reader(ids: int, slows: bool, like: str) -> BeforeValidator:
    parse = partial(_parsed, ids=ids, slows=slows, like=like)
    return BeforeValidator(lambda given: parse(given))


_AS_TEXT = PlainSerializer(lambda faults: " ".join(_items(faults)))
Failed = Annotated[tuple[int | str, ...], _reader(1, False, "40, a node's id"), _AS_TEXT]
Slowed = Annotated[tuple[tuple[int | str, float], ...], _reader(1, True, "40=0.5"), _AS_TEXT]
FailedLinks = Annotated[tuple[tuple[Any, ...], ...], _reader(2, False, "3-40"), _AS_TEXT]
SlowedLinks = Annotated[tuple[tuple[Any, ...], ...], _reader(2, True, "3-40=0.5"), _AS_TEXT]


class Faults(Record):
    """Each may be text, such as `3-40 4-41` or `node7:mlx5_2=0.5`. A factor is the speed left."""

    fail_link: FailedLinks = ()
    fail_switch: Failed = ()
    fail_nic: Failed = ()
    """By the id of a GPU that uses it."""
    fail_gpu: Failed = ()
    """No job is placed on its server."""
    fail_fraction: Ratio = Field(default=0.0, ge=0, le=1)
    """Of the links between switches, chosen by the seed."""
    degrade_link: SlowedLinks = ()
    slow_switch: Slowed = ()
    slow_nic: Slowed = ()
    slow_gpu: Slowed = ()

    @property
    def has_faults(self) -> bool:
        return any(getattr(self, name) for name in Faults.model_fields)
