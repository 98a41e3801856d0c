"""What is timed: the suites of cases, and the weights and data that every contender gets."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import seqjax
from seqjax.data import dataset_files, read_conllu


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LayerNormLSTM:
    """A cell as a user would write it (Ba et al. 2016). No peer has a kernel for it."""

    input_weights: jax.Array
    recurrent_weights: jax.Array
    bias: jax.Array
    input_gain: jax.Array
    recurrent_gain: jax.Array
    memory_gain: jax.Array

    @classmethod
    def init(cls, key, inputs, hidden):
        plain = seqjax.LSTMCell.init(key, inputs, hidden)
        return cls(*jax.tree.leaves(plain), jnp.ones(4 * hidden), jnp.ones(4 * hidden), jnp.ones(hidden))

    def initial_carry(self, x):
        return (jnp.zeros((*x.shape[:-1], len(self.memory_gain))),) * 2

    def __call__(self, state, x):
        (c, h), norm = state, jax.nn.standardize
        z = (
            norm(x @ self.input_weights) * self.input_gain
            + norm(h @ self.recurrent_weights) * self.recurrent_gain
        )
        i, f, g, o = jnp.split(z + self.bias, 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(norm(c) * self.memory_gain)
        return (c, h), h


CELLS = {
    "LSTM": seqjax.LSTMCell.init,
    "GRU": seqjax.GRUCell.init,
    "layer-norm LSTM": LayerNormLSTM.init,
    "peephole LSTM": functools.partial(seqjax.LSTMCell.init, peepholes=True),
    "reset-before GRU": functools.partial(seqjax.GRUCell.init, reset_after=False),
}
STANDARD = ("LSTM", "GRU")


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    cell: str
    rows: int
    steps: int
    inputs: int
    hidden: int
    layers: int = 1
    bidirectional: bool = False
    lengths: np.ndarray | None = None
    mask: np.ndarray | None = None
    segment_ids: np.ndarray | None = None
    label: str = ""

    @property
    def directions(self):
        return 1 + self.bidirectional

    @property
    def padding(self):
        """The options of `seqjax.scan` that this case sets."""
        return {
            name: value
            for name in ("lengths", "mask", "segment_ids")
            if (value := getattr(self, name)) is not None
        }

    @property
    def real(self):
        """`[rows, steps]`, False at padding."""
        if self.lengths is not None:
            return np.arange(self.steps) < self.lengths[:, None]
        return np.ones((self.rows, self.steps), bool) if self.mask is None else self.mask

    @property
    def layer_inputs(self):
        return [self.inputs] + [self.directions * self.hidden] * (self.layers - 1)

    def flops(self, training):
        """Of the matrix products at real steps. A gradient takes two more products for each."""
        weights = sum((width + self.hidden) * self.hidden for width in self.layer_inputs) * (
            3 + ("LSTM" in self.cell)
        )
        return 2 * weights * self.directions * int(self.real.sum()) * (3 if training else 1)

    def __str__(self):
        notes = [self.label] if self.label else ["bidirectional"] * self.bidirectional + list(self.padding)
        notes += [f"{self.layers} layers"] * (self.layers > 1)
        return f"{self.cell} {(self.rows, self.steps, self.inputs, self.hidden)} {', '.join(notes)}".strip()


class Problem(NamedTuple):
    case: Case
    cells: list  # by layer, then by direction; their leaves are NumPy arrays
    x: np.ndarray  # [rows, steps, inputs]
    cotangent: np.ndarray  # of the outputs; zero at padding, where some peers return junk


def make_problem(case):
    rng = np.random.default_rng(0)

    def cell(width):
        shapes = jax.eval_shape(lambda: CELLS[case.cell](jax.random.key(0), width, case.hidden))
        drawn = jax.tree.map(
            lambda a: (rng.uniform(-1, 1, a.shape) / case.hidden**0.5).astype(np.float32), shapes
        )
        if case.cell == "GRU":  # Flax has no such bias
            drawn.candidate_bias[:] = 0
        return drawn

    cells = [[cell(width) for _ in range(case.directions)] for width in case.layer_inputs]
    x, cotangent = (
        rng.standard_normal((case.rows, case.steps, width), np.float32) * case.real[..., None]
        for width in (case.inputs, case.directions * case.hidden)
    )
    return Problem(case, cells, x, cotangent)


DENSE_SHAPES = [
    (1, 1000, 32, 64),
    (16, 1000, 32, 32),
    (8, 256, 64, 128),
    (32, 128, 128, 256),
    (64, 100, 256, 512),
]


def dense():
    return [Case(cell, *shape) for cell in STANDARD for shape in DENSE_SHAPES]


def short():
    """One short sequence through wide layers, as a deployed model meets them."""
    shapes = [(3, 128, 256), (16, 256, 256), (30, 100, 200), (8, 300, 512), (24, 512, 650), (12, 80, 128)]
    return [
        Case(cell, 1, *shape, layers=1 + (index % 3 == 2), bidirectional=bidirectional)
        for cell in STANDARD
        for index, shape in enumerate(shapes)
        for bidirectional in (False, True)
    ]


def unfused():
    return [Case(cell, *shape) for cell in CELLS if cell not in STANDARD for shape in DENSE_SHAPES[:3]]


def ragged(seed=0):
    """Sentences and words drawn from the English Web Treebank, and utterances of 100 to 400 frames."""
    rng, sentences = np.random.default_rng(seed), read_conllu(dataset_files("ud-english-ewt")["train"])
    words = [word for sentence in sentences for word in sentence.words]
    batches = [
        ("sentences", rng.choice([len(sentence.words) for sentence in sentences], 32), 128, 128),
        ("words", rng.choice(list(map(len, words)), 256), 32, 64),
        ("utterances", rng.integers(100, 401, 8), 40, 128),
    ]
    return [
        Case(
            cell, len(lengths), int(lengths.max()), *widths, bidirectional=True, lengths=lengths, label=label
        )
        for cell in STANDARD
        for label, lengths, *widths in batches
    ]


def drawn(seed, count=16, most_flops=2e10):
    """Shapes that nobody has tuned to, with stacks, directions, lengths, masks and packed segments."""
    rng, cases = np.random.default_rng(seed), []
    while len(cases) < count:
        rows, steps = int(rng.choice([1, 2, 3, 5, 7, 13, 23, 37, 61, 127])), int(10 ** rng.uniform(0, 4))
        inputs, hidden = (int(rng.choice([20, 36, 46, 88, 100, 200, 300, 650])) for _ in range(2))
        padding = [
            {},
            {},
            {"lengths": np.append(steps, rng.integers(1, steps + 1, rows - 1))},
            {"lengths": np.append(steps, rng.integers(1, steps + 1, rows - 1))},
            {"mask": rng.random((rows, steps)) < 0.8},
            {"segment_ids": np.cumsum(rng.random((rows, steps)) < 0.05, axis=1)},
        ][len(cases) % 6]
        layers, bidirectional = int(rng.choice([1, 1, 2, 3])), bool(rng.integers(2))
        case = Case(str(rng.choice(STANDARD)), rows, steps, inputs, hidden, layers, bidirectional, **padding)
        if 0 < case.flops(training=True) < most_flops:
            cases.append(case)
    return cases
