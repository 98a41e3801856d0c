"""What all head modules share, and the distributions of the step-wise ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit, softmax
from support import assert_close, noise

from seqjax import heads
from seqjax.nn.heads import CRF, CTC, Bernoulli, Categorical, GaussianMixture

KEY, LENGTHS = jax.random.key(0), np.array([4, 0, 2])
REAL = np.arange(4) < LENGTHS[:, None]
STATES, LABELS, VECTORS = noise(3, 4, 5), np.int32(noise(3, 4) > 0), noise(3, 4, 2)
MODULES = {
    "categorical": (lambda rngs: Categorical(5, 3, rngs=rngs), LABELS, {}),
    "bernoulli": (lambda rngs: Bernoulli(5, 3, rngs=rngs), np.float32(noise(3, 4, 3) > 0), {}),
    "mixture": (lambda rngs: GaussianMixture(5, 2, 3, rngs=rngs), VECTORS, {}),
    "crf": (lambda rngs: CRF(5, 3, allowed=heads.bio_transitions(["O", "B", "I"]), rngs=rngs), LABELS, {}),
    "ctc": (
        lambda rngs: CTC(5, 3, blank=2, rngs=rngs),
        LABELS,
        {"label_lengths": LENGTHS // 2, "warn": False},
    ),
}


def everything(name):
    """A function of states and targets that uses each of a head's methods."""
    make, _, options = MODULES[name]
    head = make(nnx.Rngs(0))
    graph, parameters, rest = nnx.split(head, nnx.Param, ...)

    def loss(parameters, states, targets):
        return nnx.merge(graph, parameters, rest).loss(states, targets, lengths=LENGTHS, **options)

    return lambda states, targets: (
        jax.value_and_grad(loss, (0, 1))(parameters, states, targets),
        head.predict(states, lengths=LENGTHS, **({"beam_size": 2} if name == "ctc" else {})),
        head.sample(KEY, states, lengths=LENGTHS),
    )


def spoiled(array):
    array = array.copy()
    array[~REAL] = -100 if array.dtype.kind == "i" else np.nan
    return array


@pytest.mark.parametrize("name", MODULES)
def test_padding_reaches_nothing_and_the_head_lowers_for_accelerators(name):
    function, targets = jax.jit(everything(name)), MODULES[name][1]
    clean = function(STATES, targets)
    assert_close(function(spoiled(STATES), spoiled(targets)), clean, 0)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(jax.device_get(clean[0])))
    assert name == "ctc" or not np.asarray(clean[1:])[:, ~REAL].any()
    for platform in ("cuda", "tpu"):
        assert (
            "dot_general" in function.trace(STATES, targets).lower(lowering_platforms=(platform,)).as_text()
        )


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
def test_a_head_takes_a_sharded_batch(name, kind):
    make, targets, _ = MODULES[name]
    head, rows = make(nnx.Rngs(0)), jax.P("rows")
    mesh = jax.make_mesh((3,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:3])

    def use(states, targets, lengths):
        gradient = jax.grad(head.loss)(states, targets, lengths=lengths)
        return gradient, head.sample(KEY, states, lengths=lengths)

    with jax.set_mesh(mesh):
        use = use if kind == "explicit" else jax.shard_map(use, in_specs=rows, out_specs=rows)
        results = jax.eval_shape(use, *jax.device_put((STATES, targets, LENGTHS), rows))
    assert {leaf.sharding.spec[0] for leaf in jax.tree.leaves(results)} == {"rows"}


def torch_mixture(torch, outputs):
    means, raw = (half.unflatten(-1, (3, 2)) for half in outputs[..., 3:].chunk(2, -1))
    normal = torch.distributions.Independent(torch.distributions.Normal(means, 0.1 + raw.exp()), 1)
    return torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(logits=outputs[..., :3]), normal
    )


def test_mixture_loss_gradient_and_mean_are_pytorchs(torch):
    def loss(outputs):
        mixture = heads.gaussian_mixture(outputs, 3, min_scale=0.1)
        return heads.mixture_loss(mixture, spoiled(VECTORS), mask=REAL), heads.mixture_predict(
            mixture, mask=REAL
        )

    outputs = torch.tensor(noise(3, 4, 15), requires_grad=True)
    expected = -torch_mixture(torch, outputs).log_prob(torch.tensor(VECTORS))[torch.tensor(REAL)].mean()
    expected.backward()
    mean = torch_mixture(torch, outputs).mean.detach().numpy() * REAL[..., None]
    got = jax.jit(jax.value_and_grad(loss, has_aux=True))(spoiled(noise(3, 4, 15)))
    assert_close(got, (expected.item(), mean, outputs.grad.numpy()))


def test_a_collapsed_component_has_a_bounded_loss():
    def loss(outputs):
        return heads.mixture_loss(heads.gaussian_mixture(outputs, 1), jnp.zeros((1, 1)))

    got = jax.jit(jax.value_and_grad(loss))(np.array([[0.0, 0.0, -1e4]]))
    assert_close(got, (np.log(1e-3 * np.sqrt(2 * np.pi)), np.zeros((1, 3))))


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_samples_follow_their_distribution(temperature):
    logits = np.tile(np.float32([0, 1]), (20_000, 1))
    means, scales = np.float32([[-20, 1], [20, 2]]), np.float32([[1, 2], [3, 0.5]])
    mixture = heads.Mixture(logits, *(np.tile(a, (20_000, 1, 1)) for a in (means, np.log(scales))))
    classes, bits, vectors = (
        np.asarray(jax.jit(sample)(KEY, parameters, temperature=temperature))
        for sample, parameters in [
            (heads.categorical_sample, logits),
            (heads.bernoulli_sample, logits),
            (heads.mixture_sample, mixture),
        ]
    )
    second, p = vectors[:, 0] > 0, softmax(logits[0] / temperature)
    np.testing.assert_allclose([classes.mean(), second.mean()], p[1], atol=0.01)
    np.testing.assert_allclose(bits.mean(0), expit(logits[0] / temperature), atol=0.01)
    for component, drawn in enumerate([vectors[~second], vectors[second]]):
        np.testing.assert_allclose(drawn.mean(0), means[component], atol=0.1)
        np.testing.assert_allclose(np.cov(drawn.T), np.diag(scales[component] ** 2 * temperature), 0.08, 0.08)


def test_a_nan_shows_in_predictions_and_samples():
    @jax.jit
    def outputs(logits):
        mixture = heads.Mixture(logits, *jnp.zeros((2, 1, 1, 1)))
        classes = heads.categorical_predict(logits), heads.categorical_sample(KEY, logits, top_p=0.5)
        return classes, heads.bernoulli_sample(KEY, logits), heads.mixture_sample(KEY, mixture)

    classes, bits, vectors = outputs(np.full((1, 1), np.nan))
    assert (np.asarray(classes) == -1).all() and np.isnan(bits).all() and np.isnan(vectors).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: heads.gaussian_mixture(STATES, 2), r"2 \* \(1 \+ 2 \* features\) outputs, got 5"),
        (lambda: heads.gaussian_mixture(STATES, 1, min_scale=0), "positive"),
        (lambda: heads.mixture_loss(heads.Mixture(STATES, *noise(2, 3, 4, 5, 1)), LABELS), "features last"),
        (lambda: heads.mixture_predict(heads.Mixture(STATES, STATES, STATES)), "A Mixture needs"),
        (lambda: heads.bernoulli_sample(KEY, STATES, temperature=-1), "temperature"),
        (lambda: Categorical(5, 0, rngs=nnx.Rngs(0)), "at least 1"),
    ],
)
def test_wrong_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: heads.cross_entropy(STATES, LABELS, lengths=2),
        lambda: heads.categorical_predict(STATES, lengths=2),
        lambda: heads.mixture_loss(heads.gaussian_mixture(STATES, 1), VECTORS, lengths=2),
        lambda: Bernoulli(5, 2, rngs=nnx.Rngs(0)).loss(STATES, VECTORS > 0, lengths=2),
    ],
)
def test_one_length_for_a_batch_is_refused_since_it_would_count_rows(call):
    with pytest.raises(ValueError, match="one integer for each sequence"):
        jax.eval_shape(call)
