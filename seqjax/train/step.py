"""One compiled optimiser step, and the state that it carries."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from seqjax.train.metrics import split_metrics
from seqjax.train.noise import add_weight_noise
from seqjax.train.optimizer import Optimizer, evaluation_params, evaluation_states, has_skipped
from seqjax.train.parallel import OneDevice
from seqjax.train.precision import is_inexact, join_params, split_params, widened
from seqjax.train.states import find_states

Variables = tuple[nnx.State, nnx.State]  # a model's parameters, and the rest


class Recipe(NamedTuple):
    """What a step does. The fields are arguments of `fit`."""

    loss_fn: Callable[..., Any]
    optimizer: Optimizer
    carry: bool
    weight_noise: float
    average: float | None
    seed: int


class TrainState(NamedTuple):
    params: Any  # the master weights
    fixed: Any  # the parameters that have no gradient: integers, booleans, keys and empty arrays
    rest: Any  # the model's other variables: random streams, batch statistics
    optimizer: optax.OptState
    steps: jax.Array  # how many were taken
    healthy: jax.Array  # False from the first non-finite step on; the rest is then frozen
    average: Any  # the moving average of params, or None


class Outcome(NamedTuple):
    loss: jax.Array
    metrics: dict[str, jax.Array]
    healthy: jax.Array
    skipped: jax.Array  # the optimiser rejected the gradient


class Stepper:
    """Trains a copy of a model's variables. A step neither walks the module nor waits for the device."""

    graph: nnx.GraphDef  # the model in training mode; set before the first step

    def __init__(self, model: nnx.Module, recipe: Recipe, devices: OneDevice) -> None:
        self.recipe, self._devices = recipe, devices
        self.carry: Any = None  # what loss_fn hands from one batch to the next

        def start(params: nnx.State, rest: nnx.State) -> TrainState:
            masters, fixed = split_params(params)
            state = TrainState(
                params=masters,
                fixed=fixed,
                rest=rest,
                optimizer=recipe.optimizer.init(masters),
                steps=jnp.int32(0),
                healthy=jnp.bool_(True),
                average=None if recipe.average is None else masters,
            )
            return jax.tree.map(jnp.copy, state)  # steps donate their input, and the model must stay usable

        params, rest = nnx.state(model, nnx.Param, ...)
        self._types = _types_of(params)
        self.state = jax.jit(start)(params, rest)
        self._compiled = devices.compile(self._step)
        self._traced_loss = jax.jit(self._loss)

    @property
    def state(self) -> TrainState:
        return jax.tree.unflatten(self._structure, self._leaves)

    @state.setter
    def state(self, state: TrainState) -> None:
        self._leaves, self._structure = jax.tree.flatten(self._devices.spread(state))

    def variables(self) -> Variables:
        """A copy of the model's variables, which later steps leave alone."""
        state = self.state
        if state.average is None:
            weights = evaluation_states(state.optimizer), state.params
        else:
            weights = [], state.average
        weights, fixed, rest = self._devices.collect((weights, state.fixed, state.rest))
        return join_params(self._types, evaluation_params(*weights), fixed), rest

    def __call__(self, batch: Any) -> Outcome:
        """Start a step. Its outcome arrives when the device is done."""
        self._leaves, self.carry, outcome = self._compiled(self._leaves, self.carry, batch)
        return outcome

    def carry_types(self, carry: Any, batch: Any) -> Any:
        """The shapes and types of the carry after `batch`, given those before it. No step is taken."""
        state = self._state_types
        return self._traced_loss.eval_shape(state.params, state, carry, _types_of(batch))[1][1]

    @functools.cached_property
    def _state_types(self) -> TrainState:
        return _types_of(self.state)

    def _loss(self, masters: Any, state: TrainState, carry: Any, batch: Any) -> tuple[jax.Array, Any]:
        recipe = self.recipe
        if recipe.weight_noise:
            key = jax.random.fold_in(jax.random.key(recipe.seed), state.steps)
            masters = add_weight_noise(key, masters, recipe.weight_noise)
        model = nnx.merge(self.graph, join_params(self._types, masters, state.fixed), state.rest, copy=True)
        result, carry = (
            recipe.loss_fn(model, batch, carry) if recipe.carry else (recipe.loss_fn(model, batch), None)
        )
        loss, metrics = split_metrics(result, "loss_fn", "loss")
        return widened(jnp.asarray(loss)), (nnx.state(model, nnx.Param, ...)[1], carry, metrics)

    def _step(self, leaves: list[jax.Array], carry: Any, batch: Any) -> tuple[list[jax.Array], Any, Outcome]:
        old = jax.tree.unflatten(self._structure, leaves)

        def objective(masters: Any) -> jax.Array:
            return self._loss(masters, old, carry, batch)[0]

        loss_and_grads = jax.value_and_grad(self._loss, has_aux=True)
        (loss, (rest, new_carry, metrics)), grads = loss_and_grads(old.params, old, carry, batch)
        updates, optimizer = self.recipe.optimizer.update(grads, old.optimizer, old.params, loss, objective)
        params = optax.apply_updates(old.params, updates)
        skipped = has_skipped(optimizer)
        new = old._replace(
            params=params,
            rest=_select(skipped, old.rest, rest),
            optimizer=optimizer,
            steps=old.steps + 1,
            average=self._averaged(old, evaluation_params(optimizer, params)),
        )
        healthy = old.healthy & (jnp.isfinite(loss) | skipped) & self._stays_finite(old, new)
        kept = _select(healthy, new, old)._replace(healthy=healthy)
        new_carry = jax.tree.map(functools.partial(_mended, skipped), new_carry)
        return jax.tree.leaves(kept), new_carry, Outcome(loss, metrics, healthy, skipped)

    def _stays_finite(self, old: TrainState, new: TrainState) -> jax.Array:
        """Of the model's weights and the optimiser's moments. An infinite one of Adam's stops learning."""

        def watched(state: TrainState) -> list[jax.Array]:
            weights = join_params(self._types, state.params, state.fixed)
            leaves = jax.tree.leaves((weights, find_states(state.optimizer, nnx.State)))
            return [leaf for leaf in leaves if is_inexact(leaf)]

        def zero_if_finite(before: jax.Array, after: jax.Array) -> jax.Array:
            """A sum is faster than `all`. A weight that was -inf before, to forbid something, passes."""
            return jnp.where(after == before, 0, widened(after) * 0).sum()

        return jnp.isfinite(sum(map(zero_if_finite, watched(old), watched(new))))

    def _averaged(self, old: TrainState, params: Any) -> Any:
        if self.recipe.average is None:
            return None
        share = jnp.maximum(1 - self.recipe.average, 9 / (9 + old.steps))  # so that the first steps soon fade

        def blend(new: jax.Array, average: jax.Array) -> jax.Array:
            blended = optax.incremental_update(new, average, share)
            return jnp.where(jnp.isinf(new), new, blended).astype(new.dtype)

        return jax.tree.map(blend, params, old.average)


def _select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def _mended(skipped: jax.Array, carried: Any) -> jax.Array:
    """What a skipped batch left not finite starts again from zero, or it would spoil every later batch."""
    carried = jnp.asarray(carried)
    return jnp.where(skipped & ~jnp.isfinite(carried), 0, carried) if is_inexact(carried) else carried


def _types_of(tree: Any) -> Any:
    """Shapes and types alone, without values or devices."""
    types = jax.tree.map(jax.typeof, tree)
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type), types
    )
