"""The hidden Markov model, which is a CRF whose scores are log probabilities."""

import dataclasses
import functools
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqjax.baselines.sequences import Sequences, all_of
from seqjax.heads import chains
from seqjax.heads.chains import Chain, Pair
from seqjax.heads.masking import require, restore_never, widen, zero_padding
from seqjax.heads.transitions import Transitions
from seqjax.sequence import scan

# If no transition is rarer than exp(-30), every state is predicted with at least that probability. What then
# underflows float32, at exp(-87), is below exp(-57) of a step's total, and exp(-27) of any next prediction.
RAREST_TRANSITION = -30.0
SUM_TOLERANCE = 0.02  # allows for probabilities that were rounded


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class HMM:
    """A hidden Markov model of the states z behind the observations y (Rabiner 1989).

        p(z, y) = p(z_1) prod_t p(z_t | z_(t-1)) prod_t p(y_t | z_t)

    Its methods take the `emissions` `log p(y_t | z_t)`, `[*batch, time, states]`, so any distribution serves.
    Zeros there stand for a missing observation. They take `lengths`, `mask`, `segment_ids` and `resets` as
    `seqjax.scan` does, and their results are zero at padding.

    Attributes:
        log_initial: `log p(z_1)`, `[states]`.
        log_transitions: `[states, states]`, from the row's state to the column's. -inf forbids.

    Example:
        >>> hmm = HMM(jnp.log(jnp.array([0.5, 0.5])), jnp.log(jnp.array([[0.9, 0.1], [0.1, 0.9]])))
        >>> emissions = jnp.log(jnp.array([[0.8, 0.2], [0.3, 0.7], [0.8, 0.2]]))
        >>> hmm.likeliest_path(emissions).tolist()
        [0, 0, 0]
    """

    log_initial: Array
    log_transitions: Array

    def log_likelihood(self, emissions: ArrayLike, **sequences: Unpack[Sequences]) -> Array:
        """`log p(y)` of each row, `[*batch]`; -inf if it is impossible."""
        return _log_likelihood(self._chain(emissions, sequences))

    def filter(self, emissions: ArrayLike, **sequences: Unpack[Sequences]) -> Array:
        """`p(z_t | y up to t)`, shaped like `emissions`. NaN from where a row becomes impossible."""
        return _filter(self._chain(emissions, sequences))

    def smooth(self, emissions: ArrayLike, **sequences: Unpack[Sequences]) -> Array:
        """`p(z_t | all of y)`, shaped like `emissions`. NaN in an impossible row."""
        return _smooth(self._chain(emissions, sequences))

    def likeliest_path(self, emissions: ArrayLike, **sequences: Unpack[Sequences]) -> Array:
        """Viterbi's path `[*batch, time]`: the states likeliest together; -1 in an impossible row."""
        return chains.best_or_drawn_path(self._chain(emissions, sequences), None)

    def _chain(self, emissions: ArrayLike, sequences: Sequences) -> Chain:
        emissions, initial, pairs = map(widen, (emissions, self.log_initial, self.log_transitions))
        states = emissions.shape[-1:]
        if emissions.ndim < 2 or initial.shape != states or pairs.shape != 2 * states:
            raise ValueError(
                "An HMM needs log_initial [states], log_transitions [states, states] and emissions "
                f"[*batch, time, states], got shapes {initial.shape}, {pairs.shape} and {emissions.shape}."
            )
        rule = "An HMM holds the logs of probabilities, which must sum to 1 in log_initial and in each row"
        totals, are_one = _totals(initial, pairs)
        require(are_one, totals, f"{rule} of log_transitions. Apply `jax.nn.log_softmax`. Of such sums")
        return chains.chain_of(emissions, Transitions(initial, pairs, jnp.zeros(states)), **all_of(sequences))


@jax.jit
def _totals(log_initial: Array, log_transitions: Array) -> Pair:
    totals = jnp.exp(jnp.vstack([log_initial, log_transitions])).sum(-1)
    return totals, abs(totals - 1) < SUM_TOLERANCE


@jax.jit
def _log_likelihood(chain: Chain) -> Array:
    return restore_never(_log_z(chain))


@jax.jit
def _filter(chain: Chain) -> Array:
    scales, shares = _forward(chain, keeps_shares=True)
    is_possible = chains.has_path(scales.cumsum(-1))
    return zero_padding(jnp.where(is_possible[..., None], shares, jnp.nan), chain.real)


@jax.jit
def _smooth(chain: Chain) -> Array:
    return chains.marginals(chain, _log_z)


def _log_z(chain: Chain) -> Array:
    return _forward(chain, keeps_shares=False)[0].sum(-1)


def _forward(chain: Chain, keeps_shares: bool) -> Pair:
    """The recursion on probabilities is several times as fast as that on their logs, but can underflow."""
    ways = (functools.partial(way, keeps_shares=keeps_shares) for way in (_rescaled_forward, chains.forward))
    return jax.lax.cond(chain.pairs.min() > RAREST_TRANSITION, *ways, chain)


def _rescaled_forward(chain: Chain, keeps_shares: bool) -> tuple[Array, Array | None]:
    """`chains.forward` with one matrix product a step, in place of an exponential for each transition."""
    transitions = jnp.exp(chain.pairs)

    def step(shares: Array, now: Pair) -> tuple[Array, tuple[Array, Array | None]]:
        scores, first = now
        largest = jax.lax.stop_gradient(scores).max()
        predicted = jnp.matmul(shares, transitions, precision="highest")
        joint = jnp.where(first, 1, predicted) * jnp.exp(scores - largest)
        total = joint.sum()
        shares = joint / total
        return shares, (jnp.log(total) + largest, shares if keeps_shares else None)

    return scan(step, jnp.exp(chains.before_the_chain(chain)), (chain.scores, chain.first), mask=chain.real)[
        1
    ]
