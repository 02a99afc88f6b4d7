"""Which ranks form each kind of group, in Megatron's order."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from math import gcd

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError
from simflow.names import Group
from simflow.units import divisors

MAX_STAGES = 1024
_HYBRID = {
    Group.DP: (Group.DP_SHARD, Group.DP_REPLICA),
    Group.DP_EP: (Group.DP_EP_SHARD, Group.DP_EP_REPLICA),
}
ACROSS_REPLICAS = (Group.DP, Group.DP_EP, Group.EMBEDDING, *chain(*_HYBRID.values()))


@dataclass(frozen=True)
class ParallelLayout:
    """rank = t + tp * (c + cp * (d + dp * stage)). Expert layers number the same ranks of a stage
    anew, as t + expert_tp * (e + ep * d)."""

    gpus: int
    tp: int = 1
    ep: int = 1
    pp: int = 1
    cp: int = 1
    ulysses: int = 1
    """Of the CP ranks, this many neighbours exchange heads."""
    expert_tp: int | None = None
    """None is `tp`."""
    pp_before_dp: bool = False
    replicas: int = 1
    """Under HSDP, the copies of the sharded state."""

    def __post_init__(self) -> None:
        if self.pp > MAX_STAGES:
            raise InputError(
                f"PP = {self.pp:,} is over the limit of {MAX_STAGES:,} stages", "Use fewer stages"
            )
        replica, names = self.tp * self.cp * self.pp, ["TP", *["CP"] * (self.cp > 1), "PP"]
        if self.gpus % replica:
            below = self.gpus - self.gpus % replica
            counts = " or ".join(str(count) for count in (below, below + replica) if count)
            raise InputError(
                f"{' x '.join(names)} = {replica} does not divide {self.gpus} GPUs",
                f"Change {' or '.join(names)}, or use {counts} GPUs",
            )
        in_stage = self.gpus // self.pp
        if in_stage % self._expert_tp:
            raise InputError(
                f"an expert TP of {self._expert_tp} does not divide a stage's {in_stage} GPUs",
                f"Use {nearest_divisors(in_stage, self._expert_tp)}",
            )
        if (copies := in_stage // self._expert_tp) % self.ep:
            name = "DP" if copies == self.dp else "GPUs / (expert TP x PP)"
            raise InputError(
                f"EP = {self.ep} does not divide {name} = {self.gpus} / {self.gpus // copies} = "
                f"{copies}",
                f"Use an EP of {nearest_divisors(copies, self.ep)}",
            )

    @property
    def dp(self) -> int:
        return self.gpus // (self.tp * self.cp * self.pp)

    @property
    def _expert_tp(self) -> int:
        return self.expert_tp or self.tp

    def size(self, group: Group) -> int:
        return 2 if group in (Group.PP, Group.EMBEDDING) else self._strides_and_sizes[group][1]

    def shard_group(self, copies: Group) -> Group:
        """Of DP or DP-EP: the ranks over which one copy of the state is sharded."""
        return copies if self.replicas == 1 else _HYBRID[copies][0]

    def replica_group(self, copies: Group) -> Group:
        return _HYBRID[copies][1]

    def identity(self, group: Group) -> Hashable:
        """Equal for layouts whose groups of this kind are."""
        by_stage = group in (Group.PP, Group.EMBEDDING)
        shape = self.pp if by_stage else self._strides_and_sizes[group]
        return group, self.gpus, shape, self.pp_before_dp and (self.pp, self.dp)

    def members(self, group: Group) -> NDArray[np.int32]:
        """The ranks of every group of a kind, one group a row, stage by stage.

        A PP row is a sender and its receiver: in the next stage, and then, once more stage by
        stage, in the one before.
        """
        ranks = np.arange(self.gpus, dtype=np.int32).reshape(self.pp, -1)
        if self.pp_before_dp:
            ranks = ranks.reshape(self.dp, self.pp, -1).swapaxes(0, 1).reshape(self.pp, -1)
        if group is Group.PP:
            receivers = np.r_[np.roll(ranks, -1, axis=0), np.roll(ranks, 1, axis=0)]
            return np.stack([np.tile(ranks.ravel(), 2), receivers.ravel()], axis=1)
        if group is Group.EMBEDDING:
            return np.stack([ranks[0], ranks[-1]], axis=1)
        stride, size = self._strides_and_sizes[group]
        return ranks.reshape(-1, size, stride).swapaxes(1, 2).reshape(-1, size).copy()

    @cached_property
    def _strides_and_sizes(self) -> dict[Group, tuple[int, int]]:
        """Among the ranks of a stage. Weights are copied over CP too, so DP groups include it."""
        experts = self._expert_tp * self.ep
        shapes = {
            Group.TP: (1, self.tp),
            Group.CP_HEADS: (self.tp, self.ulysses),
            Group.CP: (self.tp * self.ulysses, self.cp // self.ulysses),
            Group.DP: (self.tp, self.cp * self.dp),
            Group.EXPERT_TP: (1, self._expert_tp),
            Group.EP: (self._expert_tp, self.ep),
            Group.TP_EP: (1, experts),
            Group.DP_EP: (experts, self.gpus // self.pp // experts),
        }
        for whole, (sharing, copying) in _HYBRID.items():
            stride, size = shapes[whole]
            shard = size // gcd(size, self.replicas)
            shapes |= {sharing: (stride, shard), copying: (stride * shard, size // shard)}
        return shapes


def nearest_divisors(number: int, wanted: int) -> str:
    below = [each for each in divisors(number) if each < wanted]
    above = [each for each in divisors(number) if each > wanted]
    return " or ".join(map(str, below[-1:] + above[:1]))
