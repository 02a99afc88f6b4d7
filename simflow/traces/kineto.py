"""Reads the JSON trace that PyTorch's profiler writes for one rank."""

import json
import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from simflow.errors import InputError, quoted
from simflow.traces.inference import HostEvents, Launched, SyncKind, program_of
from simflow.traces.kineto_calls import CallReader, GroupConfig, call_number
from simflow.traces.rank import Call, OpKind, RankTrace, calls_of, indices_by, union_us
from simflow.units import counted
from simflow_native.jit import Flags, Floats, Longs

_NCCL = re.compile(r"nccl\w*Kernel|rccl_main_kernel")
_OTHER_COMMUNICATION = re.compile(
    r"all_?(?:reduce|gather|to_?all)|reduce_?scatter|cross_device_reduce|deep_?ep|dpsk::ep|nvshmem"
)
_KERNELS, _COPIES = ("kernel", "Kernel"), ("gpu_memcpy", "gpu_memset", "Memcpy", "Memset")
_RUNTIME = ("cuda_runtime", "cuda_driver", "Runtime")
_SYNCS = {
    "StreamSynchronize": SyncKind.STREAM,
    "DeviceSynchronize": SyncKind.DEVICE,
    "CtxSynchronize": SyncKind.DEVICE,
    "EventSynchronize": SyncKind.OTHER,
    "Free": SyncKind.DEVICE,
}
_WAIT = "StreamWaitEvent"
_API = re.compile(r"^(?:cuda|cu|hip)|_\w+$")
_BEGINNING = re.compile(r'(\[\s*)?\{\s*"')  # Of an object, or of a bare list of events.
_MOST_US, _MOST_SPAN_US, _MOST_EARLY_US = 1e17, 3.6e9, 1e6


class NoTraceError(InputError):
    """The file is sound, but of another kind. In a folder it is passed over."""


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    tid: int | str = 0
    ts: float | str | None = None
    dur: float | str | None = None
    args: msgspec.Raw = msgspec.Raw(b"{}")


class _Place(msgspec.Struct, gc=False):
    correlation: int | None = None
    stream: int | str | None = None
    device: int = 0


class _Distributed(msgspec.Struct):
    rank: int | None = None
    world_size: int | None = None
    pg_config: list[GroupConfig] = []
    nccl_version: str | None = None


class _Device(msgspec.Struct):
    name: str = ""


class _File(msgspec.Struct, rename="camel"):
    trace_events: list[_Event] | None = None
    distributed_info: _Distributed | None = None
    device_properties: list[_Device] = []
    base_time_nanoseconds: int = 0
    nodes: msgspec.Raw = msgspec.Raw()


_PLACE, _ARGS = msgspec.json.Decoder(_Place), msgspec.json.Decoder(dict[str, Any])


def read_kineto(data: bytes, path: str) -> RankTrace:
    text = data.decode(json.detect_encoding(data), "replace")
    try:
        file = _decoded(text)
        if file.trace_events is not None:
            return _Reader(file, file.trace_events, path).trace()
    except msgspec.ValidationError as error:
        raise InputError(f"this trace has a bad value: {error}", "Export it again", path) from None
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"its JSON is cut short or damaged ({error})"
        raise InputError(cause, "Copy or export it again", path) from None
    if len(file.nodes):
        cause = "this is PyTorch's host execution trace, which has no times"
        raise NoTraceError(cause, "Give the profiler's trace, or a Chakra .et file", path)
    raise NoTraceError("this JSON has no traceEvents", "Give a trace of PyTorch's profiler", path)


def _decoded(text: str) -> _File:
    """Without any lines of a log around it."""
    found = _BEGINNING.search(text)
    if found and found[1]:
        listed = text[found.start() : text.rfind("]") + 1]
        return _File(msgspec.json.decode(listed, type=list[_Event]) or None)
    start = found.start() if found else text.find("{")
    return msgspec.json.decode(text[start : text.rfind("}") + 1], type=_File)


class _Reader:
    def __init__(self, file: _File, events: Sequence[_Event], path: str) -> None:
        self._file, self._path, self._threads = file, path, defaultdict[int | str, int]()
        self._threads.default_factory = self._threads.__len__
        by_category: dict[str, list[_Event]] = defaultdict(list)
        for event in events:
            if event.ph == "X":
                by_category[event.cat].append(event)

        def of(*categories: str) -> list[_Event]:
            return [event for each in categories for event in by_category[each]]

        self._gpu, self._runtime, self._stated = (
            of(*_KERNELS, *_COPIES),
            of(*_RUNTIME),
            of("cuda_sync"),
        )
        if not self._gpu:
            fix = "Profile with ProfilerActivity.CUDA among the activities"
            error = InputError if file.distributed_info or self._runtime else NoTraceError
            raise error("this trace has no GPU work", fix, path)
        marks = of("user_annotation", "cpu_op", "Operator")
        self._records = [each for each in marks if each.name == "record_param_comms"]
        self._annotations = [each for each in marks if each.name.startswith("nccl:")]
        self._steps = [each for each in marks if each.name.startswith("ProfilerStep#")]
        self._zero_us = 0
        self._zero_us = math.floor(self._times_us(self._gpu)[0].min())

    def _times_us(self, events: Sequence[_Event]) -> tuple[Floats, Floats]:
        """Starts and durations, in whole nanoseconds."""
        try:
            start, time = np.array([[e.ts for e in events], [e.dur for e in events]], np.float64)
        except ValueError:
            start = time = np.array([np.nan])
        if not (abs(start) + abs(time) < _MOST_US).all():
            raise InputError("an event has no valid ts and dur", "Export it again", self._path)
        return (start - self._zero_us).round(3), time.clip(0)

    def _host_events(
        self, events: Sequence[_Event], kinds: Sequence[int], zero_us: float
    ) -> HostEvents:
        start_us, time_us = self._times_us(events)
        threads = np.array([self._threads[each.tid] for each in events], np.int64)
        columns = (
            start_us - zero_us,
            start_us + time_us - zero_us,
            threads,
            np.array(kinds, np.int32),
        )
        return HostEvents._make(column[np.argsort(start_us, kind="stable")] for column in columns)

    def trace(self) -> RankTrace:
        gpu, info = self._gpu, self._file.distributed_info or _Distributed()
        start_us, time_us = self._times_us(gpu)
        names = {name: index for index, name in enumerate(dict.fromkeys(e.name for e in gpu))}
        name = np.array([names[each.name] for each in gpu], np.int32)
        is_nccl = np.array([bool(_NCCL.match(each)) for each in names])[name]
        kind = np.where(is_nccl, OpKind.NCCL, [each.cat in _COPIES for each in gpu]).astype(np.int8)
        places = [_PLACE.decode(each.args) for each in gpu]
        if len({places[op].device for op in np.flatnonzero(is_nccl)}) > 1:
            cause = "this process runs collectives on several GPUs"
            raise InputError(cause, "Give traces of one process for each GPU", self._path)
        queues = [
            (at.device, e.tid if at.stream is None else at.stream)
            for at, e in zip(places, gpu, strict=True)
        ]
        numbers = {queue: index for index, queue in enumerate(dict.fromkeys(queues))}
        stream = np.array([numbers[each] for each in queues])
        launches = {_PLACE.decode(each.args).correlation: each for each in self._runtime}
        launches.pop(None, None)
        launch = [launches.get(each.correlation) for each in places]
        has_launch, launch_us, call_us, thread = self._launches(launch, start_us.min())
        self._check_times(start_us, launch_us, is_nccl & (time_us == 0))
        order, launch_us, thread = _launch_order(start_us, stream, has_launch, launch_us, thread)
        zero_us, is_earlier = launch_us[0], np.bincount(order, minlength=len(gpu)) == 0
        stream = np.unique(stream[order], return_inverse=True)[1].astype(np.int32)
        ops = Launched(
            start_us[order] - zero_us,
            time_us[order],
            stream,
            kind[order],
            name[order],
            launch_us - zero_us,
            call_us[order],
            thread,
        )
        reader = CallReader(info.rank, info.world_size, info.pg_config)
        kernels = [gpu[op] for op in order[ops.kind == OpKind.NCCL]]
        calls, waits = self._calls(ops, kernels, zero_us, reader)
        syncs = self._syncs(
            [(gpu[op], launch[op]) for op in order[ops.kind == OpKind.COPY]], zero_us
        )
        known = self._stated_edges([places[op] for op in order] if self._stated else [])
        earlier_end_us = (start_us + time_us)[is_earlier].max(initial=-np.inf) - zero_us

        def busy_us(*kinds: OpKind) -> float:
            return union_us(start_us[own := np.isin(kind, kinds)], (start_us + time_us)[own])

        begun_us, step_us = self._times_us(self._steps)
        in_step = np.searchsorted(launch_us, begun_us + step_us) - np.searchsorted(
            launch_us, begun_us
        )
        devices = self._file.device_properties
        return RankTrace(
            self._path,
            info.rank,
            info.world_size,
            program_of(ops, syncs, waits, known, earlier_end_us),
            [*names],
            calls_of(calls),
            start_us=ops.start_us,
            origin_ns=self._file.base_time_nanoseconds
            + 1000 * self._zero_us
            + round(1000 * zero_us),
            exposed_us=round(busy_us(OpKind.NCCL, OpKind.COMPUTE) - busy_us(OpKind.COMPUTE), 3),
            nccl_us=round(float(time_us[is_nccl].sum()), 3),
            steps=int(np.count_nonzero(in_step)),
            device=devices[0].name if devices else None,
            devices=len(devices),
            nccl_version=info.nccl_version,
            notes=[*_notes(ops, [*names], any(launch))],
        )

    def _launches(
        self, launch: Sequence[_Event | None], first_us: float
    ) -> tuple[Flags, Floats, Floats, Longs]:
        """Per op: whether its launch is recorded, and that launch's start, length and thread."""
        has_launch, recorded = np.array([*map(bool, launch)]), [each for each in launch if each]
        launch_us, call_us = np.full(len(launch), first_us), np.zeros(len(launch))
        thread = np.zeros(len(launch), np.int64)
        launch_us[has_launch], call_us[has_launch] = self._times_us(recorded)
        thread[has_launch] = [self._threads[each.tid] for each in recorded]
        return has_launch, launch_us, call_us, thread

    def _check_times(self, start_us: Floats, launch_us: Floats, is_empty_call: Flags) -> None:
        is_bad = (abs(start_us - np.median(start_us)) > _MOST_SPAN_US) | is_empty_call
        is_bad |= launch_us - start_us > _MOST_EARLY_US
        if is_bad.any():
            bad = self._gpu[is_bad.argmax()]
            cause = f"{quoted(bad.name)} has ts {bad.ts} and dur {bad.dur}, which cannot be right"
            raise InputError(cause, "Trace again, or leave this rank out", self._path)

    def _calls(
        self, ops: Launched, kernels: Sequence[_Event], zero_us: float, reader: CallReader
    ) -> tuple[list[tuple[Call, int, int]], HostEvents]:
        """And the waits. `kernels` are the NCCL kernels among the ops."""
        nccl, listed = np.flatnonzero(ops.kind == OpKind.NCCL), []
        records, marks = (
            self._numbered(own, zero_us) for own in (self._records, self._annotations)
        )
        record, mark = (
            _enclosing(own, ops.launch_us[nccl], ops.thread[nccl]) for own in (records, marks)
        )
        record_args = [_ARGS.decode(self._records[each].args) for each in records.kind]
        spare: dict[object, list[int]] = defaultdict(list)  # Records with no kernel, by name.
        for each in np.setdiff1d(np.arange(len(record_args)), record).tolist():
            spare[str(record_args[each].get("Collective name", "wait"))].append(each)
        batched, streams = sorted(spare["send"] + spare["recv"], reverse=True), dict[int, str]()
        for op, kernel, own, marked in zip(nccl.tolist(), kernels, record, mark, strict=True):
            annotation = self._annotations[marks.kind[marked]] if marked >= 0 else _Event()
            args = (record_args[own] if own >= 0 else {}) | {"Input Dims": None}
            args |= _ARGS.decode(annotation.args) | _ARGS.decode(kernel.args)
            batch = []
            while batched and records.start_us[batched[-1]] <= ops.launch_us[op]:
                batch.append(record_args[batched.pop()])
            # The sends and receives of a batch share the kernel after them, which has no size.
            parts = batch if batch and not args.get("In msg nelems") else [args]
            stream = streams.setdefault(ops.stream[op], f"stream {len(streams) + 1}")
            for each in parts:
                call = reader.call(each, annotation.name, kernel.name, stream)
                listed.append((call, op, call_number(each)))
        waits = [self._records[records.kind[each]] for each in spare["wait"]]
        waits += self._outside(
            [e for e in self._runtime if e.name.endswith(_WAIT)], zero_us, records, marks
        )
        return listed, self._numbered(waits, zero_us)

    def _numbered(self, events: Sequence[_Event], zero_us: float) -> HostEvents:
        """With each one's index in place of its kind."""
        return self._host_events(events, range(len(events)), zero_us)

    def _outside(
        self, events: Sequence[_Event], zero_us: float, *spans: HostEvents
    ) -> list[_Event]:
        own = self._numbered(events, zero_us)
        is_outside = np.all(
            [_enclosing(each, own.start_us, own.thread) < 0 for each in spans], axis=0
        )
        return [events[each] for each in own.kind[is_outside]]

    def _syncs(self, copies: Sequence[tuple[_Event, _Event | None]], zero_us: float) -> HostEvents:
        kinds = {name: _SYNCS.get(_API.sub("", name)) for name in {e.name for e in self._runtime}}
        found = [(each, kind) for each in self._runtime if (kind := kinds[each.name]) is not None]
        found += [
            (launch, SyncKind.STREAM)
            for copy, launch in copies
            if launch
            and "Memcpy" in launch.name
            and ("-> Pageable" in copy.name or "Async" not in launch.name)
        ]
        return self._host_events([each for each, _ in found], [kind for _, kind in found], zero_us)

    def _stated_edges(self, places: Sequence[_Place]) -> Longs:
        """Those of `enable_cuda_sync_events`. Correlation ids rise with the host's calls."""
        by_stream: dict[object, list[tuple[int, int]]] = defaultdict(list)
        for op, place in enumerate(places):
            by_stream[place.stream].append((place.correlation or 0, op))
        edges = []
        for args in (_ARGS.decode(each.args) for each in self._stated):
            recorded, waited = (
                args.get("wait_on_cuda_event_record_corr_id"),
                args.get("correlation"),
            )
            one, other = (
                by_stream[str(args.get(key)).isdecimal() and args[key]]
                for key in ("wait_on_stream", "stream")
            )
            if isinstance(recorded, int) and isinstance(waited, int):
                before, after = bisect_left(one, (recorded, 0)), bisect_left(other, (waited, 0))
                edges += (
                    [(one[before - 1][1], other[after][1])] if before and after < len(other) else []
                )
        return np.array(edges, np.int64).reshape(-1, 2).T


def _launch_order(
    start_us: Floats, stream: Longs, has_launch: Flags, launch_us: Floats, thread: Longs
) -> tuple[Longs, Floats, Longs]:
    """The ops that were launched inside the trace, and their launches' starts and threads. One
    whose record is lost was launched with the op before it on its stream."""
    by_start, kept = np.argsort(start_us, kind="stable"), []
    launch_us, thread, has_any = launch_us.copy(), thread.copy(), has_launch.any()
    for of_stream in indices_by(stream[by_start], stream.max() + 1):
        own = by_start[of_stream]
        last = np.maximum.accumulate(np.where(has_launch[own], np.arange(len(own)), -1))
        own, source = (own[last >= 0], own[last[last >= 0]]) if has_any else (own, own)
        # A stream runs its ops in the order of launch, whatever two threads' clocks say.
        launch_us[own] = np.minimum.accumulate(launch_us[source][::-1])[::-1]
        thread[own] = thread[source]
        kept.append(own)
    order = np.concatenate(kept)
    order = order[np.lexsort((start_us[order], launch_us[order]))]
    return order, launch_us[order], thread[order]


def _enclosing(events: HostEvents, at_us: Floats, thread: Longs) -> Longs:
    """For each instant: the latest of the events on its thread, if that has not ended, or -1."""
    found = np.full(len(at_us), -1)
    for each in np.unique(thread):
        own, asked = np.flatnonzero(events.thread == each), np.flatnonzero(thread == each)
        latest = np.r_[-1, own][np.searchsorted(events.start_us[own], at_us[asked], "right")]
        found[asked] = np.where(np.r_[events.end_us, 0][latest] >= at_us[asked], latest, -1)
    return found


def _notes(ops: Launched, names: Sequence[str], has_launches: bool) -> Iterator[str]:
    if not has_launches:
        yield "The trace has no launches, so the host's part in its gaps cannot be told."
    counts = np.bincount(ops.name[ops.kind == OpKind.COMPUTE], minlength=len(names))
    for name, count in zip(names, counts.tolist(), strict=True):
        own = re.sub(r"^void |\(anonymous namespace\)::|[<(].*", "", name[:300])
        if count and _OTHER_COMMUNICATION.search(own.lower()):
            yield (
                f"{quoted(own)} ({counted(count, 'kernel')}) seems to communicate without "
                "NCCL. It counts as compute, so it keeps its time and its waiting on any fabric."
            )
