"""Chooses and fits the few constants that make a profile a site's own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simflow.engine.settings import OnProgress, ignore_progress
from simflow.hardware.accuracy import band_of
from simflow.hardware.profiles import KernelKind, Profile
from simflow.measure.curve import Curve
from simflow.measure.fitting import Floats, Method, fit

MAX_SITE_CONSTANTS = 8
_METHOD = Method(anchor=5e-4)
_CLOSE = 0.05
_NOISE = 0.03  # Of one measured time.
_MOST_DOUBT = 0.3  # A constant is determined if that noise leaves it known to about this fraction.


class SiteFit(NamedTuple):
    profile: Profile
    values: dict[str, float]
    undetermined: list[str]
    """Among `values`, and among the hardware's constants that the runs do not exercise."""


def fit_site(curves: Sequence[Curve], start: Profile) -> SiteFit:
    """All `curves` are of one GPU architecture and one kind of NIC."""
    hardware, others = _candidates(curves, start)
    nics = next(key for key in hardware if key.endswith(".efficiency"))
    if hardware[nics] and not _limits_any(curves, start, nics):
        # Such runs show only that the NICs are fast enough. Left free, the fit would slow the NICs
        # until they limit too; so it may do that only if nothing else explains the runs.
        held = _fit_best(curves, start, hardware | {nics: False}, others)
        across = [curve for curve in curves if curve.reads(nics).any()]
        if max(curve.at(slice(-2, None)).errors(held.profile).min() for curve in across) < _CLOSE:
            return held
    return _fit_best(curves, start, hardware, others)


def _limits_any(curves: Sequence[Curve], profile: Profile, efficiency: str) -> bool:
    """Whether a tenth less of an efficiency would slow any measured size by half as much."""
    less = profile.with_values({efficiency: profile.value(efficiency) / 1.1})
    return any((c.simulated_us(less) > 1.05 * c.simulated_us(profile)).any() for c in curves)


def _fit_best(
    curves: Sequence[Curve], start: Profile, hardware: dict[str, bool], others: dict[str, bool]
) -> SiteFit:
    keys = [key for key, used in (hardware | others).items() if used]
    # Half of a usual sweep is sizes that all take the same time, so each band counts alike.
    band = np.array([band_of(size) for curve in curves for size in curve.sizes.tolist()])
    weights = 1 / np.bincount(band)[band]
    # All candidates are fitted once, only to find the few that make the most difference.
    trial = fit(curves, start, keys, weights, _METHOD)
    effects = weights @ np.abs(trial.slopes * trial.changes)
    keys = [
        keys[index] for index in sorted(np.argsort(-effects, kind="stable")[:MAX_SITE_CONSTANTS])
    ]
    result = fit(curves, start, keys, weights, _METHOD)
    doubtful = [
        key for key, doubt in zip(keys, _doubts(result.slopes), strict=True) if doubt > _MOST_DOUBT
    ]
    unexercised = [key for key, used in hardware.items() if not used]
    return SiteFit(result.profile, result.values, [*doubtful, *unexercised])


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
    """The hardware's constants and the kernels', each with whether these runs exercise it."""
    fabric = max(curves, key=lambda curve: curve.library.communicator.spans_domains).cluster.fabric
    gpu, network = f"gpu.{fabric.gpu_type.architecture}", f"network.{fabric.nic_kind}"

    def used(*keys: str) -> bool:
        return any(np.all([curve.reads(key) for key in keys], axis=0).any() for curve in curves)

    kernels = [f"kernel.{kind}" for kind in KernelKind]
    ll, ll128, simple, nvls, p2p = map(used, kernels)
    ll_across, ll128_across, simple_across, nvls_across, p2p_across = (
        used(k, network) for k in kernels
    )
    uses_nvlink = any(curve.library.paths.ranks_per_server > 1 for curve in curves)
    hardware = {
        f"{gpu}.launch_us": True,
        f"{gpu}.flag_hop_us": ll or ll128,
        f"{gpu}.fence_hop_us": simple or nvls or p2p,
        f"{gpu}.channel_gbs": simple,
        f"{gpu}.nvlink_efficiency": uses_nvlink and (ll or ll128 or simple or p2p),
        f"{network}.latency_us": used(network),
        # Send/recv has limits of its own, so it cannot show what collectives get from a NIC.
        f"{network}.efficiency": ll128_across or simple_across or nvls_across,
    }
    others = {
        f"{gpu}.nvls_efficiency": nvls,
        f"{network}.rendezvous_us": used(network) and start.value(f"{network}.rendezvous_us") > 0,
        "host.launch_us_per_gpu": used("host.launch_us_per_gpu"),
        "kernel.ll.channel_factor": ll,
        "kernel.ll.nvlink_factor": ll and uses_nvlink,
        "kernel.ll.network_factor": ll_across,
        "kernel.ll128.start_us": ll128,
        "kernel.ll128.channel_factor": ll128,
        "kernel.simple.start_us": simple,
        "kernel.nvls.start_us": nvls,
        "kernel.nvls.step_us": nvls,
        "kernel.nvls.channel_factor": nvls,
        "kernel.p2p.start_us": p2p,
        "kernel.p2p.channel_factor": p2p,
        "kernel.p2p.network_factor": p2p_across,
        "kernel.p2p.network_channel_gbs": p2p_across,
    }
    return hardware, others


def _doubts(slopes: Floats) -> Floats:
    """The standard error of each constant's logarithm, with the others free too."""
    information = slopes.T @ slopes / _NOISE**2 + np.eye(slopes.shape[1])
    doubts: Floats = np.sqrt(np.diag(np.linalg.inv(information)))
    return doubts
