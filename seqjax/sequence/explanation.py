"""`explain` makes the real call on abstract arrays, and prints the decisions that it hears of."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from seqjax import engine
from seqjax.cells.wrappers import innermost
from seqjax.engine import Choice
from seqjax.sequence import listening
from seqjax.sequence.api import scan
from seqjax.sequence.decisions import Decision, Refused
from seqjax.sequence.noise import NoisyCell
from seqjax.sequence.records import Direction
from seqjax.sequence.types import PyTree, Step


class Entry(NamedTuple):
    """What there is to say of one loop."""

    choice: Choice
    subject: str
    lines: list[str]


def explain(
    step: Callable[..., PyTree], carry: PyTree, xs: PyTree = None, *, stages: bool = False, **options: Any
) -> str:
    """Says which implementation a call runs and, if it is not the kernel, why not. Nothing is computed.

    `explain(step, carry, xs, ...)` takes the arguments of `scan`. `explain(model, x, ...)` takes those of
    `model(x, ...)`, for any module or function that runs seqjax's layers, and gives an entry for each layer.
    So does `explain(model, carry, x, ...)`, for a module of `seqjax.nn`.

    Args:
        stages: whether to list the step at each stage of the engine too.

    Returns:
        Text that starts with the name of the implementation.

    Example:
        >>> import jax.numpy as jnp
        >>> add = lambda h, x: (h + x, h + x)
        >>> explain(add, 0.0, jnp.ones(5), implementation="scan").splitlines()[0]
        'scan: as requested'
    """
    if xs is None and "length" not in options:
        return _explain_model(step, carry, options, stages)
    if _is_model(step):
        return _explain_model(
            step, xs, options if carry is None else options | {"initial_carry": carry}, stages
        )
    (entry,) = _listen(scan, (step, carry, xs), options, stages)
    return "\n".join([str(entry.choice), *entry.lines])


def _explain_model(model: Callable[..., PyTree], x: PyTree, options: dict[str, Any], stages: bool) -> str:
    entries = _listen(lambda x, **options: _copy(model)(x, **options), (x,), options, stages)
    if not entries:
        raise ValueError(
            f"This {type(model).__name__} ran no layer of seqjax's, except perhaps in a `jit` that was "
            "traced before. Pass the layer itself, or a step with its carry and xs."
        )
    lines = []
    for choice, subject, details in entries:
        lines += [f"{choice.implementation}: {subject}: {choice.reason}", *details]
    return "\n".join(lines)


def _listen(
    call: Callable[..., PyTree], args: tuple[PyTree, ...], options: dict[str, Any], stages: bool
) -> list[Entry]:
    """Runs `call` abstractly. Arrays that are given stay concrete, so that they are checked as in a call."""
    layers: list[list[Entry]] = []

    def listener(directions: Sequence[Direction], decisions: Sequence[Decision]) -> None:
        layers.append(_entries(len(layers), directions, decisions, stages))

    def is_abstract(leaf: object) -> bool:
        return isinstance(leaf, jax.ShapeDtypeStruct)

    def filled(tree: PyTree, tracers: list[jax.Array]) -> PyTree:
        if not any(map(is_abstract, jax.tree.leaves(tree))):
            return tree
        return jax.tree.map(lambda leaf: tracers.pop(0) if is_abstract(leaf) else leaf, tree)

    def traced(tracers: list[jax.Array]) -> None:
        given = [filled(each, tracers) for each in args]
        with listening.reporting_to(listener):
            call(*given, **{name: filled(options[name], tracers) for name in sorted(options)})

    try:
        jax.eval_shape(traced, list(filter(is_abstract, jax.tree.leaves((args, options)))))
    except Refused:  # the last entry has the reason
        if not layers:
            raise
    return [entry for layer in layers for entry in layer]


def _entries(
    layer: int, directions: Sequence[Direction], decisions: Sequence[Decision], stages: bool
) -> list[Entry]:
    """One entry for a layer, or one for each direction if they differ."""
    names = [_name(direction.step) for direction in directions]
    reports = [
        (decision.choice, [] if decision.question is None else engine.report(*decision.question, stages))
        for decision in decisions
    ]
    if reports[0] != reports[-1]:
        ways = zip(("forward", "backward"), names, reports, strict=True)
        return [Entry(choice, f"layer {layer}, {way} ({name})", lines) for way, name, (choice, lines) in ways]
    subject = " and ".join(dict.fromkeys(names))
    if len(directions) == 2:
        subject += ", both directions in " + ("one loop" if len(decisions) == 1 else "turn")
    choice, lines = reports[0]
    return [Entry(choice, f"layer {layer} ({subject})", lines)]


def _name(step: Step) -> str:
    cell = innermost(step.cell if isinstance(step, NoisyCell) else step)
    return cell.__name__ if inspect.isroutine(cell) else type(cell).__name__


def _is_model(function: Callable[..., PyTree]) -> bool:
    """Whether it takes one argument by position, where a step takes two."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # `scan` says what is wrong with it, if anything is
        return False
    try:
        signature.bind_partial("carry", "x")
    except TypeError:
        return True
    return False


def _copy(model: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A call in training mode advances a module's random state, which explaining it must not."""
    nnx = sys.modules.get("flax.nnx")
    return nnx.clone(model) if nnx is not None and isinstance(model, nnx.Module) else model
