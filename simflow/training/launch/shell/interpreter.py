"""Finds the commands that a script would start, without running any.

It follows the script's branches, loops and functions, and the scripts that it calls. Where only a
run would decide a condition, it follows both ways and keeps what they agree on.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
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
    Trail,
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
    Pipe,
    Redirect,
    Redirected,
    Simple,
    Substitution,
    While,
    simple_commands,
)
from simflow.training.launch.shell.text_tools import TEXT_TOOLS, sed, sed_arguments
from simflow.training.launch.shell.wrappers import (
    Commands,
    InnerShell,
    allocates,
    inner_shells,
    is_script,
    passed_variables,
    slurm_options,
    slurm_variables,
)

_JUMPS = ("exit", "return", "break", "continue")
_SUCCEED = (":", "true", "cd", "pushd", "popd", "mkdir", "ulimit", "sleep", "wait", "trap")
_WRITERS = ("cat", "tee", "sed", "cp", "mv", *TEXT_TOOLS)
_FILE_TOOLS = ("rm", "ln", "ls", "chmod", "scp", "rsync", "grep", "pkill", "dirname", "realpath")
_MOST_DATA_CHARACTERS = 1 << 16
_FLAG_IN_COMMENT = re.compile(r"(?<=\s)#(?!SBATCH)[^\n#]{0,200}?(--[a-z][\w-]*+)")
_COMMENTED = (
    "hands a shell text in which a # starts a comment, so {} and the rest of its line are not read."
)
_REJOINED = (
    "hands a shell text with a line break before a flag. Bash would end the command there, and"
    " start the program without those flags; they are read as they were meant. End each line of"
    " the variable with a backslash."
)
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
    slurm: list[str] = field(default_factory=list)
    """The options of the Slurm job that it is in."""


@dataclass(frozen=True)
class Written:
    """The text of a file or a pipe, and where it stands in the script."""

    text: str
    path: StrPath
    line: int


@dataclass
class _Output:
    doubts: int
    """What is printed under more undecided conditions than these is not known."""
    parts: list[Written | None]


def find_beside(name: str, script: StrPath | None) -> Path | None:
    """A path beside the script, else in the working directory. An unknown folder is skipped."""
    if "\0" in name:
        name = name.rpartition("\0")[2].lstrip("/")
    places = ([] if script is None else [Path(script).parent / name]) + [Path(name)]
    return next((place for place in places if name and os.path.exists(place)), None)  # noqa: PTH110


class Script:
    def __init__(self, path: StrPath, on_command: Callable[[Command], None]) -> None:
        self.state = State(path, trail=Trail(self._substitute))
        self.texts: dict[str, str] = {}
        self.written: dict[str, Written] = {}
        self.missing: list[Command] = []
        """Calls of scripts that are not there. The one word of each is the script's name."""
        self.notes: dict[str, None] = {}
        self.followed: set[tuple[str, int, int]] = set()
        """The file, and the first and last line, of each command that was reached."""
        self._on_command = on_command
        self._doubts: list[int] = []
        """The lines of the undecided conditions around the present command."""
        self._wrapper: list[str] = []
        self._slurm: list[str] = []
        self._open: list[Path | None] = []
        """The scripts being followed. None is one that is made of the script's own text."""
        self._input: Written | None = None
        self._output: _Output | None = None
        self._is_captured = False
        self._assigned: dict[int, tuple[Node, set[str]]] = {}
        self._early_ends: list[tuple[str, State, int]] = []
        """Each `return` or `continue` that may have been taken, with its state and condition."""

    def read(self, path: StrPath) -> str:
        if str(path) not in self.texts:
            self.texts[str(path)] = _FENCE.sub("", read_text(path, MAX_SCRIPT_MIB))
        return self.texts[str(path)]

    def export(self, variables: dict[str, str]) -> None:
        for name, value in variables.items():
            self.state.set(name, value)
            self.state.exported.add(name)

    def allocate(self, slurm: list[str]) -> None:
        self._slurm = slurm
        self.export(slurm_variables(slurm))

    def start(self, text: str) -> None:
        self._open = [Path(self.state.path).resolve()]
        try:
            self.state.budget.spend(len(text) // 16)
            self._follow_until(parse(text), *_JUMPS)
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
                case Pipe():
                    return self._pipeline(node.nodes)
                case Redirected():
                    inner = node.node
                    return self._redirected(node.redirects, node.line, lambda: self._follow(inner))
                case Not():
                    return negated(self._follow(node.node))
                case If():
                    tested = len(self.state.trail.tested)
                    truth = self._follow(node.condition)
                    if truth is not None:
                        self._skip(node.otherwise if truth else node.then, tested)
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

    def _skip(self, branch: Node | None, tested: int) -> None:
        """Remember what it would have set, and any unset variable tested since `tested`."""
        if branch is None:
            return
        if id(branch) not in self._assigned:
            names = {each.name for one in simple_commands(branch) for each in one.assignments}
            self._assigned[id(branch)] = branch, names  # The node is kept so that its id is.
        trail, names = self.state.trail, self._assigned[id(branch)][1]
        self.state.budget.spend(len(names) // 16)
        mark = trail.tested[tested] if trail.tested[tested:] else ""
        trail.skipped |= {name: trail.skipped.get(name) or mark for name in names}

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
        subject, tested = joined(node.subject, self.state), len(self.state.trail.tested)
        self.state.trail.test(subject)
        for _, body in node.arms:
            self._skip(body, tested)
        for index, (patterns, body) in enumerate(node.arms):
            texts = [joined(pattern, self.state, as_pattern=True) for pattern in patterns]
            truth = any_true(matches(subject, text) for text in texts)
            if truth is not False:
                rest = CaseStatement(node.line, node.subject, node.arms[index + 1 :])
                return self._branch(truth, body, rest, node.line)
        return True

    def _for(self, node: For) -> None:
        for item in fields(node.items, self.state):
            if item and matches(item, ""):  # An unset variable gives no word.
                continue
            before = self.state.copy() if may_be_empty(item) else None
            self.state.set(node.name, item)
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
        if self._open[-1]:
            self.followed.add((str(self.state.path), command.line, command.last_line))
        if command.is_rejoined:
            self._note(command.line, _REJOINED)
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
        run = partial(self._command, words, command.line)
        truth = self._redirected(command.redirects, command.line, run)
        self.state.exported -= passing
        self.state.variables |= {name: array or {} for name, array in before.items()}
        return truth

    def _command(self, words: list[str], line: int) -> Truth:
        name = words[0]
        if body := self.state.functions.get(name):
            return self._function(body, words[1:])
        # A failed check of the script's own arguments is passed over: it is read with none.
        if name in ("break", "continue", "return") or (
            name == "exit" and (self._doubts or words[1:] in ([], ["0"]))
        ):
            raise _Jump(name, int(words[-1]) if re.fullmatch(r"[0-9]{1,9}", words[-1]) else 0)
        if name == "eval":
            return self._follow_script(Written(" ".join(words[1:]), self.state.path, line))
        if name in ("source", ".") and len(words) > 1:
            self._source(words[1], words[2:], line)
        elif name in _WRITERS:
            self._text_tool(name, words[1:], line)
            return True if name in ("cat", "tee", "echo", "printf") else None
        elif name == "false":
            return False
        elif name not in _SUCCEED:
            self._print(None, line) if name in _FILE_TOOLS else self._external(words, line)
            return None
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
        self._print(None, line)
        if self._is_captured and not allocates(self._wrapper + words):
            return  # Such as `$(python count.py --num-layers 8)`, which is no launch.
        for inner in inner_shells(words):
            if script := self._script_of(inner, line):
                self._child(inner, script)
                return
            if inner.source is Commands.FILE and is_script(inner.name):
                self._miss(inner.name, line)  # It may only wrap the program, so go on.
        environment, words = self.state.environment(), self._wrapper + words
        self._on_command(Command(words, environment, self.state.path, line, self._slurm))

    def _script_of(self, inner: InnerShell, line: int) -> Written | None:
        if inner.source is Commands.TEXT:
            return Written(inner.name, self.state.path, line)
        return self._input if inner.source is Commands.INPUT else self._file(inner.name)

    def _child(self, inner: InnerShell, script: Written) -> None:
        """Another shell, which sees only what is exported."""
        outer = self.state, self._wrapper, self._slurm, self._input
        environment = self.state.environment() | passed_variables(inner.wrapper)
        variables = {name: {"0": value} for name, value in environment.items()}
        self.state = replace(
            State(self.state.path, self.state.budget, variables, set(variables)),
            functions=self.state.functions,
            arguments=inner.arguments,
            trail=self.state.trail,
        )
        self._wrapper = self._wrapper + inner.wrapper
        if allocates(inner.wrapper):
            self.allocate(slurm_options(script.text, inner.wrapper))
        if inner.source is Commands.INPUT:
            self._input = None
        self._follow_script(script, *_JUMPS)
        self.state, self._wrapper, self._slurm, self._input = outer

    def _source(self, name: str, arguments: list[str], line: int) -> None:
        script, own = self._file(name), self.state.arguments
        if script is None:
            self._miss(name, line)
            return
        self.state.arguments = arguments or own
        self._follow_script(script, "return")
        if arguments:
            self.state.arguments = own

    def _miss(self, name: str, line: int) -> None:
        self.missing.append(Command([known_part(name, "...")], {}, self.state.path, line))

    def _follow_script(self, script: Written, *endings: str) -> Truth:
        """A file that calls itself, as one that submits itself to Slurm does, is followed once."""
        is_file = self.texts.get(str(script.path)) is script.text
        key = Path(script.path).resolve() if is_file else None
        if is_file and key in self._open:
            return None
        caller, self.state.path = self.state.path, script.path
        self._open.append(key)
        try:
            with located(script.path):
                self.state.budget.spend(len(script.text) // 16)
                if not is_file and (found := _FLAG_IN_COMMENT.search(script.text)):
                    self._note(script.line, _COMMENTED.format(found[1][:80]))
                return self._follow_until(parse(script.text, script.line, not is_file), *endings)
        finally:
            self.state.path = caller
            self._open.pop()

    def _note(self, line: int, text: str) -> None:
        self.notes[f"Line {line} of {Path(self.state.path).name} {text}"] = None

    def _file(self, name: str) -> Written | None:
        """One that the script has written, or that is there."""
        if written := self.written.get(os.path.normpath(name)):
            return written
        # An absolute path is the cluster's, such as a toolkit's set-up; this machine's may differ.
        path = None if name.startswith(("/", "~")) else find_beside(name, self.state.path)
        return Written(self.read(path), path, 1) if path and path.is_file() else None

    def _data(self, names: list[str]) -> Written | None:
        """The files as one text, or the input. Anything but a short text is not known."""
        try:
            files = [self._input if name == "-" else self._file(name) for name in names or ["-"]]
        except InputError:
            return None
        self.state.budget.spend(len(files))
        is_short = sum(len(each.text) for each in files if each) <= _MOST_DATA_CHARACTERS
        return _concatenated(files) if is_short else None

    def _text_tool(self, name: str, words: list[str], line: int) -> None:
        files = [word for word in words if word == "-" or not word.startswith("-")]
        if name in ("cp", "mv"):
            if len(files) == 2:
                self._store(files[1], self._data(files[:1]), line)
        elif name == "cat":
            self._emit(self._data(files) if files == words else None)
        elif name == "tee":
            for target in files:
                self._store(target, self._input, line, appends="-a" in words)
            self._emit(self._input)
        elif name == "sed":
            commands, files, in_place = sed_arguments(words)
            for names in [[each] for each in files] if in_place else [files]:
                source = self._data(names)
                text = sed(commands, source.text if source else None, self.state)
                edited = replace(source, text=text) if source and text is not None else None
                self._store(names[0], edited, line) if in_place else self._emit(edited)
        else:
            text = self._input.text if self._input else None
            self._print(TEXT_TOOLS[name](words, text, self.state, line), line)

    def _print(self, text: str | None, line: int) -> None:
        self._emit(None if text is None else Written(text, self.state.path, line))

    def _emit(self, text: Written | None) -> None:
        if self._output is not None:
            self.state.budget.spend(0, len(text.text) if text else 0)
            self._output.parts.append(text if len(self._doubts) == self._output.doubts else None)

    @contextmanager
    def _streams(self, given: Written | None, output: _Output | None) -> Iterator[None]:
        outer, self._input, self._output = (self._input, self._output), given, output
        try:
            yield
        finally:
            self._input, self._output = outer

    def _printed(self, node: Node, given: Written | None) -> Written | None:
        """By a subshell."""
        output = _Output(len(self._doubts), [Written("", self.state.path, 1)])
        with self._streams(given, output):
            self._subshell(Block([node]))
        return _concatenated(output.parts)

    def _substitute(self, node: Node) -> str | None:
        was_captured, self._is_captured = self._is_captured, True
        printed = self._printed(node, None)
        self._is_captured = was_captured
        return printed.text if printed else None

    def _pipeline(self, nodes: list[Node]) -> Truth:
        given = self._input
        for node in nodes[:-1]:
            given = self._printed(node, given)
        with self._streams(given, self._output):
            return self._subshell(Block(nodes[-1:]))

    def _redirected(self, redirects: list[Redirect], line: int, run: Callable[[], Truth]) -> Truth:
        given, output, target, appends = self._input, self._output, None, False
        for each in (each for each in redirects if each.descriptor in ("", "0", "1")):
            text = joined(each.word, self.state)
            if each.operator.startswith("<<"):
                given = Written(text + "\n" * (each.operator == "<<<"), self.state.path, each.line)
            elif each.operator == "<":
                given = self._data([text])
            elif ">" in each.operator:
                output = _Output(len(self._doubts), [Written("", self.state.path, line)])
                target, appends = None if each.operator == ">&" else text, ">>" in each.operator
        with self._streams(given, output):
            truth = run()
        if target is not None and output is not None:
            self._store(target, _concatenated(output.parts), line, appends)
        return truth

    def _store(self, name: str, text: Written | None, line: int, appends: bool = False) -> None:
        """A file with text that is not known is only kept where it hides an earlier one."""
        key, path = os.path.normpath(name), self.state.path
        earlier = self.written.get(key) or (self._data([name]) if appends else None)
        if earlier and self._doubts:
            text = Written(unknown(UNDECIDED, path, self._doubts[-1]), path, line)
        elif earlier and appends:
            text = _concatenated([earlier, text])
        if text is None and (earlier or find_beside(name, path)):
            text = Written(unknown("the output of a command", path, line), path, line)
        if text is not None:
            self.state.budget.spend(len(text.text) // 1024)
            self.written[key] = text


def _concatenated(parts: list[Written | None]) -> Written | None:
    """It stands where its first text does. One part that is not known leaves the whole unknown."""
    known = [part for part in parts if part]
    if len(known) < len(parts):
        return None
    first = next((part for part in known if part.text), known[0])
    return replace(first, text="".join(part.text for part in known))
