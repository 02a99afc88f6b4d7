"""Small matrices, and the files that their cases name."""

import csv
from pathlib import Path

import simflow
from tests.measure.simulated_logs import log_text

_LOGGED_SIZES = (1 << 10, 1 << 20, 1 << 25, 1 << 30)
TINY = "layers: 4, hidden: 512, heads: 8, seq: 512"
SCRIPT = (
    "torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 4 --hidden-size 512 --bf16 "
    "--num-attention-heads 8 --seq-length 512 --micro-batch-size 1 --global-batch-size 8 "
    "--tensor-model-parallel-size 2\n"
)
WITH_FILES = f"""
products:
  - {{id: topo, collective: [allreduce, alltoall], size: [1M], topo: fabric}}
  - {{id: profile, collective: allreduce, size: 1M, gpus: 16, profile: site.toml}}
  - {{id: workload, workload: step.txt}}
  - {{id: calibration, collective: allreduce, size: [1M, 4M], gpus: 16, calibration: run.log}}
  - {{id: gpu_type, {TINY}, gpus: 16, tp: [1, 2], gpu_type: gpu.toml}}
  - {{id: script, from: run.sh, pp: [1, 2]}}
  - {{id: placement, collective: allreduce, size: 1M, gpus: 32, placement: hosts}}
  - {{id: conf, collective: alltoall, size: 1M, gpus: 16, engine: packets, conf: my.conf}}
  - {{id: faults, {TINY}, gpus: 16, slow_gpu: [3=0.5], slow_nic: [[0=0.5, 1=0.25]]}}
  - {{id: invalid, {TINY}, gpus: 16, tp: 3}}
"""


def write_input(folder, key, is_changed=False):
    """The file of the row of WITH_FILES that has this id."""
    if key == "topo":
        simflow.write_topology(simflow.build_fabric(16, nic=100 + is_changed), folder / "fabric")
    elif key == "workload":
        step = simflow.collective_workload("allreduce", dp=16, sizes=[1 + is_changed << 20])
        simflow.write_workload(step, folder / "step.txt")
    else:
        name, text = {
            "profile": ("site.toml", f"[network.ib]\nefficiency = 0.{7 + is_changed}\n"),
            "calibration": (
                "run.log",
                log_text(sizes=_LOGGED_SIZES, slowdown=1.1 + is_changed / 10),
            ),
            "gpu_type": (
                "gpu.toml",
                f'like = "H100"\nname = "X"\nbf16_tflops = {500 + is_changed}\n',
            ),
            "script": ("run.sh", SCRIPT.replace("layers 4", f"layers {4 + 2 * is_changed}")),
            "conf": ("my.conf", f"PACKET_PAYLOAD_SIZE {4000 + is_changed}\n"),
            "placement": ("hosts", f"node0\nnode{2 + is_changed}\n"),
        }[key]
        (folder / name).write_text(text)


FILE_IDS = ("topo", "profile", "workload", "calibration", "gpu_type", "script", "placement", "conf")


def matrix_with_files(folder):
    for key in FILE_IDS:
        write_input(folder, key)
    (folder / "matrix.yaml").write_text(WITH_FILES)
    return folder / "matrix.yaml"


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def swept(folder, text, **options):
    """The result, and the rows of results.csv."""
    (folder / "matrix.yaml").write_text(text, encoding="utf-8")
    result = simflow.sweep(folder / "matrix.yaml", folder / "out", **options)
    return result, rows_of(result.path)
