"""Any cells as an NNX module."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax import Array

from seqjax.cells.dropout import Noise, check_rate
from seqjax.nn.dropout import Dropout
from seqjax.nn.parameters import hold, leaves_of, read, structure_of
from seqjax.sequence import stack, stack_step
from seqjax.sequence.dispatch import requested
from seqjax.sequence.scans import Integers, Merge, check_merge
from seqjax.sequence.stacks import check_streamable

Rates = tuple[tuple[str, Any], ...]


def check_rates(**rates: Any) -> Rates:
    """The rates of a `Noise` that are not zero, by name."""
    checked = vars(Noise(None, **rates))  # type: ignore[arg-type]
    return tuple((name, checked[name]) for name in rates if checked[name])


class NoiseSource(nnx.Module):
    """Gives a `Noise` with a new key at each call, or None in evaluation mode."""

    def __init__(self, rates: Rates, rngs: nnx.Rngs) -> None:
        self.rates, self.deterministic, self.rngs = rates, False, rngs["dropout"].fork()

    def __call__(self) -> Noise | None:
        return None if self.deterministic else Noise(self.rngs(), **dict(self.rates))

    def set_view(self, deterministic: bool | None = None) -> None:
        """What `nnx.view` sets.

        Args:
            deterministic: if True, turns the noise off.
        """
        if deterministic is not None:
            self.deterministic = deterministic


class Recurrent(nnx.Module):
    """Runs any cells over batches of sequences: seqjax's, Flax's, or your own pytrees and modules.

    Args:
        cell: a cell, or a list of cells to stack.
        backward: as many cells again, to make every layer bidirectional.
        merge: how the directions are joined, as in `seqjax.bidirectional`.
        residual: whether to add a layer's input to its output, wherever they have one shape.
        dropout: the rate of dropout between layers. `model.eval()` turns it off, and the next four too.
        input_dropout, recurrent_dropout, zoneout, drop_connect: the rates of a `seqjax.Noise`.
        time_major, implementation: as in `seqjax.scan`.
        rngs: needed for those five only.

    Example:
        >>> import jax.numpy as jnp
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
        residual: bool = False,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        zoneout: float | tuple[float, ...] = 0.0,
        drop_connect: float = 0.0,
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
        check_rate("dropout", dropout)
        rates = check_rates(
            input_dropout=input_dropout,
            recurrent_dropout=recurrent_dropout,
            zoneout=zoneout,
            drop_connect=drop_connect,
        )
        drops = dropout > 0 and len(forward) > 1
        if (drops or rates) and rngs is None:
            name, rate = rates[0] if rates else ("dropout", dropout)
            raise ValueError(f"{name}={rate} needs random state: pass `rngs=nnx.Rngs(seed)`.")
        check_merge(merge)
        requested(implementation)
        self.forward = nnx.List(map(hold, forward))
        self.backward = nnx.List(map(hold, backward))
        self.dropout = Dropout(dropout, rngs=rngs) if drops and rngs else None
        self.noise = NoiseSource(rates, rngs) if rates and rngs is not None else None
        self.merge, self.residual = merge, bool(residual)
        self.time_major, self.implementation = time_major, implementation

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
        return_states: bool = False,
        truncate: int | None = None,
        remat: bool | int = False,
    ) -> Any:
        """Maps `[*batch, time, features]` to the last layer's outputs, which are zero at padding.

        With `return_carry`, returns `(carry, outputs)`. A carry is a tuple by layer, of pairs
        (forward, backward) if the model is bidirectional. With `return_states`, the carries at every step
        follow the outputs. That, `truncate` and `remat` are as in `seqjax.scan`.
        """
        carry, *results = stack(
            self.cells,
            initial_carry,
            x,
            merge=self.merge,
            between=self.dropout,
            residual=self.residual,
            noise=None if self.noise is None else self.noise(),
            lengths=lengths,
            mask=mask,
            segment_ids=segment_ids,
            time_major=self.time_major,
            return_states=return_states,
            truncate=truncate,
            remat=remat,
            implementation=self.implementation,
        )
        if return_carry:
            return carry, *results
        return tuple(results) if return_states else results[0]

    def stream(self, carry: Sequence[Any] | None, x: Any, **options: Any) -> tuple[Any, ...]:
        """Continues from `carry`, None at first, over the next chunk `[*batch, time, features]`."""
        check_streamable(self.cells)
        return self(x, initial_carry=carry, return_carry=True, **options)

    def step(self, carry: Sequence[Any] | None, x: Any) -> tuple[tuple[Any, ...], Any]:
        """Continues from `carry`, None at first, over one step `[*batch, features]`, without noise."""
        layers = list(self.forward)
        structures = tuple(map(structure_of, layers))
        if not all(structures) or self.backward:
            return stack_step(
                self.cells, carry, x, residual=self.residual, implementation=self.implementation
            )
        leaves = list(map(leaves_of, layers))
        return _compiled_step(leaves, carry, x, structures, self.residual, requested(self.implementation))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _compiled_step(
    leaves: list[list[Array]], carry: Any, x: Any, structures: Any, residual: bool, implementation: str | None
) -> Any:
    """A step takes microseconds, so an eager call passes bare arrays straight to the compiled program."""
    cells = list(map(jax.tree.unflatten, structures, leaves))
    return stack_step(cells, carry, x, residual=residual, implementation=implementation)
