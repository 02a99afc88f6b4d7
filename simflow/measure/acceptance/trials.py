"""Each run of named hosts as a trial of the parts that it crossed."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median_high
from typing import NamedTuple

from simflow.measure.acceptance.site import NicPlace, Part, Reach, SiteMap
from simflow.measure.logs.measurement import Hop, Measurement
from simflow.measure.logs.reading import Crash
from simflow.measure.runs import JudgedRun
from simflow.names import Collective
from simflow.results.scan_plan import ScanStage
from simflow.topology.cabling.parts import switch_name
from simflow.units import counted, format_size


class RunKind(NamedTuple):
    """Runs of one kind should reach the same bandwidth, whichever hosts they have."""

    hosts: int
    gpus: int
    collective: Collective
    size_bytes: int
    details: Hashable

    def __str__(self) -> str:
        if self.hosts == self.gpus == 2:
            return f"{self.collective} up to {format_size(self.size_bytes)} on pairs of NICs"
        where = {1: "single servers", 2: "pairs of servers"}.get(
            self.hosts, counted(self.hosts, "server")
        )
        return f"{self.collective} up to {format_size(self.size_bytes)} on {where}"


@dataclass(frozen=True, eq=False)
class Trial:
    path: str
    hosts: tuple[str, ...]
    nics: tuple[Part, ...]
    """One for each host, where the run took only one of its GPUs."""
    parts: frozenset[Part]
    reach: Reach
    kind: RunKind | None = None
    """None for a crash that no finished run is like."""
    run: JudgedRun | None = None
    """None for a crash."""
    gbs: float = 0.0
    """The busbw at its largest sizes."""


class Trials:
    """Hosts are spelt as the fabric spells them, where it knows them."""

    def __init__(self, site: SiteMap | None) -> None:
        self._site, self.nic_places = site, dict[Part, NicPlace]()

    def of(self, runs: Sequence[JudgedRun], crashes: Sequence[Crash]) -> list[Trial]:
        named = [run for run in runs if run.measurement.host_of_rank]
        gpu_at = _gpus_by_bus([run.measurement for run in named])
        trials = [self._of_run(run, gpu_at) for run in named]
        kinds = defaultdict(list)
        for kind in dict.fromkeys(trial.kind for trial in trials if trial.kind):
            kinds[kind.hosts, kind.hosts == kind.gpus].append(kind)
        trials += [self._trial(crash.path, crash.hosts, crash.gpus) for crash in crashes]
        # A crash counts against the first kind of test that has its shape.
        return [
            trial
            if trial.kind
            else replace(trial, kind=next(iter(kinds[len(trial.hosts), bool(trial.nics)]), None))
            for trial in trials
        ]

    def _of_run(self, run: JudgedRun, gpu_at: dict[tuple[str, str], int]) -> Trial:
        measurement, curve, judged = run.measurement, run.curve, run.yardstick.judged
        hosts = tuple(dict.fromkeys(measurement.host_of_rank))
        devices = (
            measurement.device_of_rank if len(hosts) == len(measurement.host_of_rank) > 1 else ()
        )
        gpus = [
            gpu_at.get((host, bus), index)
            for host, (index, bus) in zip(hosts, devices, strict=False)
        ]
        trial = self._trial(measurement.path, hosts, gpus, measurement)
        if measurement.failure or measurement.wrong_results:
            return trial
        ranks = curve.library.communicator.ranks
        rates_gbs = (curve.sizes / curve.measured_us)[judged] / 1e3
        details = (
            measurement.device_name,
            ranks,
            measurement.data_type,
            repr(curve.cluster.tuning.algorithms),
        )
        kind = RunKind(
            len(hosts),
            len(measurement.host_of_rank),
            curve.collective,
            int(curve.sizes[-1]),
            details,
        )
        gbs = curve.collective.bus_factor(ranks) * median_high(rates_gbs.tolist())
        return replace(trial, kind=kind, run=run, gbs=gbs)

    def _trial(
        self,
        path: str,
        hosts: Sequence[str],
        gpus: Sequence[int],
        measurement: Measurement | None = None,
    ) -> Trial:
        hosts = tuple(map(self._site.spelling, hosts) if self._site else hosts)
        nics = tuple(self._nic(host, gpu) for host, gpu in zip(hosts, gpus, strict=False))
        reach, crossed = Reach.LEAF, set[Part]()
        servers = [self._site.namer.server_named(host) for host in hosts] if self._site else [None]
        if self._site and len(hosts) > 1 and None not in servers:
            rails = defaultdict(list)
            for nic in (
                nic
                for server in servers
                if not nics
                for nic in self._site.nics(server or 0).values()
            ):
                rails[nic.gpu].append(nic)
            pair = [self.nic_places[nic] for nic in nics if nic in self.nic_places]
            reach, crossed = self._site.crossed([pair] if nics else list(rails.values()))
        elif (
            measurement
            and measurement.planned
            and measurement.planned.stage is ScanStage.ACROSS_LEAVES
        ):
            reach = Reach.POD
        if (
            measurement
            and self._site
            and None not in servers
            and self._is_on_nvlink(measurement, servers)
        ):
            reach, crossed = Reach.NVLINK, set()
        crossed.update(_traced(measurement.routes) if measurement else ())
        parts = frozenset({*(Part("host", (host,), host) for host in hosts), *nics, *crossed})
        return Trial(path, hosts, nics, parts, reach)

    def _is_on_nvlink(self, measurement: Measurement, servers: Sequence[int | None]) -> bool:
        assert self._site
        domains = {self._site.nvlink_domain[server or 0] for server in servers}
        return (
            len(domains) == 1 < len(servers)
            and measurement.nccl_settings.get("NCCL_MNNVL_ENABLE") != "0"
        )

    def _nic(self, host: str, gpu: int) -> Part:
        server = self._site.namer.server_named(host) if self._site else None
        if self._site and server is not None and (place := self._site.nic_of(server, gpu)):
            self.nic_places[part := Part("nic", (self._site.nic_name(place),), host)] = place
            return part
        return Part("nic", (f"{host}:{gpu}",), host)


def _gpus_by_bus(measurements: Sequence[Measurement]) -> dict[tuple[str, str], int]:
    """A process that is shown one GPU calls it device 0, but its PCI address stays true."""
    indexes = {}
    for measurement in sorted(
        measurements, key=lambda each: len(each.host_of_rank) / len({*each.host_of_rank})
    ):
        buses = defaultdict(set)
        for host, (_, bus) in zip(
            measurement.host_of_rank, measurement.device_of_rank, strict=False
        ):
            buses[host].add(bus)
        is_whole = {host: len(own) > 1 for host, own in buses.items()}
        for host, (index, bus) in zip(
            measurement.host_of_rank, measurement.device_of_rank, strict=False
        ):
            if is_whole[host]:
                indexes[host, bus] = index
    return indexes


def _traced(hops: Sequence[Hop]) -> Iterator[Part]:
    """The switches on the routes, and the cables between them. Unmanaged ones share a name."""
    names = [switch_name(hop.description) if hop.is_switch else "" for hop in hops]
    is_ambiguous = len({hop.guid for hop in hops if hop.is_switch}) > len({*names} - {""})
    names = [
        hop.guid if name and is_ambiguous else name for hop, name in zip(hops, names, strict=True)
    ]
    yield from (Part("switch", (name,)) for name in names if name)
    for (before, _), (name, hop) in pairwise(zip(names, hops, strict=True)):
        if before and name:
            ends = sorted((f"{before}:{hop.out_port}", f"{name}:{hop.in_port}"))
            yield Part("cable", ("-".join(ends),))
