"""Copies between the shared memories of a cluster's blocks.

Pallas's own `async_store_smem` has every thread signal every peer. Here one instruction sends a block's whole
message to a peer, which Pallas has no word for, so this file writes the few lines of PTX itself.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic.gpu.utils import inline_ptx, memref_ptr  # type: ignore[attr-defined]
from jax.experimental.pallas import mosaic_gpu as plgpu

AXIS = "block"
SCALAR = plgpu.Layout.WG_SPLAT(())

_INITIALIZE = """{
  .reg .pred first; .reg .b32 thread;
  mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
  @first mbarrier.init.shared::cta.b64 [$0], 1;
  fence.mbarrier_init.release.cluster;
  barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;
}"""
_EXPECT = """{{
  .reg .pred first; .reg .b32 thread;
  mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
  @first mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};
}}"""
# Warp w sends to the block that is `distance + w` further round the cluster.
_SEND = """{{
  .reg .pred sends; .reg .b32 distance, me, peer, from, to, arrived;
  mov.u32 distance, %tid.x; shr.u32 distance, distance, 5; shfl.sync.idx.b32 distance, distance, 0, 31, -1;
  add.u32 distance, distance, {distance};
  mov.u32 me, %cluster_ctarank; add.u32 peer, me, distance; rem.u32 peer, peer, {blocks};
  mad.lo.u32 from, {source_slot}, {size}, $0;
  sub.u32 to, distance, 1; mad.lo.u32 to, {target_slot}, {size}, $1;
  mapa.shared::cluster.u32 to, to, peer; mapa.shared::cluster.u32 arrived, $2, peer;
  elect.sync _|sends, -1; setp.lt.and.u32 sends, distance, {blocks}, sends;
  @sends cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes
    [to], [from], {size}, [arrived];
}}"""
_WAIT = """{
  .reg .pred done;
  again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
  @!done bra again;
}"""


@dataclasses.dataclass
class Mailbox:
    """Once a step, each block sends every other block one slot, a run of `slot_rows` rows, of a buffer.

    Attributes:
        arrived: counts the bytes that have reached this block.
        free: a barrier of the whole cluster, which is passed once every block has read its messages.
    """

    blocks: int
    warpgroups: int
    slot_rows: int
    arrived: Any
    free: Any

    @staticmethod
    def scratch(warpgroups: int) -> dict[str, Any]:
        free = plgpu.ClusterBarrier(collective_axes=(AXIS,), num_arrivals=warpgroups)
        return {"arrived": plgpu.SMEM((2,), jnp.int32), "free": free}

    def open(self) -> None:
        """Sets up `arrived`, and waits until every block has."""

        @plgpu.inline_mgpu(arg_types=[plgpu.RefType()])
        def initialize(_: Any, arrived: Any) -> None:
            inline_ptx(_INITIALIZE, memref_ptr(arrived), convergent=True)

        initialize(self.arrived)

    def gather(self, buffer: Any, transforms: tuple[Any, ...]) -> None:
        """Starts to copy this block's slot to the same place in every other block."""
        self._send(buffer, buffer, transforms, "me", "me")

    def scatter(self, outbox: Any, inbox: Any, transforms: tuple[Any, ...]) -> None:
        """Starts to copy slot b of `outbox` to block b, whose `inbox` has a slot for each other block."""
        self._send(outbox, inbox, transforms, "peer", "to")

    def _send(self, source: Any, target: Any, transforms: tuple[Any, ...], *slots: str) -> None:
        size = self.slot_rows * math.prod(source.shape[1:]) * source.dtype.itemsize
        fields = {"size": size, "blocks": self.blocks, "source_slot": slots[0], "target_slot": slots[1]}

        @plgpu.inline_mgpu(arg_types=[plgpu.RefType(transforms)] * 2 + [plgpu.RefType()])
        def send(_: Any, *refs: Any) -> None:
            pointers = [memref_ptr(ref) for ref in refs]
            for distance in range(1, self.blocks, 4 * self.warpgroups):
                inline_ptx(_SEND.format(distance=distance, **fields), *pointers, convergent=True)
            inline_ptx(_EXPECT.format(size=size * (self.blocks - 1)), pointers[2])

        send(source, target, self.arrived)

    def wait(self, count: Array) -> None:
        """Returns when all messages are here. `count` is the number of earlier waits."""

        @plgpu.inline_mgpu(arg_types=[plgpu.RefType(), SCALAR])
        def wait(_: Any, arrived: Any, parity: Any) -> None:
            inline_ptx(_WAIT, memref_ptr(arrived), parity.registers.item())

        wait(self.arrived, jax.lax.bitwise_and(count, jnp.int32(1)))

    def release(self) -> None:
        """Says that this block has read its messages."""
        plgpu.barrier_arrive(self.free)

    def acquire(self) -> None:
        """Waits until every block has: the last messages may then be overwritten, here and there."""
        plgpu.barrier_wait(self.free)
