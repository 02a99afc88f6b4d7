"""A script's variables, and the limits on the work of following it."""

from dataclasses import dataclass, field, replace

from simflow.errors import InputError
from simflow.files import StrPath
from simflow.training.launch.shell.unknown import UNDECIDED, either, unknown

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
    path: StrPath
    budget: Budget = field(default_factory=Budget)
    variables: dict[str, Array] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    associative: set[str] = field(default_factory=set)
    arguments: list[str] = field(default_factory=list)
    exports_all: bool = False

    def copy(self) -> "State":
        self.budget.spend(len(self.variables) // 16)
        return replace(self, variables=dict(self.variables), exported=set(self.exported))

    def value(self, name: str) -> str | None:
        return self.variables.get(name, {}).get("0")

    def set(self, name: str, value: str, key: str = "0") -> None:
        array = self.variables.get(name, {})
        self.budget.spend(len(array) // 16, len(value))
        self.variables[name] = array | {key: value}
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
        for name in self.variables.keys() | other.variables.keys():
            mine, theirs = self.variables.get(name, {}), other.variables.get(name, {})
            if mine is not theirs:
                self.variables[name] = merged = {
                    key: either(mine.get(key, ""), theirs.get(key, ""), mark)
                    for key in mine | theirs
                }
                self.budget.spend(len(merged), sum(map(len, merged.values())))
