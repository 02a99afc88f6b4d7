"""From words to text: variables, defaults, arrays, patterns and field splitting."""

import glob
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from simflow.training.launch.shell.arithmetic import evaluate
from simflow.training.launch.shell.state import State
from simflow.training.launch.shell.syntax import Arithmetic, Parameter, Substitution, Text, Word
from simflow.training.launch.shell.unknown import (
    first_mark,
    is_known,
    unknown,
    unset,
    without_unset,
)

_BREAK = None
_Piece = tuple[str, bool] | None
"""Text and whether it is quoted, or the break between two elements of an array."""
_SPACES = re.compile(r"[ \t\n]+")


def fields(words: list[Word], state: State) -> list[str]:
    """The arguments that `words` become."""
    result: list[str] = []
    for word in words:
        is_open = False
        for piece in _pieces(word, state):
            if piece is _BREAK:
                is_open = False
                continue
            text, quoted = piece
            for index, each in enumerate([text] if quoted else _SPACES.split(text)):
                if is_open and index == 0:
                    result[-1] += each
                    state.budget.spend(0, len(result[-1]))
                elif is_open := quoted or bool(each):
                    result.append(each)
    state.budget.spend(len(result), sum(map(len, result)))
    return result


def joined(word: Word, state: State, as_pattern: bool = False) -> str:
    """The word as one text. In a pattern, what was quoted matches only itself."""
    pieces = [piece or (" ", True) for piece in _pieces(word, state)]
    text = "".join(glob.escape(text) if as_pattern and quoted else text for text, quoted in pieces)
    state.budget.spend(0, len(text))
    return text


def array_key(name: str, subscript: Word, state: State, line: int) -> str:
    text = joined(subscript, state)
    if name in state.associative:
        return text
    index = evaluate(text, state, line)
    return str(len(state.variables.get(name, {})) + int(index)) if index[0] == "-" else index


def _pieces(word: Word, state: State) -> Iterator[_Piece]:
    for part in word:
        state.budget.spend()
        match part:
            case Text():
                yield part.text, part.quoted
            case Substitution():
                yield unknown("the output of a command", state.path, part.line), True
            case Arithmetic():
                yield evaluate(joined(part.expression, state), state, part.line), True
            case Parameter():
                yield from _parameter(part, state)


def _parameter(part: Parameter, state: State) -> Iterator[_Piece]:
    values, is_list = _values(part, state)
    state.budget.spend(len(values), sum(map(len, values)))
    kind = part.operator.removeprefix(":")
    is_set = any(map(without_unset, values)) or (
        not part.operator.startswith(":") and any(map(is_known, values))
    )
    if kind == "=" and not is_set:
        values = [joined(part.argument, state)]
        state.set(part.name, values[0])
    elif kind == ("+" if is_set else "-"):
        yield from _pieces(part.argument, state)
        return
    elif kind == "+":
        values = [""]
    elif part.prefix == "#":
        length = len(values) if is_list else len(without_unset("".join(values)))
        values = [("" if is_list else first_mark(without_unset("".join(values)))) or str(length)]
    elif not values and not is_list:
        values = [unset(part.name, state.path, part.line)]
    elif part.operator == ":":
        values = _slice(values, is_list, part, state)
    elif kind not in ("", "-", "=", "?"):
        values = [_edited(value, part, state) for value in values]
    if "*" in (part.name, part.subscript and joined(part.subscript, state)):
        values = [" ".join(values)]
    for index, value in enumerate(values):
        if index:
            yield _BREAK
        yield value, part.quoted


def _values(part: Parameter, state: State) -> tuple[list[str], bool]:
    """What the parameter holds, and whether that is a whole array."""
    name = part.name
    if name in ("@", "*"):
        return state.arguments, True
    if name == "#":
        return [str(len(state.arguments))], False
    if name in ("0", "BASH_SOURCE", "PWD", "RANDOM", "?", "$", "!", "-"):
        return [unknown(f"${name}, which only a run would give", state.path, part.line)], False
    if name.isdigit():
        return state.arguments[int(name[:9]) - 1 : int(name[:9])], False
    array = state.variables.get(name, {})
    if part.subscript in ([Text("@", True)], [Text("*", True)]):
        return list(array if part.prefix == "!" else array.values()), True
    key = "0" if part.subscript is None else array_key(name, part.subscript, state, part.line)
    value = array.get(key) if is_known(key) else first_mark(key)
    if part.prefix == "!" and value and is_known(value):
        value = state.value(value)
    return [] if value is None else [value], False


def _slice(values: list[str], is_list: bool, part: Parameter, state: State) -> list[str]:
    texts = joined(part.argument, state).split(":")[:2]
    bounds = [evaluate(text, state, part.line) for text in texts]
    if mark := first_mark("".join(bounds if is_list else bounds + values)):
        return [mark]
    start = int(bounds[0])
    if part.name in ("@", "*") and start > 0:
        start -= 1
    length = int(bounds[1]) if len(bounds) > 1 else None
    return values[start:][:length] if is_list else [values[0][start:][:length]]


def _edited(value: str, part: Parameter, state: State) -> str:
    operator = part.operator
    argument = joined(part.argument, state, as_pattern=operator[0] != "/")
    if operator[0] == "/":
        old, _, new = argument.partition("/")
        if re.search(r"[*?\[]|^[#%]", old) or first_mark(value + old):
            return first_mark(value + old) or unknown("a pattern", state.path, part.line)
        state.budget.spend(0, value.count(old) * len(new))
        return value.replace(old, new, -1 if operator == "//" else 1) if old else value
    if mark := first_mark(value + argument):
        return mark
    if operator[0] in "^,":
        changed = value.upper() if operator[0] == "^" else value.lower()
        return changed if len(operator) == 2 else changed[:1] + value[1:]
    state.budget.spend(len(value) * (1 + len(value) // 1024) + len(argument))
    cuts = range(len(value) + 1)
    for cut in cuts if operator in ("#", "%%") else reversed(cuts):
        head, tail = value[:cut], value[cut:]
        if fnmatchcase(head if operator[0] == "#" else tail, argument):
            return tail if operator[0] == "#" else head
    return value
