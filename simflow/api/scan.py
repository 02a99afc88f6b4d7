"""`simflow.scan`."""

import io
from collections.abc import Sequence
from pathlib import Path

from simflow.errors import InputError
from simflow.files import StrPath, atomic_write, check_outputs
from simflow.measure.acceptance.plan import planned_tests
from simflow.measure.acceptance.site import SiteMap
from simflow.report.scan_files import script_lines, write_table
from simflow.results.acceptance import Scan
from simflow.results.scan_plan import SCAN_LOGS, SCAN_SCRIPT, SCAN_TABLE
from simflow.topology.fabric import Fabric
from simflow.topology.formats.reading import fabric_of_hosts


def scan(
    folder: StrPath,
    fabric: Fabric | None = None,
    *,
    hosts: str | Sequence[str] | None = None,
    rounds: int | None = None,
    gpu_type: str | None = None,
    gpus_per_server: int | None = None,
) -> Scan:
    """Write the tests that accept a cluster, as a table and a Slurm script. It runs nothing.

    Parameters
    ----------
    folder : Where `tests.csv` and `scan.sbatch` go. `compare` later reads the logs from it.
    fabric : One whose servers have names, from `read_topology`. Each NIC is then tested alone.
    hosts : Or only the servers, as a Slurm host list, a host file or a list of names.
    rounds : With `hosts`, how many rounds of pairs: by default 8, or all pairs of up to 16 servers.
    gpu_type, gpus_per_server : With `hosts`, what a server holds.

    Returns
    -------
    The folder's `path`, and how many `rounds` and `tests` there are.

    Raises
    ------
    InputError
        If the servers have no names, or the folder holds the logs of another scan.

    Examples
    --------
    >>> import simflow
    >>> simflow.scan("scan", hosts="node[01-04]").rounds
    5
    """
    if (fabric is None) == (hosts is None):
        raise InputError("a scan needs either a fabric or its hosts", "Give --topo or --hosts")
    if fabric and (rounds or gpu_type or gpus_per_server):
        fix = "Drop --rounds, or give --hosts in place of --topo"
        raise InputError("with a topology, the rounds and the servers follow from it", fix)
    if rounds is not None and rounds < 1:
        raise InputError(f"--rounds is {rounds}", "Give 1 or more")
    site = SiteMap(fabric) if fabric else None
    server = {"gpu_type": gpu_type, "gpus_per_server": gpus_per_server}
    given = {name: value for name, value in server.items() if value is not None}
    fabric = fabric or fabric_of_hosts(hosts or (), None, given)  # type: ignore[arg-type]
    if fabric.names is None:
        raise InputError("its servers have no names", "Name them with --hosts", fabric.path)
    planned = planned_tests(fabric.names.hosts, site, rounds)
    lids = {
        (host, gpu): fabric.names.lids.get(site.nic_name(nic), 0)
        for index, host in enumerate(fabric.names.hosts)
        if site
        for gpu, nic in site.nics(index).items()
    }
    spans_servers = fabric.gpu_type.nvlink_domain is not None or fabric.nvlink_domain is not None
    script = "\n".join(script_lines(planned, fabric.gpus_per_server, lids, spans_servers))
    write_table(planned, table := io.StringIO())
    _write(Path(folder), table.getvalue(), script, fabric.path)
    warnings = list(fabric.warnings)
    if not (site or given):
        warnings.append(f"Assumed {fabric.gpus_per_server} GPUs a server (--gpus-per-server).")
    return Scan(
        path=str(folder),
        rounds=planned[-1].round,
        tests=len(planned),
        hosts=fabric.servers,
        warnings=warnings,
        planned=planned,
    )


def _write(folder: Path, table: str, script: str, source: str | None) -> None:
    table_path, script_path = folder / SCAN_TABLE, folder / SCAN_SCRIPT
    if any((folder / SCAN_LOGS).glob("*")) and not (
        table_path.is_file() and table_path.read_bytes() == table.encode()
    ):
        raise InputError("it holds the logs of another scan", "Choose another folder", folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"cannot make this folder: {error.strerror}"
        raise InputError(cause, "Choose another place", folder) from None
    check_outputs([table_path, script_path], [source])
    with atomic_write(table_path) as table_file, atomic_write(script_path) as script_file:
        table_file.write(table)
        table_file.flush()  # A full disk must show before either file takes its place.
        script_file.write(script)
