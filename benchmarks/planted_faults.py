"""A made-up InfiniBand cluster with planted faults: its dump, and the logs of a scan on it.

The bandwidths come from a few lines here and not from simflow's engine, so that `compare` is not
tested against itself.
"""

import csv
import random
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

NIC_GBS, NVLINK_GBS, NVLS_GBS = 47.5, 340.0, 475.0
RING_GBS, ALLTOALL_GBS = 370.0, 82.0  # With eight NICs.
FAULT_KINDS = ("host", "nic", "uplinks", "spine")


@dataclass
class Site:
    """Rail-optimised, in two tiers. `speed` has what is left of each faulty part, by its name."""

    servers: int = 128
    per_leaf: int = 32
    spines: int = 16
    nics: int = 8
    uplinks: int = 32
    is_adaptive: bool = False
    """Whether a leaf spreads its traffic. If not, the destination's port picks the uplink."""
    speed: dict[str, float] = field(default_factory=dict)

    def host(self, server):
        return f"node{server + 1:04}"

    def leaf(self, server, nic):
        return f"leaf{server // self.per_leaf + 1:02}-{nic}"

    def spine(self, uplink):
        return f"spine{uplink % self.spines + 1:02}"

    def nic(self, server, nic):
        return f"{self.host(server)}:mlx5_{nic}"

    def plant(self, kind, chance):
        """Slow one part to between 25% and 60%. Returns it as `compare` should name it."""
        server, nic = chance.randrange(self.servers), chance.randrange(self.nics)
        named_as, name = {
            "host": ("host", self.host(server)),
            "nic": ("nic", self.nic(server, nic)),
            "uplinks": ("switch", self.leaf(server, nic)),
            "spine": ("switch", self.spine(chance.randrange(self.spines))),
        }[kind]
        self.speed[name] = chance.uniform(0.25, 0.6)
        return named_as, name

    def _leaves(self):
        firsts = range(0, self.servers, self.per_leaf)
        return [self.leaf(server, nic) for server in firsts for nic in range(self.nics)]

    def cables(self):
        """Each as two ends of a device's name and a port."""
        for server in range(self.servers):
            for nic in range(self.nics):
                yield (
                    (self.nic(server, nic), 1),
                    (self.leaf(server, nic), server % self.per_leaf + 1),
                )
        for index, leaf in enumerate(self._leaves()):
            for uplink in range(self.uplinks):
                yield self._uplink(index, leaf, uplink)

    def _uplink(self, index, leaf, uplink):
        port = index * -(-self.uplinks // self.spines) + uplink // self.spines + 1
        return (leaf, self.per_leaf + uplink + 1), (self.spine(uplink), port)

    def write_logs(self, scan, seed=0, noise=0.05, traces=True):
        """One for each test in the scan's table. A part whose speed is 0 hangs its tests."""
        chance = random.Random(seed)
        tests = list(csv.DictReader(Path(scan, "tests.csv").read_text().splitlines()))
        for test in tests:
            test["servers"] = [int(host[4:]) - 1 for host in test["hosts"].split()]
            gpus = [] if test["gpus"] == "all" else map(int, test["gpus"].split())
            test["ends"] = list(zip(test["servers"], gpus, strict=False))
        load = Counter(
            (test["round"], link) for test in tests for link, _ in self._links(test["ends"])
        )
        Path(scan, "logs").mkdir(exist_ok=True)
        for test in tests:
            gbs = self._gbs(test, load) * chance.gauss(1, noise)
            ranks = test["ends"] or [(s, gpu) for s in test["servers"] for gpu in range(self.nics)]
            sizes = [size << (29 if test["ends"] else 31) for size in (1, 2, 4)]
            text = log_text(
                [(self.host(s), gpu) for s, gpu in ranks], gbs, sizes, test["collective"]
            )
            if traces and test["stage"] == "across_leaves":
                text += self._trace(*test["ends"]) + self._trace(*test["ends"][::-1])
            Path(scan, test["log"]).write_text(text)

    def _links(self, ends):
        """The uplinks that a pair's two directions use, each with its capacity in NICs."""
        if not ends or len({self.leaf(*end) for end in ends}) == 1:
            return
        spines = [self.speed.get(self.spine(uplink), 1) for uplink in range(self.uplinks)]
        for source, target in (ends, ends[::-1]):
            uplink = target[0] % self.per_leaf % self.uplinks
            for way, leaf in (("up", self.leaf(*source)), ("down", self.leaf(*target))):
                own = [min(self.speed.get(leaf, 1), spine) for spine in spines]
                yield (
                    ((way, leaf), sum(own))
                    if self.is_adaptive
                    else ((way, leaf, uplink), own[uplink])
                )

    def _gbs(self, test, load):
        servers, ends = test["servers"], test["ends"]
        left = [self.speed.get(self.host(server), 1) for server in servers]
        if len(servers) == 1:  # A slow host is slow on the network alone, which is harder to find.
            return (NVLS_GBS if self.nics == 8 else NVLINK_GBS) * (left[0] > 0)
        nics = ends or [(server, nic) for server in servers for nic in range(self.nics)]
        left += [self.speed.get(self.nic(*end), 1) for end in nics]
        if ends:
            shares = [room / load[test["round"], link] for link, room in self._links(ends)]
            return NIC_GBS * min(left + shares)
        if len({self.leaf(server, 0) for server in servers}) > 1 and not self.is_adaptive:
            left += [self.speed.get(self.leaf(*end), 1) for end in nics]
        whole_gbs = RING_GBS if test["collective"] == "allreduce" else ALLTOALL_GBS
        return min(left) * whole_gbs * self.nics / 8

    def _trace(self, source, target):
        """As ibtracert prints it: the static route, even where routing is adaptive."""
        uplink, leaves = target[0] % self.per_leaf % self.uplinks, self._leaves()
        (near, out), (spine, into) = self._uplink(
            leaves.index(self.leaf(*source)), self.leaf(*source), uplink
        )
        (far, last), (_, down) = self._uplink(
            leaves.index(self.leaf(*target)), self.leaf(*target), uplink
        )
        hops = [(1, near, source[0] % self.per_leaf + 1), (out, spine, into), (down, far, last)]
        lines = [
            f'[{port}] -> switch port {{0x{_guid(name)}}}[{entry}] lid 1-1 "{_description(name)}"'
            for port, name, entry in hops
        ]
        name, port = self.nic(*target), target[0] % self.per_leaf + 1
        lines.append(f'[{port}] -> ca port {{0x{_guid(name)}}}[1] lid 2-2 "{_description(name)}"')
        return "\n".join([*lines, ""])


def _guid(name):
    return f"{random.Random(name).getrandbits(64):016x}"


def _description(name):
    return name.replace(":", " ") if ":" in name else f"MF0;{name}:MQM9700/U1"


def dump_text(cables, speeds=None):
    """As ibnetdiscover prints them. A name with a colon is a NIC's. `speeds` are by first end."""
    ports = {}
    for cable in cables:
        speed = (speeds or {}).get(cable[0], "4xNDR")
        for (name, port), far in (cable, cable[::-1]):
            ports.setdefault(name, []).append((port, *far, speed))
    lids = {name: number for number, name in enumerate(ports, 1)}
    ids = {name: f'"{"H" if ":" in name else "S"}-{_guid(name)}"' for name in ports}
    lines = []
    for name, own in ports.items():
        kind = "Ca\t1" if ":" in name else "Switch\t64"
        lines += ["", f'{kind} {ids[name]}\t\t# "{_description(name)}"']
        for port, peer, peer_port, speed in sorted(own):
            lid = f"lid {lids[name]} lmc 0 " * (":" in name)
            remark = f'{lid}"{_description(peer)}" lid {lids[peer]} {speed}'
            lines.append(f"[{port}]\t{ids[peer]}[{peer_port}]\t\t# {remark}")
    return "\n".join([*lines, ""])


def log_text(ranks, busbw_gbs, sizes, collective="allreduce", device="NVIDIA H100 80GB HBM3"):
    """As nccl-tests prints it, for ranks given as a host and a GPU. At 0 GB/s it hangs."""
    count, is_reduced = len(ranks), collective == "allreduce"
    factor = (count - 1) / count * (2 if is_reduced else 1)
    lines = [
        f"# Collective test starting: {'all_reduce' if is_reduced else collective}_perf",
        f"# nThread 1 nGpus 1 minBytes {sizes[0]} maxBytes {sizes[-1]} step: 2(factor) "
        "warmup iters: 5 iters: 20 agg iters: 1 validation: 1 graph: 0",
        "# Using devices",
    ]
    for rank, (host, gpu) in enumerate(ranks):
        place = f"on {host} device {gpu:2} [0000:{0x18 + 16 * gpu:02x}:00]"
        lines.append(f"#  Rank {rank:2} Group  0 Pid {4000 + rank} {place} {device}")
    lines.append("#  size  count  type  redop  root" + "  time  algbw  busbw  #wrong" * 2)
    for size in sizes if busbw_gbs else ():
        algbw = busbw_gbs / factor
        half = f"  {size / algbw / 1e3:.1f}  {algbw:.2f}  {busbw_gbs:.2f}  0"
        elements, redop = (size // 4, "sum") if is_reduced else (size // 4 // count, "none")
        lines.append(f"  {size}  {elements}  float  {redop}  -1{half * 2}")
    footer = ["# Out of bounds values : 0 OK", f"# Avg bus bandwidth    : {busbw_gbs:.2f}"]
    return "\n".join([*lines, *footer * bool(busbw_gbs), ""])
