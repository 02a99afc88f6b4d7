"""Plain-text tables that stay whole in a pipe, whatever the terminal's width."""

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Users' text with its control characters made visible, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """A heading that starts with `>` aligns its column to the right."""
    cells = [[name.removeprefix(">") for name in header], *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [">" if name.startswith(">") else "<" for name in header]
    template = "  ".join(f"{{:{a}{width}}}" for a, width in zip(aligns, widths, strict=True))
    return [template.format(*row).rstrip() for row in cells]
