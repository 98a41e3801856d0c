"""The step of one row, as the engine takes it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqjax import engine
from seqjax.engine import Choice, Closure, internals, jaxprs
from seqjax.engine.internals import Aval, Equation
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat, types_of


class RowStep(NamedTuple):
    """`is_context` marks the shared operands of `step` that differ from row to row."""

    step: Step
    is_context: Sequence[bool]

    @property
    def varying(self) -> frozenset[str]:
        """Under `shard_map` the engine has all its values vary alike, over these axes."""
        return internals.varying_axes(jaxprs.avals(flat(self.step.inputs)))

    def by_row(self) -> tuple[list[Aval], tuple[Aval, list[Aval]], list[Aval]]:
        """The types of the carry, the xs and the context. A flag leads the xs, as there may be no others."""
        shared, _, carry, xs = types_of(self.step.inputs)
        context = list(itertools.compress(shared, self.is_context))
        types = carry, (jax.core.ShapedArray((), jnp.dtype(bool)), xs), context
        return jax.tree.map(lambda aval: internals.varying_over(aval, self.varying), types)

    def close(self, weights: Sequence[Array]) -> Closure:
        """`weights` are the shared operands that are not context."""

        def on_row(
            carry: list[Array], now: tuple[Array, list[Array]], context: list[Array]
        ) -> Outputs[Array]:
            sources = {False: iter(weights), True: iter(context)}
            shared = [next(sources[flag]) for flag in self.is_context]
            results = self.step(Inputs(shared, [], carry, now[1]), self._bind)
            return jax.tree.map(lambda a: internals.vary(jnp.asarray(a), self.varying), results)

        return engine.close(jax.checkpoint(on_row) if self.step.recompute else on_row, *self.by_row())

    def _bind(self, eqn: Equation, args: Sequence[Array]) -> Sequence[Array]:
        if eqn.primitive.name == "pvary":
            return [internals.vary(a, self.varying) for a in args]
        axes = internals.varying_axes(map(jax.typeof, args))
        return internals.bind(eqn, [internals.vary(a, axes) for a in args])

    def choose(self, shape: tuple[int, int], implementation: str | None) -> Choice:
        """For `shape`, (rows, steps)."""
        shared, chosen = jaxprs.avals(self.step.inputs.shared), []
        carry, _, context = self.by_row()

        def ask(weights: list[Array], context: list[Array]) -> None:
            totals = len(self.step.outputs.totals)
            chosen.append(
                engine.choose(self.close(weights), carry, (), context, shape, implementation, totals)
            )

        jax.make_jaxpr(ask)(
            [aval for aval, flag in zip(shared, self.is_context, strict=True) if not flag], context
        )
        return chosen[0]
