"""From words to text: braces, variables, defaults, arrays, patterns and field splitting."""

import glob
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from simflow.training.launch.shell.arithmetic import evaluate
from simflow.training.launch.shell.state import (
    BLANKS,
    Array,
    State,
    either,
    first_mark,
    is_known,
    may_be_empty,
    unknown,
    without_unset,
)
from simflow.training.launch.shell.syntax import Arithmetic, Parameter, Substitution, Text, Word

_BREAK = None
_Piece = tuple[str, bool] | None
"""Text and whether it is quoted, or the break between two elements of an array."""
_RANGE = re.compile(r"(-?\d{1,9})\.\.(-?\d{1,9})(?:\.\.-?([1-9]\d{0,8}))?", re.ASCII)
_LONGEST_RANGE = 10_000
# Bash's spellings inside the brackets of a pattern, and fnmatch's.
_CLASSES = {
    "[^": "[!",
    "[:digit:]": "0-9",
    "[:alpha:]": "a-zA-Z",
    "[:alnum:]": "a-zA-Z0-9",
    "[:lower:]": "a-z",
    "[:upper:]": "A-Z",
    "[:space:]": BLANKS,
}


def fields(words: list[Word], state: State) -> list[str]:
    """The arguments that `words` become."""
    result: list[str] = []
    for word in (each for whole in words for each in _without_braces(whole, state)):
        is_open = False
        for part in word:
            for piece in _pieces([part], state):
                if piece is _BREAK:
                    is_open = False
                    continue
                text, quoted = piece
                is_whole = quoted or isinstance(part, Text)
                for index, (each, is_kept) in enumerate(
                    [(text, quoted)] if is_whole else _split(text, state)
                ):
                    if is_open and index == 0:
                        result[-1] += each
                        state.budget.spend(0, len(result[-1]))
                    elif is_open := is_kept or bool(each):
                        result.append(each)
    state.budget.spend(len(result), sum(map(len, result)))
    return result


def _split(text: str, state: State) -> list[tuple[str, bool]]:
    """The fields, each with whether it counts when empty, as it does before a comma of `IFS`."""
    # Any other separator could cut a mark in two.
    separators = re.escape(state.separators if is_known(text) else BLANKS)
    pieces = re.split(f"([{separators}]+)", text) if separators else [text]
    result = []
    for field, gap in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        signs = len("".join(gap.split()))
        result += [(field, signs > 0), *[("", True)] * (signs - 1)]
    return result


def _without_braces(word: Word, state: State) -> Iterator[Word]:
    """The words that `a{b,c}` and `{1..8}` stand for."""
    opened: list[int] = []
    for end, part in enumerate(word):
        if part == Text("{", False):
            opened.append(end)
        elif part == Text("}", False) and opened:
            start = opened.pop()
            for choice in (choices := [] if opened else _choices(word[start + 1 : end], state)):
                state.budget.spend(len(word) // 16)
                yield from _without_braces(word[:start] + choice + word[end + 1 :], state)
            if choices:
                return
    yield word


def _choices(inner: Word, state: State) -> list[Word]:
    match inner:
        case [Text(text, False)] if found := _RANGE.fullmatch(text):
            first, last, stride = map(int, found.groups("1"))
            sign = 1 if first <= last else -1
            numbers = range(first, last + sign, sign * stride)
            width = max(len(end) * bool(re.match(r"-?0\d", end)) for end in found.group(1, 2))
            texts = [f"{number:0{width}}" for number in numbers[:_LONGEST_RANGE]]
            texts += [unknown("a long range", state.path, 1)] * (len(numbers) > _LONGEST_RANGE)
            return [[Text(each, True)] for each in texts]
    choices: list[Word] = [[]]
    depth = 0
    for part in inner:
        depth += (part == Text("{", False)) - (part == Text("}", False))
        if isinstance(part, Text) and not part.quoted and not depth:
            head, *others = part.text.split(",")
            choices[-1].append(Text(head, False))
            choices += [[Text(each, False)] for each in others]
        else:
            choices[-1].append(part)
    return choices if len(choices) > 1 else []


def joined(word: Word, state: State, as_pattern: bool = False) -> str:
    """The word as one text. In a pattern, what was quoted matches only itself."""
    pieces = [piece or (" ", True) for piece in _pieces(word, state)]
    text = "".join(glob.escape(text) if as_pattern and quoted else text for text, quoted in pieces)
    state.budget.spend(0, len(text))
    for spelling, meaning in _CLASSES.items() if as_pattern else ():
        text = text.replace(spelling, meaning)
    return text


def array_key(name: str, subscript: Word, state: State, line: int) -> str:
    text = joined(subscript, state)
    if state.has(name, "A"):
        return text
    index = evaluate(text, state, line)
    return str(next_index(state.variables.get(name, {})) + int(index)) if index[0] == "-" else index


def next_index(array: Array) -> int:
    return max((int(key) + 1 for key in array if re.fullmatch(r"[0-9]{1,19}", key)), default=0)


def _pieces(word: Word, state: State) -> Iterator[_Piece]:
    for part in word:
        state.budget.spend()
        match part:
            case Text():
                yield part.text, part.quoted
            case Substitution():
                text = state.trail.output_of(part.body) if part.body else None
                if text is None:
                    yield unknown(part.cause, state.path, part.line), True
                else:
                    yield text.rstrip("\n"), part.quoted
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
        state.set(state.target(part.name), values[0])
    elif kind == "+" and is_set and all(map(may_be_empty, values)):
        values = [either(joined(part.argument, state), "", first_mark(without_unset(values[0])))]
    elif kind == ("+" if is_set else "-"):
        yield "", part.quoted
        yield from _pieces(part.argument, state)
        return
    elif kind == "+":
        values = [] if is_list else [""]
    elif part.prefix == "#":
        if is_list:
            doubts = (each for each in values if may_be_empty(each) or first_mark(each) == each)
            values = [first_mark("".join(doubts)) or str(len(values))]
        else:
            text = without_unset("".join(values))
            values = [first_mark(text) or str(len(text))]
    elif not values and not is_list:
        values = [state.unset(part.name, part.line)]
    elif part.operator == ":":
        values = _slice(values, is_list, part, state)
    elif kind not in ("-", "=", "?") and (kind or part.argument):
        values = [_edited(value, part, state) for value in values]
    if "*" in (part.name, part.subscript and joined(part.subscript, state)):
        values = [(state.separators[:1] if part.quoted else " ").join(values)]
    for index, value in enumerate(values):
        if index:
            yield _BREAK
        yield value, part.quoted


def _values(part: Parameter, state: State) -> tuple[list[str], bool]:
    """What the parameter holds, and whether that is a whole array."""
    name = state.target(part.name)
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
        keys = list(array) if state.has(name, "A") else sorted(array, key=_in_order)
        return keys if part.prefix == "!" else [array[key] for key in keys], True
    key = "0" if part.subscript is None else array_key(name, part.subscript, state, part.line)
    state.budget.spend(len(array) // 16)
    # An element that may be any number of words moves all those after it.
    earlier = (
        []
        if state.has(name, "A")
        else [array[each] for each in array if _in_order(each) < _in_order(key)]
    )
    value = first_mark("".join([key, *array, *filter(may_be_empty, earlier)])) or array.get(key)
    if part.prefix == "!" and value and is_known(value):
        value = state.value(value)
    return [] if value is None else [value], False


def _in_order(index: str) -> tuple[int, str]:
    return len(index), index


def _slice(values: list[str], is_list: bool, part: Parameter, state: State) -> list[str]:
    texts = joined(part.argument, state).split(":")[:2]
    bounds = [evaluate(text, state, part.line) for text in texts]
    if mark := first_mark("".join(bounds if is_list else bounds + values)):
        return [mark]
    start = int(bounds[0])
    if part.name in ("@", "*") and start > 0:
        start -= 1
    if -start > len(values if is_list else values[0]):
        return [] if is_list else [""]
    length = int(bounds[1]) if len(bounds) > 1 else None
    return values[start:][:length] if is_list else [values[0][start:][:length]]


def _edited(value: str, part: Parameter, state: State) -> str:
    operator = part.operator
    argument = joined(part.argument, state, as_pattern="/" not in operator)
    if not operator or (operator[0] in "^," and argument):
        return unknown("an expansion that is not supported", state.path, part.line)
    if operator[0] == "/":
        old, new = argument, joined(part.replacement, state)
        if re.search(r"[*?\[]|^[#%]", old) or "&" in new or first_mark(value + old):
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
