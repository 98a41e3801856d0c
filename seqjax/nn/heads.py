"""Output layers: an affine map from states to a distribution, with its loss, prediction and sampling.

Each method passes its keyword options on to the function of `seqjax.heads` that it names.
"""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from seqjax import heads
from seqjax.decode.tokens import check_count
from seqjax.heads.masking import real_features, real_vectors, zero_padding
from seqjax.heads.mixture import MIN_SCALE
from seqjax.nn.methods import Module


class Head(Module):
    """What the heads share. `states` are `[*batch, time, in_features]`; without padding, time is optional."""

    def __init__(self, in_features: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        check_count("The number of input features", in_features)
        check_count("The number of outputs", outputs)
        self.linear = nnx.Linear(in_features, outputs, rngs=rngs)

    def __call__(
        self, states: ArrayLike, *, lengths: ArrayLike | None = None, mask: ArrayLike | None = None
    ) -> Any:
        """The parameters of the distribution. What `states` hold at padding reaches no gradient."""
        states = jnp.asarray(states)
        return self._parameters(self.linear(zero_padding(states, real_vectors(states, lengths, mask))))

    def _parameters(self, outputs: Array) -> Any:
        return outputs

    def _given(self, states: ArrayLike, options: dict[str, Any]) -> Any:
        mask = options.get("mask")
        if mask is not None and jnp.asarray(mask).ndim == jnp.asarray(states).ndim:  # it marks single outputs
            mask = jnp.asarray(mask).any(-1)
        return self(states, lengths=options.get("lengths"), mask=mask)


class Categorical(Head):
    """One of `classes` at each step. Calling it gives the logits.

    >>> head = Categorical(8, 5, rngs=nnx.Rngs(0))
    >>> head.predict(jnp.ones((2, 3, 8)), lengths=jnp.array([3, 1])).shape
    (2, 3)
    """

    def __init__(self, in_features: int, classes: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(in_features, classes, rngs=rngs)

    def loss(self, states: ArrayLike, targets: ArrayLike, **options: Any) -> Array:
        """`heads.cross_entropy`: nats a step."""
        return heads.cross_entropy(self._given(states, options), targets, **options)

    def predict(self, states: ArrayLike, **options: Any) -> Array:
        """`heads.categorical_predict`."""
        return heads.categorical_predict(self._given(states, options), **options)

    def sample(self, key: Array, states: ArrayLike, **options: Any) -> Array:
        """`heads.categorical_sample`."""
        return heads.categorical_sample(key, self._given(states, options), **options)


class Bernoulli(Head):
    """`out_features` independent yes-or-no outputs at each step. Calling it gives their logits."""

    def __init__(self, in_features: int, out_features: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(in_features, out_features, rngs=rngs)

    def loss(self, states: ArrayLike, targets: ArrayLike, **options: Any) -> Array:
        """`heads.binary_cross_entropy`: nats an output. Times `out_features`, that is nats a step."""
        logits = self._given(states, options)
        return heads.binary_cross_entropy(logits, targets, **_with_mask_only(logits, **options))

    def predict(self, states: ArrayLike, **options: Any) -> Array:
        """`heads.bernoulli_predict`."""
        logits = self._given(states, options)
        return heads.bernoulli_predict(logits, **_with_mask_only(logits, **options))

    def sample(self, key: Array, states: ArrayLike, **options: Any) -> Array:
        """`heads.bernoulli_sample`."""
        logits = self._given(states, options)
        return heads.bernoulli_sample(key, logits, **_with_mask_only(logits, **options))


def _with_mask_only(
    logits: Array, lengths: ArrayLike | None = None, mask: ArrayLike | None = None, **others: Any
) -> dict[str, Any]:
    """The options with `lengths` put into the mask: unlike the functions, a module knows its feature axis."""
    return others | {"mask": mask if lengths is None else real_features(logits, lengths, mask)}


class GaussianMixture(Head):
    """A vector of `out_features` at each step, from diagonal Gaussians. Calling it gives a `Mixture`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        components: int,
        *,
        min_scale: float = MIN_SCALE,
        rngs: nnx.Rngs,
    ) -> None:
        check_count("out_features", out_features)
        check_count("components", components)
        super().__init__(in_features, components * (1 + 2 * out_features), rngs=rngs)
        self.components, self.min_scale = components, min_scale

    def _parameters(self, outputs: Array) -> heads.Mixture:
        return heads.gaussian_mixture(outputs, self.components, min_scale=self.min_scale)

    def loss(self, states: ArrayLike, targets: ArrayLike, **options: Any) -> Array:
        """`heads.mixture_loss`: nats a step."""
        return heads.mixture_loss(self._given(states, options), targets, **options)

    def predict(self, states: ArrayLike, **options: Any) -> Array:
        """`heads.mixture_predict`: the mean."""
        return heads.mixture_predict(self._given(states, options), **options)

    def sample(self, key: Array, states: ArrayLike, **options: Any) -> Array:
        """`heads.mixture_sample`."""
        return heads.mixture_sample(key, self._given(states, options), **options)


class CRF(Head):
    """A chain of labels, with learnt `transitions` among the `allowed` ones. Calling it gives the logits.

    >>> head = CRF(8, 3, allowed=heads.bio_transitions(["O", "B-PER", "I-PER"]), rngs=nnx.Rngs(0))
    >>> head.transitions.start.tolist()
    [0.0, 0.0, -inf]
    """

    def __init__(
        self, in_features: int, classes: int, *, allowed: heads.Transitions | None = None, rngs: nnx.Rngs
    ) -> None:
        super().__init__(in_features, classes, rngs=rngs)
        zeros = heads.Transitions(jnp.zeros(classes), jnp.zeros((classes, classes)), jnp.zeros(classes))
        self.start, self.pairs, self.end = map(nnx.Param, zeros)
        rules = zeros if allowed is None else heads.constrain(zeros, allowed)
        self.may_start, self.may_follow, self.may_end = (nnx.Variable(part == 0) for part in rules)

    @property
    def transitions(self) -> heads.Transitions:
        """The learnt scores, with -inf for what is not allowed."""
        return heads.constrain(
            heads.Transitions(self.start[...], self.pairs[...], self.end[...]),
            heads.Transitions(self.may_start[...], self.may_follow[...], self.may_end[...]),
        )

    def loss(self, states: ArrayLike, targets: ArrayLike, **options: Any) -> Array:
        """`heads.crf_loss`: nats a step."""
        return heads.crf_loss(self._given(states, options), targets, self.transitions, **options)

    def predict(self, states: ArrayLike, **options: Any) -> Array:
        """`heads.crf_viterbi`."""
        return heads.crf_viterbi(self._given(states, options), self.transitions, **options)

    def sample(self, key: Array, states: ArrayLike, **options: Any) -> Array:
        """`heads.crf_sample`."""
        return heads.crf_sample(key, self._given(states, options), self.transitions, **options)

    def marginals(self, states: ArrayLike, **options: Any) -> Array:
        """`heads.crf_marginals`."""
        return heads.crf_marginals(self._given(states, options), self.transitions, **options)


class CTC(Head):
    """Labels without an alignment, over `classes` that include the `blank`. Calling it gives the logits."""

    def __init__(self, in_features: int, classes: int, *, blank: int = 0, rngs: nnx.Rngs) -> None:
        super().__init__(in_features, classes, rngs=rngs)
        self.blank = blank

    def loss(self, states: ArrayLike, targets: ArrayLike, **options: Any) -> Array:
        """`heads.ctc_loss`: nats a sequence."""
        return heads.ctc_loss(self._given(states, options), targets, blank=self.blank, **options)

    def predict(self, states: ArrayLike, **options: Any) -> heads.Transcript:
        """`heads.ctc_beam_search` if there is a `beam_size`, else `heads.ctc_greedy`."""
        decode = heads.ctc_beam_search if "beam_size" in options else heads.ctc_greedy
        return decode(self._given(states, options), blank=self.blank, **options)

    def sample(self, key: Array, states: ArrayLike, **options: Any) -> heads.Transcript:
        """`heads.ctc_sample`."""
        return heads.ctc_sample(key, self._given(states, options), blank=self.blank, **options)
