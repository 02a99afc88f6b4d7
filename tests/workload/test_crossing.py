"""Which parallel dimension crosses sites and pods."""

import numpy as np
import pytest

import simflow
from simflow import Settings
from simflow.engine.cluster import Cluster
from simflow.names import Group
from simflow.workload.crossing import laid_out
from simflow.workload.groups import ParallelLayout

JOB = {"model": "llama3-8b", "tp": 2, "pp": 4, "seq": 4096, "global_batch": 64, "zero": 1}
FAR = {"gpus": 64, "sites": 2, "site_links": 1, "site_km": 100}
ZONES = [{"sites": 2}, {"pod_gpus": 64}, {"family": "dragonfly", "pod_gpus": 64}]


@pytest.mark.parametrize("zones", ZONES)
@pytest.mark.parametrize("placement", ["packed", "reversed"])
@pytest.mark.parametrize(
    ("across", "crossing"),
    [("pp", {Group.PP}), ("dp", {Group.DP, Group.DP_EP}), ("ep", {Group.EP, Group.DP})],
)
def test_only_that_dimension_crosses(zones, placement, across, crossing):
    cluster = Cluster(simflow.build_fabric(128, **zones), Settings(across=across))
    layout, gpus = ParallelLayout(128, tp=2, ep=8, pp=4), np.arange(128, dtype=np.int32)
    ranks = laid_out(layout, gpus if placement == "packed" else gpus[::-1], cluster)
    assert sorted(ranks.gpus) == sorted(gpus)
    kinds = (Group.TP, Group.EP, Group.DP, Group.DP_EP, Group.PP)
    spans = {kind for kind in kinds if np.ptp(ranks.gpus[layout.members(kind)] // 64, axis=1).any()}
    assert spans == crossing


def test_the_thin_link_slows_what_crosses_it():
    plain, pp, dp, cp = (
        simflow.train(settings=Settings(across=across), cp=2, **JOB, **FAR)
        for across in (None, "pp", "dp", "cp")
    )
    assert plain.step_time_s == pp.step_time_s
    assert dp.breakdown_s["dp"] > 3 * pp.breakdown_s["dp"]
    assert cp.breakdown_s["cp"] > 3 * pp.breakdown_s["cp"]
    for result, name in ((plain, "PP"), (dp, "DP"), (cp, "CP")):
        assert (
            f"The job spans 2 sites, and {name} crosses between them (--across)." in result.warnings
        )


def test_it_says_when_the_choice_cannot_hold_or_does_nothing():
    def notes(across, **options):
        return " ".join(simflow.train(settings=Settings(across=across), **JOB | options).warnings)

    assert "PP crosses between them, since CP alone cannot" in notes("cp", **FAR)
    assert "PP and DP cross between them, since PP" in notes(
        "pp", **FAR | {"gpus": 96, "sites": 3}, global_batch=48
    )
    assert "--across has no effect" in notes("dp", gpus=64)
    bench = simflow.bench("allreduce", simflow.build_fabric(16), ["1M"], Settings(across="dp"))
    assert "--across has no effect" in " ".join(bench.warnings)


def test_a_plan_and_a_workload_follow_it():
    settings, job = Settings(across="dp"), JOB | FAR | {"stack": "tuned"}
    (best,) = simflow.plan(None, settings, top=1, **job).plans
    chosen = {name: getattr(best, name) for name in ("cp", "vpp", "micro_batch")}
    assert (
        best.breakdown_s["dp"] > 3 * simflow.plan(top=1, **job | chosen).plans[0].breakdown_s["dp"]
    )
    fabric, workload = simflow.build_fabric(**FAR), simflow.training_workload(**job)
    exposed_us = [simflow.run(workload, fabric, own).exposed_us["dp"] for own in (settings, None)]
    assert exposed_us[0] > 3 * exposed_us[1]
