"""Gives each device of a mesh its own rows, under `shard_map`, since XLA cannot partition a kernel."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh

from seqjax import engine
from seqjax.engine import internals
from seqjax.sequence.layout import Layout
from seqjax.sequence.tracing import Direction


@dataclasses.dataclass(frozen=True)
class Split:
    """How a batch's rows are divided: over `axes` of `mesh`. Its other axes repeat the work."""

    mesh: AbstractMesh
    axes: tuple[Any, ...]

    @property
    def parts(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def rows_each(self, rows: int) -> int:
        return -(-rows // self.parts)

    def run(
        self, fun: Callable[..., Any], directions: Sequence[Direction], xs: Any, context: Any, layout: Layout
    ) -> tuple[Any, Any]:
        """Calls `fun(directions, xs, context, layout) -> (carries, ys)` on each device's rows.

        Empty rows make up a number that divides. `shard_map` sums the devices' gradients of the weights.
        """
        each, spec = self.rows_each(layout.rows), jax.P(self.axes or None)
        spare, real = each * self.parts - layout.rows, layout.real_steps()
        if spare and real is None:
            real = jnp.ones((layout.rows, layout.steps), bool)
        by_row = layout.to_rows(([direction.carry for direction in directions], context))
        operands = (*by_row, *layout.to_steps((xs, layout.segment_ids)), real)
        if spare:
            operands = jax.tree.map(lambda a: _with_empty_rows(a, spare), operands)
        if self.mesh.explicit_axes:
            operands = jax.sharding.reshard(operands, jax.NamedSharding(self.mesh, spec))

        @jax.shard_map(mesh=self.mesh, in_specs=(jax.P(), spec), out_specs=spec)
        def on_each_device(shared: Sequence[Direction], operands: Any) -> Any:
            carries, context, xs, segment_ids, real = operands
            axes = internals.varying_axes(map(jax.typeof, jax.tree.leaves(xs)))
            own = [_moved(direction, carry, axes) for direction, carry in zip(shared, carries, strict=True)]
            return fun(own, xs, context, Layout(None, real, segment_ids, (each,), layout.steps, False))

        results = on_each_device([dataclasses.replace(d, carry=None) for d in directions], operands)
        carries, ys = jax.tree.map(lambda a: a[: layout.rows], results) if spare else results
        return layout.from_rows(carries), layout.from_steps(ys)


def mesh_of(tree: Any) -> AbstractMesh | None:
    """The mesh of several devices that is set, or else that these arrays are on."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in jax.tree.leaves(tree))]
    return next((mesh for mesh in meshes if mesh.size > 1), None)


def is_explicit(mesh: AbstractMesh | None) -> bool:
    return mesh is not None and any(mesh.shape[axis] > 1 for axis in mesh.explicit_axes)


def find_split(mesh: AbstractMesh, directions: Sequence[Direction], xs: Any, layout: Layout) -> Split | None:
    """The split of the rows, if it is known, nothing else is sharded and the steps can move there."""
    closures = [each for d in directions for each in (d.step, d.start) if each is not None]
    jaxprs = [closure.code.jaxpr for closure in closures]
    if internals.vmap_holds_mesh_axes() or not engine.has_ordinary_arrays(xs):
        return None
    if not all(map(engine.can_move, jaxprs)):
        return None
    if mesh.are_all_axes_auto:  # types say nothing, so only one axis, and a batch to share, leave no doubt
        axes = tuple(axis for axis, size in mesh.shape.items() if size > 1)
        return Split(mesh, axes) if len(axes) == 1 and layout.rows > 1 else None
    if not mesh.are_all_axes_explicit:
        return None
    specs = [jax.typeof(a).sharding.spec for a in jax.tree.leaves(layout.to_steps(xs))]
    in_a_row = [var.aval.sharding.spec for jaxpr in jaxprs for var in (*jaxpr.constvars, *jaxpr.invars)]
    if any(spec[1] for spec in specs) or any(map(any, in_a_row)):
        return None
    return Split(mesh, tuple(jax.tree.leaves(specs[0][0])))


def sharded_like(xs: Any, tree: Any) -> Any:
    """On an explicit mesh, shards the rows of every array as those of `xs` are."""
    sharding = jax.typeof(jax.tree.leaves(xs)[0]).sharding
    if not sharding.mesh.explicit_axes:
        return tree
    specs = jax.tree.map(lambda a: jax.P(sharding.spec[0], *jax.typeof(a).sharding.spec[1:]), tree)
    return jax.tree.map(lambda a, spec: jax.sharding.reshard(a, sharding.update(spec=spec)), tree, specs)


def _moved(direction: Direction, carry: Any, axes: frozenset[Any]) -> Direction:
    start = None if direction.start is None else engine.moved(direction.start, axes)
    return dataclasses.replace(direction, step=engine.moved(direction.step, axes), start=start, carry=carry)


def _with_empty_rows(a: Array, count: int) -> Array:
    return jax.lax.pad(a, jnp.zeros((), a.dtype), [(0, count, 0)] + [(0, 0, 0)] * (a.ndim - 1))
