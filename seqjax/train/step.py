"""One compiled optimiser step, and the state that it carries."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx


class TrainState(NamedTuple):
    params: Any
    rest: Any  # the model's other variables: random streams, batch statistics
    optimizer: optax.OptState
    steps: jax.Array  # how many were taken
    healthy: jax.Array  # False from the first non-finite step on; the rest is then frozen


class Stepper:
    """Trains a copy of a model's variables. A step neither walks the module nor waits for the device."""

    def __init__(
        self,
        model: nnx.Module,
        loss_fn: Callable[[Any, Any], jax.Array],
        optimizer: optax.GradientTransformation,
    ) -> None:
        self._graph = nnx.graphdef(model)
        self._loss_fn, self._optimizer = loss_fn, optimizer

        def start(params: Any, rest: Any) -> TrainState:
            state = TrainState(params, rest, optimizer.init(params), jnp.int32(0), jnp.bool_(True))
            return jax.tree.map(jnp.copy, state)  # steps donate their input, and the model must stay usable

        self.state = jax.jit(start)(*nnx.state(model, nnx.Param, ...))
        self._compiled = jax.jit(self._step, donate_argnums=0)

    @property
    def state(self) -> TrainState:
        return jax.tree.unflatten(self._structure, self._leaves)

    @state.setter
    def state(self, state: TrainState) -> None:
        self._leaves, self._structure = jax.tree.flatten(state)

    def variables(self) -> tuple[Any, Any]:
        """A copy of the model's variables, which later steps leave alone."""
        return _copy(self.state[:2])

    def __call__(self, batch: Any) -> tuple[jax.Array, jax.Array]:
        """Start a step. Its loss, and whether the run is still healthy, arrive when the device is done."""
        self._leaves, outcome = self._compiled(self._leaves, batch)
        return outcome

    def _loss(self, params: Any, rest: Any, batch: Any) -> tuple[jax.Array, Any]:
        model = nnx.merge(self._graph, params, rest, copy=True)
        loss = self._loss_fn(model, batch)
        return loss, nnx.state(model, nnx.Param, ...)[1]

    def _step(
        self, leaves: list[jax.Array], batch: Any
    ) -> tuple[list[jax.Array], tuple[jax.Array, jax.Array]]:
        old = jax.tree.unflatten(self._structure, leaves)
        (loss, rest), grads = jax.value_and_grad(self._loss, has_aux=True)(old.params, old.rest, batch)
        updates, optimizer = self._optimizer.update(grads, old.optimizer, old.params, value=loss)
        new = TrainState(
            optax.apply_updates(old.params, updates), rest, optimizer, old.steps + 1, old.healthy
        )
        healthy = old.healthy & jnp.isfinite(loss) & jnp.isfinite(optax.tree.norm(updates))
        kept = jax.tree.map(lambda after, before: jnp.where(healthy, after, before), new, old)
        return jax.tree.leaves(kept._replace(healthy=healthy)), (loss, healthy)


@jax.jit
def _copy(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)
