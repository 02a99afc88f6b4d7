"""What operators are made of: computations and messages, in the order in which a rank runs them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from simflow.names import Collective, Group
from simflow.workload.simai.layers import GroupCollective

ELEMENT_BYTES = 2
"""Of activations. Under fp8 they are cast for each GEMM, and stay bf16 elsewhere."""

_MIRRORED = {
    Collective.ALLGATHER: Collective.REDUCESCATTER,
    Collective.REDUCESCATTER: Collective.ALLGATHER,
}


class Compute(NamedTuple):
    time_us: float
    launches: float = 1
    is_weight_gradient: bool = False
    """Nothing in the pass needs its result, so a schedule may put it off."""

    def times(self, factor: float) -> "Compute":
        return Compute(self.time_us * factor, self.launches * factor, self.is_weight_gradient)


class Message(NamedTuple):
    """As an action, it blocks."""

    name: str
    communication: GroupCollective
    why: str
    """How its size comes about."""

    def mirrored(self) -> "Message":
        """What the backward pass does in its place."""
        each = self.communication
        collective = _MIRRORED.get(each.collective, each.collective)
        return self._replace(communication=GroupCollective(collective, each.group, each.size_bytes))

    def split(self, pieces: int) -> "Message":
        each = self.communication
        piece = GroupCollective(each.collective, each.group, -(-each.size_bytes // pieces))
        return Message(self.name, piece, f"{self.why} / {pieces} pieces") if pieces > 1 else self


class Start(NamedTuple):
    """Begins a message that runs beside the actions after it."""

    message: Message
    slows_next: bool = True
    """Whether the actions after it pay for the compute that it takes."""


class Join(NamedTuple):
    """Waits for the messages that were started, but for the latest few."""

    pending: int = 0


Action = Compute | Message | Start | Join


class Operator(NamedTuple):
    name: str
    forward: Sequence[Action]
    backward: Sequence[Action]
    stored_bytes: float = 0
    """Kept from the forward pass until the backward one."""
    scratch_bytes: float = 0
    """Needed only while it runs."""
    weights: int = 0
    """On one rank."""
    expert_weights: int = 0
    deferred_bytes: float = 0
    """Kept while its weight gradient is put off."""


def message(
    name: str, collective: Collective, group: Group, *factors: tuple[float, str]
) -> Message:
    """Its size is the product of the factors. A name that starts with / divides."""
    size_bytes = 1.0
    words: list[str] = []
    for value, noun in factors:
        divides = noun.startswith("/")
        size_bytes = size_bytes / value if divides else size_bytes * value
        if value != 1 or not words:
            number = f"{value:,.0f}" if value == int(value) else f"{value:,.3f}".rstrip("0")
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
