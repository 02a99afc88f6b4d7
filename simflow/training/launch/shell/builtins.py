"""The shell's own commands that test or change variables, and assignments.

A truth of None stands for what only a run would decide.
"""

import operator
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from simflow.training.launch.shell.arithmetic import evaluate
from simflow.training.launch.shell.expansion import array_key, fields, joined
from simflow.training.launch.shell.parser import DECLARATIONS
from simflow.training.launch.shell.state import State
from simflow.training.launch.shell.syntax import Assignment, Simple
from simflow.training.launch.shell.unknown import is_known, unknown, without_unset

Truth = bool | None
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in "eq ne lt le gt ge".split()}  # noqa: SIM905
_EQUALITIES = ("=", "==", "!=")

BUILTINS = (*DECLARATIONS, "let", "unset", "shift", "set", "read", "mapfile", "readarray")


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def any_true(truths: Iterable[Truth]) -> Truth:
    seen = set(truths)
    return True if True in seen else None if None in seen else False


def matches(text: str, pattern: str) -> Truth:
    text, pattern = without_unset(text), without_unset(pattern)
    if pattern == "*":
        return True
    return fnmatchcase(text, pattern) if is_known(text + pattern) else None


def decide(command: Simple, name: str, state: State) -> Truth:
    if name == "[[":
        words: list[str] = []
        for word in command.words[1:]:
            words.append(joined(word, state, as_pattern=bool(words) and words[-1] in _EQUALITIES))
    else:
        words = fields(command.words[1 : -1 if name == "[" else None], state)
    return _Test(state, command.line, has_patterns=name == "[[").truth(words)


class _Test:
    def __init__(self, state: State, line: int, has_patterns: bool) -> None:
        self._state, self._line, self._has_patterns = state, line, has_patterns

    def truth(self, words: list[str]) -> Truth:
        self._state.budget.spend(len(words))
        if len(parts := _split(words, ("||", "-o"))) > 1:
            return any_true(map(self.truth, parts))
        if len(parts := _split(words, ("&&", "-a"))) > 1:
            return negated(any_true(negated(self.truth(part)) for part in parts))
        match words:
            case []:
                return False
            case ["!", _, *_]:
                return negated(self.truth(words[1:]))
            case ["(", *inner, ")"]:
                return self.truth(inner)
            case [text] | ["-n", text]:
                return negated(matches(text, ""))
            case ["-z", text]:
                return matches(text, "")
            case ["-v", name]:
                return name in self._state.variables
            case [left, sign, right]:
                return self._compare(left, sign, right)
        return None

    def _compare(self, left: str, sign: str, right: str) -> Truth:
        left, right = without_unset(left), without_unset(right)
        if not is_known(left + right):
            return None
        if sign in _EQUALITIES:
            return (fnmatchcase(left, right) if self._has_patterns else left == right) != (
                sign == "!="
            )
        if sign == "=~":
            return right in left if re.fullmatch(r"[\w -]+", right) else None
        if sign not in _COMPARISONS:
            return None
        if not self._has_patterns and not (left and right):
            return False  # `[` fails on an empty number, where `[[` reads 0.
        numbers = [evaluate(text, self._state, self._line) for text in (left, right)]
        return _COMPARISONS[sign](*map(int, numbers)) if is_known("".join(numbers)) else None


def _split(words: list[str], separators: tuple[str, ...]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    depth = 0
    for word in words:
        depth += (word == "(") - (word == ")")
        if depth == 0 and word in separators and parts[-1]:
            parts.append([])
        else:
            parts[-1].append(word)
    return parts


def assign(assignment: Assignment, state: State, line: int) -> None:
    name = assignment.name
    if assignment.items is None:
        subscript = assignment.subscript
        key = "0" if subscript is None else array_key(name, subscript, state, line)
        before = state.variables.get(name, {}).get(key, "") if assignment.appends else ""
        state.set(name, before + joined(assignment.value, state), key)
        return
    array = dict(state.variables.get(name, {})) if assignment.appends else {}
    state.budget.spend(len(array) // 16)
    for subscript, word in assignment.items:
        if subscript is not None:
            array[array_key(name, subscript, state, line)] = joined(word, state)
            continue
        for value in fields([word], state):
            array[str(len(array))] = value
    state.variables[name] = array


def run_builtin(words: list[str], command: Simple, state: State) -> Truth:
    name, arguments = words[0], words[1:]
    if name in DECLARATIONS:
        _declare(name, arguments, command, state)
    elif name == "let":
        values = [evaluate(argument, state, command.line) for argument in arguments or ["0"]]
        return values[-1] != "0" if is_known(values[-1]) else None
    elif name == "unset":
        for variable in arguments:
            state.variables.pop(variable, None)
    elif name == "shift":
        count = evaluate("".join(arguments) or "1", state, command.line)
        state.arguments = state.arguments[int(count) if is_known(count) else 1 :]
    elif name == "set":
        if "--" in arguments:
            state.arguments = arguments[arguments.index("--") + 1 :]
        elif arguments[:1] in (["-a"], ["+a"]):
            state.exports_all = arguments[0] == "-a"
    else:
        documents = [each.word for each in command.redirects if each.operator in ("<<", "<<-")]
        value = unknown("input that the script reads", state.path, command.line)
        if documents and "-d" in arguments:  # `read -d '' NAME <<EOF` takes the whole document.
            value = joined(documents[0], state)
        for variable in filter(str.isidentifier, arguments):
            state.variables[variable] = {"0": value}
        return None
    return True


def _declare(name: str, arguments: list[str], command: Simple, state: State) -> None:
    switches = "".join(each for each in arguments if each.startswith("-"))
    names = [assignment.name for assignment in command.assignments]
    for argument in arguments:
        variable, equals, value = argument.partition("=")
        if variable.isidentifier():
            names.append(variable)
            if equals:
                state.set(variable, value)
    if "A" in switches:
        state.associative.update(names)
    for assignment in command.assignments:
        assign(assignment, state, command.line)
        value = state.value(assignment.name) or ""
        if "i" in switches:
            state.set(assignment.name, evaluate(value, state, command.line))
        elif "n" in switches and name != "export":
            # A reference is taken as a copy: scripts use it to pick a table to read.
            state.variables[assignment.name] = state.variables.get(value, {})
            if value in state.associative:
                state.associative.add(assignment.name)
    if name == "export" or "x" in switches:
        state.exported.update(names)
