"""Hidden Markov and linear Gaussian models as NNX modules, which `fit` trains by their likelihood."""

import abc
from typing import Generic, TypeVar, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.scipy.stats import norm
from jax.typing import ArrayLike

from seqjax import baselines
from seqjax.baselines.sequences import Sequences, as_vectors, known_values
from seqjax.decode.tokens import check_count
from seqjax.heads.masking import layout_of, one_if_class, widen, zero_padding
from seqjax.heads.mixture import MIN_SCALE
from seqjax.nn.methods import Module

Belief = TypeVar("Belief")
STAYING_LOGIT = 2.0  # states start out persistent, so that each comes to explain stretches of the data


class Marks(Sequences, total=False):
    observed: ArrayLike | None


class _LatentStates(Module, Generic[Belief]):
    """Methods take the observations `ys`, with `lengths`, `mask`, `segment_ids`, `resets` and `observed`."""

    def loss(self, ys: ArrayLike, **marks: Unpack[Marks]) -> Array:
        """Nats a step: the negative log likelihood over the real steps at which anything was observed."""
        steps = _known(self._as_vectors(ys), marks).any(-1).sum()
        return -self.log_likelihood(ys, **marks).sum() / jnp.maximum(steps, 1)

    def log_likelihood(self, ys: ArrayLike, **marks: Unpack[Marks]) -> Array:
        """`log p(y)` of each row, `[*batch]`."""
        model, inputs, options = self._problem(ys, marks)
        return model.log_likelihood(inputs, **options)

    def filter(self, ys: ArrayLike, **marks: Unpack[Marks]) -> Belief:
        """The distribution of each step's state, given the observations up to it."""
        model, inputs, options = self._problem(ys, marks)
        return model.filter(inputs, **options)  # type: ignore[return-value]

    def smooth(self, ys: ArrayLike, **marks: Unpack[Marks]) -> Belief:
        """The distribution of each step's state, given its whole sequence."""
        model, inputs, options = self._problem(ys, marks)
        return model.smooth(inputs, **options)  # type: ignore[return-value]

    def likeliest_path(self, ys: ArrayLike, **marks: Unpack[Marks]) -> Array:
        """The states that are likeliest together."""
        model, inputs, options = self._problem(ys, marks)
        return model.likeliest_path(inputs, **options)

    def _as_vectors(self, ys: ArrayLike) -> Array:
        return as_vectors(ys)

    @abc.abstractmethod
    def _problem(
        self, ys: ArrayLike, marks: Marks
    ) -> tuple[baselines.HMM | baselines.LinearGaussian, ArrayLike, Sequences]:
        """The pure model, and the arguments of its methods."""


class HMM(_LatentStates[Array]):
    """The base of hidden Markov models with learnt transitions. A subclass defines `emissions`."""

    def __init__(self, states: int) -> None:
        check_count("states", states)
        self.initial_logits = nnx.Param(jnp.zeros(states))
        self.transition_logits = nnx.Param(STAYING_LOGIT * jnp.eye(states))

    @property
    def pure(self) -> baselines.HMM:
        """The chain of states, with the current parameters."""
        initial, transitions = widen(self.initial_logits[...]), widen(self.transition_logits[...])
        return baselines.HMM(jax.nn.log_softmax(initial), jax.nn.log_softmax(transitions))

    def emissions(self, ys: Array) -> Array:
        """`log p(y | state)` of each feature: `[..., features]` to `[..., features, states]`."""
        raise NotImplementedError(f"{type(self).__name__} must define `emissions(ys)`, as GaussianHMM does.")

    def _problem(self, ys: ArrayLike, marks: Marks) -> tuple[baselines.HMM, Array, Sequences]:
        ys = self._as_vectors(ys)
        known = _known(ys, marks)
        emissions = zero_padding(self.emissions(zero_padding(ys, known)), known).sum(-2)
        sequences = marks.copy()
        sequences.pop("observed", None)
        return self.pure, emissions, sequences


class CategoricalHMM(HMM):
    """A hidden Markov model of tokens `[*batch, time]`, each one of `classes`.

    Example:
        >>> model = CategoricalHMM(3, 5, rngs=nnx.Rngs(0))
        >>> jax.eval_shape(model.filter, jnp.array([[4, 0, 2, 2]])).shape
        (1, 4, 3)
    """

    def __init__(self, states: int, classes: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(states)
        check_count("classes", classes)
        self.emission_logits = nnx.Param(jax.random.normal(rngs.params(), (states, classes)))

    def emissions(self, ys: Array) -> Array:
        by_token = jax.nn.log_softmax(widen(self.emission_logits[...])).T
        return by_token[ys] * one_if_class(ys, len(by_token))[..., None]

    def _as_vectors(self, ys: ArrayLike) -> Array:
        tokens = jnp.asarray(ys)
        if not tokens.ndim or tokens.dtype.kind not in "iu":
            raise ValueError(
                f"Tokens must be integers [*batch, time], got {tokens.dtype}{list(tokens.shape)}. "
                "Give class numbers, not one-hot vectors."
            )
        return tokens.astype(int)[..., None]


class GaussianHMM(HMM):
    """A hidden Markov model of vectors `[*batch, time, features]`, with a diagonal Gaussian for each state.

    A standard deviation is `min_scale + exp(log_scales)`. The initial values suit standardised data.
    """

    def __init__(self, states: int, features: int, *, min_scale: float = MIN_SCALE, rngs: nnx.Rngs) -> None:
        super().__init__(states)
        check_count("features", features)
        self.means = nnx.Param(jax.random.normal(rngs.params(), (states, features)))
        self.log_scales = nnx.Param(jnp.zeros((states, features)))
        self.min_scale = _checked_floor(min_scale)

    def emissions(self, ys: Array) -> Array:
        means, log_scales = self.means[...].T, self.log_scales[...].T
        if ys.shape[-1] != len(means):
            raise ValueError(f"This model takes [*batch, time, {len(means)}], got shape {ys.shape}.")
        means, log_scales = (jax.lax.broadcast_to_rank(a, ys.ndim + 1) for a in (means, log_scales))
        return norm.logpdf(ys[..., None], means, self.min_scale + jnp.exp(log_scales))


class LinearGaussian(_LatentStates[baselines.Gaussians]):
    """A linear Gaussian model of vectors `[*batch, time, features]`, all of whose matrices learn.

    Each covariance is kept as a triangular factor, whose diagonal is `min_scale + exp(parameter)`, so it
    stays positive definite. The initial values suit standardised data.

    Example:
        >>> model = LinearGaussian(3, 2, rngs=nnx.Rngs(0))
        >>> model.pure.observation.shape
        (2, 3)
    """

    def __init__(
        self, state_size: int, features: int, *, min_scale: float = MIN_SCALE, rngs: nnx.Rngs
    ) -> None:
        check_count("state_size", state_size)
        check_count("features", features)
        self.initial_mean = nnx.Param(jnp.zeros(state_size))
        self.initial_factor = nnx.Param(jnp.zeros((state_size, state_size)))
        self.dynamics = nnx.Param(0.9 * jnp.eye(state_size))
        self.dynamics_factor = nnx.Param(-jnp.eye(state_size))
        self.observation = nnx.Param(
            jax.random.normal(rngs.params(), (features, state_size)) / state_size**0.5
        )
        self.observation_factor = nnx.Param(-jnp.eye(features))
        self.observation_bias = nnx.Param(jnp.zeros(features))
        self.min_scale = _checked_floor(min_scale)

    @property
    def pure(self) -> baselines.LinearGaussian:
        """The model's matrices, with the current parameters."""
        return baselines.LinearGaussian(
            initial_mean=self.initial_mean[...],
            initial_covariance=_covariance(self.initial_factor[...], self.min_scale),
            dynamics=self.dynamics[...],
            dynamics_covariance=_covariance(self.dynamics_factor[...], self.min_scale),
            observation=self.observation[...],
            observation_covariance=_covariance(self.observation_factor[...], self.min_scale),
            observation_bias=self.observation_bias[...],
        )

    def _problem(self, ys: ArrayLike, marks: Marks) -> tuple[baselines.LinearGaussian, ArrayLike, Sequences]:
        return self.pure, ys, marks


def _checked_floor(min_scale: float) -> float:
    if not min_scale >= 0:
        raise ValueError(
            f"min_scale must be at least 0, got {min_scale}. It is a floor under the deviations."
        )
    return min_scale


def _known(ys: Array, marks: Marks) -> Array:
    """Booleans shaped like `ys`: which values are neither padding nor missing."""
    layout = layout_of(ys, marks.get("lengths"), marks.get("mask"))
    return zero_padding(known_values(ys, marks.get("observed")), layout.from_steps(layout.real_steps()))


@jax.jit
def _covariance(parameters: Array, min_scale: float) -> Array:
    factor = jnp.tril(parameters, -1) + jnp.diag(min_scale + jnp.exp(parameters.diagonal()))
    return jnp.matmul(factor, factor.T, precision="highest")
