"""Cells, data and comparisons that several test files use."""

import functools
import re
import runpy
from pathlib import Path

import jax
import numpy as np

import seqjax

CELLS = {
    "tanh": seqjax.RNNCell.init,
    "relu": functools.partial(seqjax.RNNCell.init, activation="relu"),
    "sigmoid": functools.partial(seqjax.RNNCell.init, activation="sigmoid"),
    "lstm": seqjax.LSTMCell.init,
    "peephole-lstm": functools.partial(seqjax.LSTMCell.init, peepholes=True),
    "gru": seqjax.GRUCell.init,
    "reset-before-gru": functools.partial(seqjax.GRUCell.init, reset_after=False),
}


ROOT = Path(__file__).parents[1]


def examples(page, fence="python"):
    """A page's code. That in `py` fences needs a trained model, so its task's tests run it."""
    return "\n".join(re.findall(rf"```{fence}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S))


def run_script(code):
    """Runs `code` in the current folder, and gives its variables."""
    Path("example.py").write_text(code, encoding="utf-8")
    return runpy.run_path("example.py")


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def randomized(tree, seed=0, scale=1.0):
    """New values for every leaf, so that no bias is zero."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([scale * noise(*a.shape, seed=100 * seed + i) for i, a in enumerate(leaves)])


def make_cell(name, inputs, hidden, seed=0):
    shapes = jax.eval_shape(lambda: CELLS[name](jax.random.key(0), inputs, hidden))
    return jax.tree.map(jax.numpy.asarray, randomized(shapes, seed, (inputs + hidden) ** -0.5))


def add(h, x):
    """The one-unit cell that sums its inputs."""
    return h + x, h + x


def assert_close(got, want, tolerance=1e-5):
    """Compares leaf by leaf, relative to each expected leaf's largest finite value, however small.

    So a leaf of zeros is matched exactly. NaN is never close.
    """
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = (np.asarray(each, np.complex128 if np.iscomplexobj(each) else np.float64) for each in (a, b))
        assert a.shape == b.shape
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=False)


def kernels_and_loops(fun, *args):
    """The names of the kernels in the compiled program, and its number of XLA loops."""
    text = jax.jit(fun).lower(*args).compile().as_text()
    return re.findall(r'custom_call_target="(seqjax_\w+)"', text), text.count(" while(")
