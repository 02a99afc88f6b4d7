"""What an algorithm needs to schedule a collective, and the costs of its messages."""

import math
from typing import NamedTuple

import numpy as np

from simflow.collectives.communicator import Communicator
from simflow.collectives.paths import Paths
from simflow.collectives.pattern import HopCost, LibraryCosts
from simflow.collectives.tuning import Tuning
from simflow.hardware.gpus import Architecture
from simflow.hardware.profiles import KernelKind, Profile
from simflow.names import Collective, Protocol

BYTES_PER_US_PER_GBS = 1000.0
_SLOTS = 8
_PAYLOAD_FRACTION = {KernelKind.LL: 8 / 16, KernelKind.LL128: 120 / 128}
_SLOT_BYTES = {Protocol.LL: 32 << 10, Protocol.LL128: 576_000}
_BYTES_PER_CHANNEL = {Protocol.LL: 4096, Protocol.LL128: 5120, Protocol.SIMPLE: 32 << 10}
# The share of its steps in which a GPU writes what it receives twice: to its own buffer, and on.
_GATHERING = {Collective.ALLGATHER: 1.0, Collective.BROADCAST: 1.0, Collective.ALLREDUCE: 0.5}
_MOST_EAGER_BYTES = 8 << 10  # Above it, a libfabric transport first asks the receiver.


class Context(NamedTuple):
    communicator: Communicator
    paths: Paths
    tuning: Tuning
    profile: Profile
    collective: Collective
    size_bytes: int

    def slot_bytes(self, protocol: Protocol) -> int:
        """The payload of one slot of a connection's buffer."""
        return _SLOT_BYTES.get(protocol) or self._buffer_bytes // _SLOTS

    @property
    def _buffer_bytes(self) -> int:
        return self.tuning.buffer_bytes or self.paths.plugin.buffer_bytes

    @property
    def network_chunk_bytes(self) -> int:
        """Of a send/recv."""
        paths, tuning = self.paths, self.tuning
        is_doubled = paths.arm_host and paths.architecture is Architecture.BLACKWELL
        is_doubled &= self.profile.version > 1 and not tuning.before(2, 29)
        usual = paths.plugin.network_chunk_bytes or (128 << 10) << is_doubled
        return tuning.network_chunk_bytes or usual

    def channels_used(self, protocol: Protocol, in_ring: bool) -> int:
        """Small messages use few channels, and so few NICs."""
        is_ll = protocol is Protocol.LL
        least = _BYTES_PER_CHANNEL[protocol] * (self.paths.ranks if is_ll and in_ring else 1)
        cell_bytes = (32 << 10 if self.collective.splits_buffer else 16 << 10) // (
            4 if is_ll else 1
        )
        wanted = min(self.size_bytes // least, math.ceil(self.size_bytes / cell_bytes))
        return min(max(wanted, 1), self.paths.channels)

    def copy_us(self, kind: KernelKind, size_bytes: float) -> float:
        """What one channel's thread block needs to move that much."""
        gbs = self.profile.gpu[self.paths.architecture].channel_gbs
        kernel, gathering = self.profile.kernel[kind], _GATHERING.get(self.collective, 0.0)
        copied_bytes = size_bytes * (1 - gathering + gathering / kernel.gather_factor)
        return copied_bytes / (gbs * kernel.channel_factor * BYTES_PER_US_PER_GBS)

    def costs(
        self,
        kind: KernelKind,
        channels: int,
        channel_bytes: float,
        end_bytes: float = 0.0,
        passes: int = 1,
        peers: int = 0,
        in_ring: bool = False,
        turns: float = 1.0,
    ) -> LibraryCosts:
        """For messages of which each channel handles `channel_bytes`.

        `end_bytes` are copied before the first message or after the last. A chunk is `passes`
        messages, and a NIC sends only whole chunks.
        `peers` is how many sends the host posts for a GPU. A channel pays its overhead `turns`
        times for a chunk.

        A fit passes a profile whose constants are arrays, so only arithmetic is done on them.
        """
        profile, host, fabric = self.profile, self.profile.host, self.communicator.router.fabric
        gpu, kernel = profile.gpu[self.paths.architecture], profile.kernel[kind]
        network, payload = profile.network[fabric.nic_kind], _PAYLOAD_FRACTION.get(kind, 1.0)
        nvlink_efficiency = (
            gpu.nvls_efficiency if kind is KernelKind.NVLS else gpu.nvlink_efficiency
        )
        pcie_over_nic = fabric.gpu_type.pcie / 8 / self.paths.nic_gbs
        nic_efficiency = np.minimum(network.efficiency, network.pcie_share * pcie_over_nic)
        hop_us = kernel.hop_us + (
            gpu.flag_hop_us if kind in _PAYLOAD_FRACTION else gpu.fence_hop_us
        )
        send_us = kernel.step_us * turns / passes + self.copy_us(kind, channel_bytes)
        held_us = self._held_us(kind, channel_bytes, passes)
        start_us = gpu.launch_us + kernel.start_us + channels * host.start_us_per_channel
        host_us = (
            host.launch_us_per_gpu
            + peers * host.launch_us_per_peer
            + channels * host.launch_us_per_channel
        )
        return LibraryCosts(
            kind,
            start_us + self.copy_us(kind, end_bytes),
            HopCost(hop_us, send_us, payload * nvlink_efficiency * kernel.nvlink_factor),
            HopCost(
                hop_us + network.latency_us + kernel.network_hop_us + held_us,
                np.maximum(send_us, self._late_us) if in_ring else send_us,
                payload * nic_efficiency * kernel.network_factor,
            ),
            0.0 if self.tuning.cuda_graph else host_us * self.tuning.gpus_per_thread,
            channel_bytes / (_SLOTS * self._network_slot_bytes(kind)),
        )

    def _held_us(self, kind: KernelKind, channel_bytes: float, passes: int) -> float:
        """What a message waits at a NIC: for the rest of its chunk, and then for the proxy."""
        rest_bytes, chunk_bytes = channel_bytes * (passes - 1), channel_bytes * passes
        wire_gbs = self.paths.nic_gbs * _PAYLOAD_FRACTION.get(kind, 1.0)
        network = self.profile.network[self.communicator.router.fabric.nic_kind]
        return (
            self.copy_us(kind, rest_bytes)
            + rest_bytes / (wire_gbs * BYTES_PER_US_PER_GBS)
            + network.rendezvous_us * (chunk_bytes > _MOST_EAGER_BYTES)
            + self.profile.host.flag_check_us_per_kib * chunk_bytes / 1024 * (kind is KernelKind.LL)
        )

    @property
    def _late_us(self) -> float:
        """A ring's step waits for its slowest hop, and the more servers, the likelier that one of
        their proxy threads runs late. Two servers show none of this."""
        host, servers = self.profile.host, max(self.paths.servers - 2, 0)
        return host.late_us * (1 - (1 - host.late_share) ** servers)

    def _network_slot_bytes(self, kind: KernelKind) -> int:
        if kind is KernelKind.P2P:
            return self.network_chunk_bytes
        return self.slot_bytes(Protocol(kind) if kind in _PAYLOAD_FRACTION else Protocol.SIMPLE)
