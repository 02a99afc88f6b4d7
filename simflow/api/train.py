"""`simflow.train` and `simflow.training_workload`."""

from typing import Any

import numpy as np

from simflow.analysis.seeds import over_seeds
from simflow.analysis.training import train_result
from simflow.analysis.whole_run import take_outlook
from simflow.engine.cluster import Cluster
from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.files import StrPath
from simflow.measure.diagnosis.training_step import measured_step
from simflow.results.training import TrainResult
from simflow.topology.fabric import Fabric
from simflow.training.model.actions import ComputePart
from simflow.training.pipeline.rows import WorkLabel
from simflow.training.setup import TrainingSetup, training_setup
from simflow.training.simai_workload import workload_of
from simflow.training.step import Folding, chunks_on
from simflow.workload.simai.layers import Workload

_NOTED_SHARE = 0.002


def train(
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    seeds: int | None = None,
    chakra: StrPath | None = None,
    on_progress: OnProgress = ignore_progress,
    **options: Any,
) -> TrainResult:
    """Predict the time and memory of one training step.

    Parameters
    ----------
    fabric : Leave it out to have one built from `gpus` and the options of `build_fabric`.
    settings, seeds, on_progress : As for `bench`.
    chakra : A folder to write the step into, as Chakra files that `replay` reads.
    **options : The job options of `simflow train --help`, with `_` for `-` and `script` for
        `--from`. `model`, `script`, `megatron_args` and `deepspeed` supply those left out.
        `script_args` (text or a list) and `env` (a mapping, or a list of `NAME=VALUE`) are the
        arguments and variables with which the script would be started. `log`, or a `script` that
        is a log, is the output of a run of Megatron, NeMo or torchtitan. `tokens` and the other
        options of a whole run are among them.

    Returns
    -------
    The step's time and its breakdown, each stage's memory, and the messages. A job that does not
    fit in memory is a result too, with `oom` set. With a log, `measured` sets it beside the run.
    With `tokens`, `run` has the days, GPU-hours and cost of them all.

    Raises
    ------
    InputError
        If an option or a file is bad, or the layout does not divide the model or the GPUs.

    Examples
    --------
    >>> import simflow
    >>> step = simflow.train(model="llama3-8b", gpus=16, tp=4, seq=8192, global_batch=64)
    >>> step.job["dp"], step.oom
    (4, False)
    """
    outlook = take_outlook(options)
    setup = training_setup(fabric, settings, options, on_progress)

    def on(cluster: Cluster) -> TrainResult:
        return train_result(setup, setup._replace(cluster=cluster).simulate())

    result, log = over_seeds(setup.cluster, seeds, on), setup.request.log
    if chakra is not None:
        result = result.model_copy(
            update={"warnings": [*result.warnings, *_write_chakra(setup, chakra)]}
        )
    if outlook:
        run, notes = outlook.of(result)
        result = result.model_copy(update={"run": run, "warnings": [*result.warnings, *notes]})
    if log is None or not log.steps:
        return result
    return result.model_copy(update={"measured": measured_step(log, result)})


def _write_chakra(setup: TrainingSetup, folder: StrPath) -> list[str]:
    """Returns notes on what a replay of the files cannot show."""
    from simflow.traces.chakra_writing import check_folder, write_chakra

    check_folder(folder)
    write_chakra(step := setup.simulate(folding=Folding.NO_PASS), folder)
    labels, tasks, notes = step.programs.writer.labels, step.graph.tasks, []
    if (longer := step.simulation.timeline.total_us / step.time_us - 1) > _NOTED_SHARE:
        notes.append(
            "Under zero bubble one step overlaps the next, which Chakra files cannot hold. The "
            f"step that they have takes {longer:.1%} longer."
        )
    if step.cluster.gpu_speed is not None:
        notes.append(
            "In the Chakra files, all the ranks of a stage are as slow as its slow GPU. To slow "
            "one rank, write them without --slow-gpu, and give it to `simflow replay`."
        )
    shares = [
        each.shares[ComputePart.OVERLAP] if isinstance(each, WorkLabel) else 0 for each in labels
    ]
    lost_us = tasks.duration_us @ np.array([*shares, 0])[tasks.label] / step.graph.stages
    if (share := lost_us / step.time_us) > _NOTED_SHARE:
        notes.append(
            f"In the Chakra files, {share:.1%} of the step is compute that is lost to the messages "
            "beside it. A replay keeps that, where `train` would change it with the fabric."
        )
    return notes


def training_workload(
    fabric: Fabric | None = None, settings: Settings | None = None, **options: Any
) -> Workload:
    """Turn one training step into a SimAI workload.

    Parameters
    ----------
    fabric, settings, **options : As for `train`.

    Returns
    -------
    A workload for `run` or `write_workload`. Its `warnings` say what the format cannot hold.

    Raises
    ------
    InputError
        As `train` does, or if the workload would have too many rows.

    Examples
    --------
    >>> import simflow
    >>> simflow.training_workload(model="llama3-8b", gpus=16, pp=2, seq=8192, global_batch=16).pp
    2
    """
    job, cluster, request, notes, constants = training_setup(fabric, settings, options)
    chunks = chunks_on(cluster, job, constants)
    return workload_of(chunks, [*notes, *cluster.fabric.warnings], request.inputs)
