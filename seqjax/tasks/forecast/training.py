"""How `seqjax forecast` trains a model."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from seqjax import heads, train
from seqjax.tasks.forecast.model import Forecaster
from seqjax.tasks.forecast.options import Options
from seqjax.tasks.forecast.scores import model_scores
from seqjax.tasks.forecast.splits import Data
from seqjax.tasks.forecast.windows import Batch, Windows
from seqjax.tasks.runs import Run

LEARNING_RATE, MANY_WINDOWS, WEIGHT_DECAY = 3e-3, 180_000, 0.1
BATCH_SIZE, FEWEST_STEPS, MOST_STEPS, MOST_VALIDATED = 128, 30, 400, 4096
LEAST_WIDTH = 0.1  # in deviations of the series
SIZES = {"embedding_size": 64, "hidden_size": 128, "dropout": 0.1}


class Effort(NamedTuple):
    networks: int
    epochs: int


# For few windows, which are soon learnt but leave a network erratic, and for many.
PRESETS = {"quick": (Effort(2, 10), Effort(1, 10)), "best": (Effort(8, 10), Effort(4, 20))}


def effort_for(data: Data, options: Options) -> Effort:
    few, many = PRESETS[options.preset]
    return few if len(data.training) < MANY_WINDOWS / 2 else many


def settings_for(data: Data, options: Options) -> dict[str, Any]:
    """A `Forecaster`'s arguments for this data."""
    table = data.table
    return {
        **data.training.sizes._asdict(),
        "segment": data.segment,
        "coverage": options.coverage,
        "targets": list(table.targets),
        "time": table.time,
        "id": table.id,
        "step": str(table.clock),
        "networks": effort_for(data, options).networks,
        "cell": options.cell or "gru",
        **SIZES,
    }


def learn(
    model: Forecaster, settings: dict[str, Any], data: Data, options: Options, folder: Run
) -> dict[str, Any]:
    """Keep the epoch with the least MAE in validation, and give the history."""
    held_out = data.validation.at_most(MOST_VALIDATED)

    def validate(model: Forecaster) -> tuple[float, dict[str, float]]:
        scores = model_scores(model, held_out)
        return scores["mae"], scores

    recipe = _recipe(data.training, options.epochs or effort_for(data, options).epochs, options.seed)
    return folder.fit("tested", model, settings, validate=validate, maximize=False, **recipe)["history"]


def learn_on(
    model: Forecaster, settings: dict[str, Any], data: Data, best_epoch: int, options: Options, folder: Run
) -> None:
    """Go on from the best epoch with all rows, for half as many epochs as it took to reach."""
    folder.fit(
        "model", model, settings, **_recipe(data.everything(), math.ceil((best_epoch + 1) / 2), options.seed)
    )


def _recipe(windows: Windows, epochs: int, seed: int) -> dict[str, Any]:
    """An epoch draws a quarter of the windows, as neighbours are much alike. Few windows get a lower rate."""
    steps = int(np.clip(len(windows) // (4 * BATCH_SIZE), FEWEST_STEPS, MOST_STEPS))
    rate = LEARNING_RATE * float(np.clip(len(windows) / MANY_WINDOWS, 1 / 3, 1))

    def batches(epoch: int) -> Iterator[Batch]:
        rng = np.random.default_rng([seed, epoch])
        for chosen in rng.integers(len(windows), size=(steps, BATCH_SIZE)):
            yield _shortened(windows.take(chosen), rng)

    schedule = train.warmup_then_decay(rate, steps=epochs * steps)
    optimizer = optax.adamw(schedule, b2=0.98, weight_decay=WEIGHT_DECAY)
    average = 1 - 2 / steps  # of the weights, over about half an epoch
    return {"loss_fn": loss, "batches": batches, "optimizer": optimizer, "epochs": epochs, "average": average}


def _shortened(batch: Batch, rng: np.random.Generator) -> Batch:
    """Half the windows lose up to three quarters of their history, which makes them hard to learn by heart.

    A window keeps all of it if too little would be left.
    """
    rows, lookback = batch.history.shape
    cuts = rng.integers(3 * lookback // 4, size=(rows, 1)) * rng.integers(2, size=(rows, 1))
    history = np.where(np.arange(lookback) < cuts, np.nan, batch.history)
    has_enough = np.sum(~np.isnan(history), 1, keepdims=True) > 1
    return batch._replace(history=np.where(has_enough, history, batch.history))


def loss(model: Forecaster, batch: Batch) -> jax.Array:
    """Each network's absolute error, plus the pinball loss of the ends of its interval.

    Both are relative to the interval's width, so that noisy steps do not drown the predictable ones.
    """
    median, below, above = model.members(batch.history, batch.columns)
    errors = jnp.nan_to_num(batch.future) - median
    fixed, tail = jax.lax.stop_gradient(errors), (1 - model.coverage / 100) / 2
    ends = _pinball(fixed + below, tail) + _pinball(fixed - above, 1 - tail)
    width = jax.lax.stop_gradient(below + above) + LEAST_WIDTH
    return heads.masked_mean(((abs(errors) + ends) / width).mean(0), mask=~jnp.isnan(batch.future))


def _pinball(errors: jax.Array, quantile: float) -> jax.Array:
    return jnp.maximum(quantile * errors, (quantile - 1) * errors)
