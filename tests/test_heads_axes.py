"""Shapes that could be read in two ways, and targets of which some are missing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import special, stats
from support import noise

import seqjax
from seqjax import baselines, heads

KEY, LENGTHS = jax.random.key(0), np.array([4, 0, 2])
OUTPUTS, TARGETS = noise(3, 4, 2), special.expit(noise(3, 4, 2, seed=1))
TARGETS[0, 1, 0] = TARGETS[0, 2] = TARGETS[2, 0, 1] = np.nan
PRESENT = ~np.isnan(TARGETS)
KNOWN = PRESENT & (np.arange(4) < LENGTHS[:, None])[..., None]

OF_ANY_RANK = {
    "squared_error": lambda x, **padding: heads.squared_error(x, x, **padding),
    "masked_mean": heads.masked_mean,
    "binary_cross_entropy": lambda x, **padding: heads.binary_cross_entropy(x, x, **padding),
    "binary_accuracy": lambda x, **padding: heads.binary_accuracy(x, x, **padding),
    "bernoulli_predict": heads.bernoulli_predict,
    "bernoulli_sample": lambda x, **padding: heads.bernoulli_sample(KEY, x, **padding),
}


@pytest.mark.parametrize("name", OF_ANY_RANK)
@pytest.mark.parametrize("shape", [(4, 10, 3), (4, 10)])
def test_one_length_is_refused_where_the_first_axis_could_be_the_batch(name, shape):
    with pytest.raises(ValueError, match="one integer for each sequence"):
        OF_ANY_RANK[name](jnp.ones(shape), lengths=3)


@pytest.mark.parametrize("padding", [{"lengths": 3}, {"mask": np.arange(4) < 3}], ids=["lengths", "mask"])
def test_pooling_asks_whether_the_first_axis_is_time(padding):
    ys = noise(4, 10, 3)
    with pytest.raises(ValueError, match="batch_ndim"):
        seqjax.pool(ys, **padding)
    np.testing.assert_allclose(seqjax.pool(ys, batch_ndim=0, **padding), ys[:3].mean(0), atol=1e-6)


@pytest.mark.parametrize("xs", [np.ones((4, 10, 3)), np.ones((4, 10), int)], ids=["features", "tokens"])
def test_a_delay_refuses_one_length_for_a_batch(xs):
    with pytest.raises(ValueError, match="one integer for each sequence"):
        baselines.delayed(lambda xs, lengths: xs, xs, delay=1, lengths=3)


def test_a_module_knows_its_feature_axis_and_takes_one_sequence():
    head, targets = seqjax.nn.Bernoulli(2, 2, rngs=nnx.Rngs(0)), OUTPUTS[1] > 0
    whole = head.loss(OUTPUTS[0, :3], targets[:3])
    np.testing.assert_allclose(head.loss(OUTPUTS[0], targets, lengths=3), whole, rtol=1e-6)
    assert not head.predict(OUTPUTS[0], lengths=3)[3].any()


@pytest.mark.parametrize(
    ("head", "of_known"),
    [
        (heads.squared_error, lambda x, y: (x - y) ** 2),
        (heads.binary_cross_entropy, lambda x, y: jnp.logaddexp(0, x) - x * y),
        (lambda x, y, **padding: heads.masked_mean(x + y, **padding), lambda x, y: x + y),
    ],
    ids=["squared_error", "binary_cross_entropy", "masked_mean"],
)
def test_missing_targets_are_left_out_along_with_padding(head, of_known):
    outputs = np.where(KNOWN, OUTPUTS, np.nan)
    value, gradient = jax.jit(jax.value_and_grad(head))(outputs, TARGETS, lengths=LENGTHS, mask=PRESENT)
    expected = jax.jit(jax.value_and_grad(lambda x: of_known(x[KNOWN], TARGETS[KNOWN]).mean()))(OUTPUTS)
    np.testing.assert_allclose(value, expected[0], rtol=1e-5)
    np.testing.assert_allclose(gradient, expected[1], atol=1e-6)


@pytest.mark.parametrize("padding", [{"lengths": LENGTHS, "mask": PRESENT}, {"mask": KNOWN}])
def test_a_mixture_scores_the_marginal_of_the_known_features(padding):
    mixture = heads.Mixture(noise(3, 4, 5), noise(3, 4, 5, 2), noise(3, 4, 5, 2, seed=1) / 2)
    nats = []
    for step in zip(*np.nonzero(KNOWN.any(-1)), strict=True):
        logits, means, log_scales = (part[step] for part in mixture)
        densities = stats.norm.pdf(TARGETS[step], means, np.exp(log_scales))[:, KNOWN[step]].prod(-1)
        nats.append(-np.log(special.softmax(logits) @ densities))
    value, gradient = jax.jit(jax.value_and_grad(heads.mixture_loss))(mixture, TARGETS, **padding)
    np.testing.assert_allclose(value, np.mean(nats), rtol=1e-5)
    assert all(np.isfinite(part).all() for part in gradient)
    np.testing.assert_array_equal(np.any(gradient.means, -2), KNOWN)


@pytest.mark.parametrize(
    ("make", "function"),
    [
        (lambda rngs: seqjax.nn.Bernoulli(2, 2, rngs=rngs), heads.binary_cross_entropy),
        (lambda rngs: seqjax.nn.GaussianMixture(2, 2, 3, rngs=rngs), heads.mixture_loss),
    ],
    ids=["bernoulli", "mixture"],
)
def test_the_modules_leave_out_missing_targets(make, function):
    head, states = make(nnx.Rngs(0)), np.where(KNOWN.any(-1, keepdims=True), OUTPUTS, np.nan)
    loss = nnx.jit(nnx.value_and_grad(lambda head: head.loss(states, TARGETS, lengths=LENGTHS, mask=PRESENT)))
    value, gradient = loss(head)
    np.testing.assert_allclose(value, jax.jit(function)(head(OUTPUTS), TARGETS, mask=KNOWN), rtol=1e-5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


@pytest.mark.parametrize("shape", [(3,), (3, 2), (4, 2), (3, 4, 1)])
def test_a_mask_beside_lengths_must_match_the_leading_axes(shape):
    with pytest.raises(ValueError, match="mask must hold"):
        heads.squared_error(OUTPUTS, OUTPUTS, lengths=LENGTHS, mask=np.ones(shape, bool))


def test_imaginary_parts_are_never_dropped():
    values = jnp.array([3 + 4j, 1j, np.nan])
    assert heads.squared_error(values, jnp.zeros(3), lengths=2) == 13
    assert heads.masked_mean(values, lengths=2) == 1.5 + 2.5j
    with pytest.raises(ValueError, match="real numbers, got complex64"):
        heads.cross_entropy(values, 0)
