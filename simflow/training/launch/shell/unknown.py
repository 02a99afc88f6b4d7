"""Values that only running a script would give.

Such a value is a mark inside ordinary text. It passes through variables, splitting and `eval`
like any word, and is an error only where a value is needed. Text from a file holds no NUL, and
the mark spells its origin in hexadecimal so that it holds nothing special to the shell.
"""

import re

from simflow.errors import InputError
from simflow.files import StrPath
from simflow.names import flag

UNDECIDED = "a condition that only running the script would decide"
_MARK = re.compile(r"\0[uv][0-9a-f]*\0")
_UNSET = re.compile(r"\0v[0-9a-f]*\0")


def unknown(cause: str, path: StrPath, line: int, kind: str = "u") -> str:
    spelt = f"{line}\0{cause}\0{path}".encode(errors="replace")
    return f"\0{kind}{spelt.hex()}\0"


def unset(name: str, path: StrPath, line: int) -> str:
    """Counts as empty in tests and defaults, as for a run with no arguments or environment."""
    return unknown(f"${name[:40]}, which the script does not set", path, line, "v")


def is_known(text: str) -> bool:
    return "\0" not in text


def without_unset(text: str) -> str:
    return _UNSET.sub("", text)


def first_mark(text: str) -> str:
    found = _MARK.search(text)
    return found[0] if found else ""


def known_part(text: str, filler: str = "") -> str:
    return _MARK.sub(filler, text).replace("\0", "")


def origin(text: str) -> tuple[str, str, int]:
    """The cause, file and line of the first mark."""
    line, cause, path = bytes.fromhex(first_mark(text)[2:-1]).decode().split("\0")
    return cause, path, int(line)


def may_be_empty(text: str) -> bool:
    """Whether only a run would tell how many words `text` is, if any."""
    mark = first_mark(without_unset(text))
    return bool(mark) and (not known_part(text).strip() or origin(mark)[0] == UNDECIDED)


def require_known(text: str, subject: str, option: str | None = None) -> str:
    """`text`, or an error at the line where it stopped being known."""
    if not first_mark(text):
        return text
    cause, path, line = origin(text)
    other_way = f", or give {flag(option)}" if option else ""
    fix = f"Write the value in the script{other_way}"
    raise InputError(f"{subject} depends on {cause}", fix, path, line)


def either(first: str, second: str, mark: str) -> str:
    """The words that two values share, around those that only one has, which get `mark`."""
    if first == second:
        return first
    one, other = without_unset(first).split(), without_unset(second).split()
    shortest = min(len(one), len(other))
    head = next((i for i in range(shortest) if one[i] != other[i]), shortest)
    tail = next((i for i in range(shortest - head) if one[~i] != other[~i]), shortest - head)
    differing = one[head : len(one) - tail] + other[head : len(other) - tail]
    marked = [word if not is_known(without_unset(word)) else word + mark for word in differing]
    return " ".join(one[:head] + marked + one[len(one) - tail :])
