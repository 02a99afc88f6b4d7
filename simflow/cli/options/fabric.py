"""The options that describe a fabric."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Option

import simflow
from simflow.cli.options.common import option
from simflow.errors import InputError
from simflow.names import flag

if TYPE_CHECKING:
    from simflow.topology.options import FabricOptions


@dataclass(frozen=True)
class FabricFlags:
    SECTION = "Fabric"

    topo: Annotated[Path | None, option("FILE", "A SimAI topology file, instead of --gpus.")] = None
    gpus: Annotated[int | None, option("N", "GPUs in the fabric.")] = None
    gpu_type: Annotated[
        str | None,
        option(
            "TYPE",
            "V100, A100, A100-40, A800, L40S, H100 (default), H100-PCIe, H100-NVL, H200, H800, "
            "H20, GH200, B200, B300, GB200, GB300, MI250X, MI300X, MI325X, MI355X, 910B or a TOML "
            "file. Its usual server gives the defaults below.",
        ),
    ] = None
    gpus_per_server: Annotated[int | None, option("N", "GPUs in a server.")] = None
    nics_per_server: Annotated[int | None, option("N", "NICs in a server.")] = None
    nic: Annotated[str | None, option("SPEED", "A NIC's line rate: 400Gbps, 50GB/s.")] = None
    nic_kind: Annotated[str | None, option("KIND", "ib, roce, efa, slingshot or tcpx.")] = None
    nvlink: Annotated[
        str | None, option("SPEED", "What a GPU's kernels can send inside the server.")
    ] = None
    intra: Annotated[str | None, option("KIND", "In a server: switch, mesh or pcie.")] = None
    pcie: Annotated[str | None, option("SPEED", "What a GPU's PCIe link carries: 48GB/s.")] = None
    bridge: Annotated[int | None, option("N", "PCIe cards that an NVLink bridge joins.")] = None
    nvlink_domain: Annotated[int | None, option("N", "GPUs that share NVLink.")] = None
    switch_ports: Annotated[int | None, option("N", "Ports of a switch (128).")] = None
    oversubscription: Annotated[
        str | None, option("R", "A leaf's bandwidth down over its bandwidth up (1).")
    ] = None
    tiers: Annotated[
        int | None, option("N", "2 or 3 tiers of switches; by default, the fewest that fit.")
    ] = None
    pod_gpus: Annotated[
        int | None, option("N", "GPUs under one set of spines. A third tier joins the pods.")
    ] = None
    spine_oversubscription: Annotated[
        str | None, option("R", "A spine's bandwidth down over that up to the cores (1).")
    ] = None
    family: Annotated[str | None, option("NAME", "rail (default), non-rail or rail-only.")] = None
    planes: Annotated[
        int | None, option("N", "Split each NIC's speed over this many separate networks.")
    ] = None
    dual_tor: Annotated[
        bool | None,
        Option("--dual-tor", help="Cable each NIC to two leaves; --nic is then a port's speed."),
    ] = None
    dual_plane: Annotated[
        bool | None,
        Option("--dual-plane", help="As --dual-tor, with separate spines for each set of leaves."),
    ] = None
    template: Annotated[
        str | None, option("NAME", "One of SimAI's networks: Spectrum-X, AlibabaHPN or DCN+.")
    ] = None
    sites: Annotated[
        int | None, option("N", "Divide the GPUs among sites, joined by long links.")
    ] = None
    site_links: Annotated[
        int | None, option("N", "Links between two sites; by default a site has one for 8 NICs.")
    ] = None
    site_link_speed: Annotated[
        str | None, option("SPEED", "Of each of those links; by default a NIC port's.")
    ] = None
    site_km: Annotated[float | None, option("KM", "Their length, at 5 us a km (10).")] = None
    site_latency_us: Annotated[float | None, option("US", "Or their one-way latency.")] = None

    @property
    def options(self) -> "FabricOptions":
        """Those given, other than --topo and --gpus."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        return cast("FabricOptions", {k: v for k, v in given.items() if k not in ("topo", "gpus")})

    @property
    def arguments(self) -> list[str]:
        """What gives `run` the same fabric for a workload that states its GPUs."""
        words = []
        for name, value in ({"topo": self.topo} if self.topo else self.options).items():
            words += [flag(name)] if value is True else [flag(name), str(value)]
        return words

    @property
    def inputs(self) -> list[Path]:
        """The files that these options may name."""
        from simflow.topology.formats.sidecar import sidecar_path

        files = [self.topo, Path(sidecar_path(self.topo))] if self.topo else []
        return [*files, Path(self.gpu_type)] if self.gpu_type else files

    def from_file(self) -> "simflow.Fabric | None":
        if self.topo is None:
            return None
        if self.options:
            flags = ", ".join(flag(name) for name in self.options)
            raise InputError(
                f"--topo describes the whole fabric, so {flags} cannot apply", "Drop one"
            )
        return simflow.read_topology(self.topo)

    def fabric(self) -> "simflow.Fabric":
        fabric = self.from_file()
        if fabric is None:
            return simflow.build_fabric(self.required_gpus(), **self.options)
        if self.gpus not in (None, fabric.gpus):
            cause = f"the file has {fabric.gpus} GPUs, but --gpus is {self.gpus}"
            raise InputError(cause, "Drop --gpus", self.topo)
        return fabric

    def required_gpus(self) -> int:
        from simflow.topology.options import usual_gpus

        if self.gpus is not None:
            return self.gpus
        if self.template is None:
            raise InputError("no fabric was given", "Give --gpus N, or --topo FILE")
        return usual_gpus(self.template)
