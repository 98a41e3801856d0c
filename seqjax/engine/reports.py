"""What `explain` says beyond the choice: how the gradient runs, and the step at each stage of the route."""

import dataclasses
from collections.abc import Iterable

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

    loops, back_end = route.loops_of(staged, kernel), choice.KERNELS[platform]
    lines = _outside(staged)
    lines += [f"in {len(loops)} kernels, as the large state has one to itself"] if len(loops) > 1 else []

    def listed(title: str, loops: Iterable[Loop]) -> list[str]:
        return flat([title, *indented(back_end.listing(loop, *shape))] for loop in loops) if stages else []

    listings = [*(_stages(staged) if stages else []), *listed("kernel:", loops)]
    try:
        forwards, backwards = zip(*map(gradient_loops, loops), strict=True)
    except Exception as error:  # a custom rule may raise anything to forbid differentiation
        return [*lines, f"gradient: none, as taking it raises {error!r}", *listings]
    try:
        for loop in [*forwards, *backwards]:
            back_end.check(loop, *shape)
    except Unsupported as why:
        return [*lines, f"gradient: xla: {why}", *listings]
    pairs = zip(forwards, loops, strict=True)
    saved = sum(byte_count(forward.step.outputs.ys[len(loop.step.outputs.ys) :]) for forward, loop in pairs)
    replays = any(loop.replay for loop in backwards)
    memory = "redoing the forward pass block by block" if replays else f"saving {saved:,} bytes a step"
    return [*lines, f"gradient: fused, {memory}", *listings, *listed("gradient's kernel:", backwards[::-1])]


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
    moved = {"in a loop before": parts.counters, "before": parts.before, "after": parts.after}
    names = {when: dict.fromkeys(eqn.primitive.name for eqn in part.eqns) for when, part in moved.items()}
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
        "before, outside the loop": parts.before.eqns,
        **{phase.name.lower(): eqns for phase, eqns in by_phase(parts.loop).items()},
        "after, outside the loop": parts.after.eqns,
    }
    lines.append("partitioned:")
    for title, eqns in sections.items():
        names = [printer.name(var) for eqn in eqns for var in eqn.outvars]
        lines += indented([f"{title}: {' '.join(names)}"] if names else [])
    return lines
