"""How far to trust a prediction: its validated error, and where it goes beyond the measurements."""

from collections.abc import Iterator, Sequence

from simflow.collectives.library import Library
from simflow.engine.cluster import Cluster
from simflow.hardware.accuracy import (
    BAND_NAMES,
    ExpectedError,
    Validation,
    band_of,
    cluster_kind,
    undetermined_constants,
    validation_of,
)
from simflow.hardware.profiles import changes_from_built_in
from simflow.names import Algorithm, Collective
from simflow.results.collectives import OpResult
from simflow.topology.faults import DamagedFabric
from simflow.units import counted

_COLLNET = (Algorithm.COLLNET_CHAIN, Algorithm.COLLNET_DIRECT)
_MOST_CABLE_US = 5  # A kilometre of fibre, which is more than any measured cluster has.


def kind_of(library: Library, algorithm: str) -> str:
    communicator, domains = library.communicator, library.paths.servers
    fabric = communicator.router.fabric
    if algorithm in _COLLNET or (algorithm == Algorithm.NVLS and domains > 1):
        return "SHARP"
    return cluster_kind(fabric.intra, fabric.nic_kind, communicator.servers_spanned, domains)


def unmeasured_trait(cluster: Cluster) -> str | None:
    """What sets a whole cluster apart from all that were measured."""
    if isinstance(cluster.fabric, DamagedFabric):
        return "faults"
    if cluster.fabric.cables.latency_us.max(initial=0) > _MOST_CABLE_US:
        return "links this long"
    return None


def expected_error(
    library: Library, collective: Collective, size_bytes: int, algorithm: str
) -> ExpectedError | None:
    known = validation_of(kind_of(library, algorithm), collective)
    if library.paths.architecture not in known.architectures or algorithm not in known.algorithms:
        return None
    return known.error_at(size_bytes, library.paths.ranks)


def beyond_measured(cluster: Cluster, library: Library, ops: Sequence[OpResult]) -> Iterator[str]:
    """For ops of one library that send anything."""
    kinds: dict[tuple[str, Collective], list[OpResult]] = {}
    for op in ops:
        kinds.setdefault((kind_of(library, op.algorithm), op.collective), []).append(op)
    if ops and (trait := unmeasured_trait(cluster)):
        yield f"No measured cluster has {trait}, so no expected error is given."
        kinds = {}
    for (kind, collective), alike in kinds.items():
        known = validation_of(kind, collective)
        if not known.sites:
            yield f"There is no measurement of {collective} on this kind of cluster ({kind})."
        elif gaps := list(_gaps(library, known, alike)):
            yield (
                f"This goes beyond the measurements of {collective} on this kind of cluster "
                f"({kind}; {counted(known.sites, 'site')}), which have {'; '.join(gaps)}."
            )
    tables: tuple[str, ...] = ("host", "kernel", f"gpu.{library.paths.architecture}.")
    tables += (f"network.{cluster.fabric.nic_kind}.",) * (library.paths.servers > 1)
    if keys := [key for key in undetermined_constants() if key.startswith(tables)]:
        changed = changes_from_built_in(cluster.profile)
        if guessed := [key for key in keys if key not in changed and library.paths.ranks > 1]:
            yield f"No published run determines {', '.join(guessed)}. `simflow calibrate` can."


def _gaps(library: Library, known: Validation, ops: Sequence[OpResult]) -> Iterator[str]:
    if library.paths.ranks > known.most_gpus:
        yield f"at most {known.most_gpus:,} GPUs"
    if library.paths.architecture not in known.architectures:
        yield f"no GPU like the {library.communicator.router.fabric.gpu_type.name}"
    if bands := sorted({band_of(op.bytes) for op in ops} - set(known.bands)):
        yield f"no size of {' or '.join(BAND_NAMES[band] for band in bands)}"
    if algorithms := sorted({op.algorithm for op in ops} - set(known.algorithms)):
        yield f"no run of {' or '.join(algorithms)}"
