"""What the commands that only make or change text would print.

Each takes its arguments and its input, and gives None for what it does not interpret.
"""

import re
from collections.abc import Callable

from simflow.training.launch.shell.arithmetic import evaluate
from simflow.training.launch.shell.state import MARK, State, is_known, unset

_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", '"': '"'}
_SUBSTITUTE = re.compile(
    # Atomic groups, since Python before 3.11.5 misreads a possessive repeat of a lookahead.
    r"[\s;]*+s([/|#@,:%!~])((?>(?:\\.|(?!\1).)+))\1((?>(?:\\.|(?!\1).)*))"
    r"\1(g?)[ \t]*+(?:[;\n]\s*+|\Z)"
)
# Characters that stand for themselves or for any one, then perhaps the rest of the line.
_PLAIN_PATTERN = re.compile(r"(\^?)((?:\\[/|#@,:$.*\[\]]|[^\\*\[\0$]|\$(?=.))*?)(\.\*)?(\$?)")
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*+)|\{([A-Za-z_]\w*+)\})", re.ASCII)


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), text)


def _echo(words: list[str], text: str | None, state: State, line: int) -> str | None:
    count = next((i for i, word in enumerate(words) if not re.fullmatch("-[neE]+", word)), None)
    switches, said = "".join(words[:count]), "" if count is None else " ".join(words[count:])
    return (_unescaped(said) if "e" in switches else said) + "\n" * ("n" not in switches)


def _printf(words: list[str], text: str | None, state: State, line: int) -> str | None:
    form, *values = words[1:] if words[:1] == ["--"] and words[1:] else words or [""]
    pieces = re.split("%[sd]", _unescaped(form))
    slots = len(pieces) - 1
    if "%" in "".join(pieces):
        return None
    if not slots:
        return pieces[0]
    values += [""] * (-len(values) % slots if values else slots)
    state.budget.spend(0, len(form) * len(values) // slots)
    return "".join(
        pieces[index % slots] + value + pieces[-1] * (index % slots == slots - 1)
        for index, value in enumerate(values)
    )


def _envsubst(words: list[str], text: str | None, state: State, line: int) -> str | None:
    exported = state.environment()
    listed = {plain or braced for plain, braced in _VARIABLE.findall(" ".join(words))}

    def value(found: re.Match[str]) -> str:
        name = found[1] or found[2]
        if words and name not in listed:
            return found[0]
        new = exported.get(name, unset(name, state.path, line))
        state.budget.spend(1, len(new))
        return new

    return None if text is None else _VARIABLE.sub(value, text)


def _expr(words: list[str], text: str | None, state: State, line: int) -> str | None:
    """Whole numbers only, which is all that `bc` gives too until it is told a scale."""
    formula = " ".join(words)
    if not re.fullmatch(r"[-+*/%()\s0-9]+", formula) or re.search(r"\b0[0-9]|\*\*", formula):
        return None
    return evaluate(formula, state, line) + "\n"


def _bc(words: list[str], text: str | None, state: State, line: int) -> str | None:
    return None if words or text is None else _expr([text], None, state, line)


def sed_arguments(words: list[str]) -> tuple[str | None, list[str], bool]:
    """Its commands (None under another switch), its files, and whether it edits them in place."""
    commands, files, switches, rest = [], [], set(), iter(words)
    for word in rest:
        if word == "-e":
            commands.append(next(rest, ""))
        elif word.startswith("-"):
            switches.add(word[:2])
        else:
            files.append(word)
    if not commands:
        commands, files = files[:1], files[1:]
    return None if switches - {"-i"} else "\n".join(commands), files, "-i" in switches


def sed(commands: str | None, text: str | None, state: State) -> str | None:
    """Only `s/old/new/` and its `g`, where `old` is plain text but for `^`, `$`, `.` and `.*`."""
    position = 0
    while commands and text is not None and (found := _SUBSTITUTE.match(commands, position)):
        text, position = _substituted(found[2], found[3], found[4], text, state), found.end()
    return text if commands and position == len(commands) else None


def _substituted(old: str, new: str, is_global: str, text: str, state: State) -> str | None:
    plain = _PLAIN_PATTERN.fullmatch(old) if is_known(old) else None
    if plain is None or re.search(r"(?<!\\)&|\\[^\W_nt]", new):
        return None
    start, characters, rest, end = plain.groups("")
    literal = "".join(
        "[^\0]" if each == "." else re.escape(each[-1]) for each in re.findall(r"\\?.", characters)
    )
    pattern = re.compile(f"({MARK.pattern})|{start}{literal}{rest}{end}")
    new = re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), new)
    state.budget.spend(text.count("\n") // 16 + len(text) * len(old) // 4096, len(text))
    lines = []
    for line in text.removesuffix("\n").split("\n"):
        spans = [found.span() for found in pattern.finditer(line) if not found[1] and found[0]]
        for first, last in reversed(spans if is_global else spans[:1]):
            line = line[:first] + new + line[last:]
            state.budget.spend(1, len(line))
        lines.append(line)
    return "\n".join(lines) + "\n" * text.endswith("\n") if characters or rest else None


TEXT_TOOLS: dict[str, Callable[[list[str], str | None, State, int], str | None]] = {
    "echo": _echo,
    "printf": _printf,
    "envsubst": _envsubst,
    "expr": _expr,
    "bc": _bc,
}
