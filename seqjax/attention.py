"""Attention over a ragged source, as a cell around any other."""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import glorot_uniform
from jax.typing import ArrayLike, DTypeLike

from seqjax.cells.adapters import as_cell
from seqjax.cells.base import STATIC, shifted, working_dtype
from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.drawing import check_optional_sizes, check_sizes
from seqjax.sequence.layout import Layout, find_layout
from seqjax.sequence.types import Integers, PyTree, Step

ScoreName = Literal["additive", "dot"]


class Source(NamedTuple):
    """What an `AttentionCell` attends to. Its `source` method makes one, to pass as `context`."""

    keys: Array  # [*batch, places, key_size]
    values: Array  # [*batch, places, source_size], zero at padding
    mask: Array  # [*batch, places], True at real places


class AttentionState(NamedTuple):
    """The carry of an `AttentionCell`: what it last read from the source, and the inner cell's carry."""

    read: Array
    inner: PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AdditiveScore:
    """`tanh(s K + b + q Q) v` for a query q and a state s of the source (Bahdanau et al. 2015)."""

    key_weights: Array
    bias: Array
    query_weights: Array
    vector: Array

    @classmethod
    def init(cls, key: Array, query_size: int, source_size: int, size: int, dtype: DTypeLike) -> Self:
        for_keys, for_queries, for_vector = jax.random.split(key, 3)
        return cls(
            key_weights=glorot_uniform()(for_keys, (source_size, size), dtype),
            bias=jnp.zeros(size, dtype),
            query_weights=glorot_uniform()(for_queries, (query_size, size), dtype),
            vector=glorot_uniform()(for_vector, (size, 1), dtype)[:, 0],
        )

    def keys(self, states: Array) -> Array:
        return shifted(_product(states, self.key_weights), self.bias)

    def __call__(self, query: Array, keys: Array) -> Array:
        return _product(jnp.tanh(keys + _product(query, self.query_weights)[..., None, :]), self.vector)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DotScore:
    """`(s K) . q / sqrt(len(q))`: the "general" score of Luong et al. 2015, scaled as in a transformer."""

    key_weights: Array

    @classmethod
    def init(cls, key: Array, query_size: int, source_size: int, dtype: DTypeLike) -> Self:
        return cls(glorot_uniform()(key, (source_size, query_size), dtype))

    def keys(self, states: Array) -> Array:
        return _product(states, self.key_weights) * self.key_weights.shape[1] ** -0.5

    def __call__(self, query: Array, keys: Array) -> Array:
        return jnp.einsum("...pk,...k->...p", keys, query)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AttentionCell:
    """Lets a cell read a source, such as an encoder's states. Pass `context=cell.source(states, lengths=)`.

        inner', q = cell(inner, [x, read])
        weights = softmax(score(q, s_i) for the real places i of the source)
        read' = sum_i weights_i s_i
        y = [q, read']

    `read` starts at zero, and is zero for an empty source.

    Attributes:
        cell: takes `input_size + source_size` features, and gives a vector of `query_size`.
        outputs_weights: if True, a step's output is the pair `(y, weights)`.

    Example:
        >>> import seqjax
        >>> gru = seqjax.GRUCell.init(jax.random.key(0), 3 + 6, 5)
        >>> cell = AttentionCell.init(jax.random.key(1), gru, 3, 6)
        >>> source = cell.source(jnp.ones((2, 4, 6)), lengths=[4, 2])
        >>> _, (ys, weights) = seqjax.scan(cell.with_weights(), None, jnp.ones((2, 7, 3)), context=source)
        >>> ys.shape, weights[1, 0].tolist()
        ((2, 7, 11), [0.5, 0.5, 0.0, 0.0])
    """

    cell: Step
    score: AdditiveScore | DotScore
    input_size: int = dataclasses.field(metadata=STATIC)
    query_size: int = dataclasses.field(metadata=STATIC)
    outputs_weights: bool = dataclasses.field(default=False, kw_only=True, metadata=STATIC)
    num_feature_axes = 1

    @classmethod
    def init(
        cls,
        key: Array,
        cell: Step,
        input_size: int,
        source_size: int,
        *,
        score: ScoreName = "additive",
        attention_size: int | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """Attention around `cell`, which must take `input_size + source_size` features.

        Args:
            score: "additive" or "dot".
            attention_size: the width of the additive score's tanh layer; by default, of the cell's output.
        """
        check_sizes(input_size=input_size, source_size=source_size)
        check_optional_sizes(attention_size=attention_size)
        query_size = _output_size(cell, input_size, source_size)
        if score == "additive":
            additive = AdditiveScore.init(key, query_size, source_size, attention_size or query_size, dtype)
            return cls(cell, additive, input_size, query_size)
        if score == "dot" and attention_size is None:
            return cls(cell, DotScore.init(key, query_size, source_size, dtype), input_size, query_size)
        raise ValueError(
            f'score must be "additive", or "dot" without an attention_size, got {score!r} and '
            f"{attention_size=}. The keys of a dot product have the width of the cell's output."
        )

    @property
    def source_size(self) -> int:
        return self.score.key_weights.shape[-2]

    @property
    def output_size(self) -> int:
        return self.query_size + self.source_size

    def source(self, states: ArrayLike, *, lengths: Integers = None, mask: Integers = None) -> Source:
        """Projects `states`, `[*batch, places, source_size]`, to keys, once for all the steps.

        `lengths` and `mask` mark their padding, as in `scan`. It may hold anything.
        """
        states = jnp.asarray(states)
        if states.ndim < 2 or states.shape[-1] != self.source_size or not states.shape[-2]:
            raise ValueError(
                f"A source must be [*batch, places, {self.source_size}], with at least one place, got shape "
                f"{states.shape}. Build the cell with the encoder's width as its source size."
            )
        mask = jnp.ones_like(states, bool).all(-1) if mask is None else mask  # sharded like the states
        layout = find_layout(states, lengths=lengths, mask=mask, batch_ndim=states.ndim - 2)
        return self._source(states, layout)

    def with_weights(self) -> Self:
        """The same cell, with outputs `(y, weights)`. The weights are `[places]`, and zero at padding."""
        return dataclasses.replace(self, outputs_weights=True)

    def initial_carry(self, x: Array) -> AttentionState:
        """Nothing read yet, and the inner cell's initial carry."""
        column = jnp.zeros_like(x, working_dtype(x, self.score.key_weights)).sum(-1, keepdims=True)
        read = jnp.broadcast_to(column, (*column.shape[:-1], self.source_size))
        return AttentionState(read, as_cell(self.cell).initial_carry(jnp.concatenate([x, read], -1)))

    @jit_if_built_in
    def __call__(
        self,
        state: AttentionState,
        x: Array,
        source: Source | None = None,
        *,
        recurrent_mask: Array | None = None,
    ) -> tuple[AttentionState, Any]:
        """One step: `x` is `[*batch, input_size]`. `recurrent_mask` is for the inner cell."""
        if not isinstance(source, Source):
            raise TypeError(
                f"Attention needs a `Source` as its context, got {type(source).__name__}. "
                "Pass `context=cell.source(states, lengths=...)`."
            )
        self._check(state, x, source)
        options = {} if recurrent_mask is None else {"recurrent_mask": recurrent_mask}
        inner, query = as_cell(self.cell)(state.inner, jnp.concatenate([x, state.read], -1), **options)
        weights = _masked_softmax(self.score(query, source.keys), source.mask)
        read = jnp.einsum("...p,...pv->...v", weights, source.values)
        y = jnp.concatenate([query, read], -1)
        return AttentionState(read, inner), (y, weights) if self.outputs_weights else y

    @jit_if_built_in
    def _source(self, states: Array, layout: Layout) -> Source:
        mask = layout.from_steps(layout.real_steps())
        values = jnp.where(mask[..., None], states.astype(working_dtype(states)), 0)
        return Source(self.score.keys(values), values, mask)

    def _check(self, state: AttentionState, x: Array, source: Source) -> None:
        key_size = self.score.key_weights.shape[-1]
        if source.keys.ndim < 2 or source.keys.shape[-1] != key_size:
            raise ValueError(
                f"This attention reads keys [places, {key_size}] in each row, got shape {source.keys.shape}. "
                "Make the context with this cell's own `source`, from states with the batch axes of x."
            )
        if not isinstance(state, AttentionState):
            raise TypeError(
                f"The carry of attention is an `AttentionState`, got {type(state).__name__}. "
                "To begin from a state h of the inner cell, pass `cell.initial_carry(x)._replace(inner=h)`."
            )
        if jnp.shape(x)[-1:] != (self.input_size,):
            raise ValueError(
                f"This attention takes inputs of {self.input_size} features, but one step's input has shape "
                f"{jnp.shape(x)}. Put the features last, or build it with the matching input size."
            )


def _product(x: Array, weights: Array) -> Array:
    dtype = working_dtype(x, weights)
    return x.astype(dtype) @ weights.astype(dtype)


def _masked_softmax(scores: Array, mask: Array) -> Array:
    """Zero at padding. The floor is finite, so that an empty source gives zeros and no NaN."""
    floor = jnp.finfo(scores.dtype).min
    return jnp.where(mask, jax.nn.softmax(jnp.where(mask, scores, floor)), 0)


def _output_size(cell: Step, input_size: int, source_size: int) -> int:
    """Tries the cell on one row, without running it."""
    inner, x = as_cell(cell), jnp.zeros(input_size + source_size)
    if not hasattr(inner, "initial_carry"):
        raise ValueError(
            f"Attention needs a cell with an `initial_carry(x)` method, got a {type(cell).__name__}. "
            "Give it one, or wrap it: `seqjax.LearnedCarry(step, start)`."
        )
    try:
        _, y = jax.eval_shape(lambda: inner(inner.initial_carry(x), x))
    except (TypeError, ValueError) as error:
        raise ValueError(
            "The cell inside attention gets each input together with what was read from the source, so it "
            f"must take {input_size} + {source_size} features. Build it with that input size. ({error})"
        ) from error
    if getattr(y, "ndim", None) != 1:
        raise ValueError(f"The cell inside attention must output one vector, its query, got {y}.")
    return y.shape[0]
