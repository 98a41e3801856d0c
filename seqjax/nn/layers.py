"""Stacks of the built-in cells as NNX modules."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from seqjax import cells
from seqjax.cells.base import is_size, refuse_options
from seqjax.cells.mixing import rms_norm
from seqjax.cells.wrappers import innermost
from seqjax.nn.methods import derived
from seqjax.nn.parameters import read
from seqjax.nn.recurrent import Recurrent
from seqjax.sequence.merging import Merge, check_merge, merged_width

NORM_EPSILON = 1e-6


class _Stacked(Recurrent):
    """Builds its layers from a built-in cell.

    Args:
        hidden_features: the width of every layer, or a list with one for each.
        checkpoint: wraps each cell in `seqjax.Checkpointed`.
        learn_carry: wraps each cell in `seqjax.LearnedCarry`, starting at zero.
        **options: those of `Recurrent`, and those of the cell's `init`.
    """

    cell_type: Any

    def __init__(
        self,
        in_features: int,
        hidden_features: int | Sequence[int],
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        merge: Merge = "concat",
        time_major: bool = False,
        implementation: str | None = None,
        param_dtype: Any = jnp.float32,
        checkpoint: bool = False,
        learn_carry: bool = False,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        check_merge(merge)
        if "dtype" in options:
            raise TypeError(
                f"A module takes `param_dtype`, got dtype={options['dtype']!r}. Pass it by that name."
            )
        shared = {
            name: options.pop(name)
            for name in inspect.signature(Recurrent.__init__).parameters
            if name in options
        }
        _refuse_unknown(options, self.cell_type.init)
        widths, forward, backward = [in_features], [], []

        def build(inputs: int, hidden: int) -> Any:
            return self.cell_type.init(rngs.params(), inputs, hidden, dtype=param_dtype, **options)

        def wrap(cell: Any) -> Any:
            start = _carry_of_one_row(cell) if learn_carry else None
            cell = cells.Checkpointed(cell) if checkpoint else cell
            return cells.LearnedCarry(cell, start) if learn_carry else cell

        for hidden in (by_layer := _by_layer(hidden_features, num_layers)):
            forward.append(build(widths[-1], hidden))
            width = getattr(forward[-1], "output_size", hidden)
            widths.append(merged_width(merge, [width, width]) if bidirectional else width)
        if bidirectional:
            backward = list(map(build, widths, by_layer))
        super().__init__(
            list(map(wrap, forward)),
            list(map(wrap, backward)),
            merge=merge,
            dropout=dropout,
            time_major=time_major,
            implementation=implementation,
            rngs=rngs,
            **shared,
        )

    @derived
    def hidden_features(self) -> int | tuple[int, ...]:
        """The width of every layer or, if they differ, that of each."""
        widths = tuple(innermost(read(layer)).hidden_size for layer in self.forward)
        return widths[0] if len(set(widths)) == 1 else widths


def _refuse_unknown(options: dict[str, Any], init: Callable[..., Any]) -> None:
    """An `init` that takes any keyword does this itself."""
    parameters = inspect.signature(init).parameters
    if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
        refuse_options(options.keys() - parameters.keys())


def _by_layer(hidden_features: int | Sequence[int], num_layers: int) -> tuple[int, ...]:
    if not is_size(num_layers):
        raise ValueError(f"num_layers must be a positive integer, got {num_layers!r}.")
    if not isinstance(hidden_features, Sequence):
        return (hidden_features,) * num_layers
    if num_layers not in (1, len(hidden_features)):
        raise ValueError(
            f"hidden_features must hold a width for each of {num_layers} layers, got {hidden_features!r}. "
            "Leave `num_layers` out."
        )
    return tuple(hidden_features)


def _carry_of_one_row(cell: Any) -> Any:
    """It has no spatial axes, so a convolutional cell learns one value for each channel."""
    space = tuple(range(cell.num_feature_axes - 1))
    x = jnp.expand_dims(jnp.zeros(cell.input_size), space)
    return jax.tree.map(lambda a: a.squeeze(space), cell.initial_carry(x))


class RNN(_Stacked):
    """Layers of `seqjax.RNNCell`. It takes the options of that cell's `init`, and those of `Recurrent`.

    Example:
        >>> RNN(3, 4, activation="relu", rngs=nnx.Rngs(0))(jnp.ones((2, 5, 3))).shape
        (2, 5, 4)
    """

    cell_type = cells.RNNCell


class LSTM(_Stacked):
    """Layers of `seqjax.LSTMCell`. It takes the options of that cell's `init`, and those of `Recurrent`.

    Example:
        >>> model = LSTM(3, 4, num_layers=2, bidirectional=True, rngs=nnx.Rngs(0))
        >>> model(jnp.ones((2, 5, 3)), lengths=[5, 2]).shape
        (2, 5, 8)
    """

    cell_type = cells.LSTMCell


class GRU(_Stacked):
    """Layers of `seqjax.GRUCell`. It takes the options of that cell's `init`, and those of `Recurrent`.

    Example:
        >>> model = GRU(3, 4, rngs=nnx.Rngs(0))
        >>> carry, y = model.step(None, jnp.ones((2, 3)))
        >>> y.shape
        (2, 4)
    """

    cell_type = cells.GRUCell


class MGU(_Stacked):
    """Layers of `seqjax.MGUCell`, built and called as `GRU` is."""

    cell_type = cells.MGUCell


class ConvLSTM(_Stacked):
    """Layers of `seqjax.ConvLSTMCell`, over `[*batch, time, *space, channels]`. Otherwise it is as `LSTM`."""

    cell_type = cells.ConvLSTMCell


class MinGRU(_Stacked):
    """Layers of `seqjax.MinGRUCell`, built and called as `GRU` is."""

    cell_type = cells.MinGRUCell


class MinLSTM(_Stacked):
    """Layers of `seqjax.MinLSTMCell`, built and called as `GRU` is."""

    cell_type = cells.MinLSTMCell


class LRU(_Stacked):
    """Layers of `seqjax.LRUCell`, built and called as `GRU` is. Nothing but linear maps lies between them."""

    cell_type = cells.LRUCell


@jax.jit
def _at_unit_scale(ys: Array) -> Array:
    return rms_norm(ys, jnp.ones(()), NORM_EPSILON)


class _Mixers(_Stacked):
    """Each layer but the first reads its input at a root mean square of one, as in the papers' blocks.

    These layers multiply their input by gates of it, so through a bare stack it would shrink to zero.
    """

    _norm = staticmethod(_at_unit_scale)


class SLSTM(_Mixers):
    """Layers of `seqjax.SLSTMCell`, built and called as `GRU` is."""

    cell_type = cells.SLSTMCell


class MLSTM(_Mixers):
    """Layers of `seqjax.MLSTMCell`, built and called as `GRU` is."""

    cell_type = cells.MLSTMCell


class Mamba(_Mixers):
    """Layers of `seqjax.MambaCell`, built and called as `GRU` is."""

    cell_type = cells.MambaCell


class Mamba2(_Mixers):
    """Layers of `seqjax.Mamba2Cell`, built and called as `GRU` is."""

    cell_type = cells.Mamba2Cell


class GLA(_Mixers):
    """Layers of `seqjax.GLACell`, built and called as `GRU` is."""

    cell_type = cells.GLACell


class GatedDeltaNet(_Mixers):
    """Layers of `seqjax.GatedDeltaNetCell`, built and called as `GRU` is."""

    cell_type = cells.GatedDeltaNetCell


class RWKV7(_Mixers):
    """Layers of `seqjax.RWKV7Cell`, built and called as `GRU` is."""

    cell_type = cells.RWKV7Cell


class RGLRU(_Mixers):
    """Layers of `seqjax.RGLRUCell`, built and called as `GRU` is."""

    cell_type = cells.RGLRUCell
