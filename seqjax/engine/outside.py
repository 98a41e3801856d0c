"""Runs the parts of a step that the partition has moved out of the loop, as ordinary JAX on all steps."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals, reference
from seqjax.engine.internals import Var
from seqjax.engine.loop.partition import Partition
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat, types_of
from seqjax.engine.tracing.closure import close


class Track:
    """One direction of a call. It holds each variable's value for all rows and steps."""

    def __init__(
        self,
        step: Step,
        parts: Partition,
        operands: Inputs[Array],
        mask: Array | None,
        real: Array,
        reverse: bool,
    ) -> None:
        self.step, self.parts, self._mask, self._real = step, parts, mask, real
        self._values: dict[Var, Array] = dict(zip(flat(step.inputs), flat(operands), strict=True))
        self.counted: dict[Var, Array] = {}  # the final value of each counter
        if parts.counters.inputs.carry:
            self._count(parts.counters, reverse)
        self._values.update(zip(parts.before.outputs.ys, self._at_all_steps(parts.before), strict=True))

    def _operands(self, part: Step) -> Inputs[Array]:
        return Inputs(*([self._values[var] for var in group] for group in part.inputs))

    def operands_of_loop(self) -> Inputs[Array]:
        return self._operands(self.parts.loop)

    def after_loop(self, ys: Sequence[Array]) -> list[Array]:
        """The ys of the last part, from those of the loop."""
        wanted = set(self.parts.after.inputs.xs)
        pairs = zip(self.parts.loop.outputs.ys, ys, strict=True)
        self._values.update((atom, y) for atom, y in pairs if isinstance(atom, Var) and atom in wanted)
        return self._at_all_steps(self.parts.after)

    def _count(self, counters: Step, reverse: bool) -> None:
        shared, context, carry, xs = self._operands(counters)
        _, context_types, carry_types, x_types = types_of(counters.inputs)

        def advance(carry: list[Array], now: tuple[Array, list[Array]], context: list[Array]) -> object:
            return counters(Inputs(shared, context, carry, now[1]))[:2]

        closure = close(advance, carry_types, (self._flag_type(), x_types), context_types)
        finals, values = reference.scan(closure, carry, (self._real, xs), self._mask, context, reverse)
        self.counted.update(zip(counters.inputs.carry, finals, strict=True))
        self._values.update(zip(counters.inputs.carry, values, strict=True))

    def _flag_type(self) -> object:
        return internals.without_axes(jax.typeof(self._real), 2)

    def _at_all_steps(self, part: Step) -> list[Array]:
        if not part.outputs.ys:
            return []
        shared, context, _, xs = self._operands(part)
        _, context_types, _, x_types = types_of(part.inputs)

        def on_row(_: Array, context: list[Array], xs: list[Array]) -> Sequence[Array]:
            return part(Inputs(shared, context, [], xs)).ys

        repeated = [jnp.broadcast_to(a[:, None], (*self._real.shape, *a.shape[1:])) for a in context]
        closure = close(on_row, self._flag_type(), context_types, x_types)
        return reference.at_real_steps(closure, self._mask, self._real, repeated, xs)


def finish(tracks: Sequence[Track], loop: Outputs[Array]) -> Outputs[Array]:
    """The outputs of the whole step, with an axis of tracks, from those of its loop."""
    step, parts = tracks[0].step, tracks[0].parts
    finals = dict(zip(parts.loop.inputs.carry, loop.carry, strict=True))
    finals |= {var: jnp.stack([track.counted[var] for track in tracks], 1) for var in tracks[0].counted}
    ys: dict[int, Array] = {id(atom): y for atom, y in zip(parts.loop.outputs.ys, loop.ys, strict=True)}
    if parts.after.outputs.ys:
        by_track = [track.after_loop([y[:, :, index] for y in loop.ys]) for index, track in enumerate(tracks)]
        stacked = (jnp.stack(each, 2) for each in zip(*by_track, strict=True))
        ys.update(zip(map(id, parts.after.outputs.ys), stacked, strict=True))
    carry = [finals[var] for var in step.inputs.carry]
    return Outputs(carry, [ys[id(atom)] for atom in step.outputs.ys], loop.totals)
