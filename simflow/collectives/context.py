"""What an algorithm needs to schedule a collective, and the costs of its messages."""

import math
from typing import NamedTuple

from simflow.collectives.communicator import Communicator
from simflow.collectives.paths import Paths
from simflow.collectives.pattern import HopCost, LibraryCosts
from simflow.collectives.tuning import Tuning
from simflow.hardware.profiles import KernelKind, Profile
from simflow.names import Collective, Protocol

BYTES_PER_US_PER_GBS = 1000.0
_SLOTS = 8
_PAYLOAD_FRACTION = {KernelKind.LL: 8 / 16, KernelKind.LL128: 120 / 128}
_SLOT_BYTES = {Protocol.LL: 32 << 10, Protocol.LL128: 576_000}
_BYTES_PER_CHANNEL = {Protocol.LL: 4096, Protocol.LL128: 5120, Protocol.SIMPLE: 32 << 10}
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
        return _SLOT_BYTES.get(protocol) or self.tuning.buffer_bytes // _SLOTS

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
        return size_bytes / (gbs * self.profile.kernel[kind].channel_factor * BYTES_PER_US_PER_GBS)

    def costs(
        self,
        kind: KernelKind,
        channel_bytes: float,
        end_bytes: float = 0.0,
        passes: int = 1,
        peers: int = 0,
    ) -> LibraryCosts:
        """For messages of which each channel handles `channel_bytes`.

        `end_bytes` are copied before the first message or after the last. A chunk is `passes`
        messages, and a NIC sends only whole chunks.
        `peers` is how many sends the host posts for a GPU.
        """
        profile, tuning = self.profile, self.tuning
        gpu, kernel = profile.gpu[self.paths.architecture], profile.kernel[kind]
        network = profile.network[self.communicator.router.fabric.nic_kind]
        payload = _PAYLOAD_FRACTION.get(kind, 1.0)
        nvlink_efficiency = (
            gpu.nvls_efficiency if kind is KernelKind.NVLS else gpu.nvlink_efficiency
        )
        hop_us = kernel.hop_us + (
            gpu.flag_hop_us if kind in _PAYLOAD_FRACTION else gpu.fence_hop_us
        )
        send_us = kernel.step_us / passes + self.copy_us(kind, channel_bytes)
        held_bytes = channel_bytes * (passes - 1)
        held_us = self.copy_us(kind, held_bytes)
        held_us += held_bytes / (self.paths.nic_gbs * BYTES_PER_US_PER_GBS * payload)
        if channel_bytes * passes > _MOST_EAGER_BYTES:
            held_us += network.rendezvous_us
        host_us = profile.host.launch_us_per_gpu + peers * profile.host.launch_us_per_peer
        return LibraryCosts(
            kind,
            gpu.launch_us + kernel.start_us + self.copy_us(kind, end_bytes),
            HopCost(hop_us, send_us, payload * nvlink_efficiency * kernel.nvlink_factor),
            HopCost(
                hop_us + network.latency_us + kernel.network_hop_us + held_us,
                send_us,
                payload * network.efficiency * kernel.network_factor,
            ),
            0.0 if tuning.cuda_graph else host_us * tuning.gpus_per_thread,
            channel_bytes / (_SLOTS * self._network_slot_bytes(kind)),
        )

    def _network_slot_bytes(self, kind: KernelKind) -> int:
        if kind is KernelKind.P2P:
            return self.tuning.network_chunk_bytes
        return self.slot_bytes(Protocol(kind) if kind in _PAYLOAD_FRACTION else Protocol.SIMPLE)
