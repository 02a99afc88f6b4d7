"""YAML as a tree of text with line numbers, within limits of depth and size.

It is built from the parser's events, so that nothing recurses on a user's nesting.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import yaml

from simflow.errors import InputError, quoted

MAX_DEPTH = 16
MAX_EXPANDED_CHARACTERS = 1 << 23

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(slots=True)
class Node:
    line: int
    anchor: str | None
    scalar: str | None = None
    """Empty for a null."""
    is_mapping: bool = False
    children: list["Node"] = field(default_factory=list)
    """A mapping's keys and values take turns."""
    characters: int = 1
    """With every alias spelt out."""

    @property
    def is_list(self) -> bool:
        return self.scalar is None and not self.is_mapping

    @property
    def text(self) -> str:
        if self.scalar is None:
            cause = "a plain value is needed here"
            raise InputError(cause, "Remove a level of brackets", line=self.line)
        return self.scalar

    @property
    def pairs(self) -> Iterable[tuple["Node", "Node"]]:
        return zip(self.children[::2], self.children[1::2], strict=True) if self.is_mapping else ()


def tree_of(text: str) -> Node | None:
    """None if the text holds nothing."""
    try:
        documents = [each for each in _documents(yaml.parse(text, _LOADER)) if each.scalar != ""]
    except yaml.reader.ReaderError as error:
        # The two parsers count positions differently.
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        raise InputError("this line has a control character", "Remove it", line=line) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error) from None
    except ValueError as error:  # The parser's own, for an escape that is no character.
        if isinstance(error, InputError):
            raise
        raise InputError("it has a bad escape", "Put that text in single quotes") from None
    if documents[1:]:
        raise InputError("a second document starts here", "Join the two", line=documents[1].line)
    return documents[0] if documents else None


def _documents(events: Iterable[Any]) -> list[Node]:
    root = Node(0, None)
    unclosed, anchors = [root], dict[str | None, Node]()
    characters = 0
    for event in events:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.CollectionStartEvent):
            if len(unclosed) > MAX_DEPTH:
                cause = f"its values are nested over {MAX_DEPTH} deep"
                raise InputError(cause, "A value is text or a list", line=line)
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            unclosed.append(Node(line, event.anchor, is_mapping=is_mapping))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            node = unclosed.pop()
            characters += 1
        elif isinstance(event, yaml.ScalarEvent):
            node = Node(line, event.anchor, _scalar(event), characters=1 + len(event.value))
            characters += node.characters
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                cause = f"the alias {quoted(event.anchor)} has no anchor above it"
                raise InputError(cause, "Define it first, or put the text in quotes", line=line)
            node = anchors[event.anchor]
            characters += node.characters
        else:
            continue
        if characters > MAX_EXPANDED_CHARACTERS:
            cause = f"its aliases expand to over {MAX_EXPANDED_CHARACTERS:,} characters"
            raise InputError(cause, "Put what rows share in spec", line=line)
        anchors[node.anchor] = node
        unclosed[-1].children.append(node)
        unclosed[-1].characters += node.characters
    return root.children


def _scalar(event: Any) -> str:
    if not event.style and event.value in _NULLS:
        return ""
    return str(event.value).strip().encode(errors="replace").decode()


def _syntax_error(error: yaml.MarkedYAMLError) -> InputError:
    """An unclosed bracket or quote shows only on a later line, so both are named."""
    found, opened = error.problem_mark, error.context_mark
    cause = f"this is not YAML: {repr(error.problem)[1:-1][:100]}"
    if found and opened and opened.line < found.line and "block" not in str(error.context):
        cause += f", for what begins on line {opened.line + 1}"
    line = found.line + 1 if found else None
    return InputError(cause, "Check its indents, brackets and quotes", line=line)
