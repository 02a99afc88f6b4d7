"""The program seldom collects cycles, so one that holds arrays grows with every seed and case."""

import gc

import numpy as np
import pytest

import simflow
from simflow import Settings

FABRIC = simflow.build_fabric(64, switch_ports=8)
JOB = {"model": "llama3-8b", "tp": 2, "pp": 2, "seq": 1024, "global_batch": 32}
CALLS = {
    "bench": lambda: simflow.bench("allreduce", FABRIC, ["1M", "1G"], record_traffic=True),
    "all-to-all": lambda: simflow.bench("alltoall", FABRIC, ["1G"]),
    "seeds": lambda: simflow.bench("allreduce", FABRIC, ["1G"], seeds=3),
    "cuts": lambda: simflow.bench(
        "allreduce", FABRIC, ["1G"], Settings(fail_fraction=0.3), seeds=10
    ),
    "run": lambda: simflow.run(simflow.training_workload(FABRIC, **JOB), FABRIC),
    "train": lambda: simflow.train(FABRIC, **JOB),
}


@pytest.mark.parametrize("name", CALLS)
def test_no_cycle_is_left_that_holds_an_array(name):
    CALLS[name]()  # Importing and compiling leave garbage of their own.
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        CALLS[name]()
        gc.collect()
        holders = {
            type(each).__name__
            for each in gc.garbage
            if any(isinstance(held, np.ndarray) for held in gc.get_referents(each))
        }
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not holders
