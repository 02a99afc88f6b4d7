"""The tree of a shell script."""

from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Text:
    text: str
    quoted: bool


@dataclass
class Parameter:
    """`${<prefix><name>[<subscript>]<operator><argument>}`."""

    name: str
    quoted: bool
    line: int
    prefix: str = ""
    subscript: "Word | None" = None
    operator: str = ""
    argument: "Word" = field(default_factory=list)
    replacement: "Word" = field(default_factory=list)
    """What follows the pattern in `${name/pattern/replacement}`."""


@dataclass
class Arithmetic:
    expression: "Word"
    line: int


@dataclass
class Substitution:
    """Text that only a run would give, unless its `body` merely prints text."""

    line: int
    cause: str = "the output of a command"
    body: "Node | None" = None
    quoted: bool = False


Word = list[Text | Parameter | Arithmetic | Substitution]


@dataclass
class Assignment:
    name: str
    subscript: Word | None
    appends: bool
    value: Word
    items: list[tuple[Word | None, Word]] | None = None
    """An array's elements, each with its key if one is written."""


@dataclass
class Redirect:
    operator: str
    word: Word
    """The file, or the body of a here-document."""
    line: int
    descriptor: str = ""


@dataclass
class Simple:
    line: int
    words: list[Word] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)
    redirects: list[Redirect] = field(default_factory=list)
    last_line: int = 0
    is_rejoined: bool = False
    """Whether it goes on over a line break at which Bash would end it."""


@dataclass
class Block:
    nodes: list["Node"]
    is_subshell: bool = False


@dataclass
class Pipe:
    nodes: list["Node"]


@dataclass
class Redirected:
    """A compound command, such as `{ ...; } > file`."""

    line: int
    node: "Node"
    redirects: list[Redirect]


@dataclass
class If:
    """Also `a && b` and `a || b`, whose missing branch keeps the status of `a`."""

    line: int
    condition: "Node"
    then: "Node | None"
    otherwise: "Node | None"


@dataclass
class Not:
    node: "Node"


@dataclass
class For:
    line: int
    name: str
    items: list[Word]
    body: "Node"


@dataclass
class While:
    line: int
    condition: "Node"
    body: "Node"
    update: "Node | None" = None


@dataclass
class CaseStatement:
    line: int
    subject: Word
    arms: list[tuple[list[Word], "Node"]]


@dataclass
class Function:
    name: str
    body: "Node"


Node = Simple | Block | Pipe | Redirected | If | Not | For | While | CaseStatement | Function


def simple_commands(node: Node | None) -> Iterator[Simple]:
    """Those of a branch, with the branches inside it."""
    waiting = [node]
    while waiting:
        match each := waiting.pop():
            case Simple():
                yield each
            case Block():
                waiting += each.nodes
            case If():
                waiting += [each.then, each.otherwise]
            case CaseStatement():
                waiting += [body for _, body in each.arms]
