"""Other ways to read a log that leaves its hardware or its collective open."""

import math
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple, cast

from simflow.errors import InputError
from simflow.hardware.builds import insides_for, networks_for
from simflow.hardware.gpus import GpuType, load_gpu_type
from simflow.measure.diagnosis.candidates import nics_per_server
from simflow.measure.diagnosis.clues import most_nics
from simflow.measure.diagnosis.yardstick import Judgement, Yardstick
from simflow.measure.runs import Judge, JudgedRun
from simflow.names import Collective, Intra, NicKind, flag
from simflow.topology.options import FabricOptions
from simflow.units import counted

# One of each speed of NVLink, for a log that names no GPU.
_COMMON_GPUS = ("H100", "A100", "B200", "H800", "A800", "MI300X", "GB200", "V100", "L40S")
_AMD_GPUS = ("MI300X", "MI355X", "MI250X")
_GPUS_WITH_ANY_BUILD = ("H100", "A100", "MI300X")
_SERVER_SIZES = (8, 4, 2, 1)
_MOST_FRACTION = 1.2  # A build that a run beats by more does not explain it.
_ALIKE = 0.15
_MOST_LISTED = 6
_MOST_RARITY = 2
_OF_ONE_TEST = ("collective", "algo")


class Reading(NamedTuple):
    """One set of options that the user might have given."""

    options: tuple[tuple[str, Any], ...] = ()
    words: tuple[str, ...] = ()
    """What one would have, for each group of options."""
    rarity: int = 0

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self.options}

    @property
    def hardware(self) -> "Reading":
        """The part that holds for other tests of the same hosts too."""
        return Reading(tuple(each for each in self.options if each[0] not in _OF_ONE_TEST))

    @property
    def flags(self) -> str:
        return " ".join(f"{flag(name)} {value}" for name, value in self.options)


def _reading(words: str, rarity: int = 0, **options: Any) -> Reading:
    return Reading(tuple(options.items()), (words,), rarity)


def _joined(parts: Iterable[Reading]) -> Reading:
    changed = [part for part in parts if part.options]
    return Reading(
        tuple({name: value for part in changed for name, value in part.options}.items()),
        tuple(words for part in changed for words in part.words),
        sum(part.rarity for part in changed),
    )


class Readings:
    """Judges a run again exactly as if the user had added a reading's options."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._yardsticks: dict[Hashable, Yardstick | None] = {}

    def judgement(self, run: JudgedRun, reading: Reading) -> Judgement | None:
        """None if such hardware cannot be built for this run."""
        yardstick = self._yardstick(run, reading)
        return yardstick.judge(run.curve.measured_us) if yardstick else None

    def healthy(self, run: JudgedRun) -> list[Reading]:
        """Those that explain the curve, likeliest first. Rare ones only if no common one does."""
        found: list[tuple[int, Reading]] = []
        # "Faster" accuses nobody, so only a common build is reason to withhold it.
        is_known = run.judgement.verdict == "faster" and "gpu_type" not in run.setup.assumed
        most_rarity = 0 if is_known else _MOST_RARITY
        for reading in readings_of(run):
            if reading.rarity > (found[0][1].rarity if found else most_rarity):
                break
            adds_nothing = any(set(each.options) < set(reading.options) for _, each in found)
            if not adds_nothing and (yardstick := self._yardstick(run, reading)):
                verdict, fraction = yardstick.judge(run.curve.measured_us)
                is_close = fraction <= _MOST_FRACTION or not yardstick.reaches_plateau
                if (
                    verdict == "healthy"
                    and is_close
                    and yardstick.allows_latency(run.curve.measured_us)
                ):
                    found.append((int(abs(math.log(fraction)) / _ALIKE), reading))
        return [reading for _, reading in sorted(found, key=lambda each: each[0])][:_MOST_LISTED]

    def nearest(self, run: JudgedRun) -> tuple[Reading, float] | None:
        """Of the likeliest readings that the run is not too fast for, and its share of that."""
        found: list[tuple[Reading, float]] = []
        for reading in readings_of(run):
            if found and reading.rarity > found[0][0].rarity:
                break
            if (judgement := self.judgement(run, reading)) and judgement.verdict != "faster":
                found.append((reading, judgement.fraction_of_expected))
        return min(found, key=lambda each: abs(math.log(each[1])), default=None)

    def _yardstick(self, run: JudgedRun, reading: Reading) -> Yardstick | None:
        key = (run.curve.key, run.setup.assumed, run.measurement.device_name, reading.options)
        if key not in self._yardsticks:
            self._yardsticks[key], options = None, dict(reading.options)
            settings = {"NCCL_ALGO": options.pop("algo")} if "algo" in options else {}
            measurement = replace(
                run.measurement,
                collective=options.pop("collective", run.measurement.collective),
                nccl_version=options.pop("nccl_version", run.measurement.nccl_version),
                nccl_settings=run.measurement.nccl_settings | settings,
            )
            with suppress(InputError):
                again = self._judge.run(measurement, cast(FabricOptions, options))
                self._yardsticks[key] = again.yardstick
        return self._yardsticks[key]


def collective_readings(run: JudgedRun) -> list[Reading]:
    own, other = run.curve.collective, run.measurement.other_collective
    return [_reading(f"run {each}", collective=each) for each in (own, other)] if other else []


def readings_of(run: JudgedRun) -> list[Reading]:
    """By rarity."""
    found: dict[Hashable, Reading] = {}
    for gpu, hardware in _gpus(run):
        for parts in product(collective_readings(run) or [Reading()], hardware):
            reading = _joined([gpu, *parts])
            found.setdefault(frozenset(reading.options), reading)
    likely = (each for each in found.values() if each.options and each.rarity <= _MOST_RARITY)
    return sorted(likely, key=lambda each: each.rarity)


def _gpus(run: JudgedRun) -> Iterator[tuple[Reading, list[Reading]]]:
    if "gpu_type" not in run.setup.assumed:
        yield Reading(), list(_builds(run, run.setup.fabric.gpu_type))
        return
    for name in _AMD_GPUS if run.measurement.is_rccl else _COMMON_GPUS:
        builds = _builds(run, load_gpu_type(name)) if name in _GPUS_WITH_ANY_BUILD else ()
        rarer = (each._replace(rarity=each.rarity + 1) for each in builds if each.options)
        yield _reading(f"{name} GPUs", gpu_type=name), [Reading(), *rarer]


def _builds(run: JudgedRun, gpu: GpuType) -> Iterator[Reading]:
    fabric, assumed, ranks = run.setup.fabric, run.setup.assumed, run.setup.members.size
    own_size, is_card = ranks // run.setup.servers, fabric.intra is Intra.PCIE
    sizes = [size for size in _SERVER_SIZES if size < own_size and ranks % size == 0]
    # Who counts a server's NICs and not its GPUs has the usual server, unless that is the only one.
    is_open = "nics_per_server" in assumed or run.setup.servers == 1
    for size in [own_size, *(sizes if is_open and "gpus_per_server" in assumed else ())]:
        layout = Reading()
        if size != own_size:
            # Among many ranks, smaller servers mostly repeat what fewer NICs would give.
            words = f"servers of {counted(size, 'GPU')}"
            layout = _reading(words, int(run.setup.servers > 1), gpus_per_server=size)
        insides, networks, software = [Reading()], [Reading()], [Reading()]
        if "intra" in assumed and size > 1:
            insides += [
                _reading(each.name, int(size < ranks and not gpu.nvlink_domain), **each.options)
                for each in insides_for(gpu, is_card, size)
                # A server's size is fixed by the user, or by another reading.
                if "gpus_per_server" not in each.options or size == 4 or size == ranks
            ]
        if size < ranks:
            networks += _networks(run, gpu, size)
            software += _software(run, ranks // size)
        yield from map(_joined, product([layout], insides, networks, software))


def _software(run: JudgedRun, servers: int) -> Iterator[Reading]:
    """What a log may leave open besides its hardware, and what changes a healthy run's speed."""
    collective, tuning = run.curve.collective, run.curve.cluster.tuning
    is_open = "nic" in run.setup.assumed and not run.measurement.shows_settings
    # On a few servers people force a ring, since a tree hides the NICs' speed.
    if collective is Collective.ALLREDUCE and servers <= 3:
        if is_open and collective not in tuning.algorithms:
            yield _reading("set NCCL_ALGO=Ring", 1, algo="ring")
    # Older releases give each peer fewer channels as the job grows.
    elif collective is Collective.SENDRECV and tuning.release is None:
        yield _reading("an NCCL older than 2.30", nccl_version="2.28")


def _networks(run: JudgedRun, gpu: GpuType, size: int) -> Iterator[Reading]:
    assumed, fabric = run.setup.assumed, run.setup.fabric
    own_nics, own_gbps = nics_per_server(run.curve), run.curve.library.paths.nic_gbs * 8
    most = most_nics(run.measurement) or math.inf
    is_open = bool(assumed & {"nic", "nics_per_server"})
    for nics, gbps, kind, _ in (
        networks_for(gpu, fabric.intra is Intra.PCIE, size) if is_open else ()
    ):
        options: dict[str, Any] = {}
        if "nics_per_server" in assumed:
            options["nics_per_server"] = nics
        if "nic" in assumed:
            options["nic"] = f"{gbps:g}Gbps"
        if kind and "nic_kind" in assumed:
            options["nic_kind"] = kind
        fits_kind = not kind or "nic_kind" in assumed or kind is fabric.nic_kind
        fits_speed = "nic" in assumed or gbps == own_gbps
        count = options.get("nics_per_server", own_nics)
        if fits_kind and fits_speed and options.get("nics_per_server", 0) <= most:
            yield _reading(nics_text(count, gbps, kind), int(kind is not None), **options)


def nics_text(count: int, gbps: float, kind: NicKind | None = None) -> str:
    named = f" {kind.upper() if kind is not NicKind.SLINGSHOT else 'Slingshot'}" if kind else ""
    return f"{count} x {gbps:g}G{named}"
