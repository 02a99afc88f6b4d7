"""The shell's own commands that test or change variables, and assignments.

A truth of None stands for what only a run would decide.
"""

import operator
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from simflow.training.launch.shell.arithmetic import evaluate
from simflow.training.launch.shell.expansion import array_key, fields, joined, next_index
from simflow.training.launch.shell.parser import DECLARATIONS
from simflow.training.launch.shell.state import BLANKS, State, is_known, unknown, without_unset
from simflow.training.launch.shell.syntax import Assignment, Simple, Text

Truth = bool | None
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in "eq ne lt le gt ge".split()}  # noqa: SIM905
_EQUALITIES = ("=", "==", "!=")

BUILTINS = (
    *DECLARATIONS,
    "let",
    "unset",
    "shift",
    "set",
    "read",
    "mapfile",
    "readarray",
    "getopts",
)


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
    state.trail.test("".join(words))
    return _Test(state, command.line, has_patterns=name == "[[").truth(words)


class _Test:
    def __init__(self, state: State, line: int, has_patterns: bool) -> None:
        self._state, self._line, self._has_patterns = state, line, has_patterns

    def truth(self, words: list[str]) -> Truth:
        self._state.budget.spend(len(words))
        if len(words) == 3 and words[1] in _EQUALITIES:
            return self._compare(*words)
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
                return bool(self._state.variables.get(name))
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
        if not self._has_patterns:  # `[` takes only decimal numbers, where `[[` does arithmetic.
            is_valid = all(re.fullmatch(r"\s*[-+]?[0-9]{1,19}\s*", text) for text in (left, right))
            return is_valid and _COMPARISONS[sign](int(left), int(right))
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
    _store(assignment, _elements(assignment, state, line), state, line)


def _elements(assignment: Assignment, state: State, line: int) -> list[tuple[str | None, str]]:
    """The values on the right, each with its key if one is written."""
    name, items = state.target(assignment.name), assignment.items
    elements: list[tuple[str | None, str]] = []
    for subscript, word in [(assignment.subscript, assignment.value)] if items is None else items:
        if subscript is not None:
            elements.append((array_key(name, subscript, state, line), joined(word, state)))
        elif items is None:
            elements.append(("0", joined(word, state)))
        else:
            elements += [(None, value) for value in fields([word], state)]
    return elements


def _store(
    assignment: Assignment, elements: list[tuple[str | None, str]], state: State, line: int
) -> None:
    name = state.target(assignment.name)
    if assignment.items is None:
        key, value = elements[0][0] or "0", elements[0][1]
        before = state.variables.get(name, {}).get(key, "") if assignment.appends else ""
        if state.has(name, "i"):
            before, value = "", evaluate(f"{before}+({value or 0})", state, line)
        elif is_known(value) and (state.has(name, "u") or state.has(name, "l")):
            value = value.upper() if state.has(name, "u") else value.lower()
        state.set(name, before + value, key)
        return
    array = dict(state.variables.get(name, {})) if assignment.appends else {}
    state.budget.spend(len(array) // 16)
    index = next_index(array)
    if state.has(name, "A") and all(key is None for key, _ in elements):  # Keys and values in turn.
        texts = iter([value for _, value in elements])
        elements = [(key, next(texts, "")) for key in texts]
    for written, value in elements:
        key = str(index) if written is None else written
        array[key], index = value, next_index({key: value})
    state.variables[name] = array


def run_builtin(words: list[str], command: Simple, state: State) -> Truth:
    name, arguments = words[0], words[1:]
    if name in DECLARATIONS:
        _declare(name, arguments, command, state)
    elif name == "let":
        values = [evaluate(argument, state, command.line) for argument in arguments or ["0"]]
        return values[-1] != "0" if is_known(values[-1]) else None
    elif name == "unset":
        _unset(arguments, state, command.line)
    elif name == "shift":
        text = evaluate("".join(arguments) or "1", state, command.line)
        if not 0 <= (count := int(text) if is_known(text) else 1) <= len(state.arguments):
            return False
        state.arguments = state.arguments[count:]
    elif name == "set":
        options = arguments[: arguments.index("--")] if "--" in arguments else arguments
        if found := re.search(r"(?<!\S)([-+])(?:\w*a|\w*o allexport)", " ".join(options)):
            state.exports_all = found[1] == "-"
        if "--" in arguments:
            state.arguments = arguments[len(options) + 1 :]
        elif arguments and not arguments[0].startswith(("-", "+")):
            state.arguments = arguments
    elif name == "getopts" and not "".join(arguments[2:] or state.arguments).startswith("-"):
        return False
    else:
        documents = [each.word for each in command.redirects if each.operator in ("<<", "<<-")]
        value = unknown("input that the script reads", state.path, command.line)
        if documents and "-d" in arguments:  # `read -d '' NAME <<EOF` takes the whole document.
            value = joined(documents[0], state).strip("" if command.assignments else BLANKS)
        if name == "getopts":
            arguments = [*arguments[1:2], "OPTARG", "OPTIND"]
        for variable in filter(str.isidentifier, arguments):
            state.variables[variable] = {"0": value}
        return None
    return True


def _unset(arguments: list[str], state: State, line: int) -> None:
    for argument in arguments:
        name, _, subscript = argument.removesuffix("]").partition("[")
        if "-f" in arguments:
            state.define(name, None)
        elif subscript:
            gone = array_key(name, [Text(subscript, True)], state, line)
            state.set(name, "", gone)  # A fresh copy; with an unknown key, an unknown array.
            if is_known(gone):
                del state.variables[name][gone]
        else:
            state.variables.pop(name, None)
            state.exported.discard(name)
            state.declare(name, "")


def _declare(builtin: str, arguments: list[str], command: Simple, state: State) -> None:
    switches = "".join(each[1:] for each in arguments if each.startswith("-"))
    assignments, names = list(command.assignments), [each.name for each in command.assignments]
    for name, equals, value in (argument.partition("=") for argument in arguments):
        if name.isidentifier():
            names.append(name)
            assignments += [Assignment(name, None, False, [Text(value, True)])] * bool(equals)
    before = state.attributes
    if "A" in switches:
        state.attributes = before | dict.fromkeys(names, "A")
    # Bash expands all the values before it assigns any.
    values = [_elements(each, state, command.line) for each in assignments]
    is_local = builtin not in ("export", "readonly") and not set(switches) & set("gpfF")
    for name in names:
        kept = before.get(name, "")
        if is_local and state.hidden is not None and name not in state.hidden:
            state.hidden = state.hidden | {name: (state.variables.pop(name, {}), kept)}
            kept = ""
        if builtin != "export":
            state.declare(name, "".join(sorted(set(kept + switches))))
            if "n" in switches:  # Empty, a reference stands for itself and takes the new name.
                state.variables.pop(name, None)
    for assignment, elements in zip(assignments, values, strict=True):
        _store(assignment, elements, state, command.line)
    if builtin == "export" and "n" in switches:
        state.exported -= set(names)
    elif builtin == "export" or "x" in switches:
        state.exported.update(names)
