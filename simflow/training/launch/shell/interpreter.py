"""Finds the commands that a script would start, without running any.

It follows the script's branches, loops and functions, and the scripts that it calls. Where only a
run would decide a condition, it follows both ways and keeps what they agree on.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from simflow.errors import InputError, located
from simflow.files import StrPath, read_text
from simflow.training.launch.shell.builtins import (
    BUILTINS,
    Truth,
    any_true,
    assign,
    decide,
    matches,
    negated,
    run_builtin,
)
from simflow.training.launch.shell.expansion import fields, joined
from simflow.training.launch.shell.parser import literal, parse
from simflow.training.launch.shell.state import (
    MAX_SCRIPT_MIB,
    UNDECIDED,
    State,
    known_part,
    may_be_empty,
    unknown,
    without_unset,
)
from simflow.training.launch.shell.syntax import (
    Block,
    CaseStatement,
    For,
    Function,
    If,
    Node,
    Not,
    Simple,
    Substitution,
    While,
)

_JUMPS = ("exit", "return", "break", "continue")
_SUCCEED = (":", "true", "cd", "pushd", "popd", "mkdir", "ulimit", "sleep", "wait", "trap")
_WRITERS = ("cat", "tee", "echo", "printf")
_FILE_TOOLS = ("cp", "mv", "rm", "ln", "ls", "chmod", "scp", "rsync", "sed", "grep", "pkill")
_SHELL = re.compile(r"(.*/)?(ba|z|da)?sh")
_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)


class _Jump(Exception):  # noqa: N818
    """`break`, `continue`, `return` or `exit`."""

    def __init__(self, kind: str, count: int = 0) -> None:
        self.kind = kind
        self.count = count
        """The loops to leave, or the exit status."""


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


class Script:
    def __init__(self, path: StrPath, on_command: Callable[[Command], None]) -> None:
        self.state = State(path)
        self.texts: dict[str, str] = {}
        self.written: dict[str, Written] = {}
        self.missing: list[Command] = []
        """Calls of scripts that are not there. The one word of each is the script's name."""
        self._on_command = on_command
        self._doubts: list[int] = []
        """The lines of the undecided conditions around the present command."""
        self._wrapper: list[str] = []
        self._open: list[Path] = []
        self._early_ends: list[tuple[str, State, int]] = []
        """Each `return` or `continue` that may have been taken, with its state and condition."""

    def read(self, path: StrPath) -> str:
        if str(path) not in self.texts:
            self.texts[str(path)] = _FENCE.sub("", read_text(path, MAX_SCRIPT_MIB))
        return self.texts[str(path)]

    def start(self, text: str) -> None:
        self._open = [Path(self.state.path).resolve()]
        try:
            self._follow_text(text, 1, *_JUMPS)
        except RecursionError:
            fix = "Look for a function that calls itself, or keep only the launch"
            raise InputError("the script nests too deeply", fix, self.state.path) from None

    def _follow(self, node: Node) -> Truth:
        """Whether the node succeeds."""
        with located(self.state.path, getattr(node, "line", None)):
            self.state.budget.spend()
            match node:
                case Simple():
                    return self._simple(node)
                case Block():
                    return self._subshell(node) if node.is_subshell else self._all(node.nodes)
                case Not():
                    return negated(self._follow(node.node))
                case If():
                    truth = self._follow(node.condition)
                    return self._branch(truth, node.then, node.otherwise, node.line)
                case CaseStatement():
                    return self._case(node)
                case For():
                    self._for(node)
                case While():
                    self._while(node)
                case Function():
                    self.state.define(node.name, node.body)
        return True

    def _follow_until(self, node: Node, *kinds: str) -> Truth:
        truth, known = None, len(self._early_ends)
        try:
            truth = self._follow(node)
        except _Jump as jump:
            if jump.kind not in kinds or (jump.kind == "continue" and jump.count > 1):
                raise
        ends, self._early_ends[known:] = self._early_ends[known:], []
        for kind, state, line in ends:
            if kind in kinds:
                self.state.merge(state, line)
                truth = None
            else:
                self._early_ends.append((kind, state, line))
        return truth

    def _all(self, nodes: list[Node]) -> Truth:
        return [True, *map(self._follow, nodes)][-1]

    def _subshell(self, block: Block) -> Truth:
        outer, self.state = self.state, self.state.copy()
        try:
            return self._follow_until(Block(block.nodes), *_JUMPS)
        finally:
            self.state = outer

    def _branch(self, truth: Truth, then: Node | None, otherwise: Node | None, line: int) -> Truth:
        if truth is not None:
            chosen = then if truth else otherwise
            return truth if chosen is None else self._follow(chosen)
        before, ends, truths, jumps = self.state, [], set(), []
        self._doubts.append(line)
        for taken in (True, False):
            self.state = before.copy()
            try:
                truths.add(self._branch(taken, then, otherwise, line))
            except _Jump as jump:
                jumps.append(jump)
                if jump.kind == "exit":
                    continue
                # A `return` with a failure is a check that the run is taken to pass.
                if jump.kind == "continue" or (jump.kind == "return" and not jump.count):
                    self._early_ends.append((jump.kind, self.state.copy(), line))
            ends.append(self.state)
        self._doubts.pop()
        self.state = ends[0] if ends else before
        if len(ends) == 2:
            self.state.merge(ends[1], line)
        # A loop that may end here, such as one that retries a launch, is taken to end.
        breaks = [jump for jump in jumps if jump.kind == "break"]
        if breaks or len(jumps) == 2:
            raise (breaks or jumps)[0]
        return truths.pop() if len(truths) == 1 else None

    def _case(self, node: CaseStatement) -> Truth:
        subject = joined(node.subject, self.state)
        for index, (patterns, body) in enumerate(node.arms):
            texts = [joined(pattern, self.state, as_pattern=True) for pattern in patterns]
            truth = any_true(matches(subject, text) for text in texts)
            if truth is not False:
                rest = CaseStatement(node.line, node.subject, node.arms[index + 1 :])
                return self._branch(truth, body, rest, node.line)
        return True

    def _for(self, node: For) -> None:
        for field in fields(node.items, self.state):
            if field and matches(field, ""):  # An unset variable gives no word.
                continue
            before = self.state.copy() if may_be_empty(field) else None
            self.state.set(node.name, field)
            goes_on = self._goes_on(node.body)
            if before is not None:
                self.state.merge(before, node.line)
            if not goes_on:
                return

    def _while(self, node: While) -> None:
        while (truth := self._follow(node.condition)) is not False:
            before = self.state.copy()
            goes_on = self._goes_on(node.body)
            if goes_on and node.update is not None:
                self._follow(node.update)
            if truth is None:
                self.state.merge(before, node.line)
            if truth is None or not goes_on or self.state == before:
                return

    def _goes_on(self, body: Node) -> bool:
        try:
            self._follow_until(body, "continue")
        except _Jump as jump:
            if jump.kind not in ("break", "continue"):
                raise
            if jump.count > 1:
                raise _Jump(jump.kind, jump.count - 1) from None
            return False
        return True

    def _simple(self, command: Simple) -> Truth:
        name = literal(command.words[0]) if command.words else ""
        if name in ("[", "[[", "test"):
            return decide(command, name, self.state)
        words = fields(command.words, self.state)
        if words[:2] == ["printf", "-v"]:
            words = ["read", *words[2:3]]
        if words and words[0] in BUILTINS:
            return run_builtin(words, command, self.state)
        before = {each.name: self.state.variables.get(each.name) for each in command.assignments}
        for assignment in command.assignments:
            assign(assignment, self.state, command.line)
        while words and not without_unset(words[0]) and len(words) > 1:
            del words[0]
        if not words:
            parts = (part for each in command.assignments for part in each.value)
            return None if any(isinstance(part, Substitution) for part in parts) else True
        passing = before.keys() - self.state.exported
        self.state.exported |= passing
        truth = self._command(words, command)
        self.state.exported -= passing
        self.state.variables |= {name: array or {} for name, array in before.items()}
        return truth

    def _command(self, words: list[str], command: Simple) -> Truth:
        name = words[0]
        if body := self.state.functions.get(name):
            return self._function(body, words[1:])
        # A failed check of the script's own arguments is passed over: it is read with none.
        if name in ("break", "continue", "return") or (
            name == "exit" and (self._doubts or words[1:] in ([], ["0"]))
        ):
            raise _Jump(name, int(words[-1]) if re.fullmatch(r"[0-9]{1,9}", words[-1]) else 0)
        if name == "eval":
            return self._follow_text(" ".join(words[1:]), command.line)
        if name in ("source", ".") and len(words) > 1:
            self._call(words[1], words[2:], command.line, "return")
        elif name in _WRITERS:
            self._write(words, command)
        elif name not in _SUCCEED:
            if name not in ("false", *_FILE_TOOLS):
                self._external(words, command.line)
            return False if name == "false" else None
        return True

    def _function(self, body: Node, arguments: list[str]) -> Truth:
        outer = self.state.arguments, self.state.hidden
        self.state.arguments, self.state.hidden = arguments, {}
        try:
            return self._follow_until(body, "return")
        finally:
            for name, (array, attributes) in (self.state.hidden or {}).items():
                self.state.variables[name] = array
                self.state.declare(name, attributes)
            self.state.arguments, self.state.hidden = outer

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
        passed = dict(word.split("=", 1) for word in wrapper if re.match(r"\w+=", word))
        variables = {name: {"0": value} for name, value in (outer.environment() | passed).items()}
        self.state = State(
            outer.path, outer.budget, variables, set(variables), functions=outer.functions
        )
        self._wrapper = outer_wrapper + wrapper
        if is_inline:
            self.state.arguments = words[2:]
            self._follow_text(words[0], line, *_JUMPS)
        else:
            self._call(words[0], words[1:], line, *_JUMPS)
        self.state, self._wrapper = outer, outer_wrapper

    def _call(self, name: str, arguments: list[str], line: int, *endings: str) -> None:
        caller, caller_arguments = self.state.path, self.state.arguments
        # An absolute path is the cluster's, such as a toolkit's set-up; this machine's may differ.
        path = None if name.startswith(("/", "~")) else find_beside(name, caller)
        if path is None or not path.is_file():
            self.missing.append(Command([known_part(name, "...")], {}, caller, line))
        elif path.resolve() not in self._open:
            self._open.append(path.resolve())
            self.state.path, self.state.arguments = path, arguments or caller_arguments
            self._follow_text(self.read(path), 1, *endings)
            self.state.path = caller
            if arguments:
                self.state.arguments = caller_arguments
            self._open.pop()

    def _follow_text(self, text: str, first_line: int, *endings: str) -> Truth:
        with located(self.state.path):
            self.state.budget.spend(len(text) // 16)
            return self._follow_until(parse(text, first_line), *endings)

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
            if earlier and self._doubts:
                text = unknown(UNDECIDED, self.state.path, self._doubts[-1])
            elif earlier and appends:
                text, line = f"{earlier.text}\n{text}", earlier.line
            self.state.budget.spend(len(text) // 1024)
            self.written[target] = Written(text, self.state.path, line)
