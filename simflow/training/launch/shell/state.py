"""A script's variables, and the limits on the work of following it."""

from dataclasses import dataclass, field, replace
from itertools import zip_longest

from simflow.errors import InputError
from simflow.files import StrPath
from simflow.training.launch.shell.syntax import Node
from simflow.training.launch.shell.unknown import UNDECIDED, either, first_mark, known_part, unknown

BLANKS = " \t\n"
MAX_SCRIPT_MIB = 1
MAX_VALUE_CHARACTERS = 1 << 18
MAX_OPERATIONS = 200_000
_CHARACTERS_PER_OPERATION = 64

Array = dict[str, str]
"""Every variable is one: as in Bash, a plain value is element 0. Never changed in place."""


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
