"""Errors for numbers that do not fit each other, with the nearest values that work."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from simflow.errors import InputError
from simflow.names import flag
from simflow.training.options import JOB_OPTIONS
from simflow.workload.groups import divisors

_MOST_TRIED = 32  # On each side of a value.


class MisfitError(InputError):
    """`tries` has, for each option that could change, its value and others that may work."""

    def __init__(self, cause: str, **tries: tuple[int, Sequence[int]]) -> None:
        super().__init__(cause)
        del self.fix  # A search of layouts meets thousands of these, and reads hardly any.
        self._tries = tries
        self.works: Callable[[str, int], bool] = _any_value
        """Whether the whole job is valid with one option changed."""

    @cached_property
    def fix(self) -> str:  # type: ignore[override]
        if fixes := _nearest(self._tries, self.works):
            return f"Use {fixes}"
        return f"No single change is enough; start with {_nearest(self._tries, _any_value)}"

    def __reduce__(self) -> tuple[type[InputError], tuple[str, str]]:
        return InputError, (self.cause, self.fix)


def as_divisor(value: int, whole: int) -> tuple[int, Sequence[int]]:
    return value, divisors(whole)


def as_multiple(value: int, step: int) -> tuple[int, Sequence[int]]:
    count = value // step
    return value, range(max(count - _MOST_TRIED, 1) * step, (count + _MOST_TRIED) * step, step)


def check_divides(name: str, part: int, of: str, whole: int) -> None:
    """For two options, by their names."""
    if whole % part:
        cause = f"{flag(name)} = {part} does not divide {flag(of)} = {whole}"
        raise MisfitError(cause, **{name: as_divisor(part, whole)})


def _any_value(name: str, value: int) -> bool:
    return True


def _nearest(
    tries: Mapping[str, tuple[int, Sequence[int]]], works: Callable[[str, int], bool]
) -> str:
    fixes = []
    for name, (value, others) in tries.items():
        most = JOB_OPTIONS[name].metadata["most"] if name in JOB_OPTIONS else max(others)
        below = [each for each in reversed(others) if each < value][:_MOST_TRIED]
        above = [each for each in others if value < each <= most][:_MOST_TRIED]
        found = [next((each for each in side if works(name, each)), 0) for side in (below, above)]
        if any(found):
            fixes.append(f"{flag(name)} {' or '.join(str(each) for each in found if each)}")
    return ", or ".join(fixes)
