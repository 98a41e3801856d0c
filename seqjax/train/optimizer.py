"""Any optax optimiser behind one interface: clipped in the right place, and given what it needs."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from optax.contrib import (
    HutchinsonState,
    MomoAdamState,
    MomoState,
    SAMState,
    ScheduleFreeState,
    schedule_free_eval_params,
)

from seqjax.train.clipping import clip, clip_accumulated
from seqjax.train.states import find_states

Objective = Callable[[optax.Params], jax.Array]  # the loss on the present batch


class WithSlowWeights(NamedTuple):
    """`optax.lookahead` leaves it to its caller to keep its second set of weights."""

    inner: optax.OptState
    slow: optax.Params


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """`transformation` on gradients of at most `clip_norm`. Its state says which kinds it is made of."""

    transformation: optax.GradientTransformation
    clip_norm: float | None

    def init(self, params: optax.Params) -> optax.OptState:
        state = self.transformation.init(params)
        self._check_accumulation(find_states(state, optax.MultiStepsState), params)
        return WithSlowWeights(state, params) if find_states(state, optax.LookaheadState) else state

    def update(
        self,
        grads: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        loss: jax.Array,
        objective: Objective,
    ) -> tuple[optax.Updates, optax.OptState]:
        """The updates and the new state, given the `objective`'s value `loss` and JAX's `grads` of it."""
        grads = optax.tree.conj(grads)  # JAX's gradient by a complex number is the conjugate of the slope
        # An infinite loss may have a finite gradient, and optimisers that skip look at the gradient alone.
        grads = jax.tree.map(lambda g: jnp.where(jnp.isfinite(loss), g, jnp.nan), grads)
        extras = self._extra_arguments(state, grads, loss, objective)

        def update(grads: optax.Updates, state: optax.OptState) -> tuple[optax.Updates, optax.OptState]:
            if not isinstance(state, WithSlowWeights):
                return self.transformation.update(grads, state, params, **extras)
            both = optax.LookaheadParams(params, state.slow)
            updates, inner = self.transformation.update(grads, state.inner, both, **extras)
            return updates.fast, WithSlowWeights(inner, optax.apply_updates(state.slow, updates.slow))

        if self.clip_norm is None or self._needs_true_gradient(state, params):
            return update(grads, state)
        if find_states(state, optax.MultiStepsState):
            return update(*clip_accumulated(lambda *args: update(*args)[1], grads, state, self.clip_norm))
        return update(clip(grads, self.clip_norm), state)

    def _needs_true_gradient(self, state: optax.OptState, params: optax.Params) -> bool:
        """Clipping misleads L-BFGS, which reads curvature from gradients, and Polyak steps, which divide."""
        if any(find_states(state, kind) for kind in (optax.ScaleByLBFGSState, MomoState, MomoAdamState)):
            return True
        try:  # Polyak's step has no state to know it by, but its name is in the error for a missing loss
            jax.eval_shape(self.transformation.update, params, state, params)
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            return "scale_by_polyak" in str(error)
        return False

    def _extra_arguments(
        self, state: optax.OptState, grads: optax.Updates, loss: jax.Array, objective: Objective
    ) -> dict[str, Any]:
        """Line searches and SAM refuse arguments that they do not know, so none can be given everything."""
        if find_states(state, SAMState):
            return {"grad_fn": lambda params, _: optax.tree.conj(jax.grad(objective)(params))}
        extras = {"value": loss, "grad": grads, "value_fn": objective}
        if find_states(state, HutchinsonState):
            extras["obj_fn"] = objective
        accepted = inspect.signature(self.transformation.update).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
            return extras
        return {name: value for name, value in extras.items() if name in accepted}

    def _check_accumulation(self, accumulators: list[optax.MultiStepsState], params: optax.Params) -> None:
        for accumulator in accumulators:
            if _is_complex(params) and not _is_complex(accumulator.acc_grads):
                raise ValueError(
                    "optax.MultiSteps must gather the gradients of complex parameters in a complex type, "
                    "got a real one. Pass it accumulator_dtype=jnp.complex64."
                )
            is_whole = len(jax.tree.leaves(accumulator.acc_grads)) == len(jax.tree.leaves(params))
            if self.clip_norm is not None and not (is_whole and len(accumulators) == 1):
                raise ValueError(
                    "clip_norm applies to the gradient that one optax.MultiSteps gathers for all parameters, "
                    "got several, or one for only some. Wrap the whole optimiser in one MultiSteps, or pass "
                    "clip_norm=None and clip inside each."
                )


def has_skipped(state: optax.OptState) -> jax.Array:
    """Whether the optimiser rejected its last gradient, as `apply_if_finite` and `MultiSteps` can."""
    verdicts = [~part.last_finite for part in find_states(state, optax.ApplyIfFiniteState)]
    for part in find_states(state, optax.MultiStepsState):
        if isinstance(part.skip_state, dict):
            verdicts.append(part.skip_state.get("should_skip", False))
    return jnp.array(verdicts, bool).any()


def evaluation_states(state: optax.OptState) -> list[optax.OptState]:
    """The parts of `state` that `evaluation_params` reads."""
    return [*find_states(state, WithSlowWeights), *find_states(state, ScheduleFreeState)]


def evaluation_params(state: optax.OptState, params: optax.Params) -> optax.Params:
    """The weights to use: lookahead and schedule-free optimisers take their gradients at others."""
    for part in evaluation_states(state):
        if isinstance(part, WithSlowWeights):
            return part.slow
        params = _without_schedule(part, params)
    return params


def _without_schedule(state: ScheduleFreeState, params: optax.Params) -> optax.Params:
    def evaluate(param: jax.Array, z: jax.Array | optax.MaskedNode) -> jax.Array:
        is_masked = isinstance(z, optax.MaskedNode)  # another optimiser has this parameter
        return param if is_masked else schedule_free_eval_params(state._replace(z=z), param)

    return jax.tree.map(evaluate, params, state.z)


def _is_complex(tree: optax.Params) -> bool:
    return any(map(jnp.iscomplexobj, jax.tree.leaves(tree)))
