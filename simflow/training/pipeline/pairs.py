"""A forward layer beside a backward one, so that each computes during the other's all-to-alls.

The order is that of Megatron's combined 1F1B. The GPU takes the forward attention, the backward
experts, the forward experts and the backward attention. The network takes the backward combine,
both dispatches and the forward combine.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from simflow.training.model.actions import Action, Compute, Join, Message, Start
from simflow.training.model.experts import COMBINE, DISPATCH
from simflow.workload.pipeline import Lane


class _Stretch(NamedTuple):
    """Work, and the exchange of tokens that follows it."""

    work: list[Action]
    sent: list[Message]


def paired(forward: Sequence[Action], backward: Sequence[Action], delays: bool) -> list[Action]:
    """With `delays`, weight gradients wait until the exchange after them has begun."""
    actions: list[Action] = []
    begun, awaited = 0, [0, 0]
    for turn in zip_longest(_stretches(backward), _stretches(forward)):
        for side, stretch in enumerate(turn):
            if stretch is None:
                continue
            now, later = split_off_weight_gradients(stretch.work) if delays else (stretch.work, [])
            actions += [Join(begun - awaited[side], Lane.EXPERTS)] * (awaited[side] > 0)
            actions += [*now, *(Start(each, lane=Lane.EXPERTS) for each in stretch.sent), *later]
            begun += len(stretch.sent)
            awaited[side] = begun if stretch.sent else 0
    return actions


def split_off_weight_gradients(actions: Sequence[Action]) -> tuple[list[Action], list[Action]]:
    now: list[Action] = []
    later: list[Action] = []
    for each in actions:
        (later if isinstance(each, Compute) and each.is_weight_gradient else now).append(each)
    return now, later


def split_off_tail(backward: Sequence[Action]) -> tuple[list[Action], list[Action]]:
    """The weight gradients after a backward pass's last exchange, which can follow its send."""
    cut = len(backward) - len(_stretches(backward)[-1].work)
    now, later = split_off_weight_gradients(backward[cut:])
    return [*backward[:cut], *now], later


def _stretches(actions: Sequence[Action]) -> list[_Stretch]:
    """The last one sends nothing."""
    stretches = [_Stretch([], [])]
    for each in actions:
        if isinstance(each, Message) and each.name in (DISPATCH, COMBINE):
            stretches[-1].sent.append(each)
        elif stretches[-1].sent:
            stretches.append(_Stretch([each], []))
        else:
            stretches[-1].work.append(each)
    return stretches + [_Stretch([], [])] * bool(stretches[-1].sent)
