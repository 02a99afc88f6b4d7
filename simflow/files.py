"""Reading text as people save it, and writing outputs whole or not at all."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from simflow.errors import InputError, quoted

StrPath = str | os.PathLike[str]
STDIN = "-"

# What editors, web pages and DOS leave in text that looks clean.
_INVISIBLE = {"\u00a0": " ", "\u202f": " ", "\ufeff": "", "\u200b": "", "\x1a": ""}
_INVISIBLE["\ufeff".encode().decode("cp1252")] = ""  # A UTF-8 mark read as Windows-1252.
_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/self/fd/\d+")
_TERMINAL_COLOUR = re.compile(r"\x1b\[[0-9;]{0,40}[mK]")


def read_text(path: StrPath, limit_mib: int) -> str:
    """The text of a file, or of stdin for `-`, with plain spaces and `\\n` line ends."""
    from charset_normalizer import from_bytes

    if "\0" in str(path):
        raise InputError(f"{quoted(path)} is not a file name", "Check the path")
    limit_bytes = limit_mib << 20
    too_large = InputError(
        f"the file is over the limit of {limit_mib} MiB",
        "Check the path, or shorten the file",
        path,
    )
    try:
        if str(path) == STDIN:
            data = sys.stdin.buffer.read(limit_bytes + 1)
        elif Path(path).stat().st_size > limit_bytes:
            raise too_large
        else:
            with Path(path).open("rb") as file:
                data = file.read(limit_bytes + 1)
    except OSError as error:
        cause = f"cannot read it: {error.strerror or error}"
        raise InputError(cause, "Check the path", path) from None
    if len(data) > limit_bytes:
        raise too_large
    data += bytes(-len(data) % 4)  # A log in UTF-16 or UTF-32 may be cut off inside a character.
    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252", "latin_1"]
    # With no sample to score, the first encoding that fits wins. Scores misjudge short files.
    text = str(
        from_bytes(
            data, steps=1, chunk_size=0, cp_isolation=encodings, preemptive_behaviour=False
        ).best()
    )
    del data  # Each step below may copy a text of hundreds of MiB.
    text = text.rstrip("\0")
    if "\0" in text:
        raise _not_text(text, path)
    for mark, plain in _INVISIBLE.items():
        text = text.replace(mark, plain)
    if "\x1b" in text:
        text = _TERMINAL_COLOUR.sub("", text)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _not_text(text: str, path: StrPath) -> InputError:
    # Archives and programs have a zero in their first bytes; a later one is damage to a text.
    line = text.count("\n", 0, text.index("\0")) + 1
    if line == 1 or text.startswith("%PDF") or "\0" in text[:16]:
        return InputError("this is not a text file", "Unpack it, or save it as plain text", path)
    return InputError("this line holds a NUL byte", "Remove it, as with tr -d '\\0'", path, line)


def check_outputs(outputs: Iterable[StrPath | None], inputs: Iterable[StrPath | None] = ()) -> None:
    """Refuse, before any work is done, outputs that cannot be written or would destroy a file."""
    taken = {_identity(path): "an input" for path in inputs if path is not None}
    for path in outputs:
        if path is None:
            continue
        if str(path) == STDIN:
            raise InputError("'-' is not an output file", "Give a name, or /dev/stdout")
        identity = _identity(path)
        if identity in taken:
            cause = f"this output is also {taken[identity]} of the command"
            raise InputError(cause, "Choose another name", path)
        taken[identity] = "another output"
        if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises on a name that is too long)
            raise InputError("this is a folder", "Give a file name", path)
        if not os.path.isdir(Path(path).parent):  # noqa: PTH112
            raise InputError("its folder does not exist", "Create the folder first", path)


def _identity(path: StrPath) -> object:
    try:
        status = Path(path).stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


@contextmanager
def atomic_write(path: StrPath) -> Iterator[TextIO]:
    """A text file that takes the place of `path` only if the block ends without an error."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".simflow-{os.urandom(8).hex()}.partial"
    try:
        if _is_stream(path):
            with Path(path).open("a", encoding="utf-8", newline="") as stream:
                yield stream
            return
        if target.exists() and not os.access(target, os.W_OK):
            raise InputError("this file is read-only", "Choose another name", path)
        try:
            with partial.open("w", encoding="utf-8", newline="") as file:
                yield file
            if target.exists():
                partial.chmod(target.stat().st_mode)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = f"cannot write it: {error.strerror or error}"
        raise InputError(cause, "Choose another place", path) from None


def _is_stream(path: StrPath) -> bool:
    """A pipe, a device or an open descriptor, which must be written to and never replaced."""
    is_descriptor = _DESCRIPTOR.fullmatch(str(Path(path).absolute())) is not None
    return is_descriptor or (Path(path).exists() and not Path(path).is_file())


@contextmanager
def restored_on_error(path: StrPath) -> Iterator[None]:
    """Put a small file back as it was, or remove a new one, if the block ends with an error."""
    target, existed, before = Path(path), os.path.lexists(path), None
    with suppress(OSError):
        before = target.read_bytes() if target.is_file() else None
    try:
        yield
    except BaseException:
        with suppress(OSError):
            if not existed:
                target.unlink(missing_ok=True)
            elif before is not None and not (target.exists() and target.read_bytes() == before):
                target.write_bytes(before)
        raise
