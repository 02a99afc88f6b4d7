"""What a page says of how it was made."""

from contextvars import ContextVar

COMMAND_LINE: ContextVar[str | None] = ContextVar("COMMAND_LINE", default=None)
"""Set while the `simflow` program runs. Pages that are written from Python have none."""
