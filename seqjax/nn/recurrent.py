"""Recurrent layers as NNX modules."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from seqjax.cells import Checkpointed, GRUCell, LSTMCell, RNNCell
from seqjax.nn.parameters import hold, leaves_of, read, structure_of
from seqjax.sequence import dispatch, stack, stack_step
from seqjax.sequence.scans import Integers, Merge, check_merge
from seqjax.sequence.stacks import check_streamable


class Recurrent(nnx.Module):
    """Runs any cells over batches of sequences: seqjax's, Flax's, or your own pytrees and modules.

    Args:
        cell: a cell, or a list of cells to stack.
        backward: as many cells again, to make every layer bidirectional.
        merge: how the directions are joined, as in `seqjax.bidirectional`.
        dropout: the rate of dropout between layers. `model.eval()` turns it off.
        time_major, implementation: as in `seqjax.scan`.
        rngs: needed for dropout only.

    Example:
        >>> model = Recurrent(nnx.LSTMCell(3, 4, rngs=nnx.Rngs(0)))
        >>> model(jnp.ones((2, 5, 3)), lengths=[5, 2]).shape
        (2, 5, 4)
    """

    def __init__(
        self,
        cell: Any,
        backward: Any = None,
        *,
        merge: Merge = "concat",
        dropout: float = 0.0,
        time_major: bool = False,
        implementation: str | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        forward = [cell] if callable(cell) or not isinstance(cell, Sequence) else list(cell)
        backward = [] if backward is None else [backward] if callable(backward) else list(backward)
        if not forward or len(backward) not in (0, len(forward)):
            raise ValueError(
                "A model needs at least one cell, and a backward cell for all layers or for none; "
                f"got {len(forward)} forward and {len(backward)} backward."
            )
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {dropout!r}.")
        drops = dropout > 0 and len(forward) > 1
        if drops and rngs is None:
            raise ValueError(f"dropout={dropout} needs random state: pass `rngs=nnx.Rngs(seed)`.")
        check_merge(merge)
        dispatch.requested(implementation)
        self.forward = nnx.List(map(hold, forward))
        self.backward = nnx.List(map(hold, backward))
        is_plain_data = all(map(dispatch.is_plain_data, forward)) and not backward
        self.structure = structure_of(forward) if is_plain_data else None
        self.dropout = nnx.Dropout(dropout, rngs=rngs) if drops else None
        self.merge, self.time_major, self.implementation = merge, time_major, implementation

    @property
    def cells(self) -> tuple[Any, ...]:
        """The cells with their current parameters, by layer: pairs (forward, backward) if bidirectional."""
        forward = map(read, self.forward)
        return tuple(zip(forward, map(read, self.backward), strict=True) if self.backward else forward)

    def __call__(
        self,
        x: Any,
        *,
        lengths: Integers = None,
        mask: Integers = None,
        segment_ids: Integers = None,
        initial_carry: Sequence[Any] | None = None,
        return_carry: bool = False,
    ) -> Any:
        """Maps `[*batch, time, features]` to the last layer's outputs, which are zero at padding.

        With `return_carry`, returns `(carry, outputs)`. A carry is a tuple by layer, of pairs
        (forward, backward) if the model is bidirectional.
        """
        carry, ys = stack(
            self.cells,
            initial_carry,
            x,
            merge=self.merge,
            between=self.dropout,
            lengths=lengths,
            mask=mask,
            segment_ids=segment_ids,
            time_major=self.time_major,
            implementation=self.implementation,
        )
        return (carry, ys) if return_carry else ys

    def stream(self, carry: Sequence[Any] | None, x: Any, **options: Any) -> tuple[tuple[Any, ...], Any]:
        """Continues from `carry`, None at first, over the next chunk `[*batch, time, features]`."""
        check_streamable(self.cells)
        return self(x, initial_carry=carry, return_carry=True, **options)

    def step(self, carry: Sequence[Any] | None, x: Any) -> tuple[tuple[Any, ...], Any]:
        """Continues from `carry`, None at first, over one step `[*batch, features]`, without dropout."""
        if self.structure is None:
            return stack_step(self.cells, carry, x, implementation=self.implementation)
        leaves = [leaf for held in self.forward for leaf in leaves_of(held)]
        return _compiled_step(leaves, carry, x, self.structure, dispatch.requested(self.implementation))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _compiled_step(
    leaves: list[Array], carry: Any, x: Any, structure: Any, implementation: str | None
) -> Any:
    """A step takes microseconds, so an eager call passes bare arrays straight to the compiled program."""
    return stack_step(jax.tree.unflatten(structure, leaves), carry, x, implementation=implementation)


class _Stacked(Recurrent):
    """Builds its layers from a built-in cell. `checkpoint` wraps each in `seqjax.Checkpointed`."""

    cell_type: Any

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        merge: Merge = "concat",
        time_major: bool = False,
        implementation: str | None = None,
        param_dtype: Any = jnp.float32,
        checkpoint: bool = False,
        rngs: nnx.Rngs,
        **cell_options: Any,
    ) -> None:
        if not isinstance(num_layers, numbers.Integral) or num_layers < 1:
            raise ValueError(f"num_layers must be a positive integer, got {num_layers!r}.")
        check_merge(merge)
        self.in_features, self.hidden_features = in_features, hidden_features
        self.out_features = _merged_width(merge, hidden_features) if bidirectional else hidden_features
        init: Callable[..., Any] = functools.partial(self.cell_type.init, dtype=param_dtype, **cell_options)

        def cells() -> list[Any]:
            widths = [in_features] + [self.out_features] * (num_layers - 1)
            layers = [init(rngs.params(), width, hidden_features) for width in widths]
            return [*map(Checkpointed, layers)] if checkpoint else layers

        super().__init__(
            cells(),
            cells() if bidirectional else None,
            merge=merge,
            dropout=dropout,
            time_major=time_major,
            implementation=implementation,
            rngs=rngs,
        )


def _merged_width(merge: Merge, width: int) -> int:
    if callable(merge):
        one: Array = jax.ShapeDtypeStruct((width,), jnp.float32)  # type: ignore[assignment]
        return jax.eval_shape(merge, one, one).size
    return 2 * width if merge == "concat" else width


class RNN(_Stacked):
    """Layers of `seqjax.RNNCell`, with its option `activation`. See `Recurrent` for the other options.

    Example:
        >>> RNN(3, 4, activation="relu", rngs=nnx.Rngs(0))(jnp.ones((2, 5, 3))).shape
        (2, 5, 4)
    """

    cell_type = RNNCell


class LSTM(_Stacked):
    """Layers of `seqjax.LSTMCell`, with its options `peepholes` and `forget_bias`. See also `Recurrent`.

    Example:
        >>> model = LSTM(3, 4, num_layers=2, bidirectional=True, rngs=nnx.Rngs(0))
        >>> model(jnp.ones((2, 5, 3)), lengths=[5, 2]).shape
        (2, 5, 8)
    """

    cell_type = LSTMCell


class GRU(_Stacked):
    """Layers of `seqjax.GRUCell`, with its option `reset_after`. See `Recurrent` for the other options.

    Example:
        >>> model = GRU(3, 4, rngs=nnx.Rngs(0))
        >>> carry, y = model.step(None, jnp.ones((2, 3)))
        >>> y.shape
        (2, 4)
    """

    cell_type = GRUCell
