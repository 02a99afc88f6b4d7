"""`test`, `[` and `[[`, where None stands for what only a run would decide."""

import operator
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from simflow.training.launch.shell.arithmetic import evaluate
from simflow.training.launch.shell.expansion import fields, joined
from simflow.training.launch.shell.state import State
from simflow.training.launch.shell.syntax import Simple
from simflow.training.launch.unknown import is_known, without_unset

Truth = bool | None
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in "eq ne lt le gt ge".split()}  # noqa: SIM905
_EQUALITIES = ("=", "==", "!=")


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
