"""What operators are made of: computations and messages, in the order in which a rank runs them."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from simflow.names import Collective, Group
from simflow.workload.pipeline import Lane
from simflow.workload.simai.layers import GroupCollective

ELEMENT_BYTES, FLOAT_BYTES = 2, 4
"""Of activations. Under fp8 they are cast for each GEMM, and stay bf16 elsewhere."""

_MIRRORED = {
    Collective.ALLGATHER: Collective.REDUCESCATTER,
    Collective.REDUCESCATTER: Collective.ALLGATHER,
}


class ComputePart(IntEnum):
    """What compute is spent on."""

    ATTENTION = 0
    GEMMS = 1
    RECOMPUTE = 2
    OPTIMIZER = 3
    OVERLAP = 4
    """Lost to the messages that run beside it."""
    HOST = 5
    """The GPU waits for launches, or for copies to and from the host."""
    OTHER = 6


class Compute(NamedTuple):
    time_us: float
    launches: float = 1
    part: ComputePart = ComputePart.OTHER
    is_weight_gradient: bool = False
    """Nothing in the pass needs its result, so a schedule may put it off."""

    def times(self, factor: float) -> "Compute":
        return Compute(self.time_us * factor, self.launches * factor, *self[2:])


class Message(NamedTuple):
    """As an action, it blocks."""

    name: str
    communication: GroupCollective
    why: str
    """How its size comes about."""
    least_us: float = 0.0
    """Where its kernel may be slower than the links."""
    sm_share: float | None = None
    """Of the GPU, which that kernel takes. None is the library's usual cost."""

    def mirrored(self) -> "Message":
        """What the backward pass does in its place."""
        each = self.communication
        collective = _MIRRORED.get(each.collective, each.collective)
        return self._replace(communication=GroupCollective(collective, each.group, each.size_bytes))

    def split(self, pieces: int) -> "Message":
        each = self.communication
        piece = GroupCollective(each.collective, each.group, -(-each.size_bytes // pieces))
        why = f"{self.why} / {pieces} pieces" if pieces > 1 else self.why
        return Message(self.name, piece, why, self.least_us / pieces, self.sm_share)


class Start(NamedTuple):
    """Begins a message that runs beside the actions after it."""

    message: Message
    slows_next: bool = True
    """Whether the actions after it pay for the compute that it takes."""
    lane: Lane | None = None
    """None is the usual one: that of overlapped messages in a layer, and of gradients outside."""


class HostCopy(NamedTuple):
    """Begins a copy to or from the host's memory, which runs beside the actions after it."""

    time_us: float


class Join(NamedTuple):
    """Waits for the messages that were started, but for the latest few."""

    pending: int = 0
    lane: Lane | None = None


Action = Compute | Message | Start | Join | HostCopy


class Tensor(NamedTuple):
    """Weights on one rank."""

    size: int
    is_trained: bool = True
    is_quantized: bool = False
    copies: Group = Group.DP
    """The ranks that hold the same."""
    muon_flops: float = 0
    """Of one Newton-Schulz iteration, if it is a layer's matrix."""


class Operator(NamedTuple):
    name: str
    forward: Sequence[Action]
    backward: Sequence[Action]
    stored_bytes: float = 0
    """Kept from the forward pass until the backward one."""
    scratch_bytes: float = 0
    """Needed only while it runs."""
    tensors: tuple[Tensor, ...] = ()
    deferred_bytes: float = 0
    """Kept while its weight gradient is put off."""
    result_bytes: tuple[float, ...] = ()
    """Of each of its matrix products, or of attention."""
    offloaded_bytes: float = 0
    """Kept as well, but on the host."""


def redone(operators: Iterable[Operator]) -> list[Action]:
    """Their forward actions, as part of a backward pass."""
    return [
        action._replace(part=ComputePart.RECOMPUTE) if isinstance(action, Compute) else action
        for each in operators
        for action in each.forward
    ]


def freeing(operator: Operator, producers: Iterable[Operator], freed_bytes: float) -> Operator:
    """The operator keeps that much less of its input, which `producers` make again."""
    return operator._replace(
        backward=[*redone(producers), *operator.backward],
        stored_bytes=operator.stored_bytes - freed_bytes,
        scratch_bytes=operator.scratch_bytes + freed_bytes,
    )


def checkpointed(operators: Sequence[Operator], input_bytes: float) -> list[Operator]:
    """They keep only their input, and all run again before the last one's backward pass."""
    *others, last = (each._replace(stored_bytes=0, offloaded_bytes=0) for each in operators)
    live_bytes = sum(each.stored_bytes + each.offloaded_bytes for each in operators)
    return [
        *others,
        freeing(last._replace(stored_bytes=input_bytes + live_bytes), operators, live_bytes),
    ]


def graphed(operators: Iterable[Operator]) -> list[Operator]:
    """As part of a CUDA graph, whose kernels the host does not launch."""

    def unlaunched(actions: Sequence[Action]) -> list[Action]:
        return [a._replace(launches=0) if isinstance(a, Compute) else a for a in actions]

    return [
        each._replace(forward=unlaunched(each.forward), backward=unlaunched(each.backward))
        for each in operators
    ]


def message(
    name: str, collective: Collective, group: Group, *factors: tuple[float, str]
) -> Message:
    """Its size is the product of the factors. A name that starts with / divides."""
    size_bytes = 1.0
    words: list[str] = []
    for value, noun in factors:
        divides = noun.startswith("/")
        size_bytes = size_bytes / value if divides else size_bytes * value
        if value != 1 or not words or noun == "B":
            number = f"{value:,.3f}".rstrip("0").removesuffix(".")
            unit = noun.removeprefix("/").removesuffix("s" if value == 1 else "")
            words.append(f"{'/' if divides else 'x'} {number} {unit}")
    return Message(name, GroupCollective(collective, group, round(size_bytes)), " ".join(words)[2:])


def pipelined(
    before: Sequence[Message], work: Iterable[Compute], after: Sequence[Message], pieces: int
) -> list[Action]:
    """Work that needs `before` and feeds `after`, in pieces that overlap each other's messages."""
    if pieces == 1:
        return [*before, *work, *after]
    piece = [each._replace(time_us=each.time_us / pieces) for each in work]
    actions: list[Action] = [Start(each.split(pieces)) for _ in range(pieces) for each in before]
    for done in range(pieces):
        if before:
            actions.append(Join((pieces - 1 - done) * len(before) + done * len(after)))
        actions += [*piece, *(Start(each.split(pieces)) for each in after)]
    return [*actions, Join()]
