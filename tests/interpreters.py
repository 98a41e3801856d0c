"""Checks a kernel against `lax.scan` in Pallas's interpreter: `python interpreters.py cuda|tpu`.

The GPU interpreter gives each warpgroup a thread that blocks, so it needs `PJRT_NPROC=32`.
"""

import collections
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from support import CELLS, assert_close, make_cell, noise, randomized

import seqjax
from seqjax.engine import internals
from seqjax.engine.backends import choice
from seqjax.engine.loop.step import flat, regroup
from seqjax.engine.tracing import jaxprs

# cell, rows, steps, units, precision, tolerance
CASES = {
    "cuda": [
        ("peephole-lstm", 9, 4, 12, None, 2e-5),  # one block; the second tile of rows overlaps the first
        ("gru", 3, 4, 40, "highest", 2e-6),  # a cluster of three, and padded rows and units
        ("reset-before-gru", 5, 3, 32, "BF16_BF16_F32", 1e-2),  # two products a step
        ("slstm", 3, 4, 16, "highest", 2e-5),  # two heads in each direction, as four tracks
    ],
    "tpu": [
        ("peephole-lstm", 9, 37, 12, "highest", 5e-6),  # the second chunk of time is short
        ("LSTMCell", 2, 3, 5, "highest", 2e-6),  # Flax's, whose four products become one
        ("reset-before-gru", 131, 3, 130, None, 1e-2),  # two blocks of rows, and two of lanes
    ],
}


def through(back_end, fun, *args):
    """Runs `fun` with `back_end` traced in place of each loop: no interpreter can start in a lowering."""

    loops = []

    def bind(eqn, values):
        if eqn.primitive.name != "seqjax_loop":
            return internals.bind(eqn, values)
        loops.append(loop := eqn.params["loop"])
        return flat(back_end.run(loop, values[0], regroup(values[1:], loop.inputs)))

    closed = jax.make_jaxpr(fun)(*args)
    results = jax.jit(lambda *leaves: jaxprs.call_closed(closed, leaves, ["jit"], bind))(
        *jax.tree.leaves(args)
    )
    assert len(loops) == 2, "the loop and its gradient must both reach the kernel"
    return results


def gpu_interpreter():
    """It has no copies between blocks, nor weights in registers. Host code stands in for the copies."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from seqjax.engine.backends.pallas.gpu import cluster, tiling

    class HostMailbox(cluster.Mailbox):
        def open(self):
            self.posted = collections.defaultdict(dict)
            self.meetings = collections.defaultdict(lambda: threading.Barrier(self.blocks, timeout=60))

        def gather(self, buffer, _):
            self.pending = buffer, buffer, lambda me: [(b, b) for b in range(self.blocks)]

        def scatter(self, outbox, inbox, _):
            self.pending = (
                outbox,
                inbox,
                lambda me: [((me - d) % self.blocks, me) for d in range(1, self.blocks)],
            )

        def wait(self, count):
            (source, target, senders_and_slots), n = self.pending, self.slot_rows

            def exchange(me, key, values):
                key = tuple(key.tolist())
                self.posted[key][int(me)] = np.array(values)
                self.meetings[key].wait()
                return np.vstack(
                    [self.posted[key][b][s * n : (s + 1) * n] for b, s in senders_and_slots(int(me))]
                )

            key = jnp.stack([*map(jax.lax.axis_index, ("track", "tile", "warpgroup")), count])
            received = jax.ShapeDtypeStruct((n * len(senders_and_slots(0)), target.shape[1]), target.dtype)
            me = jax.lax.axis_index(cluster.AXIS)
            target[: len(received)] = jax.pure_callback(exchange, received, me, key, source[...])

    cluster.Mailbox, tiling.REGISTER_BYTES = HostMailbox, 0
    return plgpu.force_gpu_interpret_mode


def tpu_interpreter():
    from jax.experimental.pallas import tpu as pltpu

    return pltpu.force_tpu_interpret_mode


def cell_of(name, units, seed):
    if name == "slstm":
        return randomized(seqjax.SLSTMCell.init(jax.random.key(0), 3, units, num_heads=2), seed, scale=0.4)
    return (
        make_cell(name, 3, units, seed)
        if name in CELLS
        else getattr(nnx, name)(3, units, rngs=nnx.Rngs(seed))
    )


def check(back_end, interpreter, name, rows, steps, units, precision, tolerance):
    """Both directions and all gradients, with lengths, a mask, segments, and NaN in the padding."""
    options = {
        "lengths": (steps - np.arange(rows)) % (steps + 1),
        "mask": noise(rows, steps, seed=1) < 1.2,
        "segment_ids": np.cumsum(noise(rows, steps, seed=2) > 0.8, 1),
    }
    real = options["mask"] & (np.arange(steps) < options["lengths"][:, None])
    cells = [cell_of(name, units, seed) for seed in (0, 1)]
    xs = np.where(real[..., None], noise(rows, steps, 3), np.nan)

    def gradient(implementation, precision):
        def loss(cells, xs):
            with jax.default_matmul_precision(precision):
                outputs = seqjax.bidirectional(*cells, None, xs, implementation=implementation, **options)
            return sum(jnp.sin(a).sum() for a in jax.tree.leaves(outputs)), outputs

        return jax.grad(loss, (0, 1), has_aux=True)

    with interpreter():
        got = through(back_end, gradient("xla", precision), cells, xs)
    assert_close(got, jax.jit(gradient("scan", None))(cells, xs), tolerance)


if __name__ == "__main__":
    platform = sys.argv[1]
    interpreter = {"cuda": gpu_interpreter, "tpu": tpu_interpreter}[platform]()
    for case in CASES[platform]:
        print(*case, flush=True)
        check(choice.KERNELS[platform], interpreter, *case)
