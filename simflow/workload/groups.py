"""Which ranks form the TP, DP, EP, expert-DP and pipeline groups, in Megatron's order."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from simflow.errors import InputError
from simflow.names import Group

MAX_STAGES = 1024  # The engine keeps a table of which stages' collectives share links.


@dataclass(frozen=True)
class ParallelLayout:
    """rank = t + tp * (d + dp * stage), and an EP group is `ep` consecutive values of d."""

    gpus: int
    tp: int = 1
    ep: int = 1
    pp: int = 1

    def __post_init__(self) -> None:
        if self.pp > MAX_STAGES:
            raise InputError(
                f"PP = {self.pp:,} is over the limit of {MAX_STAGES:,} stages", "Use fewer stages"
            )
        replica = self.tp * self.pp
        if self.gpus % replica:
            below = self.gpus - self.gpus % replica
            counts = " or ".join(str(count) for count in (below, below + replica) if count)
            raise InputError(
                f"TP x PP = {replica} does not divide {self.gpus} GPUs",
                f"Change TP or PP, or use {counts} GPUs",
            )
        if self.dp % self.ep:
            raise InputError(
                f"EP = {self.ep} does not divide DP = {self.gpus} / {replica} = {self.dp}",
                f"Use an EP of {nearest_divisors(self.dp, self.ep)}",
            )

    @property
    def dp(self) -> int:
        return self.gpus // (self.tp * self.pp)

    def members(self, group: Group) -> NDArray[np.int32]:
        """The ranks of every group of a kind, one group a row, stage by stage.

        A PP row is a sender and its receiver: in the next stage, and then, once more stage by
        stage, in the one before.
        """
        if group is Group.PP:
            rank, step = np.arange(self.gpus, dtype=np.int32), self.gpus // self.pp
            receivers = np.r_[np.roll(rank, -step), np.roll(rank, step)]
            return np.stack([np.tile(rank, 2), receivers], axis=1)
        split_dp = (self.dp,) if group is Group.DP else (self.dp // self.ep, self.ep)
        ranks = np.arange(self.gpus, dtype=np.int32).reshape((self.pp, *split_dp, self.tp))
        axis = {Group.DP: 1, Group.DP_EP: 1, Group.EP: 2, Group.TP: 3}[group]
        return np.moveaxis(ranks, axis, -1).reshape(-1, ranks.shape[axis]).copy()


def nearest_divisors(number: int, wanted: int) -> str:
    divisors = np.flatnonzero(number % np.arange(1, number + 1) == 0) + 1
    nearest = [*divisors[divisors < wanted][-1:], *divisors[divisors > wanted][:1]]
    return " or ".join(str(divisor) for divisor in nearest)
