"""How the engine says that it cannot serve a step: where in the user's source, why, and what would do."""

from seqjax.engine import internals
from seqjax.engine.internals import Equation
from seqjax.engine.tracing.jaxprs import avals

OFF_THE_RECURRENCE = "On the input or the output alone it would cost nothing"
ADVICE = {
    "while": "Use `jax.lax.fori_loop` with a fixed count, and `jnp.where` to stop early",
    "scan": "An inner loop is unrolled only if it is short. Shorten it, or give its steps to the outer loop",
    "conv_general_dilated": "Write a short convolution of the carry as a sum of its shifted slices",
    "custom_vjp_call": "Apply it to the weights before the scan, or to a value that differs by row",
    "random_bits": "Draw from a key in `xs`, or from one in the carry that no floating state changes",
    "random_split": "Draw from a key in `xs`, or from one in the carry that no floating state changes",
}


class Unsupported(Exception):
    """The engine or a kernel cannot serve a step. The message says why."""


def describe(eqn: Equation) -> str:
    """An equation as a message names it, such as "`mul` on f32[4], f32[4]"."""
    types = [aval.str_short(True) for aval in avals(eqn.invars)]
    return f"`{eqn.primitive.name}` on {', '.join(types[:3])}{', ...' if types[3:] else ''}"


def refusal(eqn: Equation, problem: str) -> Unsupported:
    """The error for an equation that the next carry depends on."""
    advice = ADVICE.get(eqn.primitive.name, f"Write it with other operations. {OFF_THE_RECURRENCE}")
    match internals.source_line(eqn):
        case place, text:
            return Unsupported(f"{problem}, at {place}{f' (`{text}`)' if text else ''}. {advice}")
        case _:
            return Unsupported(f"{problem}. {advice}")
