"""The errors that simflow raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike

_LONGEST_QUOTE = 40


class InputError(ValueError):
    """A bad option or file. The message gives the file, line, cause and fix, where known."""

    def __init__(
        self,
        cause: str,
        fix: str | None = None,
        path: str | PathLike[str] | None = None,
        line: int | None = None,
    ) -> None:
        super().__init__(cause, fix, path, line)
        self.cause, self.fix, self.path, self.line = cause, fix, path, line

    def __str__(self) -> str:
        place = [] if self.path is None else [str(self.path)]
        if self.line is not None:
            place.append(f"line {self.line}")
        message = f"{', '.join(place)}: {self.cause}." if place else f"{self.cause}."
        return f"{message} {self.fix}." if self.fix else message


class FieldError(InputError):
    """An InputError about one named value, so that a caller can point to its flag or line."""

    key: str = ""


class CutFabricError(InputError):
    """Faults leave GPUs that must talk with no route."""


class CycleError(InputError):
    """Tasks wait for each other."""


class NoRunError(InputError):
    """No log holds a measurement, because the runs failed."""

    def __init__(self, first: InputError, failures: list[str]) -> None:
        super().__init__(first.cause, first.fix, first.path, first.line)
        self.failures = failures


@contextmanager
def located(path: str | PathLike[str] | None, line: int | None = None) -> Iterator[None]:
    """Give a place to any InputError raised inside that has none yet."""
    try:
        yield
    except InputError as error:
        if error.path is not None:
            raise
        raise InputError(error.cause, error.fix, path, error.line or line) from None


def quoted(text: object) -> str:
    """Users' text for a message: short, with control characters escaped."""
    shown = str(text)
    return repr(shown if len(shown) <= _LONGEST_QUOTE else shown[:_LONGEST_QUOTE] + "...")
