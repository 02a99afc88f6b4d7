"""A workload as SimAI describes one: a parallel layout and a list of layers."""

from dataclasses import dataclass, field

from simflow.errors import InputError
from simflow.names import Collective, Group, Phase, folded, unknown_name

HELD_COLLECTIVES = set(Collective) - {Collective.BROADCAST, Collective.REDUCE, Collective.SENDRECV}
"""Those that a row of the format can hold."""
ROW_GROUPS = (Group.TP, Group.DP, Group.EP, Group.DP_EP)
"""The groups that a row can name. Pipeline sends follow from the header instead."""


def parse_row_group(name: str) -> Group:
    for group in ROW_GROUPS:
        if folded(group) == folded(str(name)):
            return group
    raise _not_a_row_group(name)


def _not_a_row_group(name: str) -> InputError:
    if folded(str(name)) != Group.PP:
        return unknown_name("group", name, ROW_GROUPS)
    return InputError(
        "a row cannot run on the pp group, whose sends come from the header's pp and pp_comm",
        f"Choose from {', '.join(ROW_GROUPS)}",
    )


@dataclass(frozen=True)
class GroupCollective:
    """A collective that every group of one kind runs at once."""

    collective: Collective
    group: Group
    size_bytes: int
    """The whole buffer of one rank, as nccl-tests counts it."""


@dataclass(frozen=True)
class RowPhase:
    compute_ns: int = 0
    communication: GroupCollective | None = None

    def __post_init__(self) -> None:
        if self.communication is not None and self.communication.group not in ROW_GROUPS:
            raise _not_a_row_group(self.communication.group)


@dataclass(frozen=True)
class WorkloadRow:
    """One row of a SimAI workload."""

    name: str
    forward: RowPhase = RowPhase()
    input_gradient: RowPhase = RowPhase()
    weight_gradient: RowPhase = RowPhase()
    update_ns: int = 0
    """Time spent after each of the layer's collectives."""

    @property
    def phases(self) -> dict[Phase, RowPhase]:
        return {
            Phase.FORWARD: self.forward,
            Phase.INPUT_GRADIENT: self.input_gradient,
            Phase.WEIGHT_GRADIENT: self.weight_gradient,
        }


@dataclass(frozen=True)
class Workload:
    """What a job's GPUs do. Get one from `collective_workload` or `read_workload`.

    Of its attributes, `gpus`, `tp`, `ep`, `pp` and `warnings` are public.
    """

    layers: tuple[WorkloadRow, ...]
    gpus: int | None
    """None where a file's header has no `all_gpus`: the fabric then sets the count."""
    tp: int = 1
    ep: int = 1
    pp: int = 1
    layers_per_stage: int = 1
    """The header's `vpp`."""
    micro_batches: int = 1
    """The header's `ga`."""
    pipeline_send_bytes: int = 0
    """The header's `pp_comm`."""
    checkpoints: tuple[int, ...] = ()
    """Rows, counted from 0, at which recomputation starts."""
    checkpoint_initiates: tuple[int, ...] = ()
    """Rows, counted from 0, whose backward pass needs a recomputation first."""
    path: str | None = field(default=None, compare=False)
    """The file that it was read from, for messages."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    inputs: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """For one made from a training job: the files that described it."""
    file_name: str | None = field(default=None, compare=False, repr=False)
    """For one made from a training job: a name that states its layout."""
