"""Chooses the few constants that make a profile a site's own, and fits them to its curves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simflow.engine.settings import OnProgress, ignore_progress
from simflow.hardware.accuracy import band_of
from simflow.hardware.profiles import KernelKind, Profile
from simflow.measure.calibration.choices import with_choices
from simflow.measure.calibration.fitting import Fit, Method, fit
from simflow.measure.calibration.slopes import slopes_of
from simflow.measure.curve import Curve
from simflow_native.jit import Floats

_CONSTANTS, _MORE_CONSTANTS, MAX_SITE_CONSTANTS = 8, 4, 24
_METHOD = Method(anchor=1e-3, outlier_above=0.1)
_CLOSE = 0.05
_CLEARLY_BETTER = 0.9
# These would only repeat a constant of the hardware.
_STANDARDS = {
    *(f"kernel.simple.{name}_factor" for name in ("channel", "nvlink", "network")),
    *(f"kernel.{kind}.gather_factor" for kind in KernelKind if kind is not KernelKind.SIMPLE),
    "kernel.nvls.nvlink_factor",
}
_RIDGE = 2e-3  # Keeps a constant with little effect from standing in by a large change.
_LEAST_SLOPE = 0.02  # A constant that moves no time by this share of its own change is not in play.


class SiteFit(NamedTuple):
    profile: Profile
    values: dict[str, float]
    undetermined: list[str]
    """Among `values`, and among the hardware's constants that the runs do not exercise."""


def fit_site(curves: Sequence[Curve], start: Profile) -> SiteFit:
    """All `curves` are of one GPU architecture and one kind of NIC."""
    hardware, others = _candidates(curves, start := with_choices(curves, start, from_times=False))
    nics = next(key for key in hardware if key.endswith(".efficiency"))
    if hardware[nics] and not _limits_any(curves, start, nics):
        # Such runs show only that the NICs are fast enough. Left free, the fit would slow the NICs
        # until they limit too; so it may do that only if nothing else explains the runs.
        held = _fit_best(curves, start, hardware | {nics: False}, others)
        across = [curve for curve in curves if curve.library.communicator.spans_domains]
        if max(curve.at(slice(-2, None)).errors(held.profile).min() for curve in across) < _CLOSE:
            return held
    return _fit_best(curves, start, hardware, others)


def _limits_any(curves: Sequence[Curve], profile: Profile, efficiency: str) -> bool:
    """Whether a tenth less of an efficiency would slow any measured size by half as much."""
    less = profile.with_values({efficiency: profile.value(efficiency) / 1.1})
    return any((c.simulated_us(less) > 1.05 * c.simulated_us(profile)).any() for c in curves)


def _fit_best(
    asked: Sequence[Curve], start: Profile, hardware: dict[str, bool], others: dict[str, bool]
) -> SiteFit:
    """The search runs on streams, and only the last fit on the backend that was asked for."""
    curves = [curve.on_streams() for curve in asked]
    keys = [key for key, used in (hardware | others).items() if used]
    # Half of a usual sweep is sizes that all take the same time, so each band counts alike.
    band = np.array([band_of(size) for curve in curves for size in curve.sizes.tolist()])
    weights = 1 / np.bincount(band)[band]
    # All candidates are fitted first, to settle NCCL's choices and to find the few that matter.
    # Free constants can hide another choice, so those that the start suggests are tried too.
    trial, best = fit(curves, start, keys, weights, _METHOD), start
    for seen in dict.fromkeys(
        with_choices(curves, each, True).seen for each in (trial.profile, start)
    ):
        if seen != start.seen:
            other = start.model_copy(update={"seen": seen})
            more = [key for key, used in _candidates(curves, other)[1].items() if used]
            rival = fit(curves, other, [*dict.fromkeys(keys + more)], weights, _METHOD)
            if rival.cost < _CLEARLY_BETTER * trial.cost:
                trial, best = rival, other
    kinds = {(curve.collective, curve.library.paths.servers) for curve in curves}
    count = min(_CONSTANTS + _MORE_CONSTANTS * (len(kinds) - 1), MAX_SITE_CONSTANTS)
    result = fit(
        asked, best, _most_telling(trial, weights, count), weights, _METHOD, guess=trial.values
    )
    unexercised = [key for key, used in hardware.items() if not used]
    return SiteFit(result.profile, result.values, [*result.undetermined, *unexercised])


def _most_telling(trial: Fit, weights: Floats, count: int) -> list[str]:
    """The keys that are left after dropping, one by one, whichever the rest best make up for."""
    slopes = trial.slopes * np.sqrt(weights / weights.sum())[:, None]
    effect, kept = slopes @ trial.changes, list(range(len(trial.values)))
    while len(kept) > count:
        inverse = np.linalg.inv(slopes[:, kept].T @ slopes[:, kept] + _RIDGE * np.eye(len(kept)))
        changes = inverse @ slopes[:, kept].T @ effect
        del kept[np.argmin(changes**2 / np.diag(inverse))]
    return [key for index, key in enumerate(trial.values) if index in kept]


def left_out_errors(
    curves: Sequence[Curve], start: Profile, on_progress: OnProgress = ignore_progress
) -> Floats:
    """The error at every size of every curve in turn, under a fit to every other size."""
    counts = [len(curve.sizes) for curve in curves]
    is_odd = np.arange(sum(counts)) % 2 == 1
    errors = np.empty(sum(counts))
    for done, judged in enumerate((is_odd, ~is_odd)):
        on_progress("Fitting", done / 3)
        parts = list(zip(curves, np.split(judged, np.cumsum(counts)[:-1]), strict=True))
        profile = fit_site([curve.at(~part) for curve, part in parts], start).profile
        errors[judged] = np.concatenate([curve.at(part).errors(profile) for curve, part in parts])
    return errors


def _candidates(curves: Sequence[Curve], start: Profile) -> tuple[dict[str, bool], dict[str, bool]]:
    """The hardware's constants and the others, each with whether these runs exercise it."""
    fabric = max(curves, key=lambda curve: curve.library.communicator.spans_domains).cluster.fabric
    gpu, network = f"gpu.{fabric.gpu_type.architecture}.", f"network.{fabric.nic_kind}."
    values = start.values()
    # A constant of 0 stands for a mechanism that the profile goes without.
    keys = [
        key for key in values if key.startswith((gpu, network, "kernel", "host")) and values[key]
    ]
    slopes = np.abs(slopes_of(curves, start, keys)).max(axis=0)
    used = dict(zip(keys, (slopes > _LEAST_SLOPE).tolist(), strict=True))
    # A limit that does not bind under the starting profile may yet be the site's.
    kernels = {
        (schedule.costs.kernel, curve.library.communicator.spans_domains)
        for curve in curves
        for schedule in curve.schedules(start)
    }
    uses_nvlink = any(curve.library.paths.ranks_per_server > 1 for curve in curves)
    for kernel, across in kernels:
        limits = [f"kernel.{kernel}.channel_factor"]
        if kernel is KernelKind.SIMPLE:
            limits = [f"{gpu}channel_gbs"]
        if uses_nvlink:
            limits.append(f"{gpu}{'nvls' if kernel is KernelKind.NVLS else 'nvlink'}_efficiency")
        if across and kernel not in (KernelKind.P2P, KernelKind.LL):
            limits.append(f"{network}efficiency")
        used |= dict.fromkeys(limits, True)
    # Send/recv and LL have limits of their own, so they cannot show what others get from a NIC.
    used[f"{network}efficiency"] &= any(
        a and k not in (KernelKind.P2P, KernelKind.LL) for k, a in kernels
    )
    names = ("launch_us", "flag_hop_us", "fence_hop_us", "channel_gbs", "nvlink_efficiency")
    own = [*(gpu + name for name in names), f"{network}latency_us", f"{network}efficiency"]
    others = {key: used[key] for key in keys if key not in own and key not in _STANDARDS}
    return {key: used.get(key, False) for key in own}, others
