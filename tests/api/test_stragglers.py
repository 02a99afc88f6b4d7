import pytest

import simflow
from simflow import Settings
from tests.jobs import step_of, trained, unfolded_time_us

PIPELINE = {"gpus": 32, "tp": 2, "pp": 4, "global_batch": 16}
IN_ONE_REPLICA = "0=0.5 8=0.5 16=0.5 24=0.5"
IN_FOUR_REPLICAS = "0=0.5 10=0.5 20=0.5 30=0.5"


def test_one_slow_gpu_sets_the_pace_of_data_parallel_compute():
    healthy = trained(gpus=8, global_batch=8)
    slow = trained(gpus=8, global_batch=8, settings=Settings(slow_gpu="5=0.5 6=0.8"))
    assert slow.breakdown_s["compute"] == pytest.approx(2 * healthy.breakdown_s["compute"])
    assert "Compute is held back by slow GPU 5 (--slow-gpu 5=0.5)." in slow.warnings


def test_a_slow_gpu_outside_the_job_changes_nothing():
    slow = trained(gpus=16, global_batch=8, settings=Settings(slow_gpu="9=0.5", job_gpus=8))
    assert slow.step_time_s == pytest.approx(trained(gpus=8, global_batch=8).step_time_s)
    assert "No slow GPU is part of the job." in slow.warnings


@pytest.mark.parametrize("slow", ["9=0.5", IN_ONE_REPLICA, IN_FOUR_REPLICAS])
@pytest.mark.parametrize("options", [{}, {"zero": 3}, {"schedule": "zb-1p"}], ids=str)
def test_folded_agrees_with_unfolded(slow, options):
    job = {"settings": Settings(slow_gpu=slow), **PIPELINE, **options}
    assert step_of(**job).time_us == pytest.approx(unfolded_time_us(**job), rel=0.05)


def test_slow_gpus_of_different_replicas_do_not_add_up():
    apart_us, together_us = (
        step_of(Settings(slow_gpu=slow), **PIPELINE).time_us
        for slow in (IN_FOUR_REPLICAS, IN_ONE_REPLICA)
    )
    assert apart_us < 0.95 * together_us


def test_a_workloads_compute_slows():
    workload = simflow.training_workload(
        layers=2, hidden=1024, heads=16, seq=1024, gpus=16, tp=2, global_batch=8
    )
    healthy, slow = (simflow.run(workload, None, Settings(slow_gpu=g)) for g in ("", "11=0.25"))
    assert slow.compute_us == pytest.approx(4 * healthy.compute_us)
