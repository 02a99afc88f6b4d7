"""How long `simflow.train` takes in a warm process, on jobs that it has not seen."""

import random
import time
from collections.abc import Iterator
from itertools import product
from typing import Any

import simflow

MOST_GPUS = 1024
_GPU_TYPES = ("A100", "H100", "H200", "B200")
_TOKENS_IN_A_STEP = 1 << 22
_MOST_MICRO_BATCHES = 64
# A model, its sequence, the fewest GPUs that it is tried on, and its usual layouts.
_RECIPES = (
    ("llama3-8b", 8192, 8, [{"zero": 3}, {"tp": 2}, {"tp": 2, "cp": 2}]),
    ("gpt3-13b", 2048, 16, [{"tp": 2, "pp": 2}, {"pp": 8, "schedule": "seq1f1b"}]),
    ("llama3-70b", 8192, 64, [{"tp": 8, "pp": 4, "vpp": 5}, {"tp": 4, "pp": 8, "cp": 2}]),
    ("gpt3-175b", 2048, 128, [{"tp": 8, "pp": 8, "vpp": 3}, {"tp": 8, "pp": 16}]),
    ("llama3-405b", 8192, 512, [{"tp": 8, "pp": 16}, {"tp": 8, "pp": 16, "schedule": "zb-1p"}]),
    ("mixtral-8x7b", 4096, 32, [{"ep": 8, "pp": 4}, {"tp": 2, "ep": 4, "pp": 4}]),
    ("deepseek-v3", 4096, 512, [{"ep": 32, "pp": 16}, {"ep": 64, "pp": 8}]),
)

Options = dict[str, Any]


def spread_of_jobs() -> list[Options]:
    """Each layout at each power of two of GPUs, on fabrics that take turns."""
    chance = random.Random(0)
    jobs = [job | {"gpu_type": chance.choice(_GPU_TYPES)} for job in _jobs(chance)]
    return chance.sample(jobs, len(jobs))


def warm_times_ms() -> dict[str, list[float]]:
    """The time of each job, by the kind of measure."""
    jobs = spread_of_jobs()
    for job in jobs[:10]:  # Loads the kernels, on fabrics that are not measured.
        simflow.train(**job | {"gpu_type": "H800"})
    largest = [job for job in jobs if job["gpus"] == MOST_GPUS]
    return {
        f"different jobs of 8 to {MOST_GPUS:,} GPUs": [_time_ms(job) for job in jobs],
        f"jobs of {MOST_GPUS:,} GPUs, each first on its fabric": [
            _time_ms(job | {"nic": 300 + index}) for index, job in enumerate(largest)
        ],
    }


def _jobs(chance: random.Random) -> Iterator[Options]:
    for model, seq, least_gpus, layouts in _RECIPES:
        counts = [1 << power for power in range(MOST_GPUS.bit_length()) if 1 << power >= least_gpus]
        for gpus, layout in product(counts, layouts):
            tp, cp, pp = (layout.get(name, 1) for name in ("tp", "cp", "pp"))
            wanted = _TOKENS_IN_A_STEP // seq // (gpus // (tp * cp * pp))
            yield {
                **{"model": model, "seq": seq, "gpus": gpus, "zero": 1, **layout},
                "micro_batches": min(max(wanted, 2 * pp), _MOST_MICRO_BATCHES),
                "sequence_parallel": tp > 1,
                "dp_overlap": chance.random() < 0.5 or "zero" in layout,
            }


def _time_ms(job: Options) -> float:
    start = time.perf_counter()
    simflow.train(**job)
    return 1e3 * (time.perf_counter() - start)
