"""What a cluster that beats its simulation probably is."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from simflow.errors import InputError
from simflow.hardware.gpus import catalogue, gpu_type_of_device
from simflow.measure.curve import Curve
from simflow.measure.diagnosis.candidates import nics_per_server
from simflow.measure.diagnosis.faults import rebuilt
from simflow.measure.diagnosis.verdict import judged_part
from simflow.measure.logs.measurement import Measurement
from simflow.measure.setup import Setup
from simflow.names import Intra, NicKind, Routing, flag
from simflow.topology.generate import build_fabric
from simflow.topology.links import Tier

_MOST_ERROR = 0.15
_MOST_NAMED = 3


def better_hardware(measurement: Measurement, setup: Setup, curve: Curve) -> str:
    errors = {
        flags: float(np.median(other.errors()))
        for flags, other in _alternatives(measurement, setup, judged_part(curve))
    }
    matching = sorted((f for f in errors if errors[f] <= _MOST_ERROR), key=errors.__getitem__)
    if not matching:
        return (
            "The hardware is probably better than was simulated, but no single option matches. "
            "Describe it with the fabric options, or fit it with simflow calibrate."
        )
    return (
        "The hardware is probably better than was simulated: the largest sizes match "
        f"{', or '.join(matching[:_MOST_NAMED])}."
    )


def _alternatives(
    measurement: Measurement, setup: Setup, curve: Curve
) -> Iterator[tuple[str, Curve]]:
    tuning = curve.cluster.tuning
    if (curve.cluster.router.links.tier == Tier.UPLINK).any():
        yield "--routing adaptive", rebuilt(curve, routing=Routing.ADAPTIVE)
    if curve.library.communicator.spans_domains and setup.fabric.nic_kind is NicKind.IB:
        sharp = rebuilt(curve, tuning=replace(tuning, sharp=True))
        yield "--nccl NCCL_COLLNET_ENABLE=1 (SHARP)", sharp
    if setup.options is None:
        return
    for name, value in _upgrades(measurement, setup, curve):
        options: dict[str, Any] = {**setup.options, name: value}
        with suppress(InputError):
            fabric = build_fabric(setup.fabric.gpus, **options)
            yield f"{flag(name)} {value}", rebuilt(curve, fabric)


def _upgrades(measurement: Measurement, setup: Setup, curve: Curve) -> Iterator[tuple[str, object]]:
    fabric = setup.fabric
    if curve.library.communicator.spans_domains:
        for factor in (2, 4, 8):
            if (gbps := factor * 8 * curve.library.paths.nic_gbs) <= 800:
                yield "nic", f"{gbps:g}Gbps"
            if (nics := factor * nics_per_server(curve)) <= 2 * fabric.gpu_type.gpus_per_server:
                yield "nics_per_server", nics
        if fabric.gpu_type.nvlink_domain:
            yield "nvlink_domain", fabric.gpus
    if fabric.intra is not Intra.SWITCH:
        yield "intra", Intra.SWITCH
    if gpu_type_of_device(measurement.device_name or "") is None:
        # The first of the types that have the same NVLink stands for them all.
        for gpu in {gpu.nvlink: gpu for gpu in reversed(catalogue().values())}.values():
            if gpu.nvlink > fabric.gpu_type.nvlink:
                yield "gpu_type", gpu.name
