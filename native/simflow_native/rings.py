"""The order in which rings visit GPUs, and the NICs by which they enter and leave servers.

A *segment* is the members of one group in one NVLink domain. A *position* counts within it.
"""

from typing import NamedTuple

import numpy as np

from simflow_native.jit import Ints, Longs, Records, inlined, kernel

SEGMENT = np.dtype(
    [
        ("group", "i4"),
        ("first_rank", "i4"),  # its members' first place in the group
        ("size", "i4"),
        ("index", "i4"),  # among its group's segments
        ("rings", "i4"),  # of its group
        ("first_nic", "i4"),
        ("nics", "i4"),
        ("owners", "i4"),  # members that have a NIC to themselves or come first on a shared one
        ("alone", "?"),  # in its group
        ("full_mesh", "?"),
    ],
    align=True,
)


class Segments(NamedTuple):
    table: Records
    members: Ints
    """Shaped (groups, ranks)."""
    nic: Ints
    """The last entry is for segments that have none."""
    position: Longs
    """Of each NIC's member."""


class Visits(NamedTuple):
    """Each is shaped (groups, rings, ranks)."""

    gpu: Ints
    nic_in: Ints
    """Written only at the first GPU of a segment, as `nic_out` is at the last."""
    nic_out: Ints


@kernel
def visit(segments: Segments, first_ring: int, cross_nic: int, visits: Visits) -> None:
    """For the rings from `first_ring` on. A group that has fewer takes its own again."""
    for segment in segments.table:
        group, first, size = segment["group"], segment["first_rank"], segment["size"]
        alone, mesh = segment["alone"], segment["full_mesh"]
        for row in range(visits.gpu.shape[1]):
            ring = (first_ring + row) % segment["rings"]
            if alone:
                # In a mesh, the last GPU closes every ring and the others zigzag (Walecki's rings).
                path_size = size - 1 if mesh and size > 1 else size
                entry = exit_ = ring % path_size
                backwards = ring >= (path_size if mesh else 1)
            else:
                near, far = _end_nics(segment, ring, cross_nic > 0)
                path_size, entry, exit_ = size, segments.position[near], segments.position[far]
                backwards = segment["index"] % 2 * cross_nic == 2
                if backwards:
                    near, far = far, near
                visits.nic_in[group, row, first] = segments.nic[near]
                visits.nic_out[group, row, first + size - 1] = segments.nic[far]
            last = _position(entry, size - 1, path_size, mesh)
            for turn in range(size):
                position = _position(entry, turn, path_size, mesh)
                # The GPU at the exit NIC swaps places with whichever would have come last.
                if exit_ != entry and (position == exit_ or turn == size - 1):
                    position = exit_ + last - position
                rank = first + (size - 1 - turn if backwards else turn)
                visits.gpu[group, row, rank] = segments.members[group, first + position]


@inlined
def _position(entry: int, turn: int, path_size: int, mesh: bool) -> int:
    if turn >= path_size:
        return turn
    position = entry + (turn if not mesh else (turn + 1) // 2 if turn % 2 else -(turn // 2))
    if position < 0:
        return position + path_size
    return position - path_size if position >= path_size else position


@inlined
def _end_nics(segment: Records, ring: int, two_nics: bool) -> tuple[int, int]:
    """Those at the ring's two ends, by their places in `Segments.nic`."""
    count, rings, first = segment["nics"], segment["rings"], segment["first_nic"]
    if count == 0:
        return -1, -1
    # Where a segment has NICs to spare, those in use are evenly spaced among them.
    spacing = count // rings or 1
    owners, other = segment["owners"] // spacing, ring
    if two_nics and owners > 1:
        other = (ring + ((owners + 1) // 2 if segment["full_mesh"] else -1)) % rings
    return first + ring * spacing % count, first + other * spacing % count
