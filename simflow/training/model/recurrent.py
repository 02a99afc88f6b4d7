"""Mixers that carry a state along the sequence: Mamba-2 and Gated DeltaNet."""

from simflow.names import Collective, Group
from simflow.training.model.actions import ELEMENT_BYTES, Operator, freeing, message
from simflow.training.model.counts import CONVOLUTION_WIDTH, scan_flops, state_widths
from simflow.training.model.operators import Operators, Traffic, WeightMatrix, as_attention
from simflow.training.options import LoraTarget, Mixer, RecomputedModule

_CONVOLUTION = Traffic(4, 8, 1, 2, 2)
_GATED_NORM = Traffic(6, 12, 1, 2, 4)
_CHUNK_TOKENS = {Mixer.MAMBA: 128, Mixer.LINEAR: 64}
# A chunk's state is written, passed on to the next in fp32, and read.
_STATE_BYTES, _TOKEN_BYTES = 12, 6
_SCAN_LAUNCHES, _SCAN_BACKWARD = 5, 3  # Backward, it first makes the states again.


def recurrent(make: Operators, mixer: Mixer) -> list[Operator]:
    model, per_width = make.job.model, make.tokens / make.tp
    projected, convolved, inner = state_widths(model, mixer)
    taps = CONVOLUTION_WIDTH * convolved // make.tp
    norm = make.elementwise("gated norm", per_width * inner, _GATED_NORM)
    out = make.row(f"{mixer} out", WeightMatrix(inner, model.hidden, LoraTarget.OUT))
    if mixer is Mixer.LINEAR and make.redoes(RecomputedModule.GDN_NORM_OUT):
        out = freeing(out, [norm], out.stored_bytes)
    return [
        make.column(f"{mixer} in", WeightMatrix(model.hidden, projected, LoraTarget.Q)),
        *_exchange(make, projected),
        make.elementwise("convolution", per_width * convolved, _CONVOLUTION, taps),
        _scan(make, mixer),
        *_exchange(make, inner),
        norm,
        out,
    ]


def _scan(make: Operators, mixer: Mixer) -> Operator:
    """Products inside chunks of tokens, and a state that goes through memory between chunks."""
    model, per_width = make.job.model, make.tokens / make.tp
    _, convolved, inner = state_widths(model, mixer)
    states = inner * model.state_size / _CHUNK_TOKENS[mixer]
    moved_bytes = per_width * (_STATE_BYTES * states + _TOKEN_BYTES * (convolved + inner))
    work = [
        make.roofline.arithmetic(per_width * scan_flops(model, mixer), 0),
        make.roofline.memory(moved_bytes, _SCAN_LAUNCHES),
    ]
    return Operator(
        "scan",
        as_attention(work),
        as_attention([each.times(_SCAN_BACKWARD) for each in work]),
        per_width * convolved * ELEMENT_BYTES,
        per_width * _STATE_BYTES * states,
    )


def _exchange(make: Operators, width: int) -> list[Operator]:
    """A state cannot skip tokens, so CP ranks trade tokens for heads."""
    size = (make.tokens, "tokens"), (width, "wide"), (make.tp, "/TP"), (ELEMENT_BYTES, "B")
    sent = [message("heads", Collective.ALLTOALL, g, *size) for g in (Group.CP_HEADS, Group.CP)]
    return [Operator("exchange", sent, sent)] * (make.job.parallel.cp > 1)
