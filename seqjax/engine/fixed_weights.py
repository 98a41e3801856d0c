"""Compiles a function for weights that stay as they are, so that its kernels need not rearrange them."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from seqjax.engine import internals
from seqjax.engine.backends import choice, cpu
from seqjax.engine.internals import Equation, Var
from seqjax.engine.loop.contract import Loop
from seqjax.engine.loop.step import flat, regroup
from seqjax.engine.primitive import loop_p
from seqjax.engine.tracing import jaxprs
from seqjax.engine.tracing.closure import PyTree

Arrays = Sequence[Array]


class Prepared(NamedTuple):
    """A loop's shared operands, and the same as its kernel reads them."""

    shared: Arrays
    packed: Array


class FixedWeights:
    """Prepares the weights of each loop once, for the programs of all input shapes."""

    def __init__(self, weights: Arrays) -> None:
        self._weights = weights
        self._prepared: dict[Hashable, Prepared] = {}

    def compile(
        self, fun: Callable[[Arrays, Arrays], PyTree], examples: Arrays
    ) -> Callable[[Arrays], PyTree]:
        """`fun(weights, arrays)` as a function of arrays that are like the `examples`."""
        traced, shapes = jax.make_jaxpr(fun, return_shape=True)(self._weights, examples)
        on_one_cpu = _on_one_cpu([*self._weights, *examples])
        types = jaxprs.avals(traced.jaxpr.invars)
        closed = jaxprs.trace_flat(lambda *args: jaxprs.call_closed(traced, args), types, inline=["jit"])
        jaxpr, count = closed.jaxpr, len(self._weights)
        constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        known = constants | dict(zip(jaxpr.invars, self._weights, strict=False))
        effects = jaxprs.made_by(eqn for eqn in jaxpr.eqns if eqn.effects)
        varying = jaxprs.dependents(jaxpr.eqns, [*jaxpr.invars[count:], *effects])
        loops = [eqn for eqn in jaxpr.eqns if on_one_cpu and _can_prepare(eqn, varying)]
        prepared = [self._prepare(eqn, jaxprs.needed(jaxpr.eqns, _shared(eqn))[0], known) for eqn in loops]

        @jax.jit
        def run(prepared: Sequence[Prepared], weights: Arrays, arrays: Arrays) -> PyTree:
            by_loop = dict(zip(map(id, loops), prepared, strict=True))

            def bind(eqn: Equation, args: Arrays) -> Arrays:
                found = by_loop.get(id(eqn))
                return internals.bind(eqn, args) if found is None else _run(eqn.params["loop"], found, *args)

            results = jaxprs.call_closed(closed, [*weights, *arrays], bind=bind)
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        return lambda arrays: run(prepared, self._weights, arrays)

    def _prepare(self, eqn: Equation, prelude: Sequence[Equation], known: dict[Var, Array]) -> Prepared:
        loop, (rows, steps, _) = eqn.params["loop"], jaxprs.avals(eqn.invars)[0].shape
        shared = jax.device_put(jaxprs.evaluate(prelude, known, _shared(eqn)))
        contents = [(a.shape, hashlib.sha256(np.asarray(a).tobytes()).digest()) for a in shared]
        key = cpu.packing_key(loop, rows, steps), *contents
        if key not in self._prepared:
            self._prepared[key] = Prepared(shared, cpu.pack(loop, rows, steps, shared))
        return self._prepared[key]


def _shared(eqn: Equation) -> Sequence[internals.Atom]:
    return regroup(eqn.invars[1:], eqn.params["loop"].inputs).shared


def _can_prepare(eqn: Equation, varying: set[Var]) -> bool:
    if eqn.primitive is not loop_p or eqn.params["loop"].replay is not None:
        return False
    rows, steps, _ = jaxprs.avals(eqn.invars)[0].shape
    is_fixed = varying.isdisjoint(jaxprs.variables(_shared(eqn)))
    return is_fixed and choice.runs_kernel(eqn.params["loop"], rows, steps, "cpu")


def _on_one_cpu(arrays: Arrays) -> bool:
    devices = {device for a in arrays if isinstance(a, Array) for device in a.devices()}
    return choice.default_platform() == "cpu" and [device.platform for device in devices] in ([], ["cpu"])


def _run(loop: Loop, prepared: Prepared, mask: Array, *operands: Array) -> Arrays:
    given = regroup(operands, loop.inputs)._replace(shared=prepared.shared)
    return flat(cpu.run(loop, mask, given, prepared.packed))
