"""YAML as nodes that keep their lines, within limits. Values stay text, and nothing is built."""

from typing import Any

import yaml
from yaml import Node, ScalarNode
from yaml.composer import Composer

from simflow.errors import InputError, quoted

MAX_DEPTH = 16
MAX_EXPANDED_CHARACTERS = 1 << 23
_NULLS = ("", "~", "null", "Null", "NULL")


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


class _Loader(Composer, yaml.CBaseLoader):
    """PyYAML's composer over libyaml's parser, within limits of depth and size."""

    def __init__(self, text: str) -> None:
        yaml.CBaseLoader.__init__(self, text)
        self.anchors, self._depth, self._characters = {}, 0, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Gives each node its `anchor`, and its `characters` with every alias spelt out."""
        event: Any = self.peek_event()
        before = self._characters
        if isinstance(event, yaml.AliasEvent):
            if not hasattr(self.anchors.get(str(event.anchor)), "characters"):
                cause = f"the alias {quoted(event.anchor)} has no anchor above it"
                raise error_at(event, cause, "Define it first, or put the text in quotes")
            node: Any = super().compose_node(parent, index)
        elif self._depth >= MAX_DEPTH and isinstance(event, yaml.CollectionStartEvent):
            cause = f"its values are nested over {MAX_DEPTH} deep"
            raise error_at(event, cause, "A value is text or a list")
        else:
            self.anchors.pop(event.anchor, None)  # YAML allows an anchor to be used again.
            self._depth += 1
            node = super().compose_node(parent, index)
            self._depth, node.anchor = self._depth - 1, event.anchor
            node.characters = self._characters - before + 1 + len(getattr(event, "value", ""))
        self._characters = before + node.characters
        if self._characters > MAX_EXPANDED_CHARACTERS:
            cause = f"its aliases expand to over {MAX_EXPANDED_CHARACTERS:,} characters"
            raise error_at(event, cause, "Use fewer aliases")
        return node


def root_node(text: str) -> Node | None:
    try:
        documents = [each for each in yaml.compose_all(text, _Loader) if not is_null(each)]
    except yaml.reader.ReaderError as error:
        line = line_at(text, max(text.find(chr(error.character)), 0))
        raise InputError("this line has a control character", "Remove it", line=line) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error) from None
    if documents[1:]:
        raise error_at(documents[1], "a second document starts here", "Join the two")
    return documents[0] if documents else None


def _syntax_error(error: yaml.MarkedYAMLError) -> InputError:
    """An unclosed bracket or quote shows only on a later line, so both are named."""
    found, opened = error.problem_mark, error.context_mark
    cause = f"this is not YAML: {repr(error.problem)[1:-1][:100]}"
    if found and opened and opened.line < found.line and "block" not in str(error.context):
        cause += f", for what begins on line {opened.line + 1}"
    line = found.line + 1 if found else None
    return InputError(cause, "Check its indents, brackets and quotes", line=line)


def error_at(node: Node | yaml.Event, cause: str, fix: str) -> InputError:
    return InputError(cause, fix, line=line_of(node))


def line_of(node: Any) -> int:
    return int(node.start_mark.line) + 1


def is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not scalar_text(node)


def scalar_text(node: ScalarNode) -> str:
    """Empty for a null."""
    return "" if not node.style and node.value in _NULLS else str(node.value).strip()
