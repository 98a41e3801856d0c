"""What `explain` says beyond the choice: how the gradient runs, and the step at each stage of the route."""

import dataclasses

from seqjax.engine import route
from seqjax.engine.backends import choice
from seqjax.engine.ir.printer import StepPrinter, indented
from seqjax.engine.loop import derivatives
from seqjax.engine.loop.contract import Loop, Replay
from seqjax.engine.loop.partition import by_phase
from seqjax.engine.loop.refusals import Unsupported
from seqjax.engine.loop.step import flat
from seqjax.engine.loop.work import byte_count
from seqjax.engine.tracing.closure import Closure, PyTree


def report(
    step: Closure,
    carry: PyTree,
    xs: PyTree,
    context: PyTree,
    shape: tuple[int, int],
    name: str | None,
    stages: bool,
) -> list[str]:
    """Further lines on the `Choice` that `choose` makes of the same arguments."""
    chosen = route.choose(step, carry, xs, context, shape, name)
    is_fused, kernel = chosen.implementation == "fused", route.kernel_use(name)
    if not is_fused and not stages:
        return [f"gradient: {chosen.implementation}"]
    platform = choice.default_platform()
    staged = route.stage(
        step.code, route.count_leaves(carry, context), None if kernel == "never" else platform
    )
    if not is_fused:
        return [f"gradient: {chosen.implementation}", *_stages(staged)]

    loop, back_end = route.loop_of(staged, kernel), choice.KERNELS[platform]
    lines = _outside(staged)
    listings = [*_stages(staged), "kernel:", *indented(back_end.listing(loop, *shape))] if stages else []
    try:
        forward, backward = gradient_loops(loop)
    except Exception as error:  # a custom rule may raise anything to forbid differentiation
        return [*lines, f"gradient: none, as taking it raises {error!r}", *listings]
    try:
        back_end.check(forward, *shape)
        back_end.check(backward, *shape)
    except Unsupported as why:
        return [*lines, f"gradient: xla: {why}", *listings]
    saved = byte_count(forward.step.outputs.ys[len(loop.step.outputs.ys) :])
    memory = (
        "redoing the forward pass block by block" if backward.replay else f"saving {saved:,} bytes a step"
    )
    listings += ["gradient's kernel:", *indented(back_end.listing(backward, *shape))] if stages else []
    return [*lines, f"gradient: fused, {memory}", *listings]


def gradient_loops(loop: Loop) -> tuple[Loop, Loop]:
    """The forward and the backward loop of a gradient by all floating operands."""
    perturbed = tuple(map(derivatives.is_differentiable, flat(loop.step.inputs)))
    forward, tangent, replay, tangent_inputs, _ = derivatives.linearize(loop.step, perturbed, loop.may_replay)
    linear = tuple(var in tangent_inputs for var in flat(tangent.inputs))
    backward = derivatives.transpose(tangent, linear, (True,) * len(flat(tangent.outputs)))
    return (
        dataclasses.replace(loop, step=forward),
        dataclasses.replace(
            loop, step=backward, replay=None if replay is None else Replay(replay, opposite=True)
        ),
    )


def _outside(staged: route.Staged) -> list[str]:
    parts = staged.parts
    moved = {"in a loop before": parts.counters.eqns, "before": parts.early_eqns, "after": parts.after.eqns}
    names = {when: dict.fromkeys(eqn.primitive.name for eqn in eqns) for when, eqns in moved.items()}
    return [f"{when} the kernel, in plain JAX: {', '.join(its)}" for when, its in names.items() if its]


def _stages(staged: route.Staged) -> list[str]:
    printer, parts = StepPrinter(), staged.parts
    lines = ["traced:", *indented(printer.step(staged.traced))]
    lines += [
        "normalised:",
        *indented([*printer.equations(staged.invariant.eqns), *printer.step(staged.real)]),
    ]
    sections = {
        "invariant": staged.invariant.eqns,
        "counters, outside the loop": parts.counters.eqns,
        "before, outside the loop": parts.early_eqns,
        **{phase.name.lower(): eqns for phase, eqns in by_phase(parts.loop).items()},
        "after, outside the loop": parts.after.eqns,
    }
    lines.append("partitioned:")
    for title, eqns in sections.items():
        names = [printer.name(var) for eqn in eqns for var in eqn.outvars]
        lines += indented([f"{title}: {' '.join(names)}"] if names else [])
    return lines
