"""Where two readings of the shapes both fit, `scan` asks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from support import add, assert_close, make_cell, noise

import seqjax


class Sum:
    __call__ = staticmethod(add)
    initial_carry = staticmethod(jnp.zeros_like)


@pytest.mark.parametrize(
    "options",
    [{"mask": np.ones(4, bool)}, {"resets": np.ones(4, bool)}, {"segment_ids": np.arange(4)}, {"lengths": 3}],
    ids=lambda options: next(iter(options)),
)
def test_a_description_of_one_sequence_does_not_make_time_of_a_batch(options):
    xs = noise(4, 4, 3)
    for call in (
        lambda: seqjax.nn.Recurrent(make_cell("lstm", 3, 2))(xs, **options),
        lambda: seqjax.nn.Recurrent([make_cell("gru", 3, 3)] * 2, [make_cell("gru", 3, 3)] * 2)(
            xs, **options
        ),
        lambda: seqjax.nn.Recurrent(Sum())(xs, **options),
        lambda: seqjax.scan(add, jnp.zeros((4, 3)), xs, **options),
    ):
        with pytest.raises(ValueError, match="`batch_ndim=0`"):
            call()


def test_lengths_for_one_of_two_batch_axes_are_read_only_if_that_is_meant():
    model, xs = seqjax.nn.Recurrent(make_cell("gru", 3, 2), implementation="scan"), noise(2, 4, 5, 3)
    with pytest.raises(ValueError, match=r"lengths of shape \(2,\) leaves 2 feature axes"):
        model(xs, lengths=[4, 1])
    assert_close(model(xs, lengths=[4, 4], batch_ndim=1), model(xs.swapaxes(1, 2)).swapaxes(1, 2))


@pytest.mark.parametrize(("batch", "steps"), [((3,), 3), ((4,), 3), ((2, 3), 3)])
def test_sequences_of_numbers_are_not_taken_for_one_of_vectors(batch, steps):
    carry, xs = jnp.zeros(batch), noise(*batch, steps)
    for call in (
        lambda: seqjax.scan(add, carry, xs),
        lambda: seqjax.bidirectional(add, add, (carry, carry), xs),
        lambda: seqjax.stack([add, add], [carry, carry], xs),
        lambda: seqjax.gradient_flow(add, xs, carry=carry),
    ):
        with pytest.raises(ValueError, match=f"ambiguous.*`batch_ndim={len(batch)}`"):
            call()
    assert_close(seqjax.scan(add, carry, xs, batch_ndim=len(batch))[1], xs.cumsum(-1))


def test_a_square_input_is_no_question_for_a_step_that_needs_vectors():
    xs = noise(3, 3)
    assert_close(seqjax.scan(lambda h, x: add(h, x @ jnp.eye(3)), jnp.zeros(3), xs)[1], xs.cumsum(0))


def test_an_error_in_the_step_says_how_the_axes_were_read():
    with pytest.raises(TypeError, match=r"carry of shape \[2\] and x of shape \[3\].*`batch_ndim`"):
        seqjax.scan(add, jnp.zeros(2), noise(4, 3))


class BatchFirst(nnx.RNNCellBase):
    num_feature_axes = 1

    def __init__(self):
        self.linear = nnx.Linear(7, 4, rngs=nnx.Rngs(0))

    def initialize_carry(self, input_shape, rngs=None):
        return jnp.ones((input_shape[0], 4))

    def __call__(self, h, x):
        h = jnp.tanh(self.linear(jnp.concatenate([h, x], axis=1)))
        return h, h


class Broadcasting(BatchFirst):
    """On a bare row it raises nothing, and gives an extra axis."""

    def __call__(self, h, x):
        h = jnp.tanh(h + x @ self.linear.kernel[:3])
        return h, h


@pytest.mark.parametrize("kind", [BatchFirst, Broadcasting])
def test_a_flax_cell_that_reads_its_batch_from_the_first_axis(kind):
    cell, xs = kind(), jnp.asarray(noise(2, 5, 3))
    carry, ys = nnx.RNN(cell)(xs, return_carry=True)
    model = seqjax.nn.Recurrent(cell)
    assert_close(model(xs, return_carry=True), (carry, ys))
    assert_close(model.step(model.initial_carry(xs[:, 0]), xs[:, 0])[1], ys[:, 0])


def test_a_linen_cell_whose_carry_has_its_batch_on_a_later_axis():
    class Layered(linen.RNNCellBase):
        num_feature_axes = 1

        @linen.nowrap
        def initialize_carry(self, key, input_shape):
            return jnp.zeros((2, input_shape[0], 3))

        def __call__(self, h, x):
            return h + x, (h + x)[1]

    xs = noise(4, 5, 3)
    carry, ys = jax.jit(lambda xs: seqjax.scan(Layered().bind({}), None, xs))(xs)
    assert carry.shape == (4, 2, 3)
    assert_close(ys, xs.cumsum(1))
