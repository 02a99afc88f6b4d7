"""A run's verdict and its headline. A run that a common build explains is not accused."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from simflow.errors import quoted
from simflow.measure.acceptance.peers import CLEARLY_SLOWER
from simflow.measure.diagnosis.candidates import nics_per_server
from simflow.measure.diagnosis.clues import Clues
from simflow.measure.diagnosis.readings import (
    Reading,
    Readings,
    collective_readings,
    nics_text,
    readings_of,
)
from simflow.measure.diagnosis.systems import Systems
from simflow.measure.diagnosis.yardstick import Verdict
from simflow.measure.runs import JudgedRun
from simflow.names import Intra
from simflow.results.scan_plan import ScanStage
from simflow.units import counted

_BORDERLINE = 0.9
_UNHARMED = 0.95
_NETWORK = {"nics_per_server", "nic", "nic_kind"}
_INSIDE = {"intra", "bridge", "pcie", "nvlink"}


class Decision(NamedTuple):
    verdict: Verdict
    headline: str
    healthy_if: Sequence[Reading] = ()
    open_options: Collection[str] = ()
    """Those whose true values would settle it."""


def decide(run: JudgedRun, clues: Clues, readings: Readings, systems: Systems) -> Decision:
    if clues.missing_nic and not run.measurement.failure:
        if run.judgement.fraction_of_expected < _UNHARMED:
            return Decision("slow", f"SLOW: {_share(run)}. {clues.missing_nic}")
        return Decision("unknown", f"UNKNOWN: {clues.missing_nic} Yet it reaches {_share(run)}.")
    decision = _by_speed(run, clues, readings, systems)
    if not (failure := run.measurement.failure):
        return decision
    if decision.verdict == "slow":
        return Decision("slow", f"{decision.headline} {failure}")
    return Decision("unknown", f"UNKNOWN: {failure}")


def _by_speed(run: JudgedRun, clues: Clues, readings: Readings, systems: Systems) -> Decision:
    (verdict, fraction), device = run.judgement, run.measurement.device_name
    knows_gpu = "gpu_type" not in run.setup.assumed
    if run.curve.library.communicator.ranks == 1:
        return Decision("unknown", "UNKNOWN: a group of one rank sends nothing.")
    if device and not knows_gpu:
        return Decision(
            "unknown",
            f"UNKNOWN: {quoted(device)} is not in the catalogue, so its links' speed is not known. "
            "Give --gpu-type a file that describes it.",
        )
    as_each = [readings.judgement(run, reading) for reading in collective_readings(run)]
    # A collective that cannot be this fast is not the one that ran.
    possible = {each.verdict for each in as_each if each} - {"faster"}
    if knows_gpu and verdict == "healthy" and possible <= {"healthy"}:
        return Decision(verdict, _figure(run))
    if verdict == "slow" and clues.proves_a_fault:
        return Decision(verdict, _figure(run))
    if verdict != "faster" and (share := systems.behind_peers.get(run, 1)) < CLEARLY_SLOWER:
        return Decision("slow", f"SLOW: {share:.0%} of what other hosts reach in the same test.")
    if (
        verdict == "slow"
        and (planned := run.measurement.planned)
        and planned.stage is ScanStage.ACROSS_LEAVES
    ):
        cause = "It ran beside others, whose routes may have collided with its own"
        return Decision("unknown", f"UNKNOWN: {_share(run)}. {cause}.")
    if healthy_if := _unrefuted(run, readings, systems):
        names = {name for reading in healthy_if for name in reading.names}
        return Decision("unknown", _either(run, healthy_if[0]), healthy_if, names)
    is_open = not knows_gpu or len(possible) > 1
    if is_open and verdict == "slow":
        others = (readings.judgement(run, reading) for reading in readings_of(run))
        if all(each.verdict == "slow" for each in others if each):
            return Decision("slow", "SLOW: no common build of any GPU is this slow.")
    if verdict == "slow" and not run.yardstick.reaches_plateau and not is_open:
        # The margin at small sizes is wide, and a common build may bring the run within it.
        for reading in readings_of(run):
            if (other := readings.judgement(run, reading)) and other.verdict == "unknown":
                headline = (
                    f"UNKNOWN: slow, at {fraction:.0%}, if you have {_assumed(run, reading)}; too "
                    f"small to tell if you have {_listed(reading.words)}."
                )
                return Decision("unknown", headline, (), reading.names)
    may_have_bridges = verdict == "faster" and run.setup.fabric.intra is Intra.PCIE
    if (is_open or may_have_bridges) and (nearest := readings.nearest(run)):
        reading, share = nearest
        open_ = "collective" if knows_gpu else "GPUs"
        doubt = f"the log does not say which {open_} ran, and no common build fits"
        if not is_open:
            doubt = f"{_assumed(run, reading)} would give less"
        near = f"{share:.0%} of what is expected if you have {_listed(reading.words)}"
        headline = f"UNKNOWN: {doubt}. It reaches {near} ({reading.flags})."
        return Decision("unknown", headline, (), reading.names)
    if verdict == "unknown":
        return Decision(
            verdict,
            f"UNKNOWN: {fraction:.0%} of the expected bandwidth. On such hardware or sizes, "
            f"healthy runs have been this low too; below {run.yardstick.slow_below:.0%} it would "
            "be slow.",
        )
    return Decision(verdict, _figure(run))


def _unrefuted(run: JudgedRun, readings: Readings, systems: Systems) -> list[Reading]:
    """A build is out if another test of the same hosts is too fast for it."""
    candidates = readings.healthy(run)
    witnesses = [
        other
        for other in ([*systems.witnesses(run), *systems.alongside(run)] if candidates else ())
        if other is not run and other.yardstick.reaches_plateau and other.measurement.host_of_rank
    ]

    def is_refuted(reading: Reading) -> bool:
        under = (readings.judgement(other, reading.hardware) for other in witnesses)
        return any(each and each.verdict == "faster" for each in under)

    return [reading for reading in candidates if not is_refuted(reading)]


def _share(run: JudgedRun) -> str:
    fraction = run.judgement.fraction_of_expected
    percent = f"{fraction:.0%}" if fraction >= 0.01 else "under 1%"
    return f"{percent} of the expected bandwidth at the largest sizes"


def _figure(run: JudgedRun) -> str:
    verdict, fraction = run.judgement
    is_low = verdict == "healthy" and round(fraction, 2) < _BORDERLINE
    if verdict == "healthy" and not run.yardstick.reaches_plateau:
        word = "NO FAULT SEEN" if is_low else "HEALTHY"
        return f"{word}: {_share(run)}, which are too small to be sure."
    if is_low:
        return f"BORDERLINE: {_share(run)}. That is low, but some healthy clusters reach no more."
    return f"{verdict.upper()}: {_share(run)}."


def _either(run: JudgedRun, reading: Reading) -> str:
    (verdict, fraction), words = run.judgement, _listed(reading.words)
    if "gpu_type" in run.setup.assumed:
        return f"UNKNOWN: the log names no GPU. It is healthy if you have {words}."
    if verdict == "healthy":
        other = run.measurement.other_collective
        return f"UNKNOWN: healthy if you have {words}, but not if it was {other}."
    word = {"slow": "slow", "unknown": "low", "faster": "better than expected"}[verdict]
    assumed = _assumed(run, reading)
    return (
        f"UNKNOWN: healthy if you have {words}; {word}, at {fraction:.0%}, if you have {assumed}."
    )


def _assumed(run: JudgedRun, reading: Reading) -> str:
    """What was assumed in place of the reading's options."""
    return _listed(list(_assumed_words(run, reading.names)))


def _assumed_words(run: JudgedRun, names: set[str]) -> Iterator[str]:
    fabric, paths = run.setup.fabric, run.curve.library.paths
    if "collective" in names:
        yield f"run {run.curve.collective}"
    if "gpus_per_server" in names and "gpus_per_server" in run.setup.assumed:
        yield f"{counted(run.setup.servers, 'server')} of {counted(fabric.gpus_per_server, 'GPU')}"
    if names & _INSIDE:
        pcie = f"cards on {fabric.gpu_type.pcie / 8:.0f} GB/s of PCIe"
        yield {Intra.SWITCH: "an NVSwitch", Intra.MESH: "a mesh", Intra.PCIE: pcie}[fabric.intra]
    if "nvlink_domain" in names:
        yield f"NVLink domains of {fabric.nvlink_domain or fabric.gpus_per_server} GPUs"
    if names & _NETWORK and run.curve.library.communicator.spans_domains:
        yield nics_text(nics_per_server(run.curve), paths.nic_gbs * 8)
    if "algo" in names:
        yield "left the algorithm to NCCL"
    if "nccl_version" in names:
        yield "a later one"


def _listed(words: Sequence[str]) -> str:
    *first, last = words or ["the usual server"]
    return f"{', '.join(first)} and {last}" if first else last
