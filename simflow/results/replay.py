"""The result of `replay`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic import Field

from simflow.results.base import Result, frame_of
from simflow.results.training import Activity

if TYPE_CHECKING:
    import pandas as pd


class ReplayedRank(Result):
    rank: int
    path: str
    exposed_comm_us: float | None
    """Of the whole file: a NCCL kernel runs and no compute kernel does. None for Chakra."""
    nccl_us: float
    """Of the whole file too. The rest are of the work that was launched inside the trace."""
    wait_us: float
    compute_us: float


class Straggler(Result):
    rank: int
    cost_us: float
    """How long all the others of its groups waited for it alone, summed over the calls."""
    gain_us: float | None
    """What the span would gain if it alone were no slower than its peers. None if it has none.
    With ranks missing, an upper bound."""
    cause: Literal["gpu", "host", "idle", "start", "several", "unknown"]
    compute_ratio: float | None
    """Its GPU's working time over that of a typical peer."""


class ReplayedCall(Result):
    collective: str
    group: str
    bytes: int | None
    group_size: int | None
    """Either is None if the trace does not tell it."""
    ranks_traced: int
    transfer_us: float | None
    """The shortest of its kernels. With ranks missing, an upper bound."""
    wait_us: float | None
    """The mean over the traced ranks of the rest of their kernels' time."""
    last_rank: int | None
    expected_us: float | None
    """Alone on the fabric given. None if it cannot be simulated."""
    simulated_us: float
    verdict: str


class AlikeCalls(Result):
    """Those of one collective, size and size of group."""

    collective: str
    bytes: int | None
    group_size: int | None
    calls: int
    transfer_us: float | None
    wait_us: float | None
    expected_us: float | None
    """The transfer and what is expected are the median call's, and the wait is the mean."""
    verdict: str
    reason: str
    """Why the verdict is `unknown`."""


class CriticalStep(Result):
    kind: Literal["compute", "host", "idle", "transfer", "start"]
    rank: int | None
    """None for a transfer, and then `name` is its collective."""
    name: str
    start_us: float
    time_us: float


class RankLane(NamedTuple):
    rank: int
    kind: str
    start_us: list[float]
    end_us: list[float]


class ReplayResult(Result):
    gpus: int
    gpu_type: str
    steps: int
    """0 if the trace marks none."""
    measured_us: float | None
    """The span of the GPU work that was launched inside the trace. None for Chakra."""
    rebuilt_us: float | None
    """The same span with the measured transfers and no measured wait: a check of the graph."""
    simulated_us: float
    """With the transfers simulated, and with all `what_ifs`."""
    step_time_s: float | None
    what_ifs: list[str]
    unchanged_us: float
    """On the fabric given, without them."""
    free_network_us: float
    """With them, if transfers took no time."""
    without_stragglers_us: float | None
    """What `rebuilt_us` would be if no rank were slower than its peers."""
    wait_share: float | None
    """Of NCCL's time."""
    ranks: list[ReplayedRank]
    stragglers: list[Straggler]
    collectives: list[ReplayedCall]
    alike_calls: list[AlikeCalls]
    critical_path: list[CriticalStep]
    warnings: list[str]
    activity: Activity = Field(exclude=True, repr=False)
    lanes: Callable[[], dict[str, list[RankLane]]] = Field(exclude=True, repr=False)
    inputs: list[str] = Field(exclude=True, repr=False)
    """These three are not public."""

    def to_frame(self) -> "pd.DataFrame":
        return frame_of(self.collectives, ReplayedCall)
