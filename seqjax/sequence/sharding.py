"""Gives each device of a mesh its own rows, under `shard_map`, since XLA cannot partition a kernel."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh

from seqjax import engine
from seqjax.engine import Closure, internals
from seqjax.sequence.layout import Layout
from seqjax.sequence.types import PyTree, Tree

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Split:
    """How a batch's rows are divided: over `axes` of `mesh`. Its other axes repeat the work."""

    mesh: AbstractMesh
    axes: tuple[str, ...]

    @property
    def parts(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def spare_rows(self, rows: int) -> int:
        """How many empty rows make up a number that divides."""
        return -rows % self.parts

    def rows_each(self, rows: int) -> int:
        return (rows + self.spare_rows(rows)) // self.parts

    def run(
        self, fun: Callable[[Sequence[Closure], Tree], Result], steps: Sequence[Closure], operands: Tree
    ) -> Result:
        """Calls `fun(steps, operands)` on each device's rows. Operands and results are `[rows, ...]`.

        Spare rows are zeros. `shard_map` sums the devices' gradients of the weights.
        """
        rows = len(jax.tree.leaves(operands)[0])
        spare, spec = self.spare_rows(rows), jax.P(self.axes or None)
        if spare:
            operands = jax.tree.map(lambda a: _with_empty_rows(a, spare), operands)
        if self.mesh.explicit_axes:
            operands = jax.sharding.reshard(operands, jax.NamedSharding(self.mesh, spec))

        @jax.shard_map(mesh=self.mesh, in_specs=(jax.P(), spec), out_specs=spec)
        def on_each_device(steps: Sequence[Closure], operands: Tree) -> Result:
            axes = internals.varying_axes(map(jax.typeof, jax.tree.leaves(operands)))
            return fun([engine.moved(step, axes) for step in steps], operands)

        results = on_each_device(steps, operands)
        return jax.tree.map(lambda a: a[:rows], results) if spare else results


def mesh_of(tree: PyTree) -> AbstractMesh | None:
    """The mesh of several devices that is set, or else that these arrays are on."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in jax.tree.leaves(tree))]
    return next((mesh for mesh in meshes if mesh.size > 1), None)


def is_explicit(mesh: AbstractMesh | None) -> bool:
    return mesh is not None and any(mesh.shape[axis] > 1 for axis in mesh.explicit_axes)


def find_split(mesh: AbstractMesh, step: Closure, xs: PyTree, layout: Layout) -> Split | None:
    """The split of the rows, if it is known, nothing else is sharded and the step can move there."""
    jaxpr = step.code.jaxpr
    if internals.vmap_holds_mesh_axes() or not engine.has_ordinary_arrays(xs) or not engine.can_move(jaxpr):
        return None
    if mesh.are_all_axes_auto:  # types say nothing, so only one axis, and a batch to share, leave no doubt
        axes = tuple(axis for axis, size in mesh.shape.items() if size > 1)
        return Split(mesh, axes) if len(axes) == 1 and layout.rows > 1 else None
    if not mesh.are_all_axes_explicit:
        return None
    specs = [jax.typeof(a).sharding.spec for a in jax.tree.leaves(layout.to_steps(xs))]
    is_time_sharded = any(spec[1] for spec in specs)
    is_a_row_sharded = any(any(var.aval.sharding.spec) for var in (*jaxpr.constvars, *jaxpr.invars))
    if is_time_sharded or is_a_row_sharded:
        return None
    return Split(mesh, tuple(jax.tree.leaves(specs[0][0])))


def sharded_like(xs: PyTree, tree: Tree) -> Tree:
    """On an explicit mesh, shards the rows of every array as those of `xs` are."""
    sharding = jax.typeof(jax.tree.leaves(xs)[0]).sharding
    if not sharding.mesh.explicit_axes:
        return tree

    def resharded(a: Array) -> Array:
        spec = jax.P(sharding.spec[0], *jax.typeof(a).sharding.spec[1:])
        return jax.sharding.reshard(a, sharding.update(spec=spec))

    return jax.tree.map(resharded, tree)


def varying_like(closure: Closure, tree: Tree) -> Tree:
    """Under `shard_map`, marks arrays as varying over the mesh axes that `closure` was traced with."""
    axes = internals.varying_axes(var.aval for var in closure.code.jaxpr.invars)
    return jax.tree.map(lambda a: internals.vary(a, axes), tree)


def _with_empty_rows(a: Array, count: int) -> Array:
    return jax.lax.pad(a, jnp.zeros((), a.dtype), [(0, count, 0)] + [(0, 0, 0)] * (a.ndim - 1))
