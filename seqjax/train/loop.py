"""`fit`: epochs, validation, early stopping and checkpoints around one compiled step."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx

from seqjax.train import checks
from seqjax.train.checkpoints import Checkpoints
from seqjax.train.epochs import Passes, Steps, Stretches
from seqjax.train.history import History, Summary
from seqjax.train.hosts import Hosts
from seqjax.train.metrics import Metrics, as_floats, split_metrics
from seqjax.train.optimizer import Optimizer
from seqjax.train.parallel import DataParallel, OneDevice
from seqjax.train.progress import Display, Progress, StepReport
from seqjax.train.run import Run
from seqjax.train.step import Recipe, Stepper


class NonFiniteError(FloatingPointError):
    """A loss or gradient was NaN or infinite. The model holds its state from before that step."""


def fit(
    model: nnx.Module,
    loss_fn: Callable[..., Any],
    batches: Iterable[Any] | Callable[[int], Iterable[Any]],
    *,
    optimizer: optax.GradientTransformation | None = None,
    epochs: int | Steps = 1,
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
    progress: Display | Sequence[Display] = True,
    mesh: jax.sharding.Mesh | None = None,
    whole_batches: bool = False,
) -> History:
    """Train `model` in place. It is left in evaluation mode with its best epoch's state.

    After Ctrl-C or an error, it holds its best validated epoch or, if there is none, every step taken.

    Args:
        model: Its floating and complex `nnx.Param` variables are trained. Parts in evaluation mode stay so,
            unless the whole model is.
        loss_fn: `(model, batch) -> scalar`. It is compiled once for each shape of batch. In place of the
            scalar, it may give `(scalar, metrics)`, with a dict of further scalars to record.
        batches: Any iterable of batches, each a pytree of arrays: a list, or a loader of Grain or PyTorch.
            Or a function from the number of the pass over the data (0, 1, ...) to such an iterable.
        optimizer: An optax optimiser, which is also given `value`, `grad` and `value_fn`. By default Adam
            at 1e-3.
        epochs: The most epochs to run, those before a resume included. Each is a pass over the batches,
            unless this is a budget in `Steps`.
        clip_norm: Gradients are scaled down to this global norm. `None` leaves them alone. Under
            `optax.MultiSteps` it applies to the gathered gradient. L-BFGS and Polyak steps are exempt.
        carry: Truncated backpropagation: `loss_fn` is `(model, batch, carry) -> (scalar, carry)`. The carry
            is None at the start of a pass, and passes from batch to batch without a gradient.
        weight_noise: The deviation of Gaussian noise on the weight matrices, drawn anew for each gradient.
        average: The decay a step, such as 0.999, of a moving average of the parameters. The average is
            then what is validated and kept.
        seed: Seeds the weight noise.
        validate: `model -> score` or `(score, metrics)`, called in evaluation mode after each epoch.
        maximize: Whether a higher score is better, as for an accuracy. By default lower is.
        patience: Stop after this many epochs without a better score.
        on_best: Called with the model after each epoch that is the best so far, for instance to save it.
        directory: Where to keep a checkpoint. It is written after an epoch, at most every five seconds;
            every minute within one; and when `fit` ends, also by Ctrl-C, SIGTERM or an error.
        resume: Continue from that checkpoint, if there is one. The result is that of a run never stopped,
            provided that the batches depend on nothing but the number of the pass.
        progress: Whether to show progress on standard error, a title to show it under, or a logger
            `(step, metrics) -> None`, which is called for each step and each epoch. A list asks for several.
        mesh: Train data-parallel: its devices share the first axis of each batch. If they belong to several
            processes, each gives its own rows, the scores are averaged, and process 0 alone calls `on_best`,
            keeps the checkpoint and shows progress.
        whole_batches: Every process gives the same, whole batches instead, and uses its part of them.

    Raises:
        NonFiniteError: If a loss, gradient or validation score is NaN or infinite, and the optimiser does
            not skip the step.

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
    count = epochs.epochs if isinstance(epochs, Steps) else epochs
    checks.check_options(count, clip_norm, patience, validate, directory, resume)
    checks.check_regularisers(weight_noise, average)
    devices = OneDevice() if mesh is None else DataParallel(mesh, whole_batches)
    hosts = devices.hosts
    checks.check_checkpoints_are_possible(epochs, carry, directory, hosts.count)
    hosts.check_same(
        {"epochs": epochs, "patience": patience, "maximize": maximize, "whole_batches": whole_batches}
        | {"use of validate": validate is not None, "seed of weight noise": weight_noise and seed}
    )
    clipped = Optimizer(optax.adam(1e-3) if optimizer is None else optimizer, clip_norm)
    recipe = Recipe(loss_fn, clipped, carry=carry, weight_noise=weight_noise, average=average, seed=seed)
    checkpoints = None if directory is None or hosts.index else Checkpoints(directory)
    run = Run(Stepper(model, recipe, devices), checkpoints, hosts)
    run.start(model, resume=resume)
    model.eval()

    def read(number: int) -> Iterable[Any]:
        return batches(number) if callable(batches) else batches

    plan = (
        Stretches(read, devices.feed, epochs)
        if isinstance(epochs, Steps)
        else Passes(read, devices.feed, count)
    )

    def report_step(step: StepReport) -> None:
        if plan.epoch_length:
            bar.move_to(run.place.epoch + run.place.steps_in_epoch / plan.epoch_length)
        bar.report_step(step)

    def report_best() -> None:
        if on_best:
            on_best(model)

    def run_epoch(epoch: int) -> None:
        run.train(plan.rest_of_epoch(run.place), report_step)
        _check_steps(run, epoch)
        latest = run.stepper.variables()
        nnx.update(model, *latest)
        score, metrics = (None, {}) if validate is None else _validated(validate, model, hosts)
        _check_score(run, score, epoch)
        if run.history.is_best(score, maximize):
            run.kept = latest
            hosts.first(report_best)  # before the epoch counts as done, so that a resumed run tries again
        summary = Summary(run.tally.mean_loss(), run.tally.mean_metrics(), score, metrics)
        run.end_epoch(summary, maximize, keep_carry=plan.keeps_carry)
        hosts.first(lambda: bar.report_epoch(epoch, run.place.steps, summary))

    with run.signals, Progress(not hosts.index and progress, count) as bar:
        try:
            while not plan.is_over(run.place) and not run.history.stalled(patience):
                run_epoch(run.place.epoch)
        except NonFiniteError:
            raise  # the earlier checkpoint stays, since the weights may have been diverging for a while
        except BaseException as error:
            run.rescue(error)
            raise
        finally:
            run.finish(model)
    hosts.wait()  # so that none leaves while process 0 writes
    return run.history


def _check_steps(run: Run, epoch: int) -> None:
    state = run.stepper.state
    if not state.healthy:
        run.kept = run.stepper.variables()
        raise NonFiniteError(
            f"The loss, its gradient or the update is not finite at step {int(state.steps) + 1} "
            f"(epoch {epoch + 1}); the model keeps its state from before that step. "
            "Check that batch's inputs and labels, or lower the learning rate."
        )
    if not run.tally.batches:
        raise ValueError(f"Each epoch needs at least one batch, got none in epoch {epoch + 1}.")


def _validated(validate: Callable[[Any], Any], model: nnx.Module, hosts: Hosts) -> tuple[float, Metrics]:
    """The score and the metrics, as means over the processes."""

    def figures() -> tuple[float, Metrics]:
        score, metrics = split_metrics(validate(model), "validate", "score")
        return float(score), as_floats(metrics)

    scores, metrics = zip(*hosts.each(figures), strict=True)
    means = {name: sum(each[name] for each in metrics) / hosts.count for name in metrics[0]}
    return sum(scores) / hosts.count, means


def _check_score(run: Run, score: float | None, epoch: int) -> None:
    if score is None or math.isfinite(score):
        return
    if epoch == 0:  # there is no earlier epoch to go back to, and the validation data may be at fault
        run.save()
    raise NonFiniteError(
        f"The validation score must be finite, got {score} after epoch {epoch + 1}; "
        "the model keeps its best earlier state. Check the validation inputs and labels."
    )
