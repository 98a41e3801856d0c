"""The model that every `from_` function returns."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from seqjax.cells import LearnedCarry, LSTMState
from seqjax.cells.wrappers import innermost
from seqjax.interop.activations import Formula
from seqjax.interop.layouts import CELL_TYPES
from seqjax.nn import Recurrent
from seqjax.nn.parameters import read
from seqjax.sequence.axes import Axes, layout_for
from seqjax.sequence.merging import Merge, merged_width

DESCRIBED_TYPES = {each.__name__: each for each in (*CELL_TYPES.values(), LearnedCarry, LSTMState, Formula)}


class Converted(Recurrent):
    """A `seqjax.nn.Recurrent` that can describe itself, so that it loads again without its source.

    Args:
        layers: by layer, a cell or a pair (forward, backward); or `settings["layers"]`, for zero weights.
        reverse: whether the layers run from the last real step to the first. Outputs stay in input order.
        **options: those of `Recurrent`.

    Example:
        >>> import seqjax, tempfile
        >>> model = seqjax.interop.from_flax(nnx.GRUCell(3, 4, rngs=nnx.Rngs(0)))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     seqjax.train.save_model(f"{folder}/model.npz", model, model.settings)
        ...     seqjax.train.load_model(f"{folder}/model.npz", Converted).in_features
        3
    """

    def __init__(self, layers: Sequence[Any], *, reverse: bool = False, **options: Any) -> None:
        by_layer = [each if isinstance(each, tuple) else (each,) for each in _built(layers)]
        super().__init__(*zip(*by_layer, strict=True), **options)
        self.reverse = reverse
        width = self.in_features
        for index, cells in enumerate([*map(innermost, layer)] for layer in by_layer):
            if wrong := {cell.input_size for cell in cells} - {width}:
                raise ValueError(
                    f"Each layer must take what the one before gives, but layer {index} takes {wrong.pop()} "
                    f"features and gets {width}. Pass adjacent layers, in order."
                )
            width = merged_width(self.merge, [cell.output_size for cell in cells])

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that build a model of this shape, as `seqjax.train.save_model` takes them."""
        options = {name: getattr(self, name) for name in ("reverse", "merge", "residual", "time_major")}
        options["dropout"] = 0.0 if self.dropout is None else self.dropout.rate
        return {"layers": _described(self.cells)} | options | dict(self.noise.rates if self.noise else ())

    def __call__(self, x: Any, **options: Any) -> Any:
        """As `Recurrent`'s."""
        if not self.reverse:
            return super().__call__(x, **options)
        axes: Any = {name: options.pop(name) for name in Axes.__annotations__ if name in options}
        layout = layout_for(read(self.forward[0]), x, axes | {"time_major": self.time_major})
        ids = (
            layout.segment_ids if layout.resets is None else jnp.cumsum(layout.resets, layout.time_axis, int)
        )

        def flipped(tree: Any) -> Any:
            return jax.tree.map(lambda a: jnp.flip(a, layout.time_axis), tree)

        options["mask"] = flipped(layout.from_steps(layout.real_steps()))
        options["segment_ids"] = flipped(ids)
        options["batch_ndim"] = layout.batch_ndim
        results = super().__call__(flipped(x), **options)
        return (results[0], *flipped(results[1:])) if options.get("return_carry") else flipped(results)

    def stream(self, carry: Sequence[Any] | None, x: Any, **options: Any) -> tuple[Any, ...]:
        self._refuse_reverse()
        return super().stream(carry, x, **options)

    def step(self, carry: Sequence[Any] | None, x: Any, **options: Any) -> tuple[Sequence[Any], Any]:
        self._refuse_reverse()
        return super().step(carry, x, **options)

    def _refuse_reverse(self) -> None:
        if self.reverse:
            raise ValueError(
                "A reversed model cannot be streamed: it starts at the end. Pass whole sequences."
            )


class Layer(NamedTuple):
    """Another library's layer: one cell, or a forward and a backward one."""

    cells: Sequence[Any]
    merge: Merge = "concat"
    reverse: bool = False


def converted(
    layers: Sequence[Layer],
    *,
    dtype: DTypeLike | None = None,
    training: bool = False,
    rngs: nnx.Rngs | None = None,
    **options: Any,
) -> Converted:
    """A model with copies of the layers' NumPy arrays. `options` are those of `Recurrent`."""
    forms = [
        (len(cells), merge if len(cells) == 2 else "concat", reverse) for cells, merge, reverse in layers
    ]
    if len(set(forms)) != 1:
        raise ValueError(
            "A model needs at least one layer, and all must agree on their number of directions, their merge "
            f"and whether they are reversed, got {forms}. Convert them one by one."
        )
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a floating type such as float32, got {dtype!r}.")
    cells = [tuple(layer.cells) if len(layer.cells) == 2 else layer.cells[0] for layer in layers]
    if dtype is None and any(
        jax.dtypes.canonicalize_dtype(a.dtype) != a.dtype for a in jax.tree.leaves(cells)
    ):
        warnings.warn(
            "These float64 weights are rounded to float32. To keep them, set JAX_ENABLE_X64=1; "
            "to confirm, pass dtype='float32'.",
            stacklevel=3,
        )
    cells = jax.tree.map(lambda a: jnp.asarray(np.array(a), dtype), cells)
    _, merge, reverse = forms[0]
    model = Converted(
        cells, reverse=reverse, merge=merge, rngs=nnx.Rngs(0) if rngs is None else rngs, **options
    )
    model.train() if training else model.eval()
    return model


def _described(value: Any) -> Any:
    """Cells as JSON values: their types, their options and the shapes of their arrays."""
    if type(value) in DESCRIBED_TYPES.values():
        fields = value._asdict() if isinstance(value, LSTMState) else vars(value)
        return {"type": type(value).__name__} | {name: _described(each) for name, each in fields.items()}
    if isinstance(value, tuple):
        return [*map(_described, value)]
    return {"shape": list(value.shape), "dtype": value.dtype.name} if isinstance(value, jax.Array) else value


def _built(value: Any) -> Any:
    """Undoes `_described`, with zeros in the arrays. Cells pass through."""
    if type(value) in (list, tuple):
        return tuple(map(_built, value))
    if not isinstance(value, Mapping):
        return value
    if "shape" in value:
        return jnp.zeros(value["shape"], value["dtype"])
    if (cell_type := DESCRIBED_TYPES.get(value.get("type", ""))) is None:
        raise ValueError(f"A layer must describe one of {list(DESCRIBED_TYPES)}, got {value.get('type')!r}")
    return cell_type(**{name: _built(each) for name, each in value.items() if name != "type"})
