"""`fit`: epochs, validation, early stopping and checkpoints around one compiled step."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

from seqjax.train import checks
from seqjax.train.checkpoints import Checkpoints
from seqjax.train.hosts import Hosts
from seqjax.train.parallel import DataParallel, OneDevice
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
    mesh: jax.sharding.Mesh | None = None,
    whole_batches: bool = False,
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
        directory: Where to keep a checkpoint. It is written after an epoch, at most every five seconds,
            and when `fit` ends.
        resume: Continue from that checkpoint, if there is one. The result is that of a run never stopped,
            provided that the batches depend on nothing but the epoch.
        progress: Whether to show progress on standard error, or a title to show it under.
        mesh: Train data-parallel: its devices share the first axis of each batch. If they belong to several
            processes, each gives its own rows, the scores are averaged, and process 0 alone calls `on_best`,
            keeps the checkpoint and shows progress.
        whole_batches: Every process gives the same, whole batches instead, and uses its part of them.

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
    checks.check_batches(batches, epochs)
    checks.check_options(epochs, clip_norm, patience, validate, directory, resume)
    checks.check_regularisers(weight_noise, average)
    optimizer = optax.adam(1e-3) if optimizer is None else optimizer
    optimizer = optax.chain(
        optax.identity() if clip_norm is None else optax.clip_by_global_norm(clip_norm), optimizer
    )
    devices = OneDevice() if mesh is None else DataParallel(mesh, whole_batches)
    checkpoints, hosts = None if directory is None else Checkpoints(directory), devices.hosts
    hosts.check_same(
        {"epochs": epochs, "patience": patience, "maximize": maximize, "whole_batches": whole_batches}
        | {"use of validate": validate is not None, "seed of weight noise": weight_noise and seed}
    )

    def read(epoch: int) -> Iterable[Any]:
        return bar.track(batches(epoch) if callable(batches) else batches, epoch)

    def end_epoch(is_best: bool) -> None:
        if is_best and on_best:
            on_best(model)
        if checkpoints:
            checkpoints.save(len(history.loss), (stepper.state, kept), dataclasses.asdict(history))

    model.train()
    stepper = Stepper(
        model, loss_fn, optimizer, devices, carry=carry, weight_noise=weight_noise, average=average, seed=seed
    )
    model.eval()
    history, (stepper.state, kept) = _start((stepper.state, stepper.variables()), checkpoints, resume, hosts)
    try:
        with Progress(not hosts.index and progress, epochs) as bar:
            while (epoch := len(history.loss)) < epochs and not history.stalled(patience):
                loss = _train_epoch(stepper, devices.feed(functools.partial(read, epoch)), epoch)
                latest = stepper.variables()
                if not stepper.state.healthy:
                    kept = latest
                    raise NonFiniteError(
                        f"The loss or its gradient is not finite at step {int(stepper.state.steps) + 1} "
                        f"(epoch {epoch + 1}); the model keeps its state from before that step. "
                        "Check that batch's inputs and labels, or lower the learning rate."
                    )
                nnx.update(model, *latest)
                score = None if validate is None else _score(validate, model, hosts, epoch)
                if is_best := history.record(loss, score, maximize):
                    kept = latest
                hosts.first(functools.partial(end_epoch, is_best))
                bar.report(epoch, loss, score)
    finally:
        nnx.update(model, *kept)
        if checkpoints:
            checkpoints.flush()
    hosts.wait()  # so that none leaves while process 0 writes
    return history


def _start(tree: Any, checkpoints: Checkpoints | None, resume: bool, hosts: Hosts) -> tuple[History, Any]:
    """Process 0's history and arrays: those of its checkpoint, if it has one."""

    def restore() -> dict[str, Any]:
        nonlocal tree
        tree, record = checkpoints.restore(tree, resume=resume) if checkpoints else (tree, {})
        return record

    return History(**hosts.first(restore)), hosts.from_first(tree)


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


def _score(validate: Callable[[Any], Any], model: nnx.Module, hosts: Hosts, epoch: int) -> float:
    score = sum(hosts.each(lambda: float(validate(model)))) / hosts.count
    if not math.isfinite(score):
        raise NonFiniteError(
            f"The validation score must be finite, got {score} after epoch {epoch + 1}; "
            "the model keeps its best earlier state. Check the validation inputs and labels."
        )
    return score
