"""Writes synthetic nccl-tests output. The times are invented."""

import json
from dataclasses import dataclass
from pathlib import Path

from simflow.measure.logs.reading import read_logs

MIB = 1 << 20
PROGRAMS = {
    "allreduce": "all_reduce_perf",
    "allgather": "all_gather_perf",
    "reducescatter": "reduce_scatter_perf",
    "alltoall": "alltoall_perf",
    "broadcast": "broadcast_perf",
    "reduce": "reduce_perf",
    "sendrecv": "sendrecv_perf",
}
SPLITTING = ("allgather", "reducescatter", "alltoall", "scatter", "gather", "hypercube")
REDUCING = ("allreduce", "reducescatter", "reduce", "sendrecv")
ROOTED = ("broadcast", "reduce", "scatter", "gather")
INFO = "node0:100:107 [0] NCCL INFO Connected all rings"


@dataclass(frozen=True)
class Log:
    collective: str = "allreduce"
    ranks: int = 8
    era: int = 2022
    requested: tuple[int, ...] = (MIB, 16 * MIB, 1024 * MIB)
    latency_us: float = 20.0
    rate_gbs: float = 150.0
    data_type: str = "float"
    checks: bool = True
    in_place: bool = True
    groups: int = 1
    spread: bool = False
    timestamps: bool = False

    @property
    def shares(self):
        return self.ranks if self.collective in SPLITTING else 1

    @property
    def program(self):
        return PROGRAMS.get(self.collective, f"{self.collective}_perf")

    def size_and_count(self, requested):
        element_bytes = {"float": 4, "half": 2, "double": 8, "int8": 1}[self.data_type]
        count = requested // element_bytes // self.shares
        return count * element_bytes * self.shares, count

    def figures(self, size_bytes, in_place):
        """Time, algbw and busbw before rounding."""
        time_us = (self.latency_us + size_bytes / self.rate_gbs / 1e3) * (0.97 if in_place else 1)
        algbw = size_bytes / time_us / 1e3
        part = (self.ranks - 1) / self.ranks
        if self.collective == "hypercube":
            return time_us, algbw * part, algbw * part
        factor = {"allreduce": 2 * part}.get(self.collective, part if self.shares > 1 else 1)
        return time_us, algbw, algbw * factor

    def is_checked(self, in_place):
        return self.checks and not (in_place and self.collective in ("alltoall", "sendrecv"))

    def time_text(self, time_us):
        if self.era == 2017:
            return f"{time_us / 1e3:.3f}"
        if self.era >= 2025:
            forms = (f"{time_us:.{decimals}f}" for decimals in (2, 1, 0))
            return next((form for form in forms if len(form) <= 7), f"{time_us:.1e}")
        return f"{time_us:.{0 if time_us >= 1e4 else 1 if time_us >= 100 else 2}f}"

    def expected(self):
        """(size, out-of-place time, in-place time) for each row, as printed."""
        sizes = [size for size, _ in map(self.size_and_count, self.requested) if size]
        scale = 1e3 if self.era == 2017 else 1

        def printed(size, in_place):
            return round(float(self.time_text(self.figures(size, in_place)[0])) * scale, 6)

        return [(s, printed(s, False), printed(s, True) if self.in_place else None) for s in sizes]

    def labels(self):
        """The redop and root cells by column name."""
        reduces, rooted = self.collective in REDUCING, self.collective in ROOTED
        if self.era >= 2022:
            return {"redop": "sum" if reduces else "none", "root": "0" if rooted else "-1"}
        labels = {"redop": "sum"} if reduces else {}
        labels |= {"redop": ""} if self.collective == "alltoall" else {}
        return labels | ({"root": "0"} if rooted else {})

    def header(self):
        named = [
            "# nccl-tests version 2.17.8 nccl-headers=22902 nccl-library=22902",
            f"# Collective test starting: {self.program}",
        ]
        options = (
            "# nThread 1 nGpus 1 minBytes 8 maxBytes 1073741824 step: 2(factor) warmup iters: 5 "
            f"iters: 20 agg iters: 1 validation: {int(self.checks)} graph: 0"
        )
        return [*(named if self.era >= 2025 else []), options, "#"]

    def rank_lines(self):
        lines = ["# Using devices"]
        for rank in range(self.ranks * self.groups):
            group = f" Group {rank % self.groups:2}" if self.era >= 2022 else ""
            pid = f" Pid {100 + rank:6}" if self.era >= 2019 else ""
            place = f"node{rank // 8} device {rank % 8:2} [0x1b]"
            lines.append(f"#  Rank {rank:2}{group}{pid} on {place} NVIDIA H100 80GB HBM3")
        return lines

    def columns(self):
        check = {2017: "res", 2019: "error"}.get(self.era, "#wrong")
        group = ["time", "algbw", "busbw", check]
        group += ["i_min", "i_max", "i_p99", "i_cv%"] if self.spread else []
        names = ["bytes", "N"] if self.era == 2017 else ["size", "count"]
        names += ["type", *self.labels(), *group, *group, *["timestamp"] * self.timestamps]
        return ["#      out-of-place      in-place", "#" + "".join(f"{n:>10}" for n in names)]

    def row_parts(self, requested):
        """The pieces that nccl-tests prints one at a time."""
        size, count = self.size_and_count(requested)
        labels = "".join(f"  {cell:>6}" for cell in self.labels().values())
        parts = [f"{size:12}  {count:12}  {self.data_type:>8}{labels}"]
        for in_place in (False, True)[: 1 + self.in_place]:
            time_us, algbw, busbw = self.figures(size, in_place)
            check = ("0" if self.era >= 2022 else "2e-07") if self.is_checked(in_place) else "N/A"
            spread = "     1.10     2.20     2.10     3.40" if self.spread else ""
            time = self.time_text(time_us)
            parts.append(f"  {time:>7}  {algbw:6.2f}  {busbw:6.2f}  {check:>5}{spread}")
        parts[-1] += "  2026-01-02 10:20:30" if self.timestamps else ""
        return parts

    def rows(self):
        return ["".join(self.row_parts(requested)) for requested in self.requested]

    def footer(self):
        return ["# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 1.5", "#"]

    def heading(self):
        return [*self.header(), *self.rank_lines(), *self.columns()]

    def lines(self):
        return [*self.heading(), *self.rows(), *self.footer()]

    def text(self):
        return "\n".join(self.lines()) + "\n"

    def document(self):
        devices = [
            {"rank": rank, "group": rank % self.groups, "pid": rank, "hostname": f"node{rank // 8}"}
            | {"device_info": "NVIDIA H100 80GB HBM3"}
            for rank in range(self.ranks * self.groups)
        ]
        return {
            "version": 3,
            "args": [f"./build/{self.program}", "-b", "8"],
            "env": ["HOME=/home/me", "NCCL_ALGO=Ring", "API_KEY=NCCL_x"],
            "nccl_version": 22902,
            "config": {"nthreads": 1, "ngpus": 1, "graph": 0, "devices": devices},
            "results": [self._result(requested) for requested in self.requested],
            "out_of_bounds": {"count": 0, "okay": "true"},
        }

    def json(self):
        return json.dumps(self.document(), indent=1)

    def _result(self, requested):
        size, count = self.size_and_count(requested)
        result = {"size": size, "count": count, "type": self.data_type}
        result |= {"redop": self.labels()["redop"], "root": f"{self.labels()['root']:>6}"}
        for key, in_place in (("out_of_place", False), ("in_place", True)):
            time_us, algbw, busbw = (round(x, 6) for x in self.figures(size, in_place))
            wrong = 0.0 if self.is_checked(in_place) else None
            result[key] = {"time": time_us, "alg_bw": algbw, "bus_bw": busbw, "nwrong": wrong}
        return result


def read_all(folder: Path, content, collective=None, name="out.txt"):
    """Read text, or a list of lines, through a file."""
    path = folder / name
    path.write_text(content if isinstance(content, str) else "\n".join(content) + "\n", "utf-8")
    return read_logs([path], collective).measurements


def read_one(folder: Path, content, collective=None, name="out.txt"):
    (measurement,) = read_all(folder, content, collective, name)
    return measurement


def times(measurement):
    return [(size.size_bytes, size.out_of_place_us, size.in_place_us) for size in measurement.sizes]
