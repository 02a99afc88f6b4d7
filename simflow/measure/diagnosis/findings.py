"""What a reader should know about a run besides its verdict and causes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import groupby
from typing import Any

import numpy as np

from simflow.collectives.tuning import Tuning, tuning_from
from simflow.engine.settings import variables_of
from simflow.errors import InputError, quoted
from simflow.measure.curve import Curve
from simflow.measure.diagnosis.advice import ADVICE
from simflow.measure.diagnosis.candidates import nics_per_server, rebuilt
from simflow.measure.diagnosis.clues import Clues, excerpt, named
from simflow.measure.diagnosis.yardstick import Verdict, judged_part
from simflow.measure.runs import JudgedRun
from simflow.measure.setup import Setup
from simflow.names import Algorithm, Average, Collective, Intra, NicKind, Routing, flag
from simflow.results.measured import ComparedSize
from simflow.topology.generate import build_fabric
from simflow.topology.links import Tier
from simflow.units import bandwidth_gbs, counted, format_size

_MOST_ERROR = 0.15
_MOST_NAMED = 3
_LEAST_COST = 0.05
_RISING_PER_DOUBLING = 1.1
_MOST_BEYOND_BOUND = 1.1  # The bound takes NVLink at a usable speed, which real GPUs pass a little.
_LEAST_SIZE_OF_A_DIP = 1 << 20
_DIP_FRACTION = 0.4
_LEAST_SIZES_IN_A_DIP = 3


def better_hardware(setup: Setup, curve: Curve) -> str:
    errors = {
        flags: float(np.median(other.errors()))
        for flags, other in _alternatives(setup, judged_part(curve))
    }
    matching = sorted((f for f in errors if errors[f] <= _MOST_ERROR), key=errors.__getitem__)
    if not matching:
        return (
            "The hardware is probably better than was simulated, but no single option matches. "
            "Describe it with the fabric options, or fit it with simflow calibrate."
        )
    return (
        "The hardware is probably better than was simulated: the largest sizes match "
        f"{', or '.join(matching[:_MOST_NAMED])}."
    )


def _alternatives(setup: Setup, curve: Curve) -> Iterator[tuple[str, Curve]]:
    tuning = curve.cluster.tuning
    if (curve.cluster.router.links.tier == Tier.UPLINK).any():
        yield "--routing adaptive", rebuilt(curve, routing=Routing.ADAPTIVE)
    if curve.library.communicator.spans_domains and setup.fabric.nic_kind is NicKind.IB:
        sharp = rebuilt(curve, tuning=replace(tuning, sharp=True))
        sharp = sharp.on_streams() if curve.cluster.congestion else sharp  # Packets refuse SHARP.
        yield "--nccl NCCL_COLLNET_ENABLE=1 (SHARP)", sharp
    if setup.options is None:
        return
    for name, value in _upgrades(setup, curve):
        options: dict[str, Any] = {**setup.options, name: value}
        with suppress(InputError):
            fabric = build_fabric(setup.fabric.gpus, **options)
            yield f"{flag(name)} {value}", rebuilt(curve, fabric)


def _upgrades(setup: Setup, curve: Curve) -> Iterator[tuple[str, object]]:
    fabric = setup.fabric
    if curve.library.communicator.spans_domains:
        for factor in (2, 4, 8):
            if (gbps := factor * 8 * curve.library.paths.nic_gbs) <= 800:
                yield "nic", f"{gbps:g}Gbps"
            if (nics := factor * nics_per_server(curve)) <= 2 * fabric.gpu_type.gpus_per_server:
                yield "nics_per_server", nics
        if fabric.gpu_type.nvlink_domain:
            yield "nvlink_domain", fabric.gpus
    if fabric.intra is not Intra.SWITCH:
        yield "intra", Intra.SWITCH
    if fabric.intra is Intra.PCIE:
        yield "bridge", 2


def forced_costs(run: JudgedRun, verdict: Verdict) -> Iterator[str]:
    """What each modelled setting takes from the simulated bandwidth at the largest size."""
    curve, default = run.curve.at(slice(-1, None)), Tuning()
    tuning, factor = curve.cluster.tuning, curve.collective.bus_factor(curve.library.paths.ranks)
    release = ".".join(map(str, tuning.release or ()))
    for name, value in (
        run.measurement.nccl_settings | variables_of(curve.cluster.settings)
    ).items():
        with suppress(InputError):
            alone = tuning_from({name: value}, default)[0]
            names = (each.name for each in fields(Tuning))
            reset = {
                n: getattr(default, n) for n in names if getattr(alone, n) != getattr(default, n)
            }
            if not reset:
                continue
            free = rebuilt(curve, tuning=replace(tuning, **reset).for_version(release))
            with_gbs, free_gbs, measured_gbs = (
                factor * bandwidth_gbs(int(curve.sizes[0]), float(times_us[0]))
                for times_us in (curve.simulated_us(), free.simulated_us(), curve.measured_us)
            )
            if (cost := 1 - with_gbs / free_gbs) >= _LEAST_COST:
                # A healthy run is itself a measure of the cost, beside the simulated one.
                own = 1 - measured_gbs / free_gbs if verdict == "healthy" else cost
                costs = dict.fromkeys(f"{each:.0%}" for each in sorted([cost, max(own, 0)]))
                yield (
                    f"{name}={quoted(value)[1:-1]} costs about {' to '.join(costs)}: the expected "
                    f"busbw is {with_gbs:.0f} GB/s with it and {free_gbs:.0f} without, and this "
                    f"run reaches {measured_gbs:.0f}."
                )


def findings_of(
    run: JudgedRun, verdict: Verdict, rows: Sequence[ComparedSize], clues: Clues
) -> Iterator[str]:
    measurement, setup, curve = run.measurement, run.setup, run.curve
    if measurement.wrong_results:
        yield "nccl-tests found wrong values in the results, which is a fault at any speed."
    if curve.library.communicator.ranks == 1:
        yield "A group of one rank sends nothing, so there is nothing to judge."
        return
    if measurement.nic_under_test:
        yield f"The NIC reaches {8 * max(row.measured_busbw_gbs for row in rows):.0f} Gbps."
        return
    if verdict == "faster":
        yield better_hardware(setup, curve)
        if any(row.measured_us * _MOST_BEYOND_BOUND < row.bound_us for row in rows):
            yield (
                "The run is faster than any algorithm can be on this fabric's links. Check the "
                "fabric options, the rank count, and that times are in microseconds."
            )
    elif verdict != "unknown":
        yield from _above_line_rate(curve, rows)
    if verdict != "slow":
        for cause, evidence in clues.shown.items():
            yield " ".join([ADVICE[cause].summary, *evidence])
    if verdict in ("healthy", "faster"):
        yield from _dip(rows)
    if verdict in ("slow", "unknown") and "gpu_type" not in setup.assumed:
        yield from clues.notes.values()
    if verdict == "slow":
        yield from _what_else(run, clues)
    yield from forced_costs(run, verdict)
    yield from _too_small(run, rows)
    if warnings := [line for line in measurement.info_lines if line.is_warning]:
        hosts = named(list(dict.fromkeys(line.host for line in warnings)))
        count = counted(len(warnings), "NCCL WARN line")
        yield f"The log has {count} from {hosts}, first {excerpt(warnings[0].message)}."


def _what_else(run: JudgedRun, clues: Clues) -> Iterator[str]:
    groups, fraction = len(run.curve.members.gpus), run.judgement.fraction_of_expected
    if groups > 1 and run.curve.cluster.tuning.average is Average.AVG:
        yield (
            f"The times are the mean of {groups} groups, so one group at "
            f"{1 / (groups / fraction - groups + 1):.0%} of its speed would give this too. Add "
            "-a 3 to see the slowest."
        )
    is_open = run.setup.assumed & {"nic", "nics_per_server"}
    if is_open and run.curve.library.communicator.spans_domains and not clues.shown:
        yield (
            "No common build of these servers explains the run. If yours is a rare one, give "
            "--nics-per-server and --nic."
        )


def _too_small(run: JudgedRun, rows: Sequence[ComparedSize]) -> Iterator[str]:
    last = rows[-1]
    halves = [row for row in rows if last.bytes / 4 <= row.bytes <= last.bytes / 1.9]
    if not run.yardstick.reaches_plateau:
        yield (
            f"Sizes up to {format_size(last.bytes)} are too small to show the links' full speed, "
            "so the verdict allows a wide margin. Run larger ones (-e 8G or more)."
        )
    elif halves and last.measured_busbw_gbs > _RISING_PER_DOUBLING * halves[-1].measured_busbw_gbs:
        yield f"Busbw is still rising at {format_size(last.bytes)}; larger sizes may reach more."


def _dip(rows: Sequence[ComparedSize]) -> Iterator[str]:
    large = (row for row in rows if row.bytes >= _LEAST_SIZE_OF_A_DIP)
    dips = [
        list(same) for low, same in groupby(large, lambda r: 1 + r.error < _DIP_FRACTION) if low
    ]
    dip = max(dips, key=len, default=[])
    if dips and dips[-1][-1] is rows[-1]:
        dip = dips[-1]  # One row may be a spike, but nothing follows to show that.
    if len(dip) >= _LEAST_SIZES_IN_A_DIP or rows[-1] in dip:
        yield (
            f"From {format_size(dip[0].bytes)} to {format_size(dip[-1].bytes)} the run falls to as "
            f"little as {1 + min(row.error for row in dip):.0%} of the expected bandwidth. Try "
            "other NCCL_ALGO and NCCL_PROTO values, and look for congestion."
        )


def _above_line_rate(curve: Curve, rows: Sequence[ComparedSize]) -> Iterator[str]:
    peak = max(rows, key=lambda row: row.measured_busbw_gbs)
    paths, communicator = curve.library.paths, curve.library.communicator
    if communicator.spans_domains:
        line_gbs, links = paths.nic_gbs * int(communicator.nics.count.min()), "a server's NICs"
        if curve.collective is Collective.ALLTOALL:
            line_gbs, links = line_gbs / paths.ranks_per_server, "a GPU's share of the NICs"
    else:
        gpu = curve.cluster.fabric.gpu_type
        line_gbs, links = (
            paths.inner_gbs * (gpu.nvlink_line_rate or gpu.nvlink) / gpu.nvlink,
            "NVLink",
        )
    reason = _why_above(curve, peak.algorithm)
    if peak.measured_busbw_gbs > line_gbs:
        unexplained = f"The simulated {peak.algorithm} cannot do that; hardware or settings differ"
        yield (
            f"Busbw reaches {peak.measured_busbw_gbs:.0f} GB/s, above the {line_gbs:.0f} GB/s line "
            f"rate of {links}. {f'That is no error: {reason}' if reason else unexplained}."
        )


def _why_above(curve: Curve, algorithm: str) -> str | None:
    servers = curve.library.paths.servers
    as_ring = "but nccl-tests counts the bytes that a ring would send"
    if servers == 1:
        return (
            f"the NVSwitch adds the data (NVLS), {as_ring}" if algorithm == Algorithm.NVLS else None
        )
    if curve.collective is Collective.ALLTOALL:
        return f"1/{servers} of an all-to-all stays inside each server, and busbw counts it too"
    if algorithm in (Algorithm.NVLS, Algorithm.COLLNET_CHAIN, Algorithm.COLLNET_DIRECT):
        return f"the network's switches add the data (SHARP), {as_ring}"
    if curve.collective is Collective.ALLREDUCE and servers <= 3 and not _is_forced_ring(curve):
        return (
            f"between {servers} servers a tree sends less over the network, {as_ring}. Use "
            "NCCL_ALGO=Ring to test the NICs"
        )
    return None


def _is_forced_ring(curve: Curve) -> bool:
    return curve.cluster.tuning.algorithms.get(curve.collective) == frozenset([Algorithm.RING])
