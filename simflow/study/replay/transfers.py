"""Sets each measured transfer beside what the fabric should give, with `compare`'s yardstick."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simflow.engine.simulate import BACKENDS, collective_time_us
from simflow.graph.tasks import NONE, Communication
from simflow.measure.curve import Curve
from simflow.measure.diagnosis.yardstick import Yardstick, yardstick_of
from simflow.names import Engine
from simflow.results.replay import AlikeCalls, ReplayedCall
from simflow.traces.matching import CallKind, MatchedJob
from simflow.traces.setup import TracedHardware
from simflow_native.jit import Floats, Ints


class _Expectation(NamedTuple):
    time_us: float | None = None
    yardstick: Yardstick | None = None
    doubt: str = ""
    """Why a transfer that is too slow or too fast may be no fault."""

    def verdict(self, transfer_us: float | None, is_complete: bool) -> tuple[str, str]:
        if self.yardstick is None or not transfer_us:
            return "unknown", self.doubt if transfer_us else "the trace has no time for it"
        verdict = self.yardstick.judge(np.array([transfer_us])).verdict
        if verdict in ("slow", "unknown") and not is_complete:
            return "unknown", "it may include waiting for a rank that is not traced"
        if verdict == "unknown":
            return verdict, "healthy runs have been this slow too"
        return ("unknown", self.doubt) if self.doubt and verdict != "healthy" else (verdict, "")


def _expectation(
    kind: CallKind, sent: Communication | None, hardware: TracedHardware
) -> _Expectation:
    if sent is None:
        return _Expectation(doubt="its size, members or operation are not known")
    cluster = hardware.cluster
    time_us = float(collective_time_us(sent, cluster, BACKENDS[Engine.STREAMS])[0])
    if not time_us:
        return _Expectation(time_us, doubt="it sends nothing")
    if hardware.gpu_doubt:
        return _Expectation(time_us, doubt=hardware.gpu_doubt)
    size = np.array([sent.size_bytes])
    curve = Curve(cluster, sent.members, sent.collective, size, np.ones(1)).on_streams()
    spans = curve.library.communicator.spans_domains
    doubts = {
        "the network is assumed (--nic)": spans and not hardware.knows_network,
        "its group is assumed": kind.is_assumed and len(kind.members or ()) > 2 and spans,
    }
    doubt = next((text for text, applies in doubts.items() if applies), "")
    return _Expectation(
        time_us, yardstick_of(curve)._replace(expected_us=np.array([time_us])), doubt
    )


def call_rows(
    job: MatchedJob,
    hardware: TracedHardware,
    communications: Sequence[Communication],
    of_kind: Ints,
    start_us: Floats,
    simulated_us: Floats,
) -> tuple[list[ReplayedCall], list[AlikeCalls]]:
    """In the order of `start_us`, and summed up with the most time-consuming first."""
    expected = [
        _expectation(kind, None if index == NONE else communications[index], hardware)
        for kind, index in zip(job.kinds, of_kind.tolist(), strict=True)
    ]
    wait_us = np.bincount(job.meeting, job.time_us) / job.parts - job.transfer_us
    last = job.rank[np.lexsort((job.time_us, job.meeting))[job.first_part]]
    numbers, rows, alike = job.rank_numbers(), [], defaultdict(list)
    for at in np.argsort(start_us, kind="stable").tolist():
        kind, own, is_complete = (
            job.kinds[job.kind[at]],
            expected[job.kind[at]],
            job.is_complete[at],
        )
        is_timed = bool(job.transfer_us[at] or wait_us[at])
        transfer_us = float(job.transfer_us[at]) if is_timed else None
        verdict, reason = own.verdict(transfer_us, is_complete)
        row = ReplayedCall(
            collective=kind.collective or kind.name,
            group=kind.group,
            bytes=kind.size_bytes,
            group_size=len(kind.members) if kind.members else None,
            ranks_traced=job.parts[at],
            transfer_us=transfer_us,
            wait_us=wait_us[at] if is_timed else None,
            last_rank=numbers[last[at]] if is_timed and is_complete else None,
            expected_us=own.time_us,
            simulated_us=simulated_us[at],
            verdict=verdict,
        )
        rows.append(row)
        alike[row.collective, row.bytes, row.group_size].append((row, reason))
    summed = sorted(
        alike.values(), key=lambda own: -sum(row.transfer_us or row.simulated_us for row, _ in own)
    )
    return rows, [*map(_summary, summed)]


def _summary(calls: list[tuple[ReplayedCall, str]]) -> AlikeCalls:
    """With the verdict of the call whose transfer is the median."""
    middle, reason = sorted(calls, key=lambda each: each[0].transfer_us or 0)[(len(calls) - 1) // 2]
    waits_us = [row.wait_us for row, _ in calls if row.wait_us is not None]
    return AlikeCalls(
        **middle.model_dump(
            include={"collective", "bytes", "group_size", "transfer_us", "expected_us", "verdict"}
        ),
        calls=len(calls),
        wait_us=sum(waits_us) / len(waits_us) if waits_us else None,
        reason=reason,
    )
