"""A step is a pure function of one row. These refuse one that changes a module or shares its noise."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

import jax

from seqjax.engine import Code, internals, jaxprs
from seqjax.engine.internals import Jaxpr, Var

DRAWS = ("random_bits", "random_gamma", "rng_bit_generator")


def parameters_so_far() -> int | None:
    """How many arrays a running `init` of Linen or Haiku has made, or None outside one. It loads neither."""
    if (haiku := sys.modules.get("haiku")) is not None:
        with contextlib.suppress(ValueError):  # outside `hk.transform`
            if haiku.running_init():
                return len(jax.tree.leaves(haiku.get_params()))
    linen = sys.modules.get("flax.linen.module")
    running = None if linen is None else linen._context.module_stack[-1]
    if running is None or running.scope is None or not running.is_initializing():
        return None
    return len(jax.tree.leaves(running.scope.root.variables()))


def refuse_new_parameters(before: int | None) -> None:
    """For the end of a trace: a parameter that was made in it dies with it."""
    if before is not None and parameters_so_far() != before:
        raise ValueError(
            "A step must not make new parameters each time that it is called, as it does if it builds a "
            "Linen or Haiku module. Build the module outside the step, and call it inside."
        )


@contextlib.contextmanager
def refusing_nnx_updates() -> Iterator[None]:
    try:
        yield
    except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()) as error:  # without loading Flax
        raise ValueError(
            "A step must not change an NNX module, as a call to `nnx.Dropout` or `nnx.BatchNorm` does in "
            "training mode. Draw the noise outside the step, as the options `input_dropout` and "
            "`recurrent_dropout` do, and keep other state in the carry; or call `eval()` on the module."
        ) from error


@internals.cache
def refuse_shared_noise(code: Code) -> None:
    if _draws_shared_noise(code.jaxpr, code.jaxpr.invars):
        raise ValueError(
            "The step or its initial carry draws random numbers from a key that it closes over, which would "
            "repeat one draw for every row and step. Draw the noise outside, and pass it in `xs`, `context` "
            "or `carry`."
        )


def _draws_shared_noise(jaxpr: Jaxpr, by_row: Sequence[Var]) -> bool:
    row_values = jaxprs.dependents(jaxpr.eqns, by_row)
    for eqn in jaxpr.eqns:
        is_by_row = [not row_values.isdisjoint(jaxprs.variables([atom])) for atom in eqn.invars]
        if eqn.primitive.name in DRAWS and not is_by_row[0]:
            return True
        for inner in internals.jaxprs_in_params(eqn.params):  # a call's last operands are its arguments
            arguments = zip(inner.invars[::-1], is_by_row[::-1], strict=False)
            if _draws_shared_noise(inner, [var for var, flag in arguments if flag]):
                return True
    return False
