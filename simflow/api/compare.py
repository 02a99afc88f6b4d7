"""`simflow.compare`."""

from collections.abc import Sequence
from typing import Unpack

from simflow.engine.settings import OnProgress, Settings, ignore_progress
from simflow.errors import InputError
from simflow.files import StrPath
from simflow.measure.diagnosis.comparison import comparison_of
from simflow.measure.logs.measurement import MeasuredSize, Measurement
from simflow.measure.logs.reading import Logs
from simflow.measure.logs.table import time_at
from simflow.measure.runs import Judge, logs_at
from simflow.names import Collective
from simflow.results.measured import Comparison
from simflow.topology.fabric import Fabric
from simflow.topology.formats.host_file import host_names
from simflow.topology.options import FabricOptions
from simflow.units import parse_size


def compare(
    logs: StrPath | Sequence[StrPath] = (),
    fabric: Fabric | None = None,
    settings: Settings | None = None,
    *,
    collective: str | None = None,
    gpus: int | None = None,
    busbw: float | str | None = None,
    size: int | str | None = None,
    hosts: str | Sequence[str] | None = None,
    baseline: StrPath | Sequence[StrPath] | None = None,
    on_progress: OnProgress = ignore_progress,
    **options: Unpack[FabricOptions],
) -> Comparison:
    """Set measured runs beside their simulations, with a verdict and likely causes for each.

    Parameters
    ----------
    logs : Files or folders of nccl-tests text or JSON, of `ib_write_bw` output, or of tables of
        size against time or busbw.
    fabric : By default, each run gets one that is built from what its log states. Where the
        servers have names, each run is simulated on its own hosts.
    settings, on_progress : As for `bench`.
    collective, gpus, **options : These fill in or override what a log states. The options are
        those of `build_fabric`.
    busbw, size : One measured figure in GB/s and its size, in place of logs. `size` also serves a
        table that gives none.
    hosts : Those that should have been tested, as a Slurm host list, a host file or a list.
    baseline : The logs of an earlier scan. `changes` then says what differs.

    Returns
    -------
    A `runs` entry for each run, and the `suspects` that explain the slow ones.

    Raises
    ------
    InputError
        If a log cannot be read, or leaves out something that no argument gives.

    Examples
    --------
    >>> import simflow
    >>> figure = {"busbw": 190, "size": "8G", "collective": "allgather", "gpus": 32}
    >>> simflow.compare(**figure, gpu_type="H100").runs[0].healthy_if[0]
    '--nics-per-server 4 --nic 400Gbps'
    >>> simflow.compare(**figure, gpu_type="H100", nics_per_server=8, nic=400).runs[0].verdict
    'slow'
    """
    if bool(logs) == (busbw is not None):
        cause = "both logs and --busbw were given" if logs else "there is nothing to compare"
        raise InputError(
            cause, "Give either a log, or --busbw with --size, --collective and --gpus"
        )
    if busbw is None:
        read = logs_at(logs, collective, size)
    else:
        read = Logs(measurements=[_figure(str(busbw), size, collective, bool(gpus or fabric))])
    earlier = logs_at(baseline, collective, size) if baseline else None
    judge = Judge(fabric, settings or Settings(), gpus, options)
    return comparison_of(read, judge, on_progress, host_names(hosts) if hosts else (), earlier)


def _figure(
    busbw: str, size: int | str | None, collective: str | None, has_gpus: bool
) -> Measurement:
    size_bytes = parse_size(size or 0)
    if not (size_bytes and collective and has_gpus):
        given = {"--size": size_bytes, "--collective": collective, "--gpus": has_gpus}
        missing = " and ".join(name for name, value in given.items() if not value)
        raise InputError("a busbw alone does not say what was measured", f"Add {missing}")
    sizes = (MeasuredSize(size_bytes, time_at(size_bytes, busbw)),)
    return Measurement("--busbw", None, sizes, Collective.parse(collective), from_busbw=True)
