"""Any cells as an NNX module."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
from flax import nnx
from jax import Array
from jax.tree_util import PyTreeDef

from seqjax.cells.dropout import Noise, check_rate
from seqjax.cells.wrappers import innermost
from seqjax.nn.dropout import Dropout
from seqjax.nn.methods import Module, derived
from seqjax.nn.parameters import Layers, leaves_of, read, structure_of
from seqjax.sequence import listening, stack, stack_step
from seqjax.sequence.merging import Merge, check_merge, merged_width
from seqjax.sequence.records import requested
from seqjax.sequence.stacks import Layer, check_streamable, initial_carries, refuse_segment_ids
from seqjax.sequence.types import Integers, PyTree, Step

Carry = Sequence[PyTree]  # by layer
Rates = tuple[tuple[str, Any], ...]
Norm = Callable[[Array], Array] | None
StepSettings = tuple[bool, Norm, str | None, int | None]  # residual, between, implementation, batch_ndim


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


class Recurrent(Module):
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

    _norm: ClassVar[Norm] = None  # of what each layer but the first reads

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
        self.forward = Layers(forward)
        self.backward = Layers(backward)
        self.dropout = Dropout(dropout, rngs=rngs) if drops and rngs else None
        self.noise = NoiseSource(rates, rngs) if rates and rngs is not None else None
        self.merge, self.residual = merge, bool(residual)
        self.time_major, self.implementation = time_major, implementation

    @property
    def cells(self) -> tuple[Any, ...]:
        """The cells with their current parameters, by layer: pairs (forward, backward) if bidirectional."""
        forward = map(read, self.forward)
        return tuple(zip(forward, map(read, self.backward), strict=True) if self.backward else forward)

    @derived
    def in_features(self) -> int:
        """The width of the inputs, if the first cell tells it."""
        return _width(read(self.forward[0]), "input_size", "in_features")

    @derived
    def out_features(self) -> int:
        """The width of the outputs, if the last cells tell it."""
        last = [read(layers[-1]) for layers in (self.forward, self.backward) if layers]
        widths = [
            _width(cell, "output_size", "out_features", "hidden_size", "hidden_features") for cell in last
        ]
        return merged_width(self.merge, widths)

    def __call__(
        self,
        x: PyTree,
        *,
        lengths: Integers = None,
        mask: Integers = None,
        segment_ids: Integers = None,
        resets: Integers = None,
        start: PyTree = None,
        context: PyTree = None,
        initial_carry: Carry | None = None,
        batch_ndim: int | None = None,
        return_carry: bool = False,
        return_states: bool = False,
        truncate: int | None = None,
        remat: bool | int = False,
    ) -> Any:
        """Maps `[*batch, time, features]` to the last layer's outputs, which are zero at padding.

        With `return_carry`, returns `(carry, outputs)`. A carry is a tuple by layer, of pairs
        (forward, backward) if the model is bidirectional. With `return_states`, the carries at every step
        follow the outputs. The other options are those of `seqjax.stack`.
        """
        carry, *results = stack(
            self.cells,
            initial_carry,
            x,
            start=start,
            context=context,
            merge=self.merge,
            between=self._between,
            residual=self.residual,
            noise=None if self.noise is None else self.noise(),
            lengths=lengths,
            mask=mask,
            segment_ids=segment_ids,
            resets=resets,
            batch_ndim=batch_ndim,
            time_major=self.time_major,
            return_states=return_states,
            truncate=truncate,
            remat=remat,
            implementation=self.implementation,
        )
        if return_carry:
            return carry, *results
        return tuple(results) if return_states else results[0]

    def initial_carry(self, x: PyTree, *, context: PyTree = None, batch_ndim: int | None = None) -> Carry:
        """The carry that None stands for, from one step's input `[*batch, features]`.

        `jax.lax.scan` needs it to roll `step` out. A stack whose cells take a `context` needs that too.
        """
        return initial_carries(
            self.cells, x, merge=self.merge, residual=self.residual, context=context, batch_ndim=batch_ndim
        )

    def stream(self, carry: Carry | None, x: PyTree, **options: Any) -> tuple[PyTree, ...]:
        """Continues from `carry`, None at first, over the next chunk `[*batch, time, features]`.

        It takes the options of a call, but marks where sequences start with `resets`, never `segment_ids`.
        """
        check_streamable(self.cells)
        refuse_segment_ids(options.get("segment_ids"))
        return self(x, initial_carry=carry, return_carry=True, **options)

    def step(
        self,
        carry: Carry | None,
        x: PyTree,
        *,
        reset: Integers = None,
        start: PyTree = None,
        context: PyTree = None,
        batch_ndim: int | None = None,
    ) -> tuple[Carry, PyTree]:
        """Continues from `carry`, None at first, over one step `[*batch, features]`, without noise.

        Where `reset`, `[*batch]`, is True, `x` is the first input of a new sequence.
        """
        layers = [*self.forward]
        structures = tuple(map(structure_of, layers))
        settings = self.residual, type(self)._norm, requested(self.implementation), batch_ndim
        if not all(structures) or self.backward or listening.current():
            return _step(self.cells, carry, x, (reset, start, context), settings)
        leaves = list(map(leaves_of, layers))
        return _built_in_step(leaves, carry, x, (reset, start, context), structures, settings)

    def _between(self, ys: PyTree) -> PyTree:
        norm = type(self)._norm
        ys = ys if norm is None else norm(ys)
        return ys if self.dropout is None else self.dropout(ys)


def _step(
    cells: Sequence[Layer], carry: Carry | None, x: PyTree, arrays: tuple[PyTree, ...], settings: StepSettings
) -> tuple[Carry, PyTree]:
    reset, start, context = arrays
    residual, norm, implementation, batch_ndim = settings
    options = {"residual": residual, "implementation": implementation, "batch_ndim": batch_ndim}
    return stack_step(cells, carry, x, reset=reset, start=start, context=context, between=norm, **options)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _built_in_step(
    leaves: list[list[Array]],
    carry: Carry | None,
    x: PyTree,
    arrays: tuple[PyTree, ...],
    structures: tuple[PyTreeDef, ...],
    settings: StepSettings,
) -> tuple[Carry, PyTree]:
    """A step takes microseconds, so an eager call passes bare tuples straight to the compiled program."""
    return _step(list(map(jax.tree.unflatten, structures, leaves)), carry, x, arrays, settings)


def _width(cell: Step, *names: str) -> int:
    cell = innermost(cell)
    for name in names:
        if hasattr(cell, name):
            return getattr(cell, name)
    raise AttributeError(f"This {type(cell).__name__} does not tell its width. Give it `{names[0]}`.")
