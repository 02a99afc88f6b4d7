"""Workloads that run one collective at several sizes, with no compute."""

from collections.abc import Sequence

from simflow.errors import InputError
from simflow.names import Collective, Group
from simflow.topology.fabric import MAX_GPUS
from simflow.units import parse_size, size_ladder
from simflow.workload.groups import nearest_divisors
from simflow.workload.simai.layers import (
    GroupCollective,
    RowPhase,
    Workload,
    WorkloadRow,
    parse_row_group,
)

DEFAULT_SIZES_BYTES = tuple(size_ladder("1MiB", "1GiB", 4))

_HOW_TO_WIDEN = {
    Group.TP: "Give --tp a number above 1, or use --dp N to run it over N GPUs",
    Group.DP: "Give --dp a number above 1",
    Group.EP: "Give --ep a number above 1",
    Group.DP_EP: "Its size is dp / ep, so give --dp a larger multiple of --ep",
}


def collective_workload(
    collective: str,
    *,
    dp: int | None = None,
    tp: int = 1,
    ep: int = 1,
    group: str | None = None,
    sizes: Sequence[int | str] | None = None,
) -> Workload:
    """A workload for tp x dp GPUs that runs `collective` once at each size, in the order given.

    Parameters
    ----------
    dp, tp, ep : The layout. `dp` defaults to `ep`.
    group : tp, dp, ep or dp-ep. By default dp if `dp` is given, else ep if above 1, else tp.
    sizes : Bytes, or text such as `16MiB`. By default, 1 MiB to 1 GiB in factors of 4.

    Raises
    ------
    InputError
        If a name or size is bad, or the layout has no such group.

    Examples
    --------
    >>> import simflow
    >>> simflow.collective_workload("allreduce", tp=8, dp=4, sizes=["1G"]).gpus
    32
    """
    kind = Collective.parse(collective)
    chosen = _default_group(dp, ep) if group is None else parse_row_group(group)
    dp = ep if dp is None else dp
    _check_layout(tp, dp, ep)
    # A lone "16M" is a sequence too, of characters.
    listed = [sizes] if isinstance(sizes, str | int) else sizes
    sizes_bytes = [parse_size(size) for size in listed or DEFAULT_SIZES_BYTES]
    return Workload(
        layers=tuple(_layer(GroupCollective(kind, chosen, size)) for size in sizes_bytes),
        gpus=tp * dp,
        tp=tp,
        ep=ep,
        warnings=_warnings(chosen, tp, dp, ep),
    )


def _default_group(dp: int | None, ep: int) -> Group:
    return Group.DP if dp is not None else Group.EP if ep > 1 else Group.TP


def _check_layout(tp: int, dp: int, ep: int) -> None:
    for name, count in (("tp", tp), ("ep", ep), ("dp", dp)):
        if count < 1:
            raise InputError(f"{name} is {count}", f"Give --{name} a number of at least 1")
    if tp * dp > MAX_GPUS:
        raise InputError(
            f"tp {tp} x dp {dp} is {tp * dp:,} GPUs, over the limit of {MAX_GPUS:,}",
            "Lower --tp or --dp",
        )
    if dp % ep:
        dps = [n for n in (dp - dp % ep, dp - dp % ep + ep) if 0 < n * tp <= MAX_GPUS]
        other_dp = f", or --dp {' or '.join(map(str, dps))}" if dps else ""
        raise InputError(
            f"ep {ep} does not divide dp {dp}", f"Use --ep {nearest_divisors(dp, ep)}{other_dp}"
        )


def _layer(communication: GroupCollective) -> WorkloadRow:
    name = f"{communication.collective}_{_exact_size(communication.size_bytes)}"
    phase = RowPhase(communication=communication)
    # SimAI finds DP groups only in the weight-gradient column, and TP groups only outside it.
    if communication.group in (Group.DP, Group.DP_EP):
        return WorkloadRow(name, weight_gradient=phase)
    return WorkloadRow(name, forward=phase)


def _exact_size(size_bytes: int) -> str:
    """`16MiB` or `1000B`: never rounded, so that different sizes get different names."""
    for power, unit in ((5, "PiB"), (4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size_bytes and size_bytes % 1024**power == 0:
            return f"{size_bytes // 1024**power}{unit}"
    return f"{size_bytes}B"


def _warnings(group: Group, tp: int, dp: int, ep: int) -> tuple[str, ...]:
    warnings = []
    if {Group.TP: tp, Group.DP: dp, Group.EP: ep, Group.DP_EP: dp // ep}[group] == 1:
        warnings.append(
            f"The {group} group has one rank, so the collective sends nothing. "
            f"{_HOW_TO_WIDEN[group]}."
        )
    if ep > 1 and group in (Group.TP, Group.DP):
        warnings.append(
            f"--ep {ep} does not change the {group} group, on which the collective runs. "
            "Give --group ep or --group dp-ep to use it."
        )
    return tuple(warnings)


def default_workload_name(workload: Workload) -> str:
    """A file name from the first collective and the layout: `allreduce_dp_tp1_dp2048.txt`."""
    phases = (phase for layer in workload.layers for phase in layer.phases.values())
    first = next((phase.communication for phase in phases if phase.communication), None)
    parts = ["workload"] if first is None else [str(first.collective), str(first.group)]
    parts.append(f"tp{workload.tp}")
    if workload.gpus is not None:
        parts.append(f"dp{workload.gpus // (workload.tp * workload.pp)}")
    if workload.ep > 1:
        parts.append(f"ep{workload.ep}")
    return "_".join(parts) + ".txt"
