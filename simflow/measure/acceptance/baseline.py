"""What changed since an earlier scan."""

from collections.abc import Iterator
from statistics import median

from simflow.errors import InputError
from simflow.measure.acceptance.peers import UNKNOWN_NOISE
from simflow.measure.acceptance.site import Part
from simflow.measure.acceptance.suspects import Isolation
from simflow.measure.acceptance.trials import RunKind, Trial
from simflow.results.acceptance import Change
from simflow.topology.host_list import natural_order
from simflow.topology.naming import listed

_LEAST_CHANGE = 0.07
_SIGMAS = 7  # Of one run. A ratio of two is noisier, and thousands of parts are compared.
_MOST_NEEDED = 0.3


def changes_since(before: Isolation, now: Isolation) -> list[Change]:
    if _by_kind(before).keys().isdisjoint(_by_kind(now)):
        fix = "Give a scan with the same collective, largest size, GPUs and count of hosts"
        raise InputError("the baseline has no test in common with these logs", fix)
    return list(_all_changes(before, now))


def _all_changes(before: Isolation, now: Isolation) -> Iterator[Change]:
    old, new = ({suspect.name: suspect for suspect in each.suspects} for each in (before, now))
    tested = {
        name for trial in now.trials if trial.run for part in trial.parts for name in part.names
    }
    for name in (name for name in new if name not in old):
        yield Change(kind="new_suspect", name=name, summary=f"{name} is a new suspect.")
    doubted = {name for test in now.next_tests for name in test.between}
    for name in sorted((old.keys() & tested) - new.keys() - doubted, key=natural_order):
        yield Change(kind="cleared", name=name, summary=f"{name} is no longer a suspect.")
    was, is_ = (_by_kind(each) for each in (before, now))
    for kind in (kind for kind in is_ if kind in was):
        levels = (each.peers.get(kind, [])[:1] for each in (before, now))
        noise = max((peers.noise for own in levels for peers in own), default=UNKNOWN_NOISE)
        yield from _changes(
            kind, was[kind], is_[kind], min(max(_SIGMAS * noise, _LEAST_CHANGE), _MOST_NEEDED)
        )
    old_hosts, hosts = (
        {host for trial in each.trials if trial.run for host in trial.hosts}
        for each in (before, now)
    )
    if gone := sorted(old_hosts - hosts, key=natural_order):
        yield Change(
            kind="absent",
            name=listed(gone),
            summary=f"No run of {listed(gone)} finished this time.",
        )
    if added := sorted(hosts - old_hosts, key=natural_order):
        yield Change(
            kind="added", name=listed(added), summary=f"The baseline has no run of {listed(added)}."
        )


def _by_kind(found: Isolation) -> dict[RunKind, list[Trial]]:
    kinds: dict[RunKind, list[Trial]] = {}
    for trial in found.trials:
        if trial.run and trial.kind:
            kinds.setdefault(trial.kind, []).append(trial)
    return kinds


def _best_gbs(trials: list[Trial]) -> dict[Part, float]:
    """A part's best run shows what it can do, whichever partners it had."""
    return {
        part: trial.gbs
        for trial in sorted(trials, key=lambda trial: trial.gbs)
        for part in trial.parts
        if part.host
    }


def _changes(
    kind: RunKind, before: list[Trial], now: list[Trial], least: float
) -> Iterator[Change]:
    def change(name: str, was_gbs: float, gbs: float) -> Change:
        summary = (
            f"{name} went from {was_gbs:.3g} to {gbs:.3g} GB/s ({gbs / was_gbs - 1:+.0%}) in "
            f"{kind}."
        )
        return Change(kind="slower" if gbs < was_gbs else "faster", name=name, summary=summary)

    was, is_ = _best_gbs(before), _best_gbs(now)
    if not (
        parts := sorted(was.keys() & is_.keys(), key=lambda part: (is_[part] / was[part], part))
    ):
        return
    shift = median(is_[part] / was[part] for part in parts)
    if abs(shift - 1) > (least if len(now) < 8 else _LEAST_CHANGE):
        was_gbs = median(was[part] for part in parts)
        yield change("The typical host", was_gbs, was_gbs * shift)
    else:
        shift = 1
    changed = [
        part for part in parts if not 1 - least <= is_[part] / was[part] / shift <= 1 / (1 - least)
    ]
    hosts = {part.host for part in changed if part.kind == "host"}
    for part in changed if kind.hosts <= 2 else ():
        if part.kind == "host" or part.host not in hosts:
            yield change(part.names[0], was[part], is_[part])
