"""One compiled optimiser step, and the state that it carries."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from seqjax.train.noise import add_weight_noise
from seqjax.train.parallel import OneDevice


class TrainState(NamedTuple):
    params: Any
    rest: Any  # the model's other variables: random streams, batch statistics
    optimizer: optax.OptState
    steps: jax.Array  # how many were taken
    healthy: jax.Array  # False from the first non-finite step on; the rest is then frozen
    average: Any  # the moving average of params, or None


class Stepper:
    """Trains a copy of a model's variables. A step neither walks the module nor waits for the device."""

    def __init__(
        self,
        model: nnx.Module,
        loss_fn: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        devices: OneDevice,
        *,
        carry: bool = False,
        weight_noise: float = 0.0,
        average: float | None = None,
        seed: int = 0,
    ) -> None:
        self._graph, self._devices = nnx.graphdef(model), devices
        self._loss_fn = loss_fn if carry else lambda model, batch, _: (loss_fn(model, batch), None)
        self._optimizer, self._weight_noise, self._decay, self._seed = optimizer, weight_noise, average, seed
        self.carry = None  # what loss_fn hands from one batch to the next

        def start(params: Any, rest: Any) -> TrainState:
            averaged = None if average is None else params
            state = TrainState(params, rest, optimizer.init(params), jnp.int32(0), jnp.bool_(True), averaged)
            return jax.tree.map(jnp.copy, state)  # steps donate their input, and the model must stay usable

        self.state = jax.jit(start)(*nnx.state(model, nnx.Param, ...))
        self._compiled = devices.compile(self._step)

    @property
    def state(self) -> TrainState:
        return jax.tree.unflatten(self._structure, self._leaves)

    @state.setter
    def state(self, state: TrainState) -> None:
        self._leaves, self._structure = jax.tree.flatten(self._devices.spread(state))

    def variables(self) -> tuple[Any, Any]:
        """A copy of the model's variables, which later steps leave alone."""
        state = self.state
        return self._devices.collect((state.params if state.average is None else state.average, state.rest))

    def __call__(self, batch: Any) -> tuple[jax.Array, jax.Array]:
        """Start a step. Its loss, and whether the run is still healthy, arrive when the device is done."""
        self._leaves, self.carry, outcome = self._compiled(self._leaves, self.carry, batch)
        return outcome

    def _loss(self, params: Any, rest: Any, carry: Any, batch: Any) -> tuple[jax.Array, Any]:
        model = nnx.merge(self._graph, params, rest, copy=True)
        loss, carry = self._loss_fn(model, batch, carry)
        return loss, (nnx.state(model, nnx.Param, ...)[1], carry)

    def _step(
        self, leaves: list[jax.Array], carry: Any, batch: Any
    ) -> tuple[list[jax.Array], Any, tuple[jax.Array, jax.Array]]:
        old = jax.tree.unflatten(self._structure, leaves)
        noisy = old.params
        if self._weight_noise:
            noisy = add_weight_noise(
                jax.random.fold_in(jax.random.key(self._seed), old.steps), noisy, self._weight_noise
            )
        (loss, (rest, carry)), grads = jax.value_and_grad(self._loss, has_aux=True)(
            noisy, old.rest, carry, batch
        )
        updates, optimizer = self._optimizer.update(grads, old.optimizer, old.params, value=loss)
        params = optax.apply_updates(old.params, updates)
        new = TrainState(params, rest, optimizer, old.steps + 1, old.healthy, self._averaged(old, params))
        healthy = old.healthy & jnp.isfinite(loss) & jnp.isfinite(optax.tree.norm(updates))
        kept = jax.tree.map(lambda after, before: jnp.where(healthy, after, before), new, old)
        return jax.tree.leaves(kept._replace(healthy=healthy)), carry, (loss, healthy)

    def _averaged(self, old: TrainState, params: Any) -> Any:
        if self._decay is None:
            return None
        share = jnp.maximum(1 - self._decay, 9 / (9 + old.steps))  # so that the first steps soon fade
        return optax.tree.cast_like(optax.incremental_update(params, old.average, share), params)
