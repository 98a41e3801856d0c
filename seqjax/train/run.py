"""A run under way: all that a checkpoint holds, kept whole wherever the run is stopped."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from seqjax.train.arrays import Tree, from_arrays, to_arrays
from seqjax.train.checkpoints import Checkpoint, Checkpoints
from seqjax.train.epochs import Batch, Epoch, Place
from seqjax.train.history import History, Summary, Tally
from seqjax.train.hosts import Hosts
from seqjax.train.metrics import as_floats
from seqjax.train.modes import frozen_switches, training_graph
from seqjax.train.progress import StepReport
from seqjax.train.signals import Signals
from seqjax.train.step import Outcome, Stepper

STEPS_IN_FLIGHT = 8  # a loss is read this many steps late, so that reading it never stalls the device
STATE, KEPT, CARRY = "0", "1", "2"  # what the names of a checkpoint's arrays start with


class Run:
    """Takes a `Stepper` through epochs. Of several processes, only the first has `checkpoints`."""

    def __init__(self, stepper: Stepper, checkpoints: Checkpoints | None, hosts: Hosts) -> None:
        self.stepper, self._checkpoints, self._hosts = stepper, checkpoints, hosts
        self.history, self.tally = History(), Tally()
        self.kept = stepper.variables()  # what the model holds when the run ends
        # A process that waits for a dead one never gets to handle a signal, so SIGTERM must end it at once.
        self.signals = Signals(unwind=checkpoints is not None and jax.process_count() == 1)
        self._in_flight: collections.deque[Outcome] = collections.deque()
        self._steps = 0  # that are counted in the history and the tally
        self._unreported: collections.deque[StepReport] = collections.deque()
        self._stored: dict[str, np.ndarray] = {}  # the checkpoint's arrays that are still to be restored
        self._frozen: list[str] = []
        self._has_unsaved_work = False

    def start(self, model: nnx.Module, *, resume: bool) -> None:
        """Takes process 0's state: that of its checkpoint, if it has one."""
        state = self.stepper.state

        def restore() -> dict[str, Any] | None:
            nonlocal state
            checkpoint = self._checkpoints.read(resume=resume) if self._checkpoints else None
            if checkpoint is None:
                return None
            self._stored = checkpoint.arrays
            params, rest = self.kept
            self.kept = self._restored(f"{KEPT}/0", params, promote=False), self._restored(f"{KEPT}/1", rest)
            state = self._restored(STATE, state)
            return checkpoint.record

        record = self._hosts.first(restore)
        self.stepper.state, self.kept = self._hosts.from_first((state, self.kept))
        self._steps = int(self.stepper.state.steps)
        self._frozen = frozen_switches(model)
        if record:
            self.history, self.tally = History(**record["history"]), Tally(**record["tally"])
            self._frozen = self._frozen or record["frozen"]  # `fit` left the model wholly in evaluation mode
        self.stepper.graph = training_graph(model, self._frozen)

    @property
    def place(self) -> Place:
        return Place(len(self.history.loss), self._steps, self.tally.batches)

    def train(self, epoch: Epoch, report: Callable[[StepReport], None]) -> None:
        """The rest of an epoch. Ends soon after a non-finite step, after which the state stays as it is."""

        def report_steps() -> None:
            while self._unreported:
                report(self._unreported.popleft())

        if epoch.trained is not None:
            self._pass_over(epoch.trained)
        for batch in epoch.remain:
            with self.signals.held():
                if batch.begins_pass:
                    self.stepper.carry = None
                self._in_flight.append(self.stepper(batch.arrays))
                self._has_unsaved_work = True
                if not self._count_outcomes(leave=STEPS_IN_FLIGHT):
                    break
                if self._checkpoints and self._hosts.count == 1 and self._checkpoints.is_overdue():
                    self.save()
            if self._hosts.count == 1:  # else a logger's error would leave the other processes waiting
                report_steps()
        with self.signals.held():
            self._count_outcomes()
        self._hosts.each(report_steps)

    def end_epoch(self, summary: Summary, maximize: bool, *, keep_carry: bool) -> None:
        with self.signals.held():
            self.history.record(summary, maximize)
            self.tally, self._has_unsaved_work = Tally(), True
            if not keep_carry:
                self.stepper.carry = None
        self._hosts.first(self.save)

    def save(self) -> None:
        """A checkpoint of every step so far, unless one was not finite."""
        if not (self._checkpoints and self._has_unsaved_work):
            return
        if not all(leaf.is_fully_addressable for leaf in jax.tree.leaves(self.stepper.carry)):
            return  # other processes hold some of its rows
        with self.signals.held():
            self._has_unsaved_work = False
            if self._count_outcomes():
                history, tally = dataclasses.asdict(self.history), dataclasses.asdict(self.tally)
                record = {"history": history, "tally": tally, "frozen": self._frozen}
                arrays = to_arrays({STATE: self.stepper.state, KEPT: self.kept, CARRY: self.stepper.carry})
                self._checkpoints.save(Checkpoint(record, arrays))

    def rescue(self, cause: BaseException) -> None:
        """After an interruption: keeps the unfinished epoch's steps, unless a validated epoch is the best."""
        with self.signals.held():
            try:
                jax.block_until_ready(self.stepper.state)
                self._count_outcomes()
            except (RuntimeError, ValueError):  # a step failed on the device, and took the state with it
                return
            if self.tally.batches and not self.history.validation:
                self.kept = self.stepper.variables()
            try:
                self.save()
                self._flush()
            except OSError as failure:
                if not isinstance(cause, Exception):  # Ctrl-C, after which the user counts on a checkpoint
                    raise
                cause.add_note(str(failure))

    def finish(self, model: nnx.Module) -> None:
        with self.signals.held():
            nnx.update(model, *self.kept)
            self._flush()

    def _flush(self) -> None:
        if self._checkpoints:
            self._checkpoints.flush()

    def _count_outcomes(self, leave: int = 0) -> bool:
        """Waits for all but the last `leave` steps, and says whether they were finite."""
        while len(self._in_flight) > leave:
            outcome = self._in_flight[0]
            if not outcome.healthy:
                return False
            step = StepReport(self._steps + 1, float(outcome.loss), as_floats(outcome.metrics))
            self.tally.add(step.loss, step.metrics, bool(outcome.skipped))
            self._steps = step.number
            self._unreported.append(step)
            self._in_flight.popleft()
        return True

    def _pass_over(self, done: Iterator[Batch]) -> None:
        """Reads the batches that a resumed run has had. They tell the structure of the stored carry."""
        carry = None
        for batch in done:
            if self.stepper.recipe.carry:
                carry = self.stepper.carry_types(None if batch.begins_pass else carry, batch.arrays)
        carry = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), carry)

        def restore() -> None:
            nonlocal carry
            carry = self._restored(CARRY, carry)

        self._hosts.first(restore)
        self.stepper.carry = self._hosts.from_first(carry)

    def _restored(self, part: str, like: Tree, *, promote: bool = True) -> Tree:
        """A part of the checkpoint. Steps may widen a variable, and version 1 had no master weights."""
        assert self._checkpoints
        names = [name for name in self._stored if f"{name}/".startswith(f"{part}/")]
        arrays = {name: self._stored.pop(name) for name in names}
        try:
            return from_arrays(arrays, {part: like}, promote=promote)[part]
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The checkpoint in {self._checkpoints.directory} is damaged, or is of another model or "
                f"optimiser ({error}). Use the same ones, or start elsewhere."
            ) from error
