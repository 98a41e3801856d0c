"""The suite "filters": HMM and Kalman filters, beside dynamax, hmmlearn and statsmodels.

Forward, every way gives each sequence's log-likelihood and its filtered probabilities or means. In training
it gives the log-likelihoods and the gradient of their sum, by the model and by an HMM's emission terms.
"""

import concurrent.futures
import functools
import importlib.util
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import seqjax
from benchmarks.steps import OURS, contender, ways
from seqjax.engine.backends.cpu.host import thread_count

SHAPES = [(1, 10_000), (256, 64)]  # batch, time
HMM_STATES = (4, 32)
KALMAN_SIZES = [(4, 2), (8, 4)]  # state, observation


def jax_way(apply, model, xs, training, by, whole=False):
    """Builds the way `apply(model, xs) -> (log-likelihoods, filtered)`. `by` numbers what is learnt."""

    def total(model, xs):
        log_likelihoods, _ = apply(model, xs)
        return log_likelihoods.sum(), log_likelihoods

    return ways.jax_way(jax.grad(total, by, has_aux=True) if training else apply, (model, xs), whole)


def numpy_way(run, arrange):
    return ways.Way(run, arrange(run()))


def for_each_row(batch, *arrays):
    return tuple(jnp.broadcast_to(a, (batch, *jnp.shape(a))) for a in arrays)


# Hidden Markov models. The inputs are the emissions' log-likelihoods, [batch, time, states].


class HMM(NamedTuple):
    initial: jax.Array
    transitions: jax.Array


def our_hmm(model, emissions):
    def step(state, emission):
        total, predicted = state
        top = emission.max()
        joint = predicted * jnp.exp(emission - top)
        filtered = joint / joint.sum()
        return (total + jnp.log(joint.sum()) + top, filtered @ model.transitions), filtered

    start = for_each_row(len(emissions), jnp.float32(0), model.initial)
    (total, _), filtered = seqjax.scan(step, start, emissions, batch_ndim=1)
    return total, filtered


def over_rows(function, xs):
    """`jax.vmap`, or for one row a plain call, which XLA runs faster."""
    if len(xs) == 1:
        return jax.tree.map(lambda a: a[None], function(xs[0]))
    return jax.vmap(function)(xs)


def dynamax_hmm(model, emissions):
    from dynamax.hidden_markov_model import hmm_filter

    posterior = over_rows(functools.partial(hmm_filter, *model), emissions)
    return posterior.marginal_loglik, posterior.filtered_probs


def dynamax_hmm_smoother(model, emissions):
    """The gradient without autodiff: by a log-probability, it is the expected count of that event."""
    from dynamax.hidden_markov_model import hmm_smoother

    posterior = over_rows(functools.partial(hmm_smoother, *model), emissions)
    counts = HMM(posterior.initial_probs.sum(0), posterior.trans_probs.sum(0))
    return (jax.tree.map(jnp.divide, counts, model), posterior.smoothed_probs), posterior.marginal_loglik


def hmmlearn_way(model, emissions, training, threads):
    """The compiled routines behind `score` and `fit`, without the checks that those make on each call."""
    from hmmlearn import _hmmc

    initial, transitions, emissions = (np.asarray(a, np.float64) for a in (*model, emissions))
    pool, shares = concurrent.futures.ThreadPoolExecutor(threads), np.array_split(emissions, threads)

    def one_row(likelihoods):
        total, filtered, scales = _hmmc.forward_scaling(initial, transitions, likelihoods)
        if not training:
            return total, filtered
        backward = _hmmc.backward_scaling(initial, transitions, likelihoods, scales)
        counts = _hmmc.compute_scaling_xi_sum(filtered, transitions, backward, likelihoods)
        return total, counts, filtered * backward / scales[:, None]

    def one_share(share):
        return [one_row(row) for row in np.exp(share)]

    def run():
        return [row for rows in (pool.map if threads > 1 else map)(one_share, shares) for row in rows]

    def arrange(rows):
        stacked = [np.stack(parts) for parts in zip(*rows, strict=True)]
        if not training:
            return stacked
        totals, counts, smoothed = stacked
        return [smoothed[:, 0].sum(0) / initial, counts.sum(0) / transitions, smoothed, totals]

    return numpy_way(run, arrange)


def hmm_builders(batch, time, states, training):
    rng = np.random.default_rng(0)
    rows = rng.dirichlet(np.full(states, 2.0), 1 + states).astype(np.float32)
    model, emissions = HMM(rows[0], rows[1:]), rng.standard_normal((batch, time, states), np.float32)
    with_jax = functools.partial(jax_way, model=model, xs=emissions, training=training, by=(0, 1))
    found = {
        OURS: lambda: with_jax(our_hmm),
        "dynamax": lambda: with_jax(dynamax_hmm),
        "dynamax: whole loop": lambda: with_jax(dynamax_hmm, whole=True),
        "hmmlearn": lambda: hmmlearn_way(model, emissions, training, threads=1),
    }
    if training:
        smoother = functools.partial(ways.jax_way, dynamax_hmm_smoother, (model, emissions))
        found |= {
            "dynamax: smoother": smoother,
            "dynamax: smoother, whole loop": lambda: smoother(whole=True),
        }
    if batch > 1:
        found["hmmlearn: threads"] = lambda: hmmlearn_way(model, emissions, training, thread_count())
    return found


# Kalman filters. The first state is standard normal, and the inputs are observations, [batch, time, size].


class LinearGaussian(NamedTuple):
    F: jax.Array  # dynamics
    H: jax.Array  # observation
    q: jax.Array  # variances of the dynamics' noise
    r: jax.Array  # and of the observations'


def our_kalman(model, observations):
    F, H, q, r = model

    def step(state, y):
        total, m, P = state
        S = H @ P @ H.T + jnp.diag(r)
        K = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(S, lower=True), H @ P).T
        total += jax.scipy.stats.multivariate_normal.logpdf(y, H @ m, S)
        m, P = m + K @ (y - H @ m), P - K @ S @ K.T
        return (total, F @ m, F @ ((P + P.T) / 2) @ F.T + jnp.diag(q)), m

    start = for_each_row(len(observations), jnp.float32(0), jnp.zeros(len(F)), jnp.eye(len(F)))
    (total, _, _), means = seqjax.scan(step, start, observations, batch_ndim=1)
    return total, means


def dynamax_kalman(model, observations):
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

    F, H, q, r = model
    parameters = make_lgssm_params(jnp.zeros(len(F)), jnp.eye(len(F)), F, jnp.diag(q), H, jnp.diag(r))
    posterior = over_rows(functools.partial(lgssm_filter, parameters), observations)
    return posterior.marginal_loglik, posterior.filtered_means


def statsmodels_way(model, observations, univariate):
    """The compiled filter behind `filter`, set up beforehand, and storing no more than ours does."""
    from statsmodels.tsa.statespace import kalman_filter

    F, H, q, r = (np.asarray(a, np.float64) for a in model)
    kept = kalman_filter.MEMORY_NO_FILTERED_MEAN | kalman_filter.MEMORY_NO_LIKELIHOOD

    def compiled_filter(row):
        matrices = {"transition": F, "design": H, "state_cov": np.diag(q), "obs_cov": np.diag(r)}
        space = kalman_filter.KalmanFilter(len(H), len(F), selection=np.eye(len(F)), **matrices)
        space.bind(row.astype(np.float64))
        space.initialize_known(np.zeros(len(F)), np.eye(len(F)))
        space.filter_univariate = univariate
        return space._filter(conserve_memory=kalman_filter.MEMORY_CONSERVE & ~kept)

    filters = [compiled_filter(row) for row in observations]

    def run():
        for each in filters:
            each()
        return [(np.sum(each.loglikelihood), np.asarray(each.filtered_state).T) for each in filters]

    return numpy_way(run, lambda rows: [np.stack(parts) for parts in zip(*rows, strict=True)])


def kalman_builders(batch, time, state, observed, training):
    rng = np.random.default_rng(0)
    rotation, _ = np.linalg.qr(rng.standard_normal((state, state)))
    H = rng.standard_normal((observed, state)) / state**0.5
    model = LinearGaussian(*map(np.float32, (0.9 * rotation, H, np.full(state, 0.1), np.ones(observed))))
    observations = rng.standard_normal((batch, time, observed), np.float32)
    with_jax = functools.partial(jax_way, model=model, xs=observations, training=training, by=0)
    found = {
        OURS: lambda: with_jax(our_kalman),
        "dynamax": lambda: with_jax(dynamax_kalman),
        "dynamax: whole loop": lambda: with_jax(dynamax_kalman, whole=True),
    }
    if not training:
        found["statsmodels"] = lambda: statsmodels_way(model, observations, univariate=False)
        found["statsmodels: univariate"] = lambda: statsmodels_way(model, observations, univariate=True)
    return found


def cases():
    hmms = [(*shape, states) for states in HMM_STATES for shape in SHAPES]
    kalmans = [(*shape, *sizes) for sizes in KALMAN_SIZES for shape in SHAPES]
    return {f"HMM {sizes}": (hmm_builders, *sizes) for sizes in hmms} | {
        f"Kalman {sizes}": (kalman_builders, *sizes) for sizes in kalmans
    }


def prepare(builders, *sizes):
    """The case's `builders_of`, for `ways.race`."""

    def builders_of(training):
        found = builders(*sizes, training)
        return {name: build for name, build in found.items() if importlib.util.find_spec(contender(name))}

    return builders_of
