"""Writes inputs of any size, for `growth.py` and `limits.py`. Each returns its file's name."""

import random
from pathlib import Path

from planted_faults import log_text

_HEADER = (
    "HYBRID_TRANSFORMER_FWD_IN_BCKWD model_parallel_NPU_group: {tp} ep: 1 pp: 1 vpp: 1 ga: 1 "
    "all_gpus: {gpus} checkpoints: 0 checkpoint_initiates: 0 pp_comm: 0"
)


def written(path: Path, *lines: str) -> str:
    path.write_text("\n".join([*lines, ""]))
    return path.name


def workload(folder: Path, rows: int, gpus: int, sizes: int, tp: int = 8) -> str:
    """Three collectives a row, as in a transformer's layer. Rows take `sizes` sizes in turn."""
    steps = (4096 * (row % sizes) for row in range(rows))
    lines = (
        f"l{row}\t-1\t400000\tALLGATHER\t{(1 << 24) + step}\t400000\tREDUCESCATTER\t"
        f"{(1 << 24) + step}\t400000\tALLREDUCE\t{(1 << 25) + step}\t0"
        for row, step in enumerate(steps)
    )
    return written(folder / "workload.txt", _HEADER.format(gpus=gpus, tp=tp), str(rows), *lines)


def sizes(count: int) -> str:
    """As options, since a ladder of sizes needs no file."""
    return "--size " + " ".join(f"{1024 * step}K" for step in range(1, count + 1))


def flows(folder: Path, count: int, gpus: int = 1024) -> str:
    """Between random GPUs, at about a tenth of what the NICs carry."""
    chance, gap_us = random.Random(0), 200 / gpus
    lines = (
        f"{(source := chance.randrange(gpus))},{(source + chance.randrange(8, gpus - 8)) % gpus},"
        f"{chance.randrange(1, 2_000_000)},{index * gap_us:.3f}"
        for index in range(count)
    )
    with (folder / "flows.csv").open("w") as file:
        file.write("src,dst,bytes,start_us\n")
        file.writelines(f"{line}\n" for line in lines)
    return "flows.csv"


def training_jobs(folder: Path, count: int) -> str:
    """Of 16 GPUs each, out of step with each other, and with traffic all through a step."""
    jobs = (
        f"- {{name: j{job}, model: llama3-8b, gpus: 16, zero: 3, seq: {1024 * (1 + job % 4)}, "
        f"global_batch: {16 * (1 + job % 3)}}}"
        for job in range(count)
    )
    return written(folder / "jobs.yaml", "products:", *jobs)


def probed_job(folder: Path, global_batch: int) -> str:
    """A collective of microseconds beside a step whose length follows its batch."""
    return written(
        folder / "jobs.yaml",
        "products:",
        "- {name: train, model: llama3-70b, gpus: 128, tp: 8, pp: 4, zero: 1, seq: 8192, "
        f"global_batch: {global_batch}}}",
        "- {name: probe, collective: allreduce, size: 1K, gpus: 16}",
    )


def matrix(folder: Path, cases: int, rows: int = 1) -> str:
    """Of small collectives, so that the sweep's own work shows."""
    each = cases // rows
    sizes = (
        list(range(64 * first + 64, 64 * (first + each) + 1, 64)) for first in range(0, cases, each)
    )
    lines = (f"- {{size: {str(own).replace(' ', '')}}}" for own in sizes)
    spec = "spec: {collective: allreduce, gpus: 2}"
    return written(folder / "matrix.yaml", spec, "products:", *lines)


def logs(folder: Path, count: int, sizes: int = 10) -> str:
    """A folder of nccl-tests' logs, each of a pair of servers."""
    (folder / "logs").mkdir()
    chance = random.Random(0)
    ladder = [round(2 ** (25 + 9 * step / (sizes - 1))) // 64 * 64 for step in range(sizes)]
    for number in range(count):
        pair = chance.sample(range(1024), 2)
        ranks = [(f"node{server:04}", gpu) for server in pair for gpu in range(8)]
        text = log_text(ranks, 82 * chance.gauss(1, 0.02), ladder, "alltoall")
        (folder / f"logs/{number}.log").write_text(text)
    return "logs"
