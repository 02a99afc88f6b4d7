import os
import re
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest
from dask.utils import key_split
from distributed import Client

import simflow
from simflow import InputError
from simflow.study.sweep import identity
from simflow.study.sweep import workers as dask_client
from simflow.study.sweep.identity import own_identity
from tests.conftest import ROOT
from tests.study.processes import Processes, eventually, is_alive, stored_cases
from tests.study.sweeps import matrix_with_files, rows_of

SIZES = list(range(4, 324, 4))  # More than the scheduler is given at once.
HELD = SIZES[20]


@pytest.fixture
def matrix(tmp_path):
    (path := tmp_path / "m.yaml").write_text(
        f"spec: {{collective: reduce, gpus: 2, size: {SIZES}}}"
    )
    return path


@pytest.fixture
def processes(tmp_path_factory):
    with closing(Processes(tmp_path_factory.mktemp("elsewhere"))) as started:
        yield started


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A `dask scheduler` and two `dask worker` processes, and a client of the test's own."""
    with closing(Processes(tmp_path_factory.mktemp("cluster"))) as started:
        _, address = started.scheduler()
        for _ in range(2):
            started.worker(address)
        with Client(address, set_as_default=False) as client:
            eventually(lambda: len(client.nthreads()) == 2)
            yield started, address, client


def assert_as_serial(matrix, folder):
    simflow.sweep(matrix, serial := folder.with_name("serial"))
    for name in ("results.csv", "results.parquet"):
        assert (folder / name).read_bytes() == (serial / name).read_bytes()


def test_workers_with_none_of_the_files_give_the_serial_results(cluster, tmp_path, monkeypatch):
    _, address, client = cluster
    monkeypatch.chdir(tmp_path)
    matrix, out = matrix_with_files(Path()), tmp_path / "out"
    result = simflow.sweep(matrix, out, scheduler=address)
    assert (result.ok, result.invalid) == (13, 1)
    assert_as_serial(matrix, out)
    places = {row["worker"].partition(":")[2] for row in rows_of(out / "timings.csv")}
    assert places == {"", *map(str, client.run(os.getpid).values())}
    assert not client.list_datasets()


def test_a_slow_case_holds_nobody_up(cluster, matrix, tmp_path):
    started, address, _ = cluster
    hold, out = started.hold(SIZES[0]), tmp_path / "out"
    with ThreadPoolExecutor() as threads:
        sweeping = threads.submit(simflow.sweep, matrix, out, scheduler=address)
        try:  # Dask may have sent the slow one's worker its next case already.
            eventually(lambda: len({size for size, _ in started.started()} & {*SIZES}) >= 79)
        finally:
            hold.unlink()
    assert sweeping.result().ok == len(SIZES)


def test_a_worker_of_another_version_is_refused(cluster, matrix, tmp_path):
    _, address, client = cluster

    def pretend(version):
        identity.__version__ = version
        own_identity.cache_clear()

    odd = [min(client.nthreads())]
    client.run(pretend, "0.0.1", workers=odd)
    try:
        with pytest.raises(InputError, match=f"worker {odd[0]} has simflow 0.0.1 ") as refusal:
            simflow.sweep(matrix, tmp_path / "out", scheduler=address)
    finally:
        client.run(pretend, simflow.__version__, workers=odd)
    assert f"the client has {own_identity()}" in str(refusal.value)


def test_a_sweep_waits_for_a_worker_refuses_other_code_and_reports_a_lost_scheduler(
    processes, matrix, tmp_path, caplog
):
    other = shutil.copytree(Path(simflow.__file__).parent, tmp_path / "other/simflow")
    with (other / "collectives/ring.py").open("a") as module:
        module.write("CHANGED = True\n")
    scheduler, address = processes.scheduler()

    def refusal_after(event):
        caplog.clear()
        with ThreadPoolExecutor() as threads:
            sweeping = threads.submit(simflow.sweep, matrix, tmp_path / "out", scheduler=address)
            eventually(lambda: f"Start one with: dask worker {address}" in caplog.text)
            return event(), sweeping.exception()

    worker, refusal = refusal_after(lambda: processes.worker(address, PYTHONPATH=str(other.parent)))
    assert len(set(re.findall(r"with code (\w+)", refusal.cause))) == 2
    assert own_identity() in refusal.cause
    worker.kill()
    with Client(address, set_as_default=False) as client:
        eventually(lambda: not client.nthreads())
    _, refusal = refusal_after(scheduler.kill)
    assert refusal.cause == "the scheduler was lost"
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(
    ("address", "said"),
    [
        ("tcp://127.0.0.1:{port}", "no Dask scheduler answers"),
        ("nonsense://127.0.0.1:{port}", "no Dask scheduler answers"),
        ("127.0.0.1", "has no port"),
        ("", "has no port"),
    ],
)
def test_a_bad_address_is_one_clear_error(cli, matrix, monkeypatch, address, said):
    monkeypatch.setattr(dask_client, "_CONNECT_S", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        code, _, err = cli(f"sweep m.yaml --scheduler={address.format(port=deaf.getsockname()[1])}")
    assert (code, err.count("\n")) == (2, 1)
    assert said in err


def _held_sweep(processes, matrix, out, workers):
    """A command that has reached the held case: itself, its processes, and the held one's id."""
    hold = processes.hold(HELD)
    command = processes.start("simflow", "sweep", matrix, "-o", out, "--workers", workers)
    held_pid = eventually(lambda: dict(processes.started()).get(HELD))
    parent = psutil.Process(command.pid)
    return command, [parent, *parent.children(recursive=True)], held_pid, hold


def test_our_cluster_is_private_and_outlives_a_killed_worker(processes, matrix, tmp_path):
    command, family, held_pid, hold = _held_sweep(processes, matrix, tmp_path / "out", 2)
    sockets = [each for process in family for each in process.net_connections()]
    listening = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
    assert len(listening) >= 8  # A scheduler, two nannies and two workers, and their HTTP.
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}

    (worker,) = (each for each in family if each.pid == held_pid)
    worker.kill()
    eventually(lambda: not is_alive(worker))
    hold.unlink()
    assert (command.wait(), processes.stderr_of(command)) == (0, [])
    eventually(lambda: not any(map(is_alive, family)))
    assert [row["size"] for row in rows_of(tmp_path / "out/results.csv")] == [*map(str, SIZES)]
    assert stored_cases(tmp_path / "out") == len(SIZES)
    assert_as_serial(matrix, tmp_path / "out")


def test_our_scheduler_serves_no_dashboard():
    with dask_client.connected(0, None, False) as client:
        scheduler = client.cluster.scheduler
        assert scheduler.http_server.address == "127.0.0.1"
        with closing(HTTPConnection("127.0.0.1", scheduler.http_server.port)) as web:
            web.request("GET", "/status")
            assert web.getresponse().status == 404


@pytest.mark.parametrize("is_ctrl_c", [False, True])
def test_a_stopped_client_keeps_finished_cases_and_leaves_no_process(
    processes, matrix, tmp_path, is_ctrl_c
):
    out = tmp_path / "out"
    command, family, _, _ = _held_sweep(processes, matrix, out, 1)
    finished = len(processes.started()) - 1
    eventually(lambda: stored_cases(out) == finished)
    if is_ctrl_c:
        os.killpg(command.pid, signal.SIGINT)  # A terminal sends it to the workers too.
        assert command.wait() == 130
        (said,) = processes.stderr_of(command)
        assert said.startswith("Stopped. Finished cases are kept")
    else:
        command.kill()
    eventually(lambda: not any(map(is_alive, family)))
    assert not (out / "results.csv").exists()
    assert simflow.sweep(matrix, out).resumed == finished > 0
    assert stored_cases(out) == len(SIZES)
    assert_as_serial(matrix, out)


def test_ctrl_c_while_the_workers_start_prints_one_line(processes, matrix, tmp_path):
    command = processes.start("simflow", "sweep", matrix, "-o", tmp_path / "out", "--workers", 2)

    def importing():
        workers = psutil.Process(command.pid).children()[1:]  # The first tracks semaphores.
        return any(sum(each.cpu_times()[:2]) > 0.1 for each in workers) and workers

    workers = eventually(importing)
    os.killpg(command.pid, signal.SIGINT)
    assert command.wait() == 130
    (said,) = processes.stderr_of(command)
    assert said.startswith("Stopped. Finished cases are kept")
    eventually(lambda: not any(map(is_alive, workers)))


def test_the_manuals_commands_listen_on_loopback_only(processes):
    manual = (ROOT / "docs/sweeps.md").read_text().replace("\\\n", "")
    scheduler, worker = (line.split() for line in re.findall(r"^(dask .*) &$", manual, re.M))
    for words in (scheduler, worker):  # Before anything listens.
        assert words[words.index("--dashboard-address") + 1] == "127.0.0.1:0"
    started = [processes.start(*scheduler, "--port=0", "--scheduler-file=manual.json")]
    worker[worker.index("--nworkers") + 1] = "1"
    worker[worker.index("tcp://127.0.0.1:8786")] = "--scheduler-file=manual.json"
    started.append(processes.start(*worker))
    with Client(scheduler_file=processes.folder / "manual.json", set_as_default=False) as client:
        eventually(client.nthreads)
    parents = [psutil.Process(each.pid) for each in started]
    family = [each for parent in parents for each in (parent, *parent.children(recursive=True))]
    sockets = [each for process in family for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_a_long_sweep_frees_what_dask_leaves_behind(matrix, tmp_path, monkeypatch):
    monkeypatch.setattr(dask_client, "_CASES_PER_CLEANING", len(SIZES))
    simflow.sweep(matrix, tmp_path / "out", workers=1)
    assert key_split.cache_info().currsize < len(SIZES)
