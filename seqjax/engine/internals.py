"""The semi-private JAX names that seqjax stands on. A new JAX release should break this file alone."""

import linecache
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import jax
from jax._src import config, core, source_info_util, util
from jax._src.interpreters import partial_eval as pe
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, Var, jaxprs_in_params, mapped_aval
from jax.extend.core import JaxprEqn as Equation
from jax.interpreters import ad, batching, mlir

__all__ = ["ClosedJaxpr", "Equation", "Jaxpr", "Literal", "Primitive", "Var", "jaxprs_in_params"]

Atom = Any  # a Var or a Literal
Aval = Any  # the type of an array: its shape, dtype, sharding and varying mesh axes
CHECKPOINT = "remat2"  # the name of `jax.checkpoint`'s primitive
Zero = ad.Zero
instantiate_zeros = ad.instantiate_zeros
is_undefined_primal = ad.is_undefined_primal
Cached = TypeVar("Cached", bound=Callable[..., Any])


def cache(function: Cached) -> Cached:
    """Like `functools.lru_cache(1024)`, but `jax.clear_caches()` empties it."""
    return util.cache(1024, trace_context_in_key=False)(function)


def weak_cache(function: Cached) -> Cached:
    """A `cache` whose entries go when their first argument does."""
    return util.weakref_lru_cache(function, trace_context_in_key=False)  # type: ignore[return-value]


def bind(eqn: Equation, args: Sequence[Any], mesh: Any = None) -> Sequence[Any]:
    """Applies an equation's primitive to new arguments, on its own mesh or on another."""
    params: Any = eqn.primitive.get_bind_params(eqn.params)
    with eqn.ctx.manager, nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh):
        out = eqn.primitive.bind(*args, **params)
    return out if eqn.primitive.multiple_results else [out]


def called_jaxpr(eqn: Equation) -> Any:
    """The jaxpr, open or closed, behind a `jit`, a checkpoint or a function with a custom derivative."""
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def rebuilt(jaxpr: Jaxpr, constvars: Sequence[Var], **changes: Any) -> Jaxpr:
    """A changed jaxpr, as code alone. From jax 0.11 a jaxpr holds its constants, which a cache would keep."""
    return ClosedJaxpr(jaxpr.replace(constvars=list(constvars), **changes), [None] * len(constvars)).jaxpr


def with_equations(jaxpr: Any, eqns: Sequence[Equation]) -> Any:
    """A jaxpr, open or closed, with other equations between the same inputs and outputs."""
    if isinstance(jaxpr, Jaxpr):  # from jax 0.11, a closed one is too
        return jaxpr.replace(eqns=list(eqns))
    return ClosedJaxpr(jaxpr.jaxpr.replace(eqns=list(eqns)), jaxpr.consts)


def without_dead_code(closed: Any) -> Any:
    """A closed jaxpr less what its results do not need, such as the unread ys of a scan."""
    jaxpr = pe.convert_constvars_jaxpr(closed.jaxpr)
    return pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def has_side_effects(eqn: Equation) -> bool:
    """JAX counts a collective as an effect too, which this does not."""
    return any(not isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects)


def is_same_type(a: Aval, b: Aval) -> bool:
    return core.typematch(a, b)


def scan_operand_counts(eqn: Equation) -> tuple[int, int]:
    """How many of a `scan`'s operands are constants, and how many of the next are its carry."""
    if "num_carry" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()  # from jax 0.11
    return len(consts), len(carry)


@contextmanager
def inside(eqn: Equation) -> Iterator[None]:
    """The context in which an equation's jaxprs were traced: for a `shard_map`, its axes are bound."""
    if eqn.primitive.name != "shard_map":
        yield
        return
    mesh, manual = eqn.params["mesh"], eqn.params["newly_manual_axes"]
    axes = [(name, size) for name, size in mesh.shape.items() if name in manual]
    with core.extend_axis_env_nd(axes), config._check_vma(eqn.params["check_vma"]):
        yield


@contextmanager
def as_traced(eqn: Equation) -> Iterator[None]:
    """The context for tracing something in the place of an equation, whatever the user has switched on."""
    with eqn.ctx.manager, jax.numpy_rank_promotion("allow"), jax.disable_jit(False):
        yield


def bound_axes() -> Hashable:
    """What tracing depends on inside a `shard_map`, beyond the types."""
    return core.get_axis_env(), config._check_vma.value


def with_weak_type(x: Any, weak_type: bool) -> Any:
    if jax.typeof(x).weak_type == weak_type:
        return x
    return jax.lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=weak_type, sharding=None)


def is_from_jax(jaxpr: Any) -> bool:
    """Whether a jaxpr is the body of one of JAX's own functions, such as `jnp.where`."""
    return os.path.dirname(jax.__file__) in str(getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info)


def at_source_of(eqn: Equation) -> AbstractContextManager[Any]:
    """Equations that are traced in this context point to the same line of source."""
    return source_info_util.user_context(eqn.source_info.traceback)


def source_line(eqn: Equation, skip: Sequence[str] = ()) -> tuple[str, str] | None:
    """The file and line that an equation was traced from, and the text there, but in no path with `skip`."""
    frames = source_info_util.user_frames(eqn.source_info.traceback)
    frame = next((each for each in frames if not any(part in each.file_name for part in skip)), None)
    if frame is None:
        return None
    text = linecache.getline(frame.file_name, frame.start_line)
    return f"{os.path.basename(frame.file_name)}:{frame.start_line}", text.strip()


def custom_jvp_rule(eqn: Equation) -> tuple[Jaxpr, Sequence[Any]]:
    """The traced rule of a `custom_jvp_call`, and the values that it closes over."""
    symbolic_zeros = [False] * (len(eqn.invars) - eqn.params["num_consts"])
    return eqn.params["jvp_jaxpr_fun"].call_wrapped(*symbolic_zeros)[:2]


def is_tracer(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def without_axes(aval: Aval, count: int) -> Aval:
    """The type of one element along the first `count` axes."""
    for _ in range(count):
        aval = mapped_aval(aval.shape[0], 0, aval)
    return aval


def with_axes(aval: Aval, sizes: tuple[int, ...]) -> Aval:
    """The type of an unsharded array of such elements."""
    shape = (*sizes, *aval.shape)
    sharding = aval.sharding.update(spec=jax.P(*[None] * len(shape)))
    return aval.update(shape=shape, sharding=sharding, weak_type=False)


def varying_axes(avals: Iterable[Aval]) -> frozenset[Any]:
    """The `shard_map` axes over which any of these types varies."""
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def varying_over(aval: Aval, axes: frozenset[Any]) -> Aval:
    if not axes:
        return aval
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())
    return aval.update(sharding=sharding, manual_axis_type=aval.manual_axis_type.update(varying=axes))


def vary(x: Any, axes: frozenset[Any]) -> Any:
    """Marks `x` as varying over these `shard_map` axes."""
    missing = tuple(axes - varying_axes([jax.typeof(x)]))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def vmap_holds_mesh_axes() -> bool:
    """Whether an enclosing `vmap` maps over a sharded axis, whose sharding no type then shows."""
    axes = core.get_axis_env()
    return bool(axes.explicit_mesh_axis_names or axes.spmd_axis_names)


def without_varying_axes(fun: Callable[[Any], Any], arrays: Any) -> Any:
    """Calls `fun` as if no `shard_map` checked how values vary, which the body of a Pallas kernel fails."""
    if not varying_axes(map(jax.typeof, jax.tree.leaves(arrays))):
        return fun(arrays)
    with config._check_vma(False):
        return fun(jax.tree.map(lambda a: a * 1, arrays))  # any arithmetic now drops the axes


def needs_portable_code(ctx: Any) -> bool:
    """Whether the program being lowered is exported, or left to XLA to partition: both rule out a kernel."""
    axes = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        partitioned = any(size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items())
    else:
        partitioned = axes.num_devices > 1
    return partitioned or ctx.module_context.lowering_parameters.for_export


def register_rules(
    primitive: Primitive, *, jvp: Callable, transpose: Callable, batch: Callable, dead_code: Callable
) -> None:
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    pe.dce_rules[primitive] = lambda used, *rest: dead_code(used, rest[-1])  # jax 0.12 passes more between


def register_lowering(primitive: Primitive, choose: Callable[..., Callable], platform: str | None) -> None:
    """Lowers `primitive` as the JAX function that `choose(ctx, **params)` returns."""

    def lowering(ctx: Any, *args: Any, **params: Any) -> Any:
        return mlir.lower_fun(choose(ctx, **params))(ctx, *args)

    mlir.register_lowering(primitive, lowering, platform=platform)
