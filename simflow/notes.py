"""Notes on a result. Code selects them by their kind, never by their words."""

from enum import Enum, auto
from typing import Self


class NoteKind(Enum):
    GENERAL = auto()
    PLACEMENT = auto()
    """Which of the fabric's GPUs a job ran on."""
    APPROXIMATION = auto()
    """The case was too large for the usual model, so a coarser one gave the answer."""
    UNCOUNTED = auto()
    """A script's launcher has no GPU count. It becomes an error if nothing else gives one."""


class Note(str):
    """A note's text with its kind. A plain string is a note of the general kind."""

    kind: NoteKind

    def __new__(cls, text: str, kind: NoteKind = NoteKind.GENERAL) -> Self:
        note = super().__new__(cls, text)
        note.kind = kind
        return note


def kind_of_note(note: str) -> NoteKind:
    return note.kind if isinstance(note, Note) else NoteKind.GENERAL
