"""Which GPUs can reach which, and how to say so."""

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError
from simflow.topology.fabric import Fabric
from simflow.topology.links import Links, Tier

_MOST_RANGES_SHOWN = 6


def components(node_count: int, a: NDArray[np.int32], b: NDArray[np.int32]) -> NDArray[np.int32]:
    """The lowest node of each node's connected component, where a[i] is joined to b[i]."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(a), np.float64), (a, b)), shape=(node_count, node_count))
    labels = connected_components(graph, directed=False)[1]
    return np.unique(labels, return_index=True)[1].astype(np.int32)[labels]


def nvlink_domains(fabric: Fabric, links: Links) -> NDArray[np.int32]:
    """For each GPU, the lowest GPU that it reaches without a network switch."""
    ends = links.head.reshape(-1, 2)[links.tier[::2] == Tier.INTRA]
    return components(len(fabric.node_kind), ends[:, 0], ends[:, 1])[: fabric.gpus]


def name_gpus(gpus: NDArray[np.integer]) -> str:
    """`GPU 3`, or `GPUs 0-7, 16`, for sorted ids."""
    return name_ids(gpus, "GPU", "GPUs")


def name_ids(ids: NDArray[np.integer], noun: str, plural: str) -> str:
    breaks = np.flatnonzero(np.diff(ids) != 1)
    firsts, lasts = ids[np.r_[0, breaks + 1]], ids[np.r_[breaks, -1]]
    shown = zip(firsts[:_MOST_RANGES_SHOWN], lasts, strict=False)
    text = ", ".join(f"{first}" if first == last else f"{first}-{last}" for first, last in shown)
    if len(firsts) > _MOST_RANGES_SHOWN:
        text += f", ... ({len(ids):,} in all)"
    return f"{noun if len(ids) == 1 else plural} {text}"


def check_connected(fabric: Fabric, links: Links) -> None:
    island = islands(fabric, links)[: fabric.gpus]
    if island.any():
        raise no_route(fabric, links, 0, int(np.argmax(island > 0)))


def no_route(fabric: Fabric, links: Links, one: int, other: int) -> InputError:
    """The error for two GPUs that have no route, with the likeliest cause."""
    low, high = sorted((one, other))
    island = islands(fabric, links)[: fabric.gpus]
    fix = "Add the missing links"
    for gpu in (low, high):
        if not (fabric.cables.ends == gpu).any():
            return InputError(f"GPU {gpu} has no links", fix, fabric.path)
    if island[low] != island[high]:
        near, far = (name_gpus(np.flatnonzero(island == island[gpu])) for gpu in (low, high))
        return InputError(f"{far} cannot reach {near}", fix, fabric.path)
    cause = f"GPU {high} can reach GPU {low} only through another GPU, and GPUs do not forward"
    for gpu in (low, high):
        if (links.tier == Tier.NIC).any() and gpu not in links.nic_user:
            cause = f"GPU {gpu} has no NIC, so it cannot reach GPU {low + high - gpu}"
    return InputError(cause, fix, fabric.path)


def islands(fabric: Fabric, links: Links, through_gpus: bool = True) -> NDArray[np.int32]:
    """Per node: the lowest node that cables join it to."""
    ends = np.concatenate([fabric.cables.ends, links.head.reshape(-1, 2)])
    ends = ends if through_gpus else ends[ends.min(axis=1) >= fabric.gpus]
    return components(len(fabric.node_kind), ends[:, 0], ends[:, 1])
