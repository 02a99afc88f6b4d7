"""Results with plausible curves, made without the simulator."""

from simflow.results.collectives import BenchResult, BenchRow, OpResult, RunResult, TierLoad
from simflow.results.measured import Cause, Check, ComparedRun, ComparedSize, Comparison
from simflow.units import bandwidth_gbs

SIZES = [8 << n for n in range(31)]
BUS_FACTOR = 2 * 31 / 32
BOUND_BUSBW_GBS = 400
_METHODS = [
    (1 << 18, "tree", "ll"),
    (1 << 24, "tree", "ll128"),
    (1 << 25, "ring", "ll128"),
    (1 << 50, "ring", "simple"),
]


def bench_row(size, **changes):
    bound_us = BUS_FACTOR * size / BOUND_BUSBW_GBS / 1e3
    time_us = 30 + bound_us / 0.9 if size else 0
    algorithm, protocol = next(method for last, *method in _METHODS if size <= last)
    busy = bound_us / time_us if size else 0
    shares = {"NVLink": 0.7, "NIC": 1, "tier 1-2": 0.4}
    fields = {
        "bytes": size,
        "time_us": time_us,
        "algbw_gbs": bandwidth_gbs(size, time_us),
        "busbw_gbs": BUS_FACTOR * bandwidth_gbs(size, time_us),
        "algorithm": algorithm,
        "protocol": protocol,
        "channels": 8,
        "bottleneck": "latency; " * (busy < 0.5) + "NIC link 0 -> 36",
        "network_bytes": 6 * size,
        "bound_us": bound_us,
        "expected_error": None if size < 1024 else 0.15 if size < 1 << 26 else 0.05,
        "expected_error_p90": None if size < 1024 else 0.4 if size < 1 << 26 else 0.1,
        "tiers": [
            TierLoad(tier=tier, bytes=size, peak_utilization=busy * share)
            for tier, share in shares.items()
        ],
    }
    return BenchRow(**fields | changes)


def bench(rows):
    return BenchResult(
        collective="allreduce",
        gpus=32,
        gpu_type="H100",
        gpus_per_server=8,
        servers=4,
        gpus_per_thread=1,
        group_size=32,
        group_of_rank=[0] * 32,
        rows=rows,
        warnings=[],
    )


def compared_size(row, fraction):
    measured_us = 33 + row.bound_us / 0.9 / fraction
    return ComparedSize(
        **dict(row),
        measured_us=measured_us,
        simulated_us=row.time_us,
        measured_busbw_gbs=BUS_FACTOR * bandwidth_gbs(row.bytes, measured_us),
        simulated_busbw_gbs=row.busbw_gbs,
        error=row.time_us / measured_us - 1,
    )


def compared_run(number=1, fraction=0.98, sizes=SIZES, **changes):
    cause = Cause(
        cause="slow_link",
        summary="One NIC runs at half its speed",
        evidence=["Large sizes level off at 180 GB/s.", "Small sizes take the expected time."],
        check="Run ibstat on each host, and look for a rate under 400.",
        misfit=0.03,
        alike=["pcie_downgrade", "oversubscription"],
    )
    fields = {
        "path": f"logs/all_reduce_{number}.log",
        "line": None,
        "collective": "allreduce",
        "gpus": 32,
        "group_size": 32,
        "servers": 4,
        "gpu_type": "H100",
        "hosts": [f"node-{number + n:03}" for n in range(4)],
        "verdict": "slow" if fraction < 0.8 else "faster" if fraction > 1.2 else "healthy",
        "fraction_of_expected": fraction,
        "causes": [cause] if fraction < 0.8 else [],
        "checks": [Check(command="ibstat", look_for="A rate under 400.", causes=["slow_link"])],
        "findings": ["busbw counts NVLink traffic, so it can be above a NIC's line rate."],
        "median_abs_error": 0.09,
        "assumptions": ["8 NICs of 400Gbps a server, the usual for H100"],
        "rows": [compared_size(bench_row(size), fraction) for size in sizes],
    }
    return ComparedRun(**fields | changes)


def comparison(runs, suspects=(), warnings=()):
    return Comparison(runs=runs, suspect_hosts=[], suspects=suspects, warnings=warnings)


def workload(layers):
    """In each layer, a blocking TP allreduce and a DP reducescatter in the background."""
    ops, now_us, background_free_us = [], 0, 0
    for layer in range(layers):
        common = {"name": f"layer{layer}", "groups": 4, "group_size": 8}
        blocking = OpResult(
            **dict(bench_row(1 << 20 + layer % 5)) | common,
            **{"phase": "ig", "collective": "allreduce", "group": "tp", "servers_spanned": 1},
            start_us=now_us + 200,
            wait_us=0,
        )
        now_us = blocking.start_us + blocking.time_us
        queued = OpResult(
            **dict(bench_row(1 << 27 - layer % 4)) | common | {"groups": 8, "group_size": 4},
            **{"phase": "wg", "collective": "reducescatter", "group": "dp", "servers_spanned": 4},
            start_us=max(now_us, background_free_us),
            wait_us=max(0, background_free_us - now_us),
        )
        background_free_us = queued.start_us + queued.time_us
        ops += [blocking, queued]
    return RunResult(
        gpus=32, total_us=background_free_us, compute_us=200 * layers, ops=ops, warnings=[]
    )
