"""Hidden Markov and linear Gaussian models, against enumeration, the dense joint Gaussian and dynamax."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
import scipy.signal
from flax import nnx
from scipy.special import log_softmax, logsumexp
from scipy.stats import multivariate_normal, norm
from support import assert_close, noise

import seqjax
from seqjax.baselines import HMM, LinearGaussian

# A whole row, a padded one, one with gaps, two segments, and an empty one.
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 0, 1, 1], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]], bool)
SEGMENTS = np.array([[0] * 5] * 3 + [[0, 0, 1, 1, 1]] * 2)
RAGGED = {"mask": MASK, "segment_ids": SEGMENTS}
SEQUENCES = [
    (row, steps)
    for row, segment in itertools.product(range(5), (0, 1))
    if len(steps := np.flatnonzero(MASK[row] & (SEGMENTS[row] == segment)))
]


def padded_with_nan(values):
    return np.where(MASK[..., None], values, np.nan).astype(np.float32)


def inference(model, inputs, **options):
    """The log likelihood, the filtered and smoothed states, an HMM's path, and the first's gradient."""
    methods = [model.log_likelihood, model.filter, model.smooth]
    if isinstance(model, HMM):
        methods.append(model.likeliest_path)
    gradient = jax.grad(lambda model: model.log_likelihood(inputs, **options).sum())(model)
    return [method(inputs, **options) for method in methods], gradient


def assert_is_the_slope(gradient, log_likelihood, model, direction):
    def moved(by):
        return jax.tree.map(lambda a, d: np.float64(a) + by * np.float64(d), model, direction)

    slope = sum(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(direction)))
    ahead, behind = (log_likelihood(moved(by)).sum() for by in (1e-6, -1e-6))
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-3)


# Hidden Markov models

MIXING = HMM(log_softmax(noise(3)), log_softmax(noise(3, 3), -1))
LEFT_TO_RIGHT = HMM(MIXING.log_initial, log_softmax(np.where(np.tri(3).T, noise(3, 3), -np.inf), -1))
LEFT_TO_RIGHT = jax.tree.map(np.float32, LEFT_TO_RIGHT)
infer_states = jax.jit(functools.partial(inference, **RAGGED))


def every_path(hmm, emissions):
    paths = np.array(list(itertools.product(range(3), repeat=len(emissions))))
    scores = hmm.log_initial[paths[:, 0]] + np.float64(emissions)[range(len(emissions)), paths].sum(1)
    return paths, scores + np.float64(hmm.log_transitions)[paths[:, :-1], paths[:, 1:]].sum(1)


def enumerated(hmm, emissions):
    def shares(paths, scores, step):
        return np.bincount(paths[:, step], np.exp(scores - logsumexp(scores)), 3)

    log_p, filtered, smoothed, best = np.zeros(5), np.zeros((5, 5, 3)), np.zeros((5, 5, 3)), np.zeros((5, 5))
    for row, steps in SEQUENCES:
        paths, scores = every_path(hmm, emissions[row, steps])
        log_p[row] += logsumexp(scores)
        best[row, steps] = paths[scores.argmax()]
        for count, step in enumerate(steps):
            filtered[row, step] = shares(*every_path(hmm, emissions[row, steps[: count + 1]]), -1)
            smoothed[row, step] = shares(paths, scores, count)
    return log_p, filtered, smoothed, best


@pytest.mark.parametrize("sharpness", [1, 150], ids=["mild", "beyond float32"])
@pytest.mark.parametrize("hmm", [MIXING, LEFT_TO_RIGHT], ids=["mixing", "left to right"])
def test_an_hmm_equals_enumeration(hmm, sharpness):
    emissions = padded_with_nan(sharpness * noise(5, 5, 3))
    results, gradient = infer_states(hmm, emissions)
    assert_close(results, enumerated(hmm, emissions), 1e-4)
    direction = HMM(noise(3, seed=1), noise(3, 3, seed=1))
    assert_is_the_slope(gradient, lambda hmm: enumerated(hmm, emissions)[0], hmm, direction)


@pytest.mark.parametrize("hmm", [MIXING, LEFT_TO_RIGHT], ids=["mixing", "left to right"])
def test_an_impossible_row_is_marked_and_spoils_no_other(hmm):
    emissions = padded_with_nan(noise(5, 5, 3))
    wanted = enumerated(hmm, emissions)
    emissions[0, 3] = -np.inf
    (log_p, filtered, smoothed, path), _ = jax.device_get(infer_states(hmm, emissions))
    assert log_p[0] == -np.inf and np.isnan(filtered[0, 3:]).all() and np.isnan(smoothed[0]).all()
    assert (path[0] == -1).all()
    assert_close((log_p[1:], filtered[0, :3], smoothed[1:]), (wanted[0][1:], wanted[1][0, :3], wanted[2][1:]))


def test_an_hmm_equals_dynamax():
    dynamax = pytest.importorskip("dynamax.hidden_markov_model")
    emissions = 2 * noise(200, 3)
    given = np.exp(MIXING.log_initial), np.exp(MIXING.log_transitions), emissions
    theirs, path = dynamax.hmm_smoother(*given), dynamax.hmm_posterior_mode(*given)
    ours, _ = jax.jit(inference)(MIXING, emissions)
    assert_close(ours, (theirs.marginal_loglik, theirs.filtered_probs, theirs.smoothed_probs, path))


# Linear Gaussian models


def covariance(size, seed):
    return noise(size, size, seed=seed) @ noise(size, size, seed=seed).T / size + np.eye(size, dtype="f") / 4


def linear_gaussian(seed=0):
    return LinearGaussian(
        initial_mean=noise(3, seed=seed),
        initial_covariance=covariance(3, seed + 1),
        dynamics=noise(3, 3, seed=seed) / 2,
        dynamics_covariance=covariance(3, seed + 2),
        observation=noise(2, 3, seed=seed),
        observation_covariance=covariance(2, seed),
        dynamics_bias=noise(3, seed=seed + 1),
        observation_bias=noise(2, seed=seed),
    )


OBSERVED = noise(5, 5, 2, seed=1) > -0.7
OBSERVED[0, 2] = False
infer_vectors = jax.jit(functools.partial(inference, observed=OBSERVED, **RAGGED))


def conditioned(model, ys, known):
    """The log likelihood, and each state's mean and covariance, from the joint Gaussian of all steps."""
    model, steps, known = jax.tree.map(np.float64, model), len(ys), known.ravel()
    spread = np.linalg.inv(np.eye(3 * steps) - np.kron(np.eye(steps, k=-1), model.dynamics))
    mean = spread @ np.hstack([model.initial_mean, *[model.dynamics_bias] * (steps - 1)])
    noises = scipy.linalg.block_diag(model.initial_covariance, *[model.dynamics_covariance] * (steps - 1))
    prior, seen = spread @ noises @ spread.T, np.kron(np.eye(steps), model.observation)[known]
    error = (ys - model.observation_bias).ravel()[known] - seen @ mean
    variance = seen @ prior @ seen.T + np.kron(np.eye(steps), model.observation_covariance)[known][:, known]
    gain = prior @ seen.T @ np.linalg.inv(variance)
    posterior = (prior - gain @ seen @ prior).reshape(steps, 3, steps, 3)[range(steps), :, range(steps)]
    log_p = multivariate_normal.logpdf(error, cov=variance) if known.any() else 0
    return log_p, (mean + gain @ error).reshape(steps, 3), posterior


def dense(model, ys):
    log_p, means, covariances = np.zeros(5), np.zeros((2, 5, 5, 3)), np.zeros((2, 5, 5, 3, 3))
    for row, steps in SEQUENCES:
        for count, step in enumerate(steps, 1):
            total, mean, variance = conditioned(model, ys[row, steps[:count]], OBSERVED[row, steps[:count]])
            means[0, row, step], covariances[0, row, step] = mean[-1], variance[-1]
        log_p[row] += total
        means[1, row, steps], covariances[1, row, steps] = mean, variance
    return log_p, (means[0], covariances[0]), (means[1], covariances[1])


SINGULAR = np.diag(np.float32([1, 0, 0]))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"initial_covariance": SINGULAR, "dynamics_covariance": SINGULAR},
        {"observation_covariance": np.zeros((2, 2), np.float32)},
    ],
    ids=["full", "singular", "seen exactly"],
)
def test_a_linear_gaussian_model_equals_the_joint_gaussian(changes):
    model = dataclasses.replace(linear_gaussian(), **changes)
    ys = padded_with_nan(np.where(OBSERVED, noise(5, 5, 2), np.nan))
    results, gradient = infer_vectors(model, ys)
    assert_close(results, dense(model, ys), 1e-4)
    assert_is_the_slope(gradient, lambda model: dense(model, ys)[0], model, linear_gaussian(seed=5))


def test_a_vague_start_leaves_the_smoothed_covariances_their_digits():
    model = dataclasses.replace(linear_gaussian(), initial_covariance=1e4 * np.eye(3, dtype=np.float32))
    (_, _, smoothed), _ = infer_vectors(model, ys := noise(5, 5, 2))
    assert_close(smoothed.covariance[0], dense(model, ys)[2][1][0], 1e-2)


def test_a_batch_may_have_as_many_rows_as_the_state_has_values():
    smoothed = jax.eval_shape(lambda model: model.smooth(noise(3, 5, 2)), linear_gaussian())
    assert smoothed.mean.shape == (3, 5, 3)


def test_a_linear_gaussian_model_equals_dynamax():
    dynamax = pytest.importorskip("dynamax.linear_gaussian_ssm.inference")
    model, ys = linear_gaussian(), noise(200, 2)
    *matrices, drift, offset = jax.tree.leaves(jax.tree.map(jnp.asarray, model))
    parameters = dynamax.make_lgssm_params(*matrices, dynamics_bias=drift, emissions_bias=offset)
    theirs = jax.jit(dynamax.lgssm_smoother)(parameters, ys)
    filtered = theirs.filtered_means, theirs.filtered_covariances
    smoothed = theirs.smoothed_means, theirs.smoothed_covariances
    ours = model.log_likelihood(ys), model.filter(ys), model.smooth(ys), model.likeliest_path(ys)
    assert_close(ours, (theirs.marginal_loglik, filtered, smoothed, theirs.smoothed_means), 1e-4)


@pytest.mark.usefixtures("on_cpu")
def test_every_recursion_and_the_gradient_are_kernels():
    for infer, model, inputs in (
        (infer_states, MIXING, noise(5, 5, 3)),
        (infer_vectors, linear_gaussian(), noise(5, 5, 2)),
    ):
        text = infer.lower(model, inputs).as_text()
        assert "seqjax_" in text and "stablehlo.while" not in text


# Modules


def test_the_modules_of_hmms_leave_out_padding_and_missing_values():
    tokens = np.where(MASK & OBSERVED[..., 0], noise(5, 5) > 0, -9)
    model = seqjax.nn.CategoricalHMM(3, 2, rngs=nnx.Rngs(0))
    emissions = log_softmax(model.emission_logits[...], -1).T[tokens.clip(0)] * (tokens >= 0)[..., None]
    loss = nnx.jit(lambda model: model.loss(tokens, observed=OBSERVED[..., 0], **RAGGED))(model)
    assert_close(loss, -enumerated(jax.device_get(model.pure), emissions)[0].sum() / (tokens >= 0).sum())

    ys = padded_with_nan(np.where(OBSERVED, noise(5, 5, 2), np.nan))
    model = seqjax.nn.GaussianHMM(3, 2, min_scale=0.5, rngs=nnx.Rngs(0))
    emissions = np.nansum(norm.logpdf(ys[..., None, :], model.means[...], 1.5), -1)
    smoothed = nnx.jit(lambda model: model.smooth(ys, observed=OBSERVED, **RAGGED))(model)
    assert_close(smoothed, enumerated(jax.device_get(model.pure), emissions)[2])


def fitted(model, ys):
    def loss(model, ys):
        return model.loss(ys, lengths=np.arange(len(ys)) + 69)

    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 300))
    seqjax.fit(model, loss, [ys] * 300, optimizer=optimizer, progress=False)
    return model.pure


def test_fit_finds_how_often_an_hmm_switches():
    states = (noise(32, 100) > norm.isf(0.1)).cumsum(1) % 2
    ys = (2 * states - 1 + noise(32, 100, seed=1) / 2)[..., None]
    hmm = fitted(seqjax.nn.GaussianHMM(2, 1, rngs=nnx.Rngs(0)), ys)
    np.testing.assert_allclose(np.exp(hmm.log_transitions), [[0.9, 0.1], [0.1, 0.9]], atol=0.025)


def test_fit_finds_the_decay_and_the_noise_of_a_linear_system():
    states = scipy.signal.lfilter([1], [1, -0.7], noise(32, 100))
    model = fitted(
        seqjax.nn.LinearGaussian(1, 1, rngs=nnx.Rngs(0)), (states + noise(32, 100, seed=1))[..., None]
    )
    np.testing.assert_allclose(model.dynamics, 0.7, atol=0.05)
    np.testing.assert_allclose(model.observation_covariance, 1, atol=0.2)


def test_mistakes_are_named():
    model, tokens = linear_gaussian(), seqjax.nn.CategoricalHMM(3, 2, rngs=nnx.Rngs(0))
    for message, mistake in {
        "must sum to 1": lambda: jax.tree.map(np.exp, MIXING).filter(noise(4, 3)),
        "emissions .*, states., got": lambda: MIXING.filter(noise(4, 2)),
        "got 'length'": lambda: MIXING.filter(noise(4, 3), length=2),
        r"observation must have shape \(4, 3\)": lambda: model.filter(noise(2, 4)),
        "a flag for each step": lambda: model.filter(noise(3, 4, 2), observed=np.ones(3, bool)),
        "must be in 0..1, got 2": lambda: tokens.loss(np.array([0, 2])),
        "must be integers": lambda: tokens.loss(noise(4)),
        "Add an axis": lambda: seqjax.nn.GaussianHMM(3, 2, rngs=nnx.Rngs(0)).loss(noise(4)),
        "min_scale must be": lambda: seqjax.nn.GaussianHMM(3, 2, min_scale=-1, rngs=nnx.Rngs(0)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
