"""The CRF and CTC losses, from logits to a number, beside pytorch-crf, PyTorch and optax.

Training gives the loss and its gradient by the logits and, for a CRF, by the transitions.
"""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax

from benchmarks.timing import in_turns
from seqjax import heads

TOLERANCE = 2e-3  # float32 keeps three decimals of a long row's log probability, and so of its gradient


class Shape(NamedTuple):
    """Rows have between half and all of the `steps`, and the same share of the `labels`."""

    name: str
    rows: int
    steps: int
    classes: int
    labels: int = 0  # for CTC


CRF_SHAPES = [
    Shape("named entities", rows=32, steps=40, classes=9),
    Shape("parts of speech", rows=32, steps=50, classes=45),
    Shape("slot filling", rows=32, steps=30, classes=127),
]
CTC_SHAPES = [
    Shape("handwritten lines", rows=32, steps=128, classes=80, labels=40),
    Shape("speech to characters", rows=16, steps=500, classes=29, labels=150),
    Shape("speech to word pieces", rows=16, steps=250, classes=1024, labels=50),
]


class Contender(NamedTuple):
    """Each function returns finished arrays: the loss and, in training, its gradients."""

    forward: Callable[[], list]
    training: Callable[[], list]


def in_jax(loss, variables, *data) -> Contender:
    """For `loss(*variables, *data)`. All are arguments, so that none is compiled in as a constant."""
    arguments = jax.device_put((*variables, *data))

    def runner(function):
        compiled = jax.jit(function)
        return lambda: jax.block_until_ready(jax.tree.leaves(compiled(*arguments)))

    return Contender(runner(loss), runner(jax.value_and_grad(loss, range(len(variables)))))


def in_torch(loss, logits, parameters=()) -> Contender:
    """For `loss(logits)`, which gets them time first, as PyTorch prefers."""
    import torch

    logits = torch.tensor(logits).transpose(0, 1).contiguous().requires_grad_()

    @torch.inference_mode()
    def forward():
        return [loss(logits)]

    def training():
        value = loss(logits)
        by_logits, *by_parameters = torch.autograd.grad(value, [logits, *parameters])
        return [value.detach(), by_logits.transpose(0, 1), *by_parameters]

    return Contender(forward, training)


def pytorch_crf(logits, transitions, labels, lengths) -> Contender:
    import torch
    import torchcrf

    crf = torchcrf.CRF(logits.shape[-1])
    parameters = crf.start_transitions, crf.transitions, crf.end_transitions
    for parameter, scores in zip(parameters, transitions, strict=True):
        parameter.data = torch.tensor(scores)
    tags = torch.tensor(labels.T).contiguous()
    mask = torch.arange(len(tags))[:, None] < torch.tensor(lengths)
    return in_torch(lambda logits: -crf(logits, tags, mask, reduction="token_mean"), logits, parameters)


def pytorch_ctc(logits, *data) -> Contender:
    import torch

    tensors = [torch.tensor(array) for array in data]

    def loss(logits):
        return torch.nn.functional.ctc_loss(logits.log_softmax(-1), *tensors, reduction="none").mean()

    return in_torch(loss, logits)


def optax_ctc(logits, labels, lengths, label_lengths) -> Contender:
    def paddings(array, lengths):
        return np.float32(np.arange(array.shape[1]) >= lengths[:, None])

    data = paddings(logits, lengths), labels, paddings(labels, label_lengths)
    return in_jax(lambda *arguments: optax.ctc_loss(*arguments).mean(), [logits], *data)


def logits_and_lengths(shape: Shape, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    logits = rng.standard_normal((shape.rows, shape.steps, shape.classes), np.float32)
    return logits, rng.permutation(np.linspace(shape.steps // 2, shape.steps, shape.rows, dtype=int))


def crf_contenders(shape: Shape) -> dict[str, Contender]:
    def loss(logits, transitions, labels, lengths):
        return heads.crf_loss(logits, labels, transitions, lengths=lengths)

    rng, classes = np.random.default_rng(0), shape.classes
    logits, lengths = logits_and_lengths(shape, rng)
    sizes = classes, (classes, classes), classes
    transitions = heads.Transitions(*(rng.standard_normal(size, np.float32) for size in sizes))
    labels = rng.integers(classes, size=(shape.rows, shape.steps))
    contenders = {"seqjax": in_jax(loss, [logits, transitions], labels, lengths)}
    if importlib.util.find_spec("torchcrf"):
        contenders["pytorch-crf"] = pytorch_crf(logits, transitions, labels, lengths)
    return contenders


def ctc_contenders(shape: Shape) -> dict[str, Contender]:
    def loss(logits, labels, lengths, label_lengths):
        return heads.ctc_loss(logits, labels, lengths=lengths, label_lengths=label_lengths)

    rng = np.random.default_rng(0)
    logits, lengths = logits_and_lengths(shape, rng)
    labels = rng.integers(1, shape.classes, (shape.rows, shape.labels))
    data = labels, lengths, lengths * shape.labels // shape.steps
    contenders = {"seqjax": in_jax(loss, [logits], *data), "optax": optax_ctc(logits, *data)}
    if importlib.util.find_spec("torch"):
        contenders["PyTorch"] = pytorch_ctc(logits, *data)
    return contenders


def checked_seconds(runs: dict[str, Callable[[], list]]) -> dict[str, float]:
    results = {name: [np.asarray(array) for array in run()] for name, run in runs.items()}
    for name, arrays in results.items():
        for got, want in zip(arrays, results["seqjax"], strict=True):
            error = np.linalg.norm(got - want) / np.linalg.norm(want)
            if not error < TOLERANCE:
                raise AssertionError(f"{name} differs from seqjax by {error:.1e}, more than {TOLERANCE}")
    return in_turns(runs)


def measure_case(loss: str, shape: Shape, contenders: dict[str, Contender]) -> dict:
    return {
        "case": f"{loss}, {shape.name}: {shape.rows} x {shape.steps} steps, {shape.classes} classes",
        "forward": checked_seconds({name: each.forward for name, each in contenders.items()}),
        "training": checked_seconds({name: each.training for name, each in contenders.items()}),
    }


def measure() -> list[dict]:
    """For each case, its name and each installed contender's seconds, forward and in training."""
    crf = [measure_case("CRF", shape, crf_contenders(shape)) for shape in CRF_SHAPES]
    ctc = [measure_case("CTC", shape, ctc_contenders(shape)) for shape in CTC_SHAPES]
    return crf + ctc
