"""Reads the axes of a step's inputs. Where two readings of the shapes both fit, it asks."""

import dataclasses
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.sequence import tracing
from seqjax.sequence.layout import Layout, find_layout
from seqjax.sequence.records import Batch, Direction
from seqjax.sequence.types import Integers, PyTree, Step


class Axes(TypedDict, total=False):
    """The options of `scan` that describe the batch and time axes of `xs`."""

    lengths: Integers
    mask: Integers
    segment_ids: Integers
    resets: Integers
    batch_ndim: int | None
    time_major: bool


def layout_for(step: Step, xs: PyTree, axes: Axes) -> Layout:
    """`find_layout`, with what `step` says of its feature axes."""
    feature_ndim = getattr(step, "num_feature_axes", None)
    layout = find_layout(xs, feature_ndim=feature_ndim, **axes)
    if feature_ndim is not None and axes.get("batch_ndim") is None:
        _refuse_spare_axes(xs, layout, feature_ndim, "the cell takes")
    return layout


def batch_for(direction: Direction, xs: PyTree, context: PyTree, axes: Axes) -> Batch:
    """`layout_for`, checked against the carry where the step says nothing of its feature axes."""
    batch = Batch(xs, context, layout_for(direction.step, xs, axes))
    if axes.get("batch_ndim") is not None or hasattr(direction.step, "num_feature_axes"):
        return batch
    if not batch.layout.descriptions:
        _refuse_a_fitting_batch_of_scalars(direction, batch)
    elif not batch.layout.batch_ndim and _may_be_a_batch_of_vectors(direction.carry, batch):
        _refuse_spare_axes(xs, batch.layout, 1, "the carry also fits a batch of sequences with")
    return batch


def _refuse_spare_axes(xs: PyTree, layout: Layout, feature_ndim: int, because: str) -> None:
    """A mask `[4]` would make time of the rows of `[4, 6, 3]`, and features of its steps."""
    leaves = jax.tree.leaves(xs)
    found = min([leaf.ndim for leaf in leaves]) - layout.batch_ndim - 1
    if found > feature_ndim:
        name = layout.descriptions[0]
        raise ValueError(
            f"{name} of shape {getattr(layout, name).shape} leaves {found} feature axes to xs "
            f"{leaves[0].shape}, but {because} {feature_ndim}. Give lengths the shape [*batch], and a mask, "
            f"segment_ids or resets [*batch, time]. If this is meant, pass `batch_ndim={layout.batch_ndim}`."
        )


def _may_be_a_batch_of_vectors(carry: PyTree, batch: Batch) -> bool:
    leaves = jax.tree.leaves(batch.xs)
    if not all(jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.ndim > 2 for leaf in leaves):
        return False
    shape = min(leaves, key=lambda leaf: leaf.ndim).shape
    return carry is None or _starts_with(carry, shape[1:-1] if batch.layout.time_major else shape[:-2])


def _refuse_a_fitting_batch_of_scalars(direction: Direction, batch: Batch) -> None:
    """With a carry `[3]`, xs `[3, 3]` may be one sequence of vectors or three sequences of numbers."""
    layout = batch.layout
    shapes = {leaf.shape[: layout.batch_ndim + 2] for leaf in jax.tree.leaves(batch.xs)}
    if layout.time_major or len(shapes) > 1:  # time is the first axis on either reading
        return
    (shape,) = shapes
    if len(shape) < layout.batch_ndim + 2 or not _starts_with(direction.carry, shape[:-1]):
        return
    other = dataclasses.replace(layout, batch_shape=shape[:-1], steps=shape[-1])
    try:
        tracing.trace(direction, batch._replace(layout=other))
    except Exception:  # whatever the step makes of scalars, they are not what it takes
        return
    raise ValueError(
        f"The batch axes of xs {shape} are ambiguous: its last axis is taken for features, but the carry and "
        f"the step fit if that is time. Pass `batch_ndim={other.batch_ndim}` if it is time, or "
        f"`batch_ndim={layout.batch_ndim}` if it is features."
    )


def _starts_with(carry: PyTree, batch_shape: tuple[int, ...]) -> bool:
    leaves = jax.tree.leaves(carry)
    return bool(leaves) and all(np.shape(leaf)[: len(batch_shape)] == batch_shape for leaf in leaves)
