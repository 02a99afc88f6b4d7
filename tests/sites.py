"""A small made-up cluster, as its tools describe it."""

import simflow
from benchmarks.planted_faults import Site, dump_text


def small_site(**changes):
    """16 servers of 2 NICs, under 8 leaves and 2 spines."""
    return Site(**{"servers": 16, "per_leaf": 4, "spines": 2, "nics": 2, "uplinks": 4} | changes)


def read_dump(folder, cables, speeds=None, **options):
    (folder / "dump.txt").write_text(dump_text(cables, speeds))
    return simflow.read_topology(folder / "dump.txt", **{"gpus_per_server": 2} | options)
