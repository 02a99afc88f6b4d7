"""Writes nccl-tests logs whose times come from simulating some hardware."""

from dataclasses import dataclass
from functools import cache

import simflow
from tests.measure.nccl_logs import Log

SIZES = tuple(1 << power for power in range(13, 34, 2))


@dataclass(frozen=True)
class _TimedLog(Log):
    times_us: tuple[float, ...] = ()

    def figures(self, size_bytes, in_place):
        time_us, algbw, busbw = super().figures(size_bytes, in_place)
        wanted_us = self.times_us[self.requested.index(size_bytes)]
        return wanted_us, algbw * time_us / wanted_us, busbw * time_us / wanted_us


@cache
def _times_us(collective, gpus, sizes, nccl, options):
    fabric = simflow.build_fabric(gpus, **dict(options))
    result = simflow.bench(collective, fabric, sizes, simflow.Settings(nccl=dict(nccl)))
    return [row.time_us for row in result.rows]


def log_text(
    gpus=16, collective="allreduce", sizes=SIZES, slowdown=1, info=(), hosts=(), nccl=(), **options
):
    """`slowdown` is a factor or a function of the size. `info` is said by every host."""
    factor = slowdown if callable(slowdown) else lambda size: slowdown
    times = _times_us(collective, gpus, sizes, tuple(dict(nccl).items()), tuple(options.items()))
    times = tuple(time * factor(size) for time, size in zip(times, sizes, strict=True))
    log = _TimedLog(collective, gpus, 2025, sizes, times_us=times)
    said = [f"node{n}:1:1 [0] NCCL INFO {line}" for n in range(-(-gpus // 8)) for line in info]
    text = "\n".join([*log.heading(), *said, *log.rows(), *log.footer(), ""])
    for index, host in enumerate(hosts):
        text = text.replace(f"node{index}", host)
    return text


def nic_list(count, kind="IB"):
    ports = " ".join(f"[{index}]mlx5_{index}:1/{kind}" for index in range(count))
    return f"NET/IB : Using {ports} [RO]; OOB eth0:192.0.2.1<0>"


def compared(folder, text, *arguments, **options):
    (folder / "run.log").write_text(text)
    (run,) = simflow.compare(folder / "run.log", *arguments, **options).runs
    return run
