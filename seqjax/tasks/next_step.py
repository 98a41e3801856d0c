"""What `seqjax music` and `seqjax text` share: predicting the next step, by truncated backpropagation."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from seqjax import data, train
from seqjax.tasks.runs import Run

Batch = dict[str, np.ndarray]


class NextStep(nnx.Module):
    """A model that reads a step and predicts the next."""

    def __call__(self, carry: Any, x: jax.Array, **layout: Any) -> tuple[Any, jax.Array]:
        """Continue from `carry`, None at first, over `[rows, time, ...]`, and give each step's logits."""
        raise NotImplementedError

    def nats(self, logits: jax.Array, targets: jax.Array, mask: jax.Array) -> jax.Array:
        """The mean negative log-likelihood of a real step."""
        raise NotImplementedError

    def step(self, carry: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        carry, logits = self(carry, x[:, None])
        return carry, logits[:, 0]

    def initial_carry(self, x: jax.Array) -> Any:
        """The carry before any step, for inputs like `x`, `[rows, time, ...]`."""
        return self(None, x[:, :1], lengths=jnp.zeros(len(x), int))[0]

    def named_logits(self, carry: Any, x: jax.Array, **layout: Any) -> tuple[Any, dict[str, jax.Array]]:
        """A call, with its output under the name that it has in an exported graph."""
        carry, logits = self(carry, x, **layout)
        return carry, {"logits": logits}


def steps_to_draw(wanted: int) -> int:
    """One of a few counts, so that a new one seldom compiles. A longer sample starts with the shorter."""
    if wanted < 0:
        raise ValueError(f"A sample has 0 or more steps, got {wanted}.")
    return data.bucket_length(wanted, shortest=512)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to build and train a model. A batch is `rows` windows of `width` steps."""

    model: Mapping[str, Any]
    rows: int
    width: int
    epochs: int
    learning_rate: float
    weight_decay: float = 0.0
    weight_noise: float = 0.0
    average: float | None = None


def learn(
    name: str,
    model: NextStep,
    settings: Mapping[str, Any],
    recipe: Recipe,
    training: Callable[[int], Sequence[np.ndarray]],
    validation: Sequence[np.ndarray],
    folder: Run,
    seed: int,
) -> dict[str, Any]:
    """Train on the sequences that `training` gives for each epoch's seed."""

    def batches(epoch: int) -> list[Batch]:
        shuffle = int(np.random.default_rng([seed, epoch]).integers(2**31))
        return windowed(training(shuffle), recipe.rows, recipe.width, shuffle)

    schedule = train.warmup_then_decay(recipe.learning_rate, recipe.epochs * len(batches(0)), warmup=0.02)
    matrices = functools.partial(jax.tree.map, lambda leaf: leaf.ndim > 1)
    held_out = windowed(validation, rows=16, width=256)
    result = folder.fit(
        name,
        model,
        settings,
        loss,
        batches,
        optimizer=optax.adamw(schedule, b2=0.99, weight_decay=recipe.weight_decay, mask=matrices),
        epochs=recipe.epochs,
        carry=True,
        weight_noise=recipe.weight_noise,
        average=recipe.average,
        validate=lambda model: mean_nats(model, held_out),
        maximize=False,
    )
    return result | {"parameters": sum(p.size for p in jax.tree.leaves(nnx.state(model, nnx.Param)))}


def windowed(sequences: Sequence[np.ndarray], rows: int, width: int, seed: int | None = None) -> list[Batch]:
    """Batches in which every step of a sequence but its first is a target, once."""
    inputs, targets = np.concatenate([s[:-1] for s in sequences]), np.concatenate([s[1:] for s in sequences])
    return [
        {
            "inputs": inputs[window.steps],
            "targets": targets[window.steps],
            "mask": window.mask,
            "resets": window.resets,
            "scored": window.scored,
        }
        for window in data.windows([len(s) - 1 for s in sequences], rows=rows, width=width, seed=seed)
    ]


def loss(model: NextStep, batch: Any, carry: Any) -> tuple[jax.Array, Any]:
    carry, logits = model(carry, batch["inputs"], mask=batch["mask"], resets=batch["resets"])
    return model.nats(logits, batch["targets"], batch["scored"]), carry


def evaluate(model: NextStep, sequences: Sequence[np.ndarray]) -> float:
    """Nats a step, with every sequence read whole."""
    return mean_nats(model, windowed(sequences, rows=1, width=2048))


def mean_nats(model: NextStep, batches: list[Batch]) -> float:
    graph, state = nnx.split(model)
    carry, losses = _initial_carry(graph, state, batches[0]["inputs"]), []
    for batch in batches:
        nats, carry = _loss(graph, state, batch, carry)
        losses.append(float(nats))
    return float(np.average(losses, weights=[batch["scored"].sum() for batch in batches]))


@functools.partial(jax.jit, static_argnums=0)
def _initial_carry(graph: Any, state: Any, inputs: jax.Array) -> Any:
    return nnx.merge(graph, state).initial_carry(inputs)


@functools.partial(jax.jit, static_argnums=0)
def _loss(graph: Any, state: Any, batch: Batch, carry: Any) -> tuple[jax.Array, Any]:
    return loss(nnx.merge(graph, state), batch, carry)
