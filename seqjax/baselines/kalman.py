"""The linear Gaussian state-space model: Kalman's filter, and its smoother."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from seqjax.baselines.sequences import Sequences, all_of, as_vectors, known_values
from seqjax.cells import LearnedCarry
from seqjax.heads.masking import layout_of, widen
from seqjax.sequence import scan
from seqjax.sequence.layout import Layout

Kept = TypeVar("Kept")


class Gaussians(NamedTuple):
    """A normal distribution of the state, or one for each step."""

    mean: Array  # [..., state_size]
    covariance: Array  # [..., state_size, state_size]


class _Observations(NamedTuple):
    values: Array  # [*batch, time, features]
    known: Array | None  # of that shape; None if all are
    layout: Layout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LinearGaussian:
    """A linear Gaussian model of the states z behind the observations y (Kalman 1960).

        z_1 ~ Normal(initial_mean, initial_covariance)
        z_t ~ Normal(dynamics @ z_(t-1) + dynamics_bias, dynamics_covariance)
        y_t ~ Normal(observation @ z_t + observation_bias, observation_covariance)

    Its methods take `ys`, `[*batch, time, features]`, and `lengths`, `mask`, `segment_ids` and `resets` as
    `seqjax.scan` does. Their results are zero at padding. Where `observed`, `[*batch, time]` or shaped like
    `ys`, is False, time passes but the value is missing, and may hold anything.

    Example:
        >>> one = jnp.ones((1, 1))
        >>> walk = LinearGaussian(jnp.zeros(1), one, one, one, one, one)
        >>> [round(mean, 3) for (mean,) in walk.filter(jnp.array([[2.0], [6.0]])).mean.tolist()]
        [1.0, 4.0]
    """

    initial_mean: Array
    initial_covariance: Array
    dynamics: Array
    dynamics_covariance: Array
    observation: Array
    observation_covariance: Array
    dynamics_bias: Array | None = None
    observation_bias: Array | None = None

    def log_likelihood(
        self, ys: ArrayLike, *, observed: ArrayLike | None = None, **sequences: Unpack[Sequences]
    ) -> Array:
        """`log p(y)` of each row, `[*batch]`."""
        return _log_likelihood(*self._checked(ys, observed, sequences))

    def filter(
        self, ys: ArrayLike, *, observed: ArrayLike | None = None, **sequences: Unpack[Sequences]
    ) -> Gaussians:
        """`p(z_t | y up to t)` at every step."""
        return _filter(*self._checked(ys, observed, sequences))

    def smooth(
        self, ys: ArrayLike, *, observed: ArrayLike | None = None, **sequences: Unpack[Sequences]
    ) -> Gaussians:
        """`p(z_t | all of y)` at every step."""
        return _smooth(*self._checked(ys, observed, sequences))

    def likeliest_path(
        self, ys: ArrayLike, *, observed: ArrayLike | None = None, **sequences: Unpack[Sequences]
    ) -> Array:
        """The likeliest states together, `[*batch, time, state_size]`: the means of `smooth`."""
        return self.smooth(ys, observed=observed, **sequences).mean

    def _checked(
        self, ys: ArrayLike, observed: ArrayLike | None, sequences: Sequences
    ) -> tuple["LinearGaussian", _Observations]:
        """The model and the observations, as arrays of one type."""
        ys = as_vectors(ys)
        arrays = {name: widen(value) for name, value in vars(self).items() if value is not None}
        _check_shapes(arrays, ys)
        dtype = jnp.result_type(ys, *arrays.values())
        model = LinearGaussian(**{name: array.astype(dtype) for name, array in arrays.items()})
        layout = layout_of(ys, **all_of(sequences))
        known = None if observed is None else known_values(ys, observed)
        return model, _Observations(ys.astype(dtype), known, layout)


class _Update(NamedTuple):
    """What one observation tells, in units in which its error of prediction is standard normal."""

    filtered: Gaussians
    log_likelihood: Array
    error: Array  # [features]
    observation: Array  # [features, state_size]
    retained: Array  # I - gain @ observation: what remains of an error in the predicted state


def _update(model: LinearGaussian, predicted: Gaussians, y: Array, known: Array | None) -> _Update:
    observation, noise = model.observation, model.observation_covariance
    error = y - _affine(observation, predicted.mean, model.observation_bias)
    count = len(y) if known is None else known.astype(y.dtype).sum()
    if known is not None:  # a missing feature becomes an independent standard normal that was seen at zero
        observation, error = jnp.where(known[:, None], observation, 0), jnp.where(known, error, 0)
        noise = jnp.where(known[:, None] & known[None], noise, _identity(noise))
    factor = jnp.linalg.cholesky(_mapped(observation, predicted.covariance) + noise)
    whitening = solve_triangular(factor, _identity(noise), lower=True)
    white_error, white_observation = whitening @ error, whitening @ observation
    gain = predicted.covariance @ white_observation.T @ whitening
    retained = _identity(model.dynamics) - gain @ observation
    # Joseph's form adds two covariances. The usual difference can cancel to nonsense after a vague start.
    covariance = _mapped(retained, predicted.covariance) + _mapped(gain, noise)
    filtered = Gaussians(predicted.mean + gain @ error, _symmetric(covariance))
    log_p = (
        -(white_error @ white_error + count * math.log(2 * math.pi)) / 2 - jnp.log(factor.diagonal()).sum()
    )
    return _Update(filtered, log_p, white_error, white_observation, retained)


def _predict(model: LinearGaussian, filtered: Gaussians) -> Gaussians:
    mean = _affine(model.dynamics, filtered.mean, model.dynamics_bias)
    return Gaussians(mean, _mapped(model.dynamics, filtered.covariance) + model.dynamics_covariance)


def _forward(model: LinearGaussian, ys: _Observations, keep: Callable[[_Update], Kept]) -> Kept:
    """Kalman's filter. It gives what `keep` takes from each step."""

    def step(predicted: Gaussians, now: tuple[Array, Array | None]) -> tuple[Gaussians, Kept]:
        update = _update(model, predicted, *now)
        return _predict(model, update.filtered), keep(update)

    start = Gaussians(model.initial_mean, model.initial_covariance)
    return _scan(step, start, (ys.values, ys.known), ys.layout)


@jax.jit
def _log_likelihood(model: LinearGaussian, ys: _Observations) -> Array:
    return _forward(model, ys, lambda update: update.log_likelihood).sum(-1)


@jax.jit
def _filter(model: LinearGaussian, ys: _Observations) -> Gaussians:
    return _forward(model, ys, lambda update: update.filtered)


class _Evidence(NamedTuple):
    """The log likelihood of later observations given a state z, as `slope @ z - z @ curvature @ z / 2`."""

    slope: Array
    curvature: Array


@jax.jit
def _smooth(model: LinearGaussian, ys: _Observations) -> Gaussians:
    """Joins the filter with one that runs backwards, as Sarkka and Garcia-Fernandez (2021) do.

    Unlike the usual smoothers, this neither inverts a state's covariance, which may be singular, nor
    subtracts from it, which loses every digit after a vague start.
    """

    def step(later: _Evidence, now: tuple[Gaussians, Array, Array | None]) -> tuple[_Evidence, Gaussians]:
        filtered, y, known = now
        return _look_back(model, later, y, known), _joined(filtered, later)

    nothing = _Evidence(jnp.zeros_like(model.initial_mean), jnp.zeros_like(model.dynamics))
    return _scan(step, nothing, (_filter(model, ys), ys.values, ys.known), ys.layout, reverse=True)


def _look_back(model: LinearGaussian, later: _Evidence, y: Array, known: Array | None) -> _Evidence:
    """What `y` and the later observations tell of the state z one step before it."""
    zero = Gaussians(jnp.zeros_like(model.initial_mean), jnp.zeros_like(model.dynamics))
    update = _update(model, _predict(model, zero), y, known)
    # Given z and y, this step's state is normal with mean `moved @ z + offset` and covariance `spread`.
    moved, seen = update.retained @ model.dynamics, update.observation @ model.dynamics
    offset, spread = update.filtered
    blurred = moved.T @ jnp.linalg.inv(_identity(spread) + later.curvature @ spread)
    return _Evidence(
        slope=seen.T @ update.error + blurred @ (later.slope - later.curvature @ offset),
        curvature=_symmetric(seen.T @ seen + blurred @ later.curvature @ moved),
    )


def _joined(filtered: Gaussians, later: _Evidence) -> Gaussians:
    mean, covariance = filtered
    covariance = _symmetric(
        jnp.linalg.solve(_identity(covariance) + covariance @ later.curvature, covariance)
    )
    return Gaussians(mean + covariance @ (later.slope - later.curvature @ mean), covariance)


def _scan(
    step: Callable[..., tuple[object, Kept]], start: object, xs: object, layout: Layout, reverse: bool = False
) -> Kept:
    """Every sequence begins from `start`. Products are exact, also on devices that would round them."""
    sequences = {name: getattr(layout, name) for name in layout.descriptions}
    with jax.default_matmul_precision("highest"):
        cell = LearnedCarry(step, start)
        return scan(cell, None, xs, reverse=reverse, batch_ndim=layout.batch_ndim, **sequences)[1]


def _affine(matrix: Array, vector: Array, bias: Array | None) -> Array:
    return matrix @ vector if bias is None else matrix @ vector + bias


def _mapped(matrix: Array, covariance: Array) -> Array:
    """The covariance of `matrix @ z`, given that of z."""
    return matrix @ covariance @ matrix.T


def _symmetric(matrix: Array) -> Array:
    return (matrix + matrix.T) / 2


def _identity(like: Array) -> Array:
    return jnp.eye(len(like), dtype=like.dtype)


def _check_shapes(arrays: dict[str, Array], ys: Array) -> None:
    states, features = arrays["initial_mean"].size, ys.shape[-1]
    wanted = {
        "initial_mean": (states,),
        "initial_covariance": (states, states),
        "dynamics": (states, states),
        "dynamics_covariance": (states, states),
        "dynamics_bias": (states,),
        "observation": (features, states),
        "observation_covariance": (features, features),
        "observation_bias": (features,),
    }
    for name, array in arrays.items():
        if array.shape != wanted[name]:
            raise ValueError(
                f"With a state of size {states} and observations of {features} features, {name} must have "
                f"shape {wanted[name]}, got {array.shape}. Put the features last, and give whole matrices."
            )
