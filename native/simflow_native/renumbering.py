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


def link_classes(first_link: Longs, links: Ints) -> tuple[Longs, Ints]:
    """Sets of links, with one number for all the links that are in just the same sets.

    Set s is links[first_link[s] : first_link[s + 1]], and so it is in the result. Two sets share a
    class exactly if they shared a link, and a collective's million links become a few classes.
    """
    first_class, classes = np.zeros_like(first_link), np.empty_like(links)
    class_of, scratch = np.zeros(links.max(initial=0) + 1, np.int32), np.zeros(len(links) + 1, "i4")
    _classify(first_link, links, class_of, scratch, first_class, classes)
    return first_class, np.unique(classes[: first_class[-1]], return_inverse=True)[1].astype("i4")


@kernel
def _classify(
    first_link: Longs, links: Ints, class_of: Ints, scratch: Ints, first_class: Longs, classes: Ints
) -> None:
    # Each set in turn splits its links off their classes. scratch[c] is where it moves those of c.
    count = 0
    for each in range(len(first_link) - 1):
        count_before = count
        for link in links[first_link[each] : first_link[each + 1]]:
            if scratch[class_of[link]] <= count_before:
                count += 1
                scratch[class_of[link]] = count
            class_of[link] = scratch[class_of[link]]
    # Now scratch[c] is negative, and names the last set that listed c.
    count = 0
    for each in range(len(first_link) - 1):
        for link in links[first_link[each] : first_link[each + 1]]:
            if scratch[class_of[link]] != -1 - each:
                scratch[class_of[link]] = -1 - each
                classes[count] = class_of[link]
                count += 1
        first_class[each + 1] = count
