"""How nccl-tests divides its ranks into groups that run at once."""

import operator
import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError, quoted

_RULE = re.compile(r"(and|or|mod|div|[&|%/])\s*(0x[0-9a-f]{1,8}|0b[01]{1,32}|\d{1,9})", re.ASCII)
_OPERATIONS = {"and": operator.and_, "or": operator.or_, "mod": operator.mod}
_OPERATIONS |= {"&": operator.and_, "|": operator.or_, "%": operator.mod}


def split_ranks(
    ranks: int, variables: Mapping[str, str], gpus_per_thread: int
) -> NDArray[np.int32]:
    """The ranks of each group in a row, under `NCCL_TESTS_SPLIT_MASK` or `NCCL_TESTS_SPLIT`.

    Processes of one colour form a group, and a process has `gpus_per_thread` ranks.
    """
    given = {name.upper().removeprefix("NCCL_"): text.strip() for name, text in variables.items()}
    name = "TESTS_SPLIT_MASK" if "TESTS_SPLIT_MASK" in given else "TESTS_SPLIT"
    text = given.get(name, "and 0").lower()
    rule = _RULE.fullmatch(f"and 0x{text.removeprefix('0x')}" if name.endswith("MASK") else text)
    value = int(rule[2], 10 if rule[2].isdigit() else 0) if rule else 0
    if rule is None or (value == 0 and rule[1] in ("mod", "%", "div", "/")):
        raise InputError(
            f"NCCL_{name} is {quoted(given[name])}",
            "Write it like NCCL_TESTS_SPLIT_MASK=0x7, or NCCL_TESTS_SPLIT='MOD 8'",
        )
    colour = _OPERATIONS.get(rule[1], operator.floordiv)(np.arange(ranks) // gpus_per_thread, value)
    sizes = np.unique(colour, return_counts=True)[1]
    if sizes.min() != sizes.max():
        raise InputError(
            f"NCCL_{name} makes groups of {sizes.min()} and {sizes.max()} ranks",
            "Split them evenly",
        )
    return np.argsort(colour, kind="stable").astype(np.int32).reshape(len(sizes), -1)
