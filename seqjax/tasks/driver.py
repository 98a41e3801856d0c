"""The route that every task takes: load a model or train one, and then use it."""

import abc
import os
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import jax
from flax import nnx

from seqjax.tasks.curves import Measures
from seqjax.tasks.options import RunOptions, saved_model
from seqjax.tasks.runs import Run
from seqjax.tasks.terminal import note
from seqjax.train import load_model

Options = TypeVar("Options", bound=RunOptions)
Data = TypeVar("Data")
Model = TypeVar("Model", bound=nnx.Module)


class Task(abc.ABC, Generic[Options, Data, Model]):
    """The steps that differ from task to task. `run` takes them in order.

    All input is read before the run's folder is made, so bad input leaves nothing behind: what the model is
    to be used on in `__init__`, and what it learns from in `read`.
    """

    name: ClassVar[str]
    model_class: type[Model]  # with a method `to_onnx(path)`
    model_name: ClassVar[str] = "model"  # which of a run's models `--model DIR` means
    outputs: ClassVar[tuple[str, ...]] = ()  # the files that the task itself writes in the folder
    needs_folder = False  # whether `--model` makes a folder even without `--out`

    def __init__(self, options: Options) -> None:
        self.options = options

    @abc.abstractmethod
    def read(self) -> Data:
        """The data to learn from."""

    @abc.abstractmethod
    def fingerprint(self, data: Data) -> object:
        """A JSON value that `--resume` compares, to be sure of the same data."""

    @abc.abstractmethod
    def train(self, data: Data, folder: Run) -> Model:
        """Train and score the task's models, and give the one that is best on validation."""

    @abc.abstractmethod
    def use(self, model: Model, folder: Run) -> None:
        """Sample from the model, or apply it to the user's input."""

    def measures(self, model: Model) -> Measures:
        """What the learning curves show."""
        return Measures("loss", "score")

    @classmethod
    def run(cls, options: Options) -> None:
        _check_no_input_is_an_output(options, cls.outputs)
        task = cls(options)
        if options.model:
            model = load_model(saved_model(options.model, task.model_name), task.model_class)
            is_wanted = task.needs_folder or options.out is not None
            folder = Run(task.name, options, data=str(options.model), temporary=not is_wanted)
        else:
            data = task.read()
            folder = Run(task.name, options, task.fingerprint(data))
            model = task.train(data, folder)
        task.use(model, folder)
        folder.finish(task.measures(model))
        if options.onnx is not None and jax.process_index() == 0:
            model.to_onnx(options.onnx)  # type: ignore[attr-defined]
            note(f"Exported to {options.onnx}")


def _check_no_input_is_an_output(options: RunOptions, outputs: tuple[str, ...]) -> None:
    """Only a resumed run writes to a folder that holds files."""
    if not (options.resume and options.out):
        return
    written = {os.path.realpath(options.out / name) for name in outputs}
    for value in vars(options).values():
        if isinstance(value, str | Path) and os.path.realpath(value) in written:
            raise ValueError(f"{value} is an input, but the run would write over it. Move it out of --out.")
