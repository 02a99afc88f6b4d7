"""The options that describe a fabric."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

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

    topo: Annotated[
        Path | None,
        option(
            "FILE",
            "Instead of --gpus: a SimAI topology, the output of ibnetdiscover or iblinkinfo, or "
            "Slurm's topology.conf.",
        ),
    ] = None
    hosts: Annotated[
        str | None, option("LIST", "The GPU servers by name: node[01-16], or a host file.")
    ] = None
    server_topo: Annotated[
        Path | None, option("FILE", "Pairs GPUs with NICs: nvidia-smi topo -m, or NCCL's XML.")
    ] = None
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
    fill_ports: Annotated[
        bool | None,
        Option(
            "--fill-ports", help="Wire as vendors do: parallel cables, and the fewest switches."
        ),
    ] = None
    oversubscription: Annotated[
        str | None, option("R", "A leaf's bandwidth down over its bandwidth up (1).")
    ] = None
    tiers: Annotated[
        int | None, option("N", "2 or 3 tiers of switches; by default, the fewest that fit.")
    ] = None
    pod_gpus: Annotated[
        int | None, option("N", "GPUs under one set of spines, or in a dragonfly's group.")
    ] = None
    spine_oversubscription: Annotated[
        str | None, option("R", "A spine's bandwidth down over that up to the cores (1).")
    ] = None
    family: Annotated[
        str | None, option("NAME", "rail (default), non-rail, rail-only or dragonfly.")
    ] = None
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
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def options(self) -> "FabricOptions":
        """Those that are left for a command to apply. A file or names give a whole fabric."""
        return {} if self.topo or self.hosts else self._hardware

    @property
    def _hardware(self) -> "FabricOptions":
        others = ("topo", "gpus", "hosts", "server_topo")
        return cast("FabricOptions", {k: v for k, v in self.given.items() if k not in others})

    @property
    def arguments(self) -> list[str]:
        """What gives another command the same fabric, if that knows the number of GPUs."""
        words = []
        for name, value in self.given.items():
            words += [flag(name), str(value)][: 0 if name == "gpus" else 1 if value is True else 2]
        return words

    @property
    def inputs(self) -> list[Path]:
        """The files that these options may name."""
        from simflow.topology.formats.sidecar import sidecar_path

        files = [self.topo, Path(sidecar_path(self.topo))] if self.topo else []
        others = (self.gpu_type, self.server_topo, self.hosts)
        return files + [Path(each) for each in others if each and os.path.exists(each)]  # noqa: PTH110

    def from_file(self) -> "simflow.Fabric | None":
        """Or from --hosts, which fixes the fabric's size as a file does."""
        if self.topo:
            return simflow.read_topology(
                self.topo, hosts=self.hosts, server_topo=self.server_topo, **self._hardware
            )
        if self.server_topo:
            raise InputError("--server-topo names the NICs of a file", "Add --topo, or drop it")
        if self.hosts is None:
            return None
        from simflow.topology.formats.reading import fabric_of_hosts

        return fabric_of_hosts(self.hosts, self.gpus, self._hardware)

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
