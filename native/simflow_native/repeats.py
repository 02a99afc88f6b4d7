"""Finds a block that repeats in a sequence."""

from simflow_native.jit import Longs, kernel


@kernel
def longest_repeat(items: Longs, times: int) -> tuple[int, int]:
    """The start and length of the first longest block that comes `times` (2 or more) in a row.

    The length is 0 if there is none.
    """
    for length in range(len(items) // times, 0, -1):
        # This many items in a row must equal the one a block later, so one is at such a multiple.
        needed = length * (times - 1)
        for anchor in range(0, len(items) - length, needed):
            first = end = anchor
            while end + length < len(items) and items[end] == items[end + length]:
                end += 1
            while first > 0 and items[first - 1] == items[first - 1 + length]:
                first -= 1
            if end - first >= needed:
                return first, length
    return 0, 0
