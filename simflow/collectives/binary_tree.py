"""NCCL's double binary tree. A server that is interior in one tree is a leaf in the other."""

import numpy as np

from simflow_native.jit import Longs


def tree_parents(index: Longs, count: Longs, mirrored: bool) -> tuple[Longs, Longs]:
    """For server `index` of `count`: its parent (-1 for the root), and its height.

    The second tree is the first reversed, or shifted by one where the count is odd.
    """
    is_odd = count % 2 == 1
    label = np.where(is_odd, (index - 1) % count, count - 1 - index) if mirrored else index
    lowest_bit = label & -label
    above = (label - lowest_bit) | (2 * lowest_bit)
    parent = np.where(above < count, above, label - lowest_bit)
    if mirrored:
        parent = np.where(is_odd, (parent + 1) % count, count - 1 - parent)
    return np.where(label == 0, -1, parent), np.where(label == 0, count, lowest_bit)
