"""The commands that a script would start, through its functions and the scripts that it calls."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from simflow.errors import located
from simflow.files import StrPath, read_text
from simflow.training.launch.shell.builtins import BUILTINS, assign, run_builtin
from simflow.training.launch.shell.commands import literal
from simflow.training.launch.shell.conditions import Truth, decide
from simflow.training.launch.shell.expansion import fields, joined
from simflow.training.launch.shell.flow import Flow, Jump, too_deep
from simflow.training.launch.shell.parser import parse
from simflow.training.launch.shell.state import MAX_SCRIPT_MIB, Array, State
from simflow.training.launch.shell.syntax import Simple
from simflow.training.launch.unknown import UNDECIDED, known_part, unknown, without_unset

_SUCCEED = (":", "true", "cd", "pushd", "popd", "mkdir", "ulimit", "sleep", "wait", "trap")
_FAIL = ("false", "getopts")
_WRITERS = ("cat", "tee", "echo", "printf")
_FILE_TOOLS = ("cp", "mv", "rm", "ln", "ls", "chmod", "scp", "rsync", "sed", "grep", "pkill")
_SHELL = re.compile(r"(.*/)?(ba|z|da)?sh")
_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)


@dataclass(frozen=True)
class Command:
    words: list[str]
    environment: dict[str, str]
    path: StrPath
    line: int


@dataclass(frozen=True)
class Written:
    """A file that the script writes, and where its text stands in the script."""

    text: str
    path: StrPath
    line: int


def find_beside(name: str, script: StrPath | None) -> Path | None:
    """A path beside the script, else in the working directory. An unknown folder is skipped."""
    if "\0" in name:
        name = name.rpartition("\0")[2].lstrip("/")
    places = ([] if script is None else [Path(script).parent / name]) + [Path(name)]
    return next((place for place in places if name and os.path.exists(place)), None)  # noqa: PTH110


class Script(Flow):
    def __init__(self, path: StrPath, on_command: Callable[[Command], None]) -> None:
        super().__init__(State(path))
        self.texts: dict[str, str] = {}
        self.written: dict[str, Written] = {}
        self.missing: list[Command] = []
        """Calls of scripts that are not there. The one word of each is the script's name."""
        self._on_command = on_command
        self._wrapper: list[str] = []
        self._open: list[Path] = []
        self._hidden: list[dict[str, Array]] = []
        """For each function in progress, the variables that its `local` ones hide."""

    def read(self, path: StrPath) -> str:
        if str(path) not in self.texts:
            self.texts[str(path)] = _FENCE.sub("", read_text(path, MAX_SCRIPT_MIB))
        return self.texts[str(path)]

    def start(self, text: str) -> None:
        self._open = [Path(self.state.path).resolve()]
        try:
            self._follow_text(text, 1, "exit", "return", "break", "continue")
        except RecursionError:
            raise too_deep(self.state) from None

    def simple(self, command: Simple) -> Truth:
        name = literal(command.words[0]) if command.words else ""
        if name in ("[", "[[", "test"):
            return decide(command, name, self.state)
        words = fields(command.words, self.state)
        if words[:1] == ["local"] and self._hidden:
            for each in [*words[1:], *(each.name for each in command.assignments)]:
                self._hidden[-1].setdefault(each, self.state.variables.get(each, {}))
        if words and words[0] in BUILTINS:
            return run_builtin(words, command, self.state)
        before = {each.name: self.state.variables.get(each.name) for each in command.assignments}
        for assignment in command.assignments:
            assign(assignment, self.state, command.line)
        while words and not without_unset(words[0]) and len(words) > 1:
            del words[0]
        if not words:
            return True
        passing = before.keys() - self.state.exported
        self.state.exported |= passing
        truth = self._command(words, command)
        self.state.exported -= passing
        self.state.variables |= {name: array or {} for name, array in before.items()}
        return truth

    def _command(self, words: list[str], command: Simple) -> Truth:
        name = words[0]
        if name in self.functions:
            outer, self.state.arguments = self.state.arguments, words[1:]
            self._hidden.append({})
            try:
                return self.follow_until(self.functions[name], "return")
            finally:
                self.state.arguments = outer
                self.state.variables |= self._hidden.pop()
        # A failed check of the script's own arguments is passed over: it is read with none.
        if name in ("break", "continue", "return") or (
            name == "exit" and (self.doubts or words[1:] in ([], ["0"]))
        ):
            raise Jump(name)
        if name == "eval":
            return self._follow_text(" ".join(words[1:]), command.line)
        if name in ("source", ".") and len(words) > 1:
            self._call(words[1], words[2:] or self.state.arguments, command.line, "return")
        elif name in _WRITERS:
            self._write(words, command)
        elif name not in _SUCCEED:
            if name not in _FAIL + _FILE_TOOLS:
                self._external(words, command.line)
            return False if name in _FAIL else None
        return True

    def _external(self, words: list[str], line: int) -> None:
        for index, word in enumerate(words):
            before = words[max(index - 3, 0) : index]
            is_inline = index > 1 and (
                (re.fullmatch(r"-[a-z]*c", before[-1]) and any(map(_SHELL.fullmatch, before)))
                or (words[0] in ("ssh", "pdsh") and " " in word)
            )
            if is_inline or (
                word.endswith((".sh", ".slurm", ".sbatch")) and (index or "/" in word)
            ):
                self._child(words[:index], words[index:], bool(is_inline), line)
                return
            if word.endswith(".py"):
                break
        environment = self.state.environment()
        self._on_command(Command(self._wrapper + words, environment, self.state.path, line))

    def _child(self, wrapper: list[str], words: list[str], is_inline: bool, line: int) -> None:
        """Another shell, which sees only what is exported."""
        outer, outer_wrapper = self.state, self._wrapper
        variables = {name: {"0": value} for name, value in outer.environment().items()}
        self.state = replace(outer, variables=variables, exported=set(variables), arguments=[])
        self._wrapper = outer_wrapper + wrapper
        if is_inline:
            self._follow_text(words[0], line, "exit")
        else:
            self._call(words[0], words[1:], line, "exit", "return")
        self.state, self._wrapper = outer, outer_wrapper

    def _call(self, name: str, arguments: list[str], line: int, *endings: str) -> None:
        caller, caller_arguments = self.state.path, self.state.arguments
        # An absolute path is the cluster's, such as a toolkit's set-up; this machine's may differ.
        path = None if name.startswith(("/", "~")) else find_beside(name, caller)
        if path is None or not path.is_file():
            self.missing.append(Command([known_part(name, "...")], {}, caller, line))
        elif path.resolve() not in self._open:
            self._open.append(path.resolve())
            self.state.path, self.state.arguments = path, arguments
            self._follow_text(self.read(path), 1, *endings)
            self.state.path, self.state.arguments = caller, caller_arguments
            self._open.pop()

    def _follow_text(self, text: str, first_line: int, *endings: str) -> Truth:
        with located(self.state.path):
            self.state.budget.spend(len(text) // 16)
            return self.follow_until(parse(text, first_line), *endings)

    def _write(self, words: list[str], command: Simple) -> None:
        text = " ".join(word for word in words[1:] if word not in ("-e", "-n"))
        line, targets = command.line, words[1:] if words[0] == "tee" else []
        has_text = words[0] in ("echo", "printf")
        for redirect in command.redirects:
            if redirect.operator.startswith("<<"):
                text, line, has_text = joined(redirect.word, self.state), redirect.line, True
            elif redirect.operator in (">", ">|", ">>"):
                targets.append(joined(redirect.word, self.state))
        appends = any(redirect.operator == ">>" for redirect in command.redirects)
        for target in map(os.path.normpath, targets if has_text else []):
            earlier = self.written.get(target)
            if earlier and self.doubts:
                text = unknown(UNDECIDED, self.state.path, self.doubts[-1])
            elif earlier and appends:
                text, line = f"{earlier.text}\n{text}", earlier.line
            self.state.budget.spend(len(text) // 1024)
            self.written[target] = Written(text, self.state.path, line)
