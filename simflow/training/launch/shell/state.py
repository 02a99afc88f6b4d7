"""A script's variables, and the limits on the work of following it.

Such a value is a mark inside ordinary text. It passes through variables, splitting and `eval`
like any word, and is an error only where a value is needed. Text from a file holds no NUL, and
the mark spells its origin in hexadecimal so that it holds nothing special to the shell.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from simflow.errors import InputError
from simflow.files import StrPath
from simflow.names import flag
from simflow.training.launch.shell.syntax import Node

UNDECIDED = "a condition that only running the script would decide"
ONLY_ELSEWHERE = "which is set only in a branch that is not taken"
MARK = re.compile(r"\0[uv][0-9a-f]*\0")
_UNSET = re.compile(r"\0v[0-9a-f]*\0")
BLANKS = " \t\n"
MAX_SCRIPT_MIB = 1
MAX_VALUE_CHARACTERS = 1 << 18
MAX_OPERATIONS = 200_000
_CHARACTERS_PER_OPERATION = 64

Array = dict[str, str]
"""Every variable is one: as in Bash, a plain value is element 0. Never changed in place."""


def unknown(cause: str, path: StrPath, line: int, kind: str = "u") -> str:
    spelt = f"{line}\0{cause}\0{path}".encode(errors="replace")
    return f"\0{kind}{spelt.hex()}\0"


def unset(name: str, path: StrPath, line: int) -> str:
    """Counts as empty in tests and defaults, as for a run with no arguments or environment."""
    what = "an argument that was not given" if name.isdigit() else "which the script does not set"
    return unknown(f"${name[:40]}, {what}", path, line, "v")


def first_unset(text: str) -> str:
    found = _UNSET.search(text)
    return found[0] if found else ""


def is_known(text: str) -> bool:
    return "\0" not in text


def without_unset(text: str) -> str:
    return _UNSET.sub("", text)


def first_mark(text: str) -> str:
    found = MARK.search(text)
    return found[0] if found else ""


def known_part(text: str, filler: str = "") -> str:
    return MARK.sub(filler, text).replace("\0", "")


def origin(text: str) -> tuple[str, str, int]:
    """The cause, file and line of the first mark."""
    line, cause, path = bytes.fromhex(first_mark(text)[2:-1]).decode().split("\0")
    return cause, path, int(line)


def may_be_empty(text: str) -> bool:
    """Whether only a run would tell how many words `text` is, if any."""
    mark = first_mark(without_unset(text))
    return bool(mark) and (not known_part(text).strip() or origin(mark)[0] == UNDECIDED)


def require_known(text: str, subject: str, option: str | None = None) -> str:
    """`text`, or an error at the line where it stopped being known."""
    if not first_mark(text):
        return text
    cause, path, line = origin(text)
    other_way = f", or give {flag(option)}" if option else ""
    raise InputError(f"{subject} depends on {cause}", how_to_give(text) + other_way, path, line)


def how_to_give(text: str) -> str:
    """The value of the first mark."""
    mark = first_mark(text)
    named = re.match(r"\$(\w+)", origin(mark)[0]) if first_unset(mark) else None
    if named is None:
        return "Write the value in the script"
    if named[1].isdigit():
        return 'Give the script\'s arguments with --script-args "..."'
    return f"Give it with --env {named[1]}=VALUE"


def either(first: str, second: str, mark: str) -> str:
    """The words that two values share, around those that only one has, which get `mark`."""
    if first == second:
        return first
    one, other = without_unset(first).split(), without_unset(second).split()
    shortest = min(len(one), len(other))
    head = next((i for i in range(shortest) if one[i] != other[i]), shortest)
    tail = next((i for i in range(shortest - head) if one[~i] != other[~i]), shortest - head)
    differing = one[head : len(one) - tail] + other[head : len(other) - tail]
    marked = [word if not is_known(without_unset(word)) else word + mark for word in differing]
    return " ".join(one[:head] + marked + one[len(one) - tail :])


@dataclass
class Budget:
    operations: int = 0

    def spend(self, operations: int = 1, characters: int = 0) -> None:
        self.operations += operations + characters // _CHARACTERS_PER_OPERATION
        if characters > MAX_VALUE_CHARACTERS:
            cause = f"a value grows past the limit of {MAX_VALUE_CHARACTERS:,} characters"
            raise InputError(cause, "Look for a variable that is added to itself")
        if self.operations > MAX_OPERATIONS:
            cause = f"following the script takes over the limit of {MAX_OPERATIONS:,} operations"
            raise InputError(cause, "Keep only the launch and the variables that it uses")


@dataclass
class Trail:
    """What all the shells of one reading share."""

    output_of: Callable[[Node], str | None] = lambda node: None
    skipped: dict[str, str] = field(default_factory=dict)
    """Variables of branches not taken, each with the mark of any unset one that decided that."""
    tested: list[str] = field(default_factory=list)
    """The marks of the unset variables that conditions took as empty."""

    def test(self, text: str) -> None:
        if mark := first_unset(text):
            self.tested.append(mark)


@dataclass
class State:
    """Copies share `attributes`, `functions` and `hidden`, so these never change in place."""

    path: StrPath
    budget: Budget = field(default_factory=Budget)
    variables: dict[str, Array] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    attributes: dict[str, str] = field(default_factory=dict)
    """The switches that each variable was declared with, such as `A` or `i`."""
    functions: dict[str, Node | None] = field(default_factory=dict)
    hidden: dict[str, tuple[Array, str]] | None = None
    """Inside a function, the values and attributes that its local variables hide."""
    arguments: list[str] = field(default_factory=list)
    exports_all: bool = False
    trail: Trail = field(default_factory=Trail, compare=False)

    def unset(self, name: str, line: int) -> str:
        """The mark of a variable with no value, or of the one that kept it from getting one."""
        if name not in self.trail.skipped:
            return unset(name, self.path, line)
        cause = f"${name[:40]}, {ONLY_ELSEWHERE}"
        return self.trail.skipped[name] or unknown(cause, self.path, line, "v")

    def copy(self) -> "State":
        self.budget.spend((len(self.variables) + len(self.attributes) + len(self.functions)) // 16)
        return replace(self, variables=dict(self.variables), exported=set(self.exported))

    def declare(self, name: str, attributes: str) -> None:
        self.budget.spend(len(self.attributes) // 16)
        self.attributes = self.attributes | {name: attributes}

    def define(self, name: str, body: Node | None) -> None:
        self.budget.spend(len(self.functions) // 16)
        self.functions = self.functions | {name: body}

    def has(self, name: str, attribute: str) -> bool:
        return attribute in self.attributes.get(name, "")

    def target(self, name: str) -> str:
        """The variable that `name` stands for, which differs after `declare -n`."""
        return self.value(name) or name if self.has(name, "n") else name

    @property
    def separators(self) -> str:
        return BLANKS if (text := self.value("IFS")) is None else known_part(text, BLANKS)

    def value(self, name: str) -> str | None:
        return self.variables.get(name, {}).get("0")

    def set(self, name: str, value: str, key: str = "0") -> None:
        array = self.variables.get(name, {})
        self.budget.spend(len(array) // 16, len(value))
        self.variables[name] = {mark: mark} if (mark := first_mark(key)) else array | {key: value}
        if self.exports_all:
            self.exported.add(name)

    def environment(self) -> dict[str, str]:
        self.budget.spend(len(self.exported) // 16)
        values = {name: self.value(name) for name in sorted(self.exported)}
        return {name: value for name, value in values.items() if value is not None}

    def merge(self, other: "State", line: int) -> None:
        """Keep what holds whichever way the condition at `line` went."""
        mark = unknown(UNDECIDED, self.path, line)
        self.exported |= other.exported
        self.attributes = other.attributes | self.attributes
        self.functions = other.functions | self.functions
        if other.hidden:
            self.hidden = other.hidden | (self.hidden or {})
        pairs = zip_longest(self.arguments, other.arguments, fillvalue="")
        self.arguments = [either(mine, theirs, mark) for mine, theirs in pairs]
        for name in self.variables.keys() | other.variables.keys():
            mine, theirs = self.variables.get(name, {}), other.variables.get(name, {})
            if mine is not theirs:
                self.variables[name] = merged = {
                    key: either(mine.get(key, ""), theirs.get(key, ""), mark)
                    for key in mine | theirs
                }
                self.budget.spend(len(merged), sum(map(len, merged.values())))
