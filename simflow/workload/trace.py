"""A workload as SimAI describes one: a parallel layout and a list of layers."""

from dataclasses import dataclass, field

from simflow.names import Collective, Group, Phase


@dataclass(frozen=True)
class Communication:
    """A collective that every group of one kind runs at once."""

    collective: Collective
    group: Group
    size_bytes: int
    """The whole buffer of one rank, as nccl-tests counts it."""


@dataclass(frozen=True)
class LayerPhase:
    compute_ns: int = 0
    communication: Communication | None = None


@dataclass(frozen=True)
class Layer:
    """One row of a SimAI workload."""

    name: str
    forward: LayerPhase = LayerPhase()
    input_gradient: LayerPhase = LayerPhase()
    weight_gradient: LayerPhase = LayerPhase()
    update_ns: int = 0
    """Time spent after each of the layer's collectives."""

    @property
    def phases(self) -> dict[Phase, LayerPhase]:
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

    layers: tuple[Layer, ...]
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
    checkpoint_initiates: tuple[int, ...] = ()
    path: str | None = field(default=None, compare=False)
    """The file that it was read from, for messages."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
