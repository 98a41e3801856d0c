"""A whole layer's training pass, through `seqjax.nn` and through each package that has the layer."""

import jax
import numpy as np
from flax import nnx

import seqjax
from benchmarks import timing
from benchmarks.layers import peers
from benchmarks.steps import OURS, contender, ways
from benchmarks.steps.matrix_states import SHAPES

PARALLEL = "parallel"
HOPELESS = 10  # times the fastest peer's time
SLOW = 2  # seconds: a call of PyTorch's that takes this long is timed once
CHUNKED_IN_TORCH = ("MLSTM", "Mamba2")
DIFFERENT = [("MLSTM", "jla")]  # see `peers.mlstm_in_jla`


def module_gradient(model):
    graph, state = nnx.split(model)
    return peers.jax_gradient(lambda state, x: nnx.merge(graph, state)(x), state)


def chunks_of(name, package, chunks):
    if package == "jla":
        return (None, chunks[-1]) if name == "Mamba" else chunks
    return chunks if name in CHUNKED_IN_TORCH else (None,)


def way(gradient, x, cotangent):
    """Its results are the outputs and the gradient of x."""
    found = []

    def run():
        found[:] = jax.block_until_ready(gradient(x, cotangent))

    first_call = timing.seconds_of(run)
    return ways.Way(run, [np.asarray(found[0]), np.asarray(found[2])], first_call)


def measure_shape(name, shape, packages, chunks):
    batch, time, heads, size = shape
    options = {} if name == "Mamba" else {"num_heads": heads}
    model = getattr(seqjax.nn, name)(heads * size, heads * size, rngs=nnx.Rngs(0), **options)
    arrays = np.random.default_rng(0).standard_normal((2, batch, time, heads * size), np.float32)
    on_device = [jax.device_put(a) for a in arrays]

    found = {OURS: way(module_gradient(model), *on_device)}
    if name != "SLSTM":
        model.implementation = PARALLEL
        found[f"{OURS}: {PARALLEL}"] = way(module_gradient(model), *on_device)
    once = {}
    for package in packages:
        for chunk in chunks_of(name, package, chunks):
            _, gradient = peers.gradient(name, package, model.cells[0], chunk)
            label = f"{package}: {chunk}"
            found[label] = way(gradient, *(on_device if package == "jla" else arrays))
            error = ways.relative_error(found[label].results, found[OURS].results)
            assert error < 1e-3 or (name, package) in DIFFERENT, f"{label} differs by {error}"
            if package != "jla" and found[label].first_call > SLOW:
                once[label] = found.pop(label).first_call
    seconds = once | timing.in_turns({label: each.run for label, each in found.items()}, rounds=3)
    print(name, shape, {label: round(s * 1e3, 1) for label, s in seconds.items()}, flush=True)
    return {"case": str((batch, time, heads * size)), "training": seconds}


def measure(name, chunks):
    """A row for each shape. A peer that is hopelessly behind another sits the later shapes out."""
    packages, rows = list(peers.PEERS[name]), []
    for shape in SHAPES[::2]:  # many short rows of a narrow layer, and one long row of a wide one
        rows.append(measure_shape(name, shape, packages, chunks))
        seconds = rows[-1]["training"]
        best = {each: min(s for label, s in seconds.items() if contender(label) == each) for each in packages}
        packages = [each for each in packages if best[each] < HOPELESS * min(best.values())]
    return rows
