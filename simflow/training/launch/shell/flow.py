"""Following a script's branches and loops, both ways where a condition is not known."""

import re

from simflow.errors import InputError, located
from simflow.training.launch.shell.conditions import Truth, any_true, matches, negated
from simflow.training.launch.shell.expansion import fields, joined
from simflow.training.launch.shell.state import State
from simflow.training.launch.shell.syntax import (
    Block,
    CaseStatement,
    For,
    Function,
    If,
    Node,
    Not,
    Simple,
    While,
)

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_CHOICES = re.compile(r"\{([^{},]*(?:,[^{},]*)+)\}")


class Jump(Exception):  # noqa: N818
    """`break`, `continue`, `return` or `exit`."""

    def __init__(self, kind: str) -> None:
        self.kind = kind


class Flow:
    def __init__(self, state: State) -> None:
        self.state = state
        self.functions: dict[str, Node] = {}
        self.doubts: list[int] = []
        """The lines of the undecided conditions around the present command."""

    def simple(self, command: Simple) -> Truth:
        raise NotImplementedError

    def follow(self, node: Node) -> Truth:
        """Whether the node succeeds."""
        with located(self.state.path, getattr(node, "line", None)):
            self.state.budget.spend()
            match node:
                case Simple():
                    return self.simple(node)
                case Block():
                    return self._subshell(node) if node.is_subshell else self._all(node.nodes)
                case Not():
                    return negated(self.follow(node.node))
                case If():
                    truth = self.follow(node.condition)
                    return self._branch(truth, node.then, node.otherwise, node.line)
                case CaseStatement():
                    return self._case(node)
                case For():
                    self._for(node)
                case While():
                    self._while(node)
                case Function():
                    self.functions[node.name] = node.body
        return True

    def follow_until(self, node: Node, *kinds: str) -> Truth:
        try:
            return self.follow(node)
        except Jump as jump:
            if jump.kind not in kinds:
                raise
        return None

    def _all(self, nodes: list[Node]) -> Truth:
        return [True, *map(self.follow, nodes)][-1]

    def _subshell(self, block: Block) -> Truth:
        outer, self.state = self.state, self.state.copy()
        try:
            return self.follow_until(Block(block.nodes), "exit")
        finally:
            self.state = outer

    def _branch(self, truth: Truth, then: Node | None, otherwise: Node | None, line: int) -> Truth:
        if truth is not None:
            chosen = then if truth else otherwise
            return truth if chosen is None else self.follow(chosen)
        before, ends, truths, jumps = self.state, [], set(), []
        self.doubts.append(line)
        for taken in (True, False):
            self.state = before.copy()
            try:
                truths.add(self._branch(taken, then, otherwise, line))
            except Jump as jump:
                jumps.append(jump)
                if jump.kind == "exit":
                    continue
            ends.append(self.state)
        self.doubts.pop()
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
            items: list[str] | range = [field]
            if found := _RANGE.fullmatch(field):
                items = range(int(found[1]), int(found[2]) + 1)
            elif found := _CHOICES.fullmatch(field):
                items = found[1].split(",")
            for item in items:
                if matches(str(item), "") and field:  # An unset variable gives no word.
                    continue
                self.state.set(node.name, str(item))
                if not self._goes_on(node.body):
                    return

    def _while(self, node: While) -> None:
        while (truth := self.follow(node.condition)) is not False:
            before = self.state.copy()
            goes_on = self._goes_on(node.body)
            if node.step is not None:
                self.follow(node.step)
            if truth is None:
                self.state.merge(before, node.line)
            if truth is None or not goes_on or self.state == before:
                return

    def _goes_on(self, body: Node) -> bool:
        try:
            self.follow_until(body, "continue")
        except Jump as jump:
            if jump.kind != "break":
                raise
            return False
        return True


def too_deep(state: State) -> InputError:
    fix = "Look for a function that calls itself, or keep only the launch"
    return InputError("the script nests too deeply", fix, state.path)
