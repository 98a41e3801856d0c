"""The kernel as a JAX function: chooses its form, and puts operands and results in that."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqjax.engine import internals
from seqjax.engine.backends.cpu import costs, forms, settings
from seqjax.engine.backends.cpu.codegen import kernel
from seqjax.engine.backends.cpu.codegen.memory import Memory, workspace_count
from seqjax.engine.backends.cpu.host import Target, host_target
from seqjax.engine.backends.cpu.nest import Nest
from seqjax.engine.backends.cpu.program import Program
from seqjax.engine.backends.cpu.runtime import compiler, interrupts
from seqjax.engine.internals import Atom, Equation
from seqjax.engine.ir import equations
from seqjax.engine.ir.nodes import padded
from seqjax.engine.ir.printer import JobPrinter, indented
from seqjax.engine.loop import batching, heads
from seqjax.engine.loop.contract import Loop, Run, run_replay_first
from seqjax.engine.loop.finalize import final_operands, finalized
from seqjax.engine.loop.step import Inputs, Outputs, flat, regroup
from seqjax.engine.tracing.jaxprs import avals


def serves(eqn: Equation) -> bool:
    return equations.obstacle(eqn) is None


def check(loop: Loop, rows: int, steps: int) -> None:
    """Raises `Unsupported` unless this host can run the loop as a kernel."""
    forms.choose_form(finalized(loop), rows, steps)


def is_faster(loop: Loop, rows: int, steps: int) -> bool:
    return forms.beats_lax_scan(finalized(loop), rows, steps)


def listing(loop: Loop, rows: int, steps: int) -> list[str]:
    """The kernel's jobs, phase by phase."""
    form, printer = forms.choose_form(finalized(loop), rows, steps), JobPrinter()
    program = form.program
    lines = [f"{form.parts} tracks, along the first axis of the carry"] if form.parts > 1 else []
    lines += ["rows side by side in the vector lanes"] if program.layout.interleaved else []
    for stepper in filter(None, (program.replay, program.main)):
        for phase, work in stepper.plan.work.items():
            jobs = flat(
                printer.nest(w.stores, w.reloads) if isinstance(w, Nest) else [printer.product(w)]
                for w in work
            )
            title = f"{phase.name.lower()}{', replayed' if stepper is program.replay else ''}:"
            lines += [title, *indented(jobs)] if jobs else []
    return lines + [printer.total(index, total) for index, total in enumerate(program.main.totals)]


def run(loop: Loop, mask: Array, operands: Inputs[Array], packed: Array | None = None) -> Outputs[Array]:
    """`packed` is what `pack` made of the shared operands."""
    if loop.replay is not None and not loop.replay.opposite:  # forward mode
        return run_replay_first(run, loop, mask, operands)
    form = forms.choose_form(finalized(loop), *mask.shape[:2])

    def call(loop: Loop, mask: Array, operands: Inputs[Array]) -> Outputs[Array]:
        return _call(form.program, loop, mask, operands, packed, may_skip_packing=packed is None)[0]

    return _in_form(form, call, loop, mask, operands)


def packing_key(loop: Loop, rows: int, steps: int) -> Hashable:
    """Calls with equal keys pack their weights alike."""
    return forms.choose_form(finalized(loop), rows, steps).program, host_target()


def pack(loop: Loop, rows: int, steps: int, shared: Sequence[Array]) -> Array:
    """The weights as a call of this size reads them. The kernel packs them, in a call with no real step."""
    form = forms.choose_form(finalized(loop), rows, steps)

    def packed_weights(shared: Sequence[Array]) -> Array:
        found: list[Array] = []

        def call(loop: Loop, mask: Array, operands: Inputs[Array]) -> Outputs[Array]:
            outputs, packed = _call(form.program, loop, mask, operands, None, may_skip_packing=False)
            found.append(packed)
            return outputs

        def zeros(atoms: Sequence[Atom], *leading: int) -> list[Array]:
            return [jnp.zeros((*leading, loop.tracks, *aval.shape), aval.dtype) for aval in avals(atoms)]

        _, context, carry, xs = loop.inputs
        operands = Inputs(shared, zeros(context, 1), zeros(carry, 1), zeros(xs, 1, 1))
        _in_form(form, call, dataclasses.replace(loop, ragged=True), jnp.zeros((1, 1, 1), bool), operands)
        return found[0]

    with jax.debug_nans(False), jax.debug_infs(False):  # the padding of the panels is never written
        return jax.jit(packed_weights)(shared)


def _in_form(form: forms.Form, call: Run, loop: Loop, mask: Array, operands: Inputs[Array]) -> Outputs[Array]:
    loop, operands = finalized(loop), final_operands(loop, operands)
    if form.heads is None:
        return call(loop, mask, operands)
    return heads.run_as_tracks(call, form.heads, form.parts, loop, mask, operands)


@internals.cache
def _compiled(program: Program, residuals: int, target: Target) -> str:
    return compiler.register(*kernel.emit(program, residuals, target), target)


def _call(
    program: Program,
    loop: Loop,
    mask: Array,
    operands: Inputs[Array],
    packed: Array | None,
    may_skip_packing: bool,
) -> tuple[Outputs[Array], Array]:
    """The results, and the weights that the call packed."""
    memory, (rows, steps, _), tracks = Memory(program), mask.shape, loop.tracks
    division = settings.divide_work(program, memory, (rows, steps, tracks), loop.ragged, loop.time_major)
    if not may_skip_packing:
        division = division._replace(in_place=0, prepacked=int(packed is not None))
    tokens = (steps, rows) if loop.time_major else (rows, steps)

    def as_stored(by_token: Array) -> Array:
        return by_token.swapaxes(0, 1) if loop.time_major else by_token

    given = zip(flat(operands), avals(flat(loop.inputs)), flat(program.operands), strict=True)
    vectors = regroup(
        (jnp.asarray(a, b.dtype).reshape(*a.shape[: a.ndim - aval.ndim - 1], -1) for a, aval, b in given),
        operands,
    )
    vectors = vectors._replace(xs=[as_stored(x) for x in vectors.xs])
    totals = program.main.totals
    results = [
        *(((rows, tracks * buffer.size), buffer.dtype) for buffer in program.main.carry),
        *(((*tokens, tracks * buffer.size), buffer.dtype) for buffer in program.ys),
        *(((division.parts, tracks, total.height, padded(total.width)), total.dtype) for total in totals),
        ((tracks, memory.packed_size if packed is None else 0), np.float32),
        ((workspace_count(division, tracks), memory.regions(division, steps).end // 4), np.float32),
    ]
    # `jax_debug_nans` would trip over whatever the memory of unwritten residuals holds.
    name = _compiled(program, 0 if jax.debug_nans.value else loop.residuals, host_target())
    call = jax.ffi.ffi_call(name, [jax.ShapeDtypeStruct(*result) for result in results])
    numbers = np.array([*division, *(-1 if reverse else 1 for reverse in loop.reverse)], np.int32)
    varying = internals.varying_axes([jax.typeof(mask)])
    order = _longest_first(mask) if loop.ragged else _neighbours_together(mask, division.parts)
    first = interrupts.interruptible(numbers, steps * tracks * costs.kernel_cycles(program, rows))
    panels = np.zeros((0, 0), np.float32) if packed is None else packed
    args = [internals.vary(a, varying) for a in (first, as_stored(mask), order, panels, *flat(vectors))]
    *found, newly_packed, _ = call(*args)
    carry, ys, by_part = regroup(found, loop.step.outputs)

    sums = [
        batching.sum_over(parts, 0)[..., : total.width] for parts, total in zip(by_part, totals, strict=True)
    ]
    leading = [(rows, tracks), (rows, steps, tracks), (tracks,)]
    groups = carry, [*map(as_stored, ys)], sums
    return Outputs(*map(_restore_types, groups, leading, loop.step.outputs)), newly_packed


def _longest_first(mask: Array) -> Array:
    """For each track of the mask, the rows from the most real steps to the fewest."""
    return jnp.argsort(-mask.sum(1, dtype=jnp.int32).T).astype(jnp.int32)


def _neighbours_together(mask: Array, parts: int) -> np.ndarray:
    """An order that deals each part one range of rows, so that no two threads write to one cache line."""
    rows, _, tracks = mask.shape
    rounds, places = np.divmod(np.arange(rows), parts)
    owners = np.where(rounds % 2, parts - 1 - places, places)  # back and forth, as the kernel deals
    return np.tile(np.argsort(np.argsort(owners, kind="stable")).astype(np.int32), (tracks, 1))


def _restore_types(arrays: Sequence[Array], leading: tuple[int, ...], atoms: Sequence[Atom]) -> list[Array]:
    pairs = zip(arrays, avals(atoms), strict=True)
    return [a.reshape(*leading, *aval.shape).astype(aval.dtype) for a, aval in pairs]
