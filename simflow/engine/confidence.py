"""How far to trust a prediction: its validated error, and where it goes beyond measurements."""

from collections.abc import Iterator, Sequence

from simflow.collectives.library import Library
from simflow.hardware.accuracy import BAND_NAMES, Validation, band_of, cluster_kind, validation_of
from simflow.names import Collective
from simflow.results.collectives import OpResult
from simflow.units import counted


def kind_of(library: Library) -> str:
    communicator = library.communicator
    fabric = communicator.router.fabric
    servers = communicator.servers_spanned
    return cluster_kind(fabric.intra, fabric.nic_kind, servers, library.paths.servers)


def expected_error(library: Library, collective: Collective, size_bytes: int) -> float | None:
    known = validation_of(kind_of(library), collective)
    is_alike = library.paths.architecture in known.architectures
    return known.errors[band_of(size_bytes)] if is_alike else None


def beyond_measured(library: Library, ops: Sequence[OpResult]) -> Iterator[str]:
    """For ops of one library that send anything."""
    kind = kind_of(library)
    for collective in dict.fromkeys(op.collective for op in ops):
        known = validation_of(kind, collective)
        if not known.sites:
            yield f"There is no measurement of {collective} on this kind of cluster ({kind})."
        elif gaps := list(_gaps(library, known, [op for op in ops if op.collective is collective])):
            yield (
                f"This goes beyond the measurements of {collective} on this kind of cluster "
                f"({kind}; {counted(known.sites, 'site')}), which have {'; '.join(gaps)}."
            )


def _gaps(library: Library, known: Validation, ops: Sequence[OpResult]) -> Iterator[str]:
    if library.paths.ranks > known.most_gpus:
        yield f"at most {known.most_gpus:,} GPUs"
    if library.paths.architecture not in known.architectures:
        yield f"no GPU like the {library.communicator.router.fabric.gpu_type.name}"
    if bands := sorted(
        {band_of(op.bytes) for op in ops if known.errors[band_of(op.bytes)] is None}
    ):
        yield f"no size of {' or '.join(BAND_NAMES[band] for band in bands)}"
    if algorithms := sorted({op.algorithm for op in ops} - set(known.algorithms)):
        yield f"no run of {' or '.join(algorithms)}"
