"""Numbers only the links that are used, so that work follows the traffic and not the fabric."""

from typing import NamedTuple

import numpy as np

from simflow_native.jit import Ints, Longs, kernel


class Renumbered(NamedTuple):
    link: Ints
    """Per entry: its new number."""
    original: Ints
    """Per new number."""
    first_link: Longs
    """Part p has the new numbers first_link[p] to first_link[p + 1] - 1."""


def renumbered(link: Ints, first_entry: Longs, link_count: int) -> Renumbered:
    """Each part, of entries first_entry[p] to first_entry[p + 1] - 1, gets links of its own."""
    result = Renumbered(np.empty_like(link), np.empty_like(link), np.zeros_like(first_entry))
    _renumber(link, first_entry, np.zeros(link_count, np.int32), result)
    return result._replace(original=result.original[: result.first_link[-1]].copy())


@kernel
def _renumber(link: Ints, first_entry: Longs, number_after: Ints, result: Renumbered) -> None:
    count = 0
    for part in range(len(first_entry) - 1):
        for entry in range(first_entry[part], first_entry[part + 1]):
            if number_after[link[entry]] <= result.first_link[part]:
                result.original[count] = link[entry]
                count += 1
                number_after[link[entry]] = count
            result.link[entry] = number_after[link[entry]] - 1
        result.first_link[part + 1] = count
