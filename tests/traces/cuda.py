"""A plain simulation of hosts that launch work on CUDA streams, which writes PyTorch's traces.

It knows every dependency, so it is the oracle for what `replay` infers from the timestamps.
A program is a list of steps:

    ("host", us)                       the host works
    ("kernel", us, stream)             it launches a kernel
    ("call", name, bytes, members)     it launches a collective, after the work on stream 7
    ("wait", n)                        stream 7 waits for the rank's n-th call
    ("sync",)                          the host waits for stream 7
"""

import gzip
import json
from collections import Counter, defaultdict

import numpy as np

from simflow.engine.cluster import Cluster
from simflow.engine.settings import Settings
from simflow.engine.simulate import collective_time_us
from simflow.graph.tasks import Communication, Members
from simflow.names import Collective

MAIN, LAUNCH_US, LAG_US = 7, 5, 1
NAMES = {"allreduce": "all_reduce", "allgather": "_all_gather_base", "alltoall": "all_to_all"}


def engine_times(fabric):
    cluster = Cluster(fabric, Settings())

    def time_us(name, size, members):
        own = Members(np.array([members], np.int32), one_way=name == "sendrecv")
        return float(collective_time_us(Communication(Collective(name), own, size), cluster)[0])

    return time_us


def run(programs, time_us, era="new"):
    """Each rank's events. Ends of calls are found by repeating until none changes."""
    ends = {}
    while True:
        starts = defaultdict(list)
        events = [_rank(rank, own, ends, starts, era) for rank, own in enumerate(programs)]
        new = {key: max(at) + time_us(*key[:3]) for key, at in starts.items()}
        if new == ends:
            return events
        ends = new


def _rank(rank, program, ends, starts, era):
    now, free, turns, called, events = 0.0, defaultdict(float), Counter(), [], []

    def event(cat, name, start, length, tid=1, **args):
        events.append({"ph": "X", "cat": cat, "name": name, "ts": start, "dur": length, "tid": tid})
        events[-1]["args"] = args

    def launch(name, stream, start, end, **args):
        event("cuda_runtime", "cudaLaunchKernel", now, LAUNCH_US, correlation=len(events))
        event(
            "kernel",
            name,
            start,
            end - start,
            stream,
            stream=stream,
            correlation=len(events) - 1,
            **args,
        )
        free[stream] = end

    for kind, *values in program:
        if kind == "host":
            now += values[0]
            continue
        if kind == "kernel":
            start = max(now + LAUNCH_US, free[values[1]] + LAG_US)
            launch("gemm", values[1], start, start + values[0])
        elif kind == "call":
            name, size, members = values
            stream = 20 + sum(members) * len(members) + members[0]
            turns[members] += 1
            key = name, size, members, turns[members]
            starts[key].append(
                start := max(now + LAUNCH_US, free[MAIN] + LAG_US, free[stream] + LAG_US)
            )
            called.append(max(ends.get(key, 0), start))
            count = size // 2 // (len(members) if name == "allgather" else 1)
            shapes = (
                {"Input Dims": [[count]], "Input type": ["c10::Half"]} if era == "shapes" else {}
            )
            event(
                "user_annotation", f"nccl:{NAMES.get(name, name)}", now - 0.5, LAUNCH_US, **shapes
            )
            args = _arguments(rank, name, count, size // 2, members) if era == "new" else {}
            launch("ncclDevKernel_SendRecv", stream, start, called[-1], **args)
        elif kind == "wait":
            event("cuda_runtime", "cudaStreamWaitEvent", now, 1)
            free[MAIN] = max(free[MAIN], called[values[0]])
        else:
            event(
                "cuda_runtime", "cudaStreamSynchronize", now, max(free[MAIN] - now, 0) + LAUNCH_US
            )
            now = max(now, free[MAIN])
        now += LAUNCH_US + 1
    event("user_annotation", "ProfilerStep#1", 0, now)
    return events


def _arguments(rank, name, count, whole, members):
    return {
        "Collective name": ("recv", "send")[rank == members[0]] if name == "sendrecv" else name,
        "In msg nelems": count,
        "Out msg nelems": whole,
        "dtype": "BFloat16",
        "Group size": len(members),
        "Process Group Name": "-".join(map(str, sorted(members))),
        "Process Group Ranks": str(sorted(members)),
    }


def span_us(events):
    kernels = [each for own in events for each in own if each["cat"] == "kernel"]
    return max(each["ts"] + each["dur"] for each in kernels) - min(each["ts"] for each in kernels)


def write(folder, events, shift_us=lambda rank: 0, ranks=None, **header):
    folder.mkdir(exist_ok=True)
    for rank in range(len(events)) if ranks is None else ranks:
        trace = {
            "deviceProperties": [{"name": "NVIDIA H100 80GB HBM3"}] * 8,
            "distributedInfo": {"rank": rank, "world_size": len(events)},
            "traceEvents": [
                each | {"ts": each["ts"] + 6e12 + shift_us(rank)} for each in events[rank][::-1]
            ],
        }
        # Named against their ranks, which must come from the files.
        path = folder / f"worker{len(events) - rank}.json.gz"
        path.write_bytes(gzip.compress(json.dumps(trace | header, indent=1).encode(), 1))
    return folder
