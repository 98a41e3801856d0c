"""`fit`: epochs, validation, early stopping and checkpoints around one compiled step."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import optax
from flax import nnx

from seqjax.train.checkpoints import Checkpoints
from seqjax.train.progress import Progress
from seqjax.train.step import Stepper

STEPS_IN_FLIGHT = 8  # a loss is read this many steps late, so that reading it never stalls the device


class NonFiniteError(FloatingPointError):
    """A loss or gradient was NaN or infinite. The model holds its state from before that step."""


@dataclasses.dataclass
class History:
    """What happened in each epoch. Epochs are counted from 0, so `validation[best_epoch]` is the best."""

    loss: list[float] = dataclasses.field(default_factory=list)  # the mean over the epoch's batches
    validation: list[float] = dataclasses.field(default_factory=list)
    best_epoch: int = -1  # the epoch whose state the model keeps; without validation, the last

    def record(self, loss: float, score: float | None, maximize: bool) -> bool:
        """Add an epoch, and say whether it is the best so far."""
        self.loss.append(loss)
        if score is not None:
            self.validation.append(score)
            best = self.validation[self.best_epoch]
            if self.best_epoch >= 0 and (score <= best if maximize else score >= best):
                return False
        self.best_epoch = len(self.loss) - 1
        return True

    def stalled(self, patience: int | None) -> bool:
        return patience is not None and len(self.loss) - 1 - self.best_epoch >= patience


def warmup_then_decay(peak: float, steps: int, warmup: float = 0.05) -> optax.Schedule:
    """A learning rate that rises linearly to `peak` over the first `warmup` of `steps`, then falls to 0.

    >>> schedule = warmup_then_decay(1.0, steps=100, warmup=0.2)
    >>> [round(float(schedule(step)), 2) for step in (9, 20, 60, 100)]
    [0.5, 1.0, 0.5, 0.0]
    """
    rising = max(1, round(warmup * steps))
    up = optax.linear_schedule(peak / rising, peak, max(1, rising - 1))
    return optax.join_schedules([up, optax.linear_schedule(peak, 0.0, max(1, steps - rising))], [rising])


def fit(
    model: nnx.Module,
    loss_fn: Callable[..., Any],
    batches: Iterable[Any] | Callable[[int], Iterable[Any]],
    *,
    optimizer: optax.GradientTransformation | None = None,
    epochs: int = 1,
    clip_norm: float | None = 1.0,
    carry: bool = False,
    weight_noise: float = 0.0,
    average: float | None = None,
    seed: int = 0,
    validate: Callable[[Any], Any] | None = None,
    maximize: bool = False,
    patience: int | None = None,
    on_best: Callable[[Any], None] | None = None,
    directory: str | Path | None = None,
    resume: bool = False,
    progress: bool | str = True,
) -> History:
    """Train `model` in place. It is left in evaluation mode with its best epoch's state, also after Ctrl-C.

    Args:
        model: Its `nnx.Param` variables are trained.
        loss_fn: `(model, batch) -> scalar`. It is compiled once for each shape of batch.
        batches: A list of batches, each a pytree of arrays, or a function from the epoch (0, 1, ...) to them.
        optimizer: An optax optimiser, which is also given the loss as `value`. By default Adam at 1e-3.
        epochs: The most epochs to run, those before a resume included.
        clip_norm: Gradients are scaled down to this global norm. `None` leaves them alone.
        carry: Truncated backpropagation: `loss_fn` is `(model, batch, carry) -> (scalar, carry)`. The carry
            is None at the start of an epoch, and passes from batch to batch without a gradient.
        weight_noise: The deviation of Gaussian noise on the weight matrices, drawn anew for each gradient.
        average: The decay a step, such as 0.999, of a moving average of the parameters. The average is
            then what is validated and kept.
        seed: Seeds the weight noise.
        validate: `model -> score`, called in evaluation mode after each epoch.
        maximize: Whether a higher score is better, as for an accuracy. By default lower is.
        patience: Stop after this many epochs without a better score.
        on_best: Called with the model after each epoch that is the best so far, for instance to save it.
        directory: Where to keep a checkpoint of the latest epoch.
        resume: Continue from that checkpoint, if there is one. The result is that of a run never stopped,
            provided that the batches depend on nothing but the epoch.
        progress: Whether to show progress on standard error, or a title to show it under.

    Raises:
        NonFiniteError: If a loss, gradient or validation score is NaN or infinite.

    >>> import numpy as np
    >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    >>> x = np.linspace(-1, 1, 8)[:, None]
    >>> def loss_fn(model, batch):
    ...     return ((model(batch["x"]) - batch["y"]) ** 2).mean()
    >>> batches = [{"x": x, "y": 3 * x}] * 50
    >>> history = fit(model, loss_fn, batches, optimizer=optax.sgd(0.3), epochs=2, progress=False)
    >>> round(model.kernel[0, 0].item(), 3)
    3.0
    """
    _check_batches(batches, epochs)
    _check_options(epochs, clip_norm, patience, validate, directory, resume)
    _check_regularisers(weight_noise, average)
    optimizer = optax.adam(1e-3) if optimizer is None else optimizer
    optimizer = optax.chain(
        optax.identity() if clip_norm is None else optax.clip_by_global_norm(clip_norm), optimizer
    )
    checkpoints = None if directory is None else Checkpoints(directory, resume=resume)

    model.train()
    stepper = Stepper(
        model, loss_fn, optimizer, carry=carry, weight_noise=weight_noise, average=average, seed=seed
    )
    model.eval()
    history, kept = History(), stepper.variables()
    if checkpoints and checkpoints.exist:
        (stepper.state, kept), record = checkpoints.restore(like=(stepper.state, kept))
        history = History(**record)
    try:
        with Progress(progress, epochs) as bar:
            while (epoch := len(history.loss)) < epochs and not history.stalled(patience):
                epoch_batches = batches(epoch) if callable(batches) else batches
                loss = _train_epoch(stepper, bar.track(epoch_batches, epoch), epoch)
                latest = stepper.variables()
                if not stepper.state.healthy:
                    kept = latest
                    raise NonFiniteError(
                        f"The loss or its gradient is not finite at step {stepper.state.steps + 1} (epoch "
                        f"{epoch + 1}); the model keeps its state from before that step. "
                        "Check that batch's inputs and labels, or lower the learning rate."
                    )
                nnx.update(model, *latest)
                score = None if validate is None else _checked_score(validate(model), epoch)
                if history.record(loss, score, maximize):
                    kept = latest
                    if on_best:
                        on_best(model)
                if checkpoints:
                    checkpoints.save(epoch + 1, (stepper.state, kept), dataclasses.asdict(history))
                bar.report(epoch, loss, score)
    finally:
        nnx.update(model, *kept)
    return history


def _train_epoch(stepper: Stepper, batches: Iterable[Any], epoch: int) -> float:
    """The mean loss. Ends soon after a non-finite step, from which on the state no longer changes."""
    losses, stepper.carry = [], None
    for loss, healthy in _delayed(map(stepper, batches), STEPS_IN_FLIGHT):
        losses.append(float(loss))
        if not healthy:
            break
    if not losses:
        raise ValueError(f"Each epoch needs at least one batch, got none in epoch {epoch + 1}.")
    return sum(losses) / len(losses)


def _delayed(items: Iterable[Any], lag: int) -> Iterator[Any]:
    waiting: collections.deque[Any] = collections.deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > lag:
            yield waiting.popleft()
    yield from waiting


def _checked_score(score: Any, epoch: int) -> float:
    if not math.isfinite(score):
        raise NonFiniteError(
            f"The validation score must be finite, got {score} after epoch {epoch + 1}; "
            "the model keeps its best earlier state. Check the validation inputs and labels."
        )
    return float(score)


def _check_batches(batches: Any, epochs: int) -> None:
    if isinstance(batches, Mapping) or hasattr(batches, "shape"):
        raise TypeError(f"batches must be a list of batches, got one {type(batches).__name__}. Pass [batch].")
    if isinstance(batches, Iterator) and epochs > 1:
        raise TypeError(
            f"batches must last {epochs} epochs, got a {type(batches).__name__}, which one epoch uses up. "
            "Pass a list, or a function from the epoch to its batches."
        )


def _check_regularisers(weight_noise: float, average: float | None) -> None:
    if not 0 <= weight_noise < math.inf:
        raise ValueError(f"weight_noise is a standard deviation, at least 0, got {weight_noise}.")
    if average is not None and not 0 <= average < 1:
        raise ValueError(f"average is a decay, at least 0 and below 1, got {average}. Try 0.999, or None.")


def _check_options(
    epochs: int, clip_norm: float | None, patience: int | None, validate: Any, directory: Any, resume: bool
) -> None:
    for name, value in {"epochs": epochs, "clip_norm": clip_norm, "patience": patience}.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be positive, got {value}.")
    if patience is not None and validate is None:
        raise ValueError(f"patience={patience} needs a score to watch, got validate=None. Pass validate.")
    if resume and directory is None:
        raise ValueError("resume=True needs the checkpoints, got directory=None. Pass the run's directory.")
