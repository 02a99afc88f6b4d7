import pytest

import simflow
from simflow import Settings
from simflow.cli.share import EXAMPLE
from simflow.engine.backends import streams
from simflow.study.share import tenants
from simflow_native import task_loop
from tests.conftest import ROOT

# Two servers under each of four leaves, which have two uplinks each.
FABRIC = simflow.build_fabric(
    32, switch_ports=16, gpus_per_server=4, oversubscription=4, family="non-rail"
)
FLAGS = "--gpus 32 --switch-ports 16 --gpus-per-server 4 --oversubscription 4 --family non-rail"
RING = "collective: allreduce, algo: ring, gpus: 16"
TRAIN = "layers: 4, hidden: 2048, heads: 16, seq: 1024, global_batch: 16, gpus: 16"


@pytest.fixture
def shared(tmp_path):
    def run(*jobs, placement="spread", **settings):
        (path := tmp_path / "jobs.yaml").write_text(
            "products:\n" + "".join(f"- {{{job}}}\n" for job in jobs)
        )
        return simflow.share(
            path, FABRIC, Settings(placement=placement, routing="adaptive", **settings)
        )

    return run


def test_jobs_on_disjoint_links_keep_their_own_times(shared):
    pairs = shared("collective: allreduce, size: [16M, 1G], gpus: 8", placement="packed")
    assert [(job.slowdown, job.shares_links_with) for job in pairs.jobs] == [(1, []), (1, [])]
    assert pairs.jobs[0].rounds > 10
    assert "No link carries two jobs, so none can slow another." in pairs.warnings


def test_equal_rings_halve_a_full_link(shared):
    result = shared(f"name: a, {RING}, size: 4G", f"name: b, {RING}, size: 4G")
    assert [job.slowdown for job in result.jobs] == pytest.approx([2, 2], rel=0.01)
    hottest = result.hot_links[0]
    assert 0.9 < hottest.utilization <= 1
    assert hottest.loaded_by == pytest.approx(dict.fromkeys("ab", hottest.utilization / 2))


def test_a_short_job_repeats_and_keeps_loading_the_fabric(shared):
    long, short = shared(f"{RING}, size: 4G", f"{RING}, size: 256M").jobs
    assert long.slowdown == pytest.approx(2, rel=0.05)
    assert short.rounds == pytest.approx(16, abs=1)


@pytest.mark.parametrize(
    "short",
    ["collective: allreduce, size: 1K, gpus: 16", "collective: alltoall, size: 4M, gpus: 16"],
)
def test_folded_rounds_give_nearly_the_same_times_and_say_so(shared, monkeypatch, short):
    jobs = f"{TRAIN}, zero: 3", f"name: probe, {short}"
    exact = shared(*jobs)
    monkeypatch.setattr(tenants, "_TASKS_OF_SHORT_JOBS", 0)
    monkeypatch.setattr(tenants, "_LEAST_FOLDED_ROUNDS", exact.jobs[1].rounds // 3)
    folded = shared(*jobs)
    assert not any("folded" in note for note in exact.warnings)
    assert folded.warnings[-1].startswith("probe: Its rounds are so many that they were folded")
    for name in ("shared_us", "rounds"):
        found, expected = ([getattr(job, name) for job in each.jobs] for each in (folded, exact))
        assert found == pytest.approx(expected, rel=0.01)
    hottest, expected = folded.hot_links[0], exact.hot_links[0]
    assert hottest.loaded_by == pytest.approx(expected.loaded_by, rel=0.01)


@pytest.mark.parametrize(
    "settings",
    [{}, {"routing": "adaptive"}, {"fail_fraction": 0.05}, {"profile": "simai"}],
    ids=str,
)
def test_the_task_loops_own_slowdowns_are_the_solvers(tmp_path, monkeypatch, settings):
    rows = [f"{TRAIN}, zero: 3", f"{TRAIN}, pp: 2", "collective: alltoall, size: 256M, gpus: 16"]
    rows += [f"{RING}, size: 1G", "collective: allreduce, algo: tree, size: 512M, gpus: 32"]
    (path := tmp_path / "jobs.yaml").write_text(f"products: [{{{'}, {'.join(rows)}}}]")
    fabric = simflow.build_fabric(96, switch_ports=16, gpus_per_server=4, oversubscription=2)
    monkeypatch.setattr(task_loop, "_QUESTIONS_PER_TRANSFER", 0)
    times_us = []
    for questions in (1, 10**9):
        monkeypatch.setattr(task_loop, "_FREE_QUESTIONS", questions)
        jobs = simflow.share(path, fabric, Settings(placement="random", **settings)).jobs
        times_us.append([job.shared_us for job in jobs])
        assert max(job.slowdown for job in jobs) > 1.05
    assert times_us[0] == pytest.approx(times_us[1], rel=1e-9)


def test_jobs_are_refused_by_the_work_of_their_meeting(shared, monkeypatch):
    monkeypatch.setattr(task_loop, "_QUESTIONS_PER_TRANSFER", 0)
    monkeypatch.setattr(task_loop, "_FREE_QUESTIONS", 1)
    monkeypatch.setattr(streams, "MAX_CONTENTION_VISITS", -1)
    with pytest.raises(simflow.InputError, match=r"slow each other at once.*fewer jobs"):
        shared(f"{TRAIN}, zero: 3", f"{RING}, size: 1G")


def test_that_work_is_foretold_once_a_tenth_of_the_limit_is_spent():
    limit = streams.MAX_CONTENTION_VISITS
    streams._check_visits(limit // 11, done=0.001)
    streams._check_visits(limit // 3, done=0.5)
    with pytest.raises(simflow.InputError, match=r"the first 25\.0% of the tasks"):
        streams._check_visits(limit // 3, done=0.25)


def test_a_probe_of_millions_of_rounds_is_no_limit(shared):
    _, probe = shared(f"{RING}, size: 131072G", f"{RING}, size: 1K").jobs
    assert probe.rounds > 10_000_000


def test_streams_agree_with_steps(shared):
    jobs = f"{RING}, size: 2G", "collective: alltoall, size: 256M, gpus: 16"
    streams, steps = (
        [job.slowdown for job in shared(*jobs, engine=e).jobs] for e in ("streams", "steps")
    )
    assert max(streams) > 1.5
    assert streams == pytest.approx(steps, rel=0.1)


@pytest.mark.parametrize(
    "options", [{"zero": 3}, {"pp": 2, "schedule": "zb-1p"}, {"tp": 8}], ids=str
)
def test_training_is_as_alone_until_its_traffic_meets_another_jobs(shared, options):
    job = f"{TRAIN}, " + ", ".join(f"{key}: {value}" for key, value in options.items())
    settings = Settings(placement="spread", routing="adaptive", job_gpus=16)
    shape = {"layers": 4, "hidden": 2048, "heads": 16, "seq": 1024, "global_batch": 16}
    alone = simflow.train(FABRIC, settings, **shape, **options)
    (only,), beside = shared(job).jobs, shared(job, f"{RING}, size: 1G").jobs[0]
    assert only.slowdown == 1
    assert beside.alone_us == pytest.approx(alone.step_time_s * 1e6, rel=1e-3)
    assert beside.slowdown > 1.1


def test_a_jobs_own_hosts_are_kept_for_it_and_faults_hold_for_all(shared, tmp_path):
    (tmp_path / "hosts").write_text("0\n3")
    jobs = (
        "collective: alltoall, size: 1G, gpus: 8",
        "collective: alltoall, size: 1G, placement: hosts",
    )
    result = shared(*jobs, placement="packed", fail_gpu=4, slow_nic="8=0.1")
    assert [job.servers for job in result.jobs] == ["servers 2, 4", "servers 0, 3"]
    assert any("slowed by --slow-nic 8=0.1" in each.link for each in result.hot_links)


@pytest.mark.parametrize(
    ("jobs", "message"),
    [
        (f"{{name: [a, b, c], {RING}, size: 1M}}", "jobs.yaml: job 'c': the job needs 16 GPUs"),
        ("{collective: allreduce, size: 1M}", "job 'job 1': it has no size"),
        ("{name: a, size: 1G, gpus: 16}", "job 'a': bench needs a collective. Add the key coll"),
        (f"{{{RING}, size: 1M, fail_nic: 3}}", "Give it as an option: --fail-nic"),
        (f"{{{RING}, size: 0}}", "it takes no time"),
        (f"{{{RING}, size: [1K, 1024G]}}", "over 10,000 tasks"),
        ("{workload: nowhere.txt}", "job 'job 1': nowhere.txt: cannot read it"),
    ],
)
def test_bad_jobs(cli, tmp_path, monkeypatch, jobs, message):
    monkeypatch.setattr("simflow.study.share.tenants.MAX_TASKS", 10_000)
    (tmp_path / "jobs.yaml").write_text(f"products: [{jobs}]")
    outcome = cli(f"share jobs.yaml {FLAGS} --html page.html")
    assert outcome.code == 2
    assert message in outcome.err
    assert not (tmp_path / "page.html").exists()


def test_a_name_stays_text_and_a_workload_is_a_job(cli, tmp_path):
    cli("workload allreduce --dp 16 --size 64M -o w.txt")
    (tmp_path / "jobs.yaml").write_text("products: [{name: ['<b>x', '<b>x'], workload: w.txt}]")
    result = cli(f"share jobs.yaml {FLAGS} --placement spread --html page.html --json").json
    assert [job["name"] for job in result["jobs"]] == ["<b>x", "<b>x (2)"]
    assert result["jobs"][0]["slowdown"] > 1.5
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;x" in page
    assert "<b>x" not in page
    assert cli(f"share jobs.yaml {FLAGS} --html w.txt").code == 2


def test_the_shipped_example_suffers_from_being_spread(cli):
    line = EXAMPLE.removeprefix("simflow ").replace("workloads", f"{ROOT}/workloads") + " --json"
    spread, packed = (cli(line.replace("spread", each)).json for each in ("spread", "packed"))
    assert max(job["slowdown"] for job in spread["jobs"]) > 1.5
    assert max(job["slowdown"] for job in packed["jobs"]) < 1.1
