"""A real vector at each step, from a mixture of diagonal Gaussians (Bishop 1994)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqjax.decode.tokens import check_count, check_temperature, sample_token
from seqjax.heads.masking import map_over, mean_over, real_features, real_vectors, widen, zero_padding

MIN_SCALE = 1e-3


class Mixture(NamedTuple):
    """`p(y) = sum_k softmax(logits)[k] prod_f Normal(y[f]; means[k, f], exp(log_scales[k, f]))`."""

    logits: Array  # [..., components]
    means: Array  # [..., components, features]
    log_scales: Array  # [..., components, features]


def gaussian_mixture(outputs: ArrayLike, components: int, *, min_scale: float = MIN_SCALE) -> Mixture:
    """Reads a layer's `outputs`, `[..., components * (1 + 2 * features)]`, as a mixture.

    A standard deviation is `min_scale + exp(output)`. Without that floor, a component could shrink onto a
    repeated value, such as silence, and take the loss to -inf. The default suits targets of variance 1.

    >>> gaussian_mixture(jnp.zeros((7, 3 * (1 + 2 * 10))), components=3).means.shape
    (7, 3, 10)
    """
    check_count("components", components)
    if not min_scale > 0:
        raise ValueError(f"min_scale must be positive, got {min_scale}.")
    outputs = jnp.atleast_1d(widen(outputs))
    width = outputs.shape[-1]
    if width % (2 * components) != components or width == components:
        raise ValueError(
            f"{components} components need {components} * (1 + 2 * features) outputs, got {width}. "
            "Give the output layer that width."
        )
    means, raw = (
        half.reshape(*half.shape[:-1], components, half.shape[-1] // components)
        for half in jnp.split(outputs[..., components:], 2, -1)
    )
    known = ~jnp.isnan(raw)  # a NaN may be padding: it goes round `logaddexp`, whose gradient it would spoil
    log_scales = jnp.where(known, jnp.logaddexp(jnp.where(known, raw, 0), math.log(min_scale)), raw)
    return Mixture(outputs[..., :components], means, log_scales)


def mixture_loss(
    mixture: Mixture, targets: ArrayLike, *, lengths: ArrayLike | None = None, mask: ArrayLike | None = None
) -> Array:
    """Nats a real step: `-log p(target)` of the whole vector, for targets `[*batch, time, features]`.

    With a `mask` shaped like the targets, such as `~isnan(targets)`, a step scores the marginal density of
    its known features. A step with none does not count.

    >>> standard = Mixture(jnp.zeros((5, 1)), jnp.zeros((5, 1, 2)), jnp.zeros((5, 1, 2)))
    >>> round(float(mixture_loss(standard, jnp.zeros((5, 2)))), 4)  # log(2 pi)
    1.8379
    """

    def loss(mixture: Mixture, targets: Array, known: Array) -> Array:
        known = known[..., None, :]  # the same for every component
        errors = jnp.where(known, targets[..., None, :] - mixture.means, 0)
        log_scales = jnp.where(known, mixture.log_scales, 0)
        z = errors * jnp.exp(-log_scales)
        log_density = -jnp.where(known, z**2 / 2 + log_scales + math.log(2 * math.pi) / 2, 0).sum(-1)
        return -jax.nn.logsumexp(jax.nn.log_softmax(mixture.logits) + log_density, -1)

    mixture, targets = _checked(mixture), widen(targets)
    if targets.shape != (shape := mixture.means.shape[:-2] + mixture.means.shape[-1:]):
        raise ValueError(f"targets must have shape {shape}, with the features last, got {targets.shape}.")
    known = zero_padding(jnp.ones_like(targets, bool), real_features(targets, lengths, mask))
    return mean_over(known.any(-1), loss, mixture, targets, known)


def mixture_predict(
    mixture: Mixture, *, lengths: ArrayLike | None = None, mask: ArrayLike | None = None
) -> Array:
    """The mean `[*batch, time, features]`, which has the least squared error; zero at padding.

    >>> mixture_predict(Mixture(jnp.zeros(2), jnp.array([[1.0], [3.0]]), jnp.zeros((2, 1)))).tolist()
    [2.0]
    """

    def mean(mixture: Mixture) -> Array:
        return (jax.nn.softmax(mixture.logits)[..., None] * mixture.means).sum(-2)

    mixture = _checked(mixture)
    return map_over(real_vectors(mixture.logits, lengths, mask), mean, mixture)


def mixture_sample(
    key: Array,
    mixture: Mixture,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
) -> Array:
    """A draw `[*batch, time, features]`; zero at padding.

    `temperature` divides the logits and multiplies the variances. 0 gives the heaviest component's mean.

    >>> mixture = Mixture(jnp.array([0.0, 1.0]), jnp.array([[1.0], [3.0]]), jnp.zeros((2, 1)))
    >>> mixture_sample(jax.random.key(0), mixture, temperature=0).tolist()
    [3.0]
    """
    check_temperature(temperature)
    choice_key, noise_key = jax.random.split(key)

    def draw(mixture: Mixture) -> Array:
        chosen = sample_token(choice_key, mixture.logits, temperature=temperature)[..., None]
        mean, log_scale = (jnp.take_along_axis(a, chosen[..., None], -2)[..., 0, :] for a in mixture[1:])
        noise = jax.random.normal(noise_key, mean.shape, mean.dtype) * jnp.sqrt(temperature)
        return jnp.where(chosen < 0, jnp.nan, mean + jnp.exp(log_scale) * noise)

    mixture = _checked(mixture)
    return map_over(real_vectors(mixture.logits, lengths, mask), draw, mixture)


def _checked(mixture: Mixture) -> Mixture:
    if not isinstance(mixture, Mixture):
        raise TypeError(f"Expected a Mixture, got a {type(mixture).__name__}. Call `gaussian_mixture` first.")
    logits, means, log_scales = map(widen, mixture)
    if not logits.ndim or means.shape != log_scales.shape or means.shape[:-1] != logits.shape:
        raise ValueError(
            "A Mixture needs logits [..., components], and means and log_scales [..., components, features], "
            f"got {logits.shape}, {means.shape} and {log_scales.shape}."
        )
    return Mixture(logits, means, log_scales)
