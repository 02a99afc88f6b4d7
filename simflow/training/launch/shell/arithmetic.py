"""The shell's integer arithmetic."""

import operator
import re
from collections.abc import Callable

from simflow.training.launch.shell.state import State, first_mark, is_known, unknown

_TOKEN = re.compile(r"\w+|\+\+|--|\*\*|&&|\|\||<<|>>|[-+*/%<>=!]=|\S")
_NUMBER = re.compile(r"0[xX][0-9a-fA-F]{1,16}|0[0-7]{0,21}|[1-9][0-9]{0,18}")
_ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=", "%=")
_CHANGED = re.compile(
    r"\b([A-Za-z_]\w*+)(\[[^][]*+\])?\s*+(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)"
    r"|(?:\+\+|--)\s*+([A-Za-z_]\w*+)(\[)?"
)
_CONDITION = re.compile(r"&&|\|\||\?")
_BITS = 64


def _quotient(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


# From the loosest binding to the tightest.
_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << right % _BITS, ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda a, b: a - b * _quotient(a, b)},
    {"**": lambda left, right: pow(left, right, 1 << _BITS)},
)
_BINARY = {sign: (at, apply) for at, level in enumerate(_LEVELS) for sign, apply in level.items()}


class _UnknownError(Exception):
    """Carries the mark of an operand that is not known."""


def evaluate(text: str, state: State, line: int) -> str:
    """The value in decimal, or a mark."""
    changes = list(_CHANGED.finditer(text))
    condition = _CONDITION.search(text)
    try:
        if any(
            each[2] or each[4] or (condition and each.end() > condition.end()) for each in changes
        ):
            cause = "arithmetic that changes an array, or has a change under a condition"
            raise _UnknownError(unknown(cause, state.path, line))
        return str(_Expression(text, state, line).whole())
    except _UnknownError as error:
        mark = str(error.args[0])
    except (ArithmeticError, IndexError, SyntaxError, RecursionError):
        mark = unknown("arithmetic that is faulty or not supported", state.path, line)
    for each in changes:
        state.set(state.target(each[1] or each[3]), mark, mark if each[2] or each[4] else "0")
    return mark


class _Expression:
    def __init__(self, text: str, state: State, line: int) -> None:
        if not is_known(text):
            raise _UnknownError(first_mark(text))
        self._tokens = ["", "", *reversed(_TOKEN.findall(re.sub(r"\b10#0*(?=\d)", "", text)))]
        self._state, self._line = state, line
        state.budget.spend(len(self._tokens))

    def whole(self) -> int:
        value = self._assignment() if self._tokens[-1] else 0
        while self._take(","):
            value = self._assignment()
        self._expect("")
        return value

    def _take(self, token: str) -> bool:
        return self._tokens[-1] == token and self._tokens.pop() == token

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise SyntaxError

    def _assignment(self) -> int:
        if self._tokens[-1].isidentifier() and self._tokens[-2] in _ASSIGNMENTS:
            name, sign = self._tokens.pop(), self._tokens.pop()[:-1]
            value = self._assignment()
            return self._store(name, _apply(sign, self._load(name), value) if sign else value)
        value = self._binary(0)
        if not self._take("?"):
            return value
        chosen = self._assignment()
        self._expect(":")
        other = self._assignment()
        return chosen if value else other

    def _binary(self, least_level: int) -> int:
        value = self._operand()
        while (sign := self._tokens[-1]) in _BINARY and _BINARY[sign][0] >= least_level:
            self._tokens.pop()
            value = _apply(sign, value, self._binary(_BINARY[sign][0] + (sign != "**")))
        return value

    def _operand(self) -> int:
        token = self._tokens.pop()
        if token == "(":
            value = self._assignment()
            self._expect(")")
            return value
        if token in ("++", "--"):
            name = self._tokens.pop()
            return self._store(name, _apply(token[0], self._load(name), 1))
        if token in ("+", "-", "!", "~"):
            value = self._operand()
            return {"+": value, "-": -value, "!": int(not value), "~": ~value}[token]
        if _NUMBER.fullmatch(token):
            return int(token, 16 if "x" in token.lower() else 8 if token[0] == "0" else 10)
        value = self._load(token)
        if self._tokens[-1] in ("++", "--"):
            self._store(token, _apply(self._tokens.pop()[0], value, 1))
        return value

    def _load(self, name: str) -> int:
        if not name.isidentifier():
            raise SyntaxError
        name, key = self._state.target(name), "0"
        if self._take("["):
            key = self._tokens.pop() if self._state.has(name, "A") else str(self._assignment())
            self._expect("]")
        text = self._state.variables.get(name, {}).get(key)
        if text is None:
            raise _UnknownError(self._state.unset(name, self._line))
        return _Expression(text, self._state, self._line).whole()

    def _store(self, name: str, value: int) -> int:
        self._state.set(self._state.target(name), str(value))
        return value


def _apply(sign: str, left: int, right: int) -> int:
    if right < 0 and sign in ("**", ">>"):
        raise ArithmeticError
    half = 1 << _BITS - 1
    return (_BINARY[sign][1](left, right) + half) % (2 * half) - half
