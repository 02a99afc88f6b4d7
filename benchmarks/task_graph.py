"""Time and memory of a graph of transfers that all run at once and share no link.

    python benchmarks/task_graph.py

Both should grow in step with the transfers. The second run of a graph finds its routes and times
in the cluster, so it is the task loop alone.
"""

import time
import tracemalloc

import numpy as np

import simflow
from simflow.engine.cluster import Cluster
from simflow.engine.simulate import simulate
from simflow.graph.tasks import Communication, Members, TaskGraph, task_table
from simflow.names import Collective


def disjoint_transfers(count: int) -> tuple[TaskGraph, Cluster]:
    """Each GPU of an even number sends to the next, in a program of its own."""
    pairs = Members(np.arange(2 * count, dtype=np.int32).reshape(-1, 2), parts=count, one_way=True)
    tasks = task_table(count, program=np.arange(count), communication=0, part=np.arange(count))
    graph = TaskGraph(tasks, [Communication(Collective.SENDRECV, pairs, 1 << 26)])
    return graph, Cluster(simflow.build_fabric(2 * count), simflow.Settings())


def main() -> None:
    simulate(*disjoint_transfers(8))
    print("| Transfers | First run s | Task loop s | Task loop MB |\n|---|---|---|---|")
    for count in (4_000, 16_000, 64_000):
        graph, cluster = disjoint_transfers(count)
        times_s = []
        for _ in range(2):
            start = time.perf_counter()
            simulate(graph, cluster)
            times_s.append(time.perf_counter() - start)
        tracemalloc.start()
        simulate(graph, cluster)
        peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        print(f"| {count:,} | {times_s[0]:.2f} | {times_s[1]:.3f} | {peak_mb:.1f} |")


if __name__ == "__main__":
    main()
