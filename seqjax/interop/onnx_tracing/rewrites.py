"""Runs a traced program again, with what jax2onnx gets wrong on a free axis put in other terms."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals
from seqjax.engine.internals import ClosedJaxpr, Equation
from seqjax.engine.tracing import jaxprs
from seqjax.interop.onnx_tracing.nodes import node

Rule = Callable[..., Sequence[Array]]  # from an equation and its operands to its results
CALLS = "jit", "closed_call", "custom_jvp_call", "custom_vjp_call", internals.CHECKPOINT
NOTE_A_SIZE = (
    "concatenate",
    "stack",
    "slice",
    "dynamic_",
    "scatter",
    "gather",
)  # how these primitives' names start


def rewritten(program: ClosedJaxpr, *first: Array) -> Callable[..., list[Array]]:
    """The program as a function of the arguments after the `first`.

    It has no calls, and no dead code, which jax2onnx would keep in order to read sizes from it.
    """
    inlined = jax.make_jaxpr(functools.partial(_call, program, *first))(*program.in_avals[len(first) :])
    jaxpr = inlined.jaxpr
    eqns, _ = jaxprs.needed(jaxpr.eqns, jaxpr.outvars)

    def function(*args: Array) -> list[Array]:
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*inlined.consts, *args], strict=True))
        return jaxprs.evaluate(eqns, known, jaxpr.outvars)

    return function


def _call(program: ClosedJaxpr, *args: Array) -> list[Array]:
    return jaxprs.call_closed(program, args, CALLS, _apply)


def _apply(eqn: Equation, args: Sequence[Array]) -> Sequence[Array]:
    name = eqn.primitive.name
    if name in ON_REAL_NUMBERS and all(_is_real(var.aval) for var in eqn.outvars):
        return ON_REAL_NUMBERS[name](eqn, *args)
    return RULES.get(name, _unchanged)(eqn, *args)


def _is_real(aval: Any) -> bool:
    """Complex numbers and random keys have a layout of jax2onnx's own."""
    return not any(jnp.issubdtype(aval.dtype, kind) for kind in (jnp.complexfloating, jax.dtypes.prng_key))


def _unchanged(eqn: Equation, *args: Array) -> Sequence[Array]:
    results = internals.bind(eqn, args)
    return _fenced(results) if eqn.primitive.name.startswith(NOTE_A_SIZE) else results


def _fenced(results: Sequence[Array]) -> Sequence[Array]:
    """jax2onnx notes the size of some results' first axis, and may later put it in place of a free one."""
    return [node("Identity", [a], [jax.typeof(a)])[0] if _is_real(jax.typeof(a)) else a for a in results]


def _as_node(eqn: Equation, operator: str, *operands: Any, **attributes: Any) -> Sequence[Array]:
    return node(operator, operands, jaxprs.avals(eqn.outvars), **attributes)


def _is_fixed(sizes: Sequence[Any]) -> bool:
    return not any(map(jax.export.is_symbolic_dim, jax.tree.leaves(sizes)))


def _select(eqn: Equation, which: Array, *cases: Array) -> Sequence[Array]:
    """Without `stop_gradient`, a guard on a weight's gradient chooses between the weight and itself."""
    return cases[:1] if all(case is cases[0] for case in cases) else _unchanged(eqn, which, *cases)


def _scan(eqn: Equation, *args: Array) -> Sequence[Array]:
    """As Scan. jax2onnx's Loop only runs forwards, and carries the weights and all inputs along."""
    consts, carries = internals.scan_operand_counts(eqn)
    shared, carry, xs = args[:consts], args[consts : consts + carries], args[consts + carries :]
    if not all(_is_real(jax.typeof(a)) for a in (*carry, *xs)):
        raise NotImplementedError("a scan carries or reads complex numbers or random keys.")
    program = eqn.params["jaxpr"]
    step, types = rewritten(program, *shared), [*program.in_avals[consts:]]
    if not xs:  # Scan needs one, for the length
        xs, types = (jnp.arange(eqn.params["length"], dtype=jnp.int32),), [*types, jax.typeof(jnp.int32(0))]
    body = jax.make_jaxpr(lambda *now: step(*now[: len(args) - consts]))(*types)
    attributes: dict[str, Any] = {"num_scan_inputs": len(xs)}
    if eqn.params["reverse"]:
        counts = {"scan_input_directions": len(xs), "scan_output_directions": len(eqn.outvars) - carries}
        attributes |= {name: [1] * count for name, count in counts.items() if count}
    return _as_node(eqn, "Scan", *carry, *xs, body=body, **attributes)


def _cond(eqn: Equation, index: Array, *args: Array) -> Sequence[Array]:
    branches = [functools.partial(_call, branch, *args) for branch in eqn.params["branches"]]
    return jax.lax.switch(index, branches)


def _while(eqn: Equation, *args: Array) -> Sequence[Array]:
    middle = eqn.params["cond_nconsts"]
    end = middle + eqn.params["body_nconsts"]
    return jax.lax.while_loop(
        lambda carry: _call(eqn.params["cond_jaxpr"], *args[:middle], *carry)[0],
        lambda carry: _call(eqn.params["body_jaxpr"], *args[middle:end], *carry),
        list(args[end:]),
    )


def _running(combine: Callable[[Array, Array], Array], eqn: Equation, a: Array) -> Sequence[Array]:
    """A running maximum or minimum, as a loop."""
    axis, reverse = eqn.params["axis"], eqn.params["reverse"]

    def as_a_loop(a: Array) -> Array:
        a = jnp.moveaxis(a, axis, 0)
        first = a[-1 if reverse else 0]
        _, results = jax.lax.scan(lambda so_far, x: (combine(so_far, x),) * 2, first, a, reverse=reverse)
        return jnp.moveaxis(results, 0, axis)

    return _call(jax.make_jaxpr(as_a_loop)(a), a)


def _sort(eqn: Equation, keys: Array, *others: Array) -> Sequence[Array]:
    """By TopK of a whole axis, which keeps equal keys in order."""
    axis = eqn.params["dimension"]
    if eqn.params["num_keys"] > 1 or _is_fixed([keys.shape[axis]]):
        return _unchanged(eqn, keys, *others)
    numbers = keys.astype(jnp.int32) if keys.dtype == bool else keys
    with jax.enable_x64():
        types = [jax.ShapeDtypeStruct(keys.shape, dtype) for dtype in (numbers.dtype, jnp.int64)]
        order = node("TopK", [numbers, (keys.shape[axis],)], types, axis=axis, largest=0)[1].astype(jnp.int32)
    return [node("GatherElements", [a, order], [jax.typeof(a)], axis=axis)[0] for a in (keys, *others)]


def _broadcast(eqn: Equation, a: Array) -> Sequence[Array]:
    shape, kept = eqn.params["shape"], eqn.params["broadcast_dimensions"]
    if list(kept) != sorted(kept):
        return _unchanged(eqn, a)
    sizes = dict(zip(kept, jnp.shape(a), strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    if new_axes := tuple(axis for axis in range(len(shape)) if axis not in kept):
        [a] = node("Unsqueeze", [a, new_axes], [eqn.outvars[0].aval.update(shape=aligned)])
    return [a] if aligned == shape else _as_node(eqn, "Expand", a, shape)


def _slice(eqn: Equation, a: Array) -> Sequence[Array]:
    starts, ends, strides = (eqn.params[name] for name in ("start_indices", "limit_indices", "strides"))
    return _as_node(eqn, "Slice", a, starts, ends, tuple(range(len(starts))), strides) if starts else [a]


def _window(a: Array, starts: Sequence[Array | int], sizes: Sequence[int]) -> Array:
    """`dynamic_slice`, in which the sizes may be free."""
    last = jnp.array([whole - size for whole, size in zip(a.shape, sizes, strict=True)], jnp.int32)
    first = jnp.clip(jnp.array(starts, jnp.int32), 0, last)
    operands = [a, first, first + jnp.array(sizes, jnp.int32)]
    return node("Slice", operands, [jax.ShapeDtypeStruct(sizes, a.dtype)])[0]


def _dynamic_slice(eqn: Equation, a: Array, *starts: Array) -> Sequence[Array]:
    sizes = eqn.params["slice_sizes"]
    return _unchanged(eqn, a, *starts) if _is_fixed(sizes) else [_window(a, starts, sizes)]


def _gather(eqn: Equation, a: Array, indices: Array) -> Sequence[Array]:
    """On a free axis, JAX writes a slice such as `x[:, 1:]` as a gather of one window."""
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    if jnp.ndim(indices) > 1 or eqn.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        return _unchanged(eqn, a, indices)
    starts = dict(zip(numbers.start_index_map, jnp.unstack(indices), strict=True))
    window = _window(a, [starts.get(axis, 0) for axis in range(a.ndim)], sizes)
    return [jnp.squeeze(window, numbers.collapsed_slice_dims)]


def _pad(eqn: Equation, a: Array, value: Array) -> Sequence[Array]:
    before, after, between = zip(*eqn.params["padding_config"], strict=True)
    return _unchanged(eqn, a, value) if any(between) else _as_node(eqn, "Pad", a, (*before, *after), value)


def _convolve(eqn: Equation, a: Array, kernel: Array) -> Sequence[Array]:
    """With a stride, the padding "SAME" depends on the size of the input. So it is added first."""
    padding = eqn.params["padding"]
    if _is_fixed(padding):
        return _unchanged(eqn, a, kernel)
    by_axis = dict(zip(eqn.params["dimension_numbers"].lhs_spec[2:], padding, strict=True))
    before, after = zip(*(by_axis.get(axis, (0, 0)) for axis in range(a.ndim)), strict=True)
    shape = tuple(map(sum, zip(before, a.shape, after, strict=True)))
    [padded] = node("Pad", [a, (*before, *after)], [jax.ShapeDtypeStruct(shape, a.dtype)])
    return _unchanged(eqn.replace(params=eqn.params | {"padding": ((0, 0),) * len(padding)}), padded, kernel)


RULES: dict[str, Rule] = {
    "stop_gradient": lambda _, a: [a],
    "select_n": _select,
    "scan": _scan,
    "cond": _cond,
    "while": _while,
}
ON_REAL_NUMBERS: dict[str, Rule] = {
    "cummax": functools.partial(_running, jnp.maximum),
    "cummin": functools.partial(_running, jnp.minimum),
    "sort": _sort,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "conv_general_dilated": _convolve,
    "div": lambda eqn, a, b: _as_node(eqn, "Div", a, b),  # it takes `(a + b) // 2` for a mean
    "rem": lambda eqn, a, b: _as_node(eqn, "Mod", a, b, fmod=1),
    "clamp": lambda _, low, a, high: [jnp.minimum(jnp.maximum(a, low), high)],
}
