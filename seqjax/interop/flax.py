"""Flax's recurrent layers as ours, and our cells as Flax's."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import Array
from jax.typing import DTypeLike

from seqjax.interop.layouts import GATES, Weights, activation_name, cell_from, name_of_merge
from seqjax.interop.models import Converted, Layer, converted
from seqjax.nn.parameters import hold, read

KINDS: dict[type, str] = {
    getattr(api, name): kind
    for api in (nnx, linen)
    for name, kind in [
        ("LSTMCell", "LSTM"),
        ("OptimizedLSTMCell", "LSTM"),
        ("GRUCell", "GRU"),
        ("SimpleCell", "RNN"),
    ]
}


class FlaxCell(nnx.RNNCellBase):
    """Any seqjax cell, or one of yours, as a cell for `nnx.RNN`. Its floating arrays become `nnx.Param`s.

    Example:
        >>> import seqjax
        >>> cell = FlaxCell(seqjax.LSTMCell.init(jax.random.key(0), 3, 4, peepholes=True))
        >>> nnx.RNN(cell)(jnp.ones((2, 5, 3))).shape
        (2, 5, 4)
    """

    def __init__(self, cell: Any) -> None:
        self.held = hold(cell)

    @property
    def cell(self) -> Any:
        """The cell with its current parameters."""
        return read(self.held)

    @property
    def num_feature_axes(self) -> int:
        return getattr(self.cell, "num_feature_axes", 1)

    def initialize_carry(self, input_shape: tuple[int, ...], rngs: Any = None, carry_init: Any = None) -> Any:
        if carry_init is not None:
            raise ValueError(
                "A seqjax cell has its own initial carry. Pass `initial_carry` to the layer instead."
            )
        x = jnp.zeros(input_shape, jnp.float32)
        return self._by_row(self.cell.initial_carry, x)(x)

    def __call__(self, carry: Any, inputs: Array) -> tuple[Any, Array]:
        return self._by_row(self.cell.__call__, inputs)(carry, inputs)

    def _by_row(self, function: Any, x: Array) -> Any:
        """Flax passes a cell the whole batch, but ours may be written for one row."""
        for _ in range(x.ndim - self.num_feature_axes):
            function = jax.vmap(function)
        return function


def from_flax(
    module: Any, variables: Mapping[str, Any] | None = None, *, dtype: DTypeLike | None = None
) -> Converted:
    """A model with the weights of Flax's `RNN`, `Bidirectional` or LSTM, GRU or simple cell, NNX or Linen.

    Args:
        module: one of those, or a list or `Sequential` of them to stack.
        variables: a Linen module's `{"params": ...}`, unless it is bound.
        dtype: of the parameters; by default, the source's.

    Example:
        >>> model = from_flax(nnx.RNN(nnx.GRUCell(3, 4, rngs=nnx.Rngs(0))))
        >>> model(jnp.ones((2, 5, 3)), lengths=[5, 2]).shape
        (2, 5, 4)
    """
    if variables is not None:
        if not isinstance(module, linen.Module):
            raise TypeError(
                f"variables belong to one Linen module, got a {type(module).__name__}. An NNX module holds "
                "its own; in a list, bind each Linen module to its variables."
            )
        module = module.bind(variables if "params" in variables else {"params": variables})
    if type(module) in (nnx.Sequential, linen.Sequential):
        module = list(module.layers)
    modules = module if isinstance(module, list | tuple) else [module]
    layers = [*map(_layer, modules)]
    layouts = {bool(getattr(each, "time_major", False)) for each in modules if type(each) not in KINDS}
    if len(layouts) > 1:
        raise ValueError("The layers of a stack must agree on time_major. Convert them one by one.")
    return converted(layers, time_major=True in layouts, dtype=dtype)


def _layer(module: Any) -> Layer:
    if type(module) in (nnx.Bidirectional, linen.Bidirectional):
        cells = [_cell(_inner_cell(rnn)) for rnn in (module.forward_rnn, module.backward_rnn)]
        return Layer(cells, merge=name_of_merge(module.merge_fn))
    if type(module) not in (nnx.RNN, linen.RNN):
        return Layer([_cell(module)])
    if module.reverse and not module.keep_order:
        raise ValueError(
            "seqjax keeps outputs in input order, so it cannot express reverse=True with keep_order=False. "
            "Set keep_order=True, and flip the outputs where you need that."
        )
    return Layer([_cell(module.cell)], reverse=module.reverse)


def _inner_cell(rnn: Any) -> Any:
    if type(rnn) not in (nnx.RNN, linen.RNN):
        raise ValueError(f"Each direction must be exactly Flax's RNN, got a {type(rnn).__name__}.")
    return rnn.cell


def _cell(cell: Any) -> Any:
    if type(cell) not in KINDS:
        raise ValueError(
            "from_flax takes exactly Flax's RNN, Bidirectional, LSTMCell, OptimizedLSTMCell, GRUCell and "
            f"SimpleCell, got a {type(cell).__name__}. Any other cell runs unconverted in `seqjax.scan`."
        )
    for option, is_set in ("residual", getattr(cell, "residual", False)), ("carry_init", _has_start(cell)):
        if is_set:
            raise _inexpressible(cell, option)
    kind, dense = KINDS[type(cell)], _dense_layers(cell)
    gates = [""] if "i" in dense else GATES["Flax"][kind]  # one matrix for all gates, or one for each
    if dense.keys() != {side + gate for side in "ih" for gate in gates}:
        raise ValueError(f"A {type(cell).__name__} cannot have the parameters {list(dense)}. Pass its own.")
    sides = [[dense[side + gate] for gate in gates] for side in "ih"]
    kernels = (np.concatenate([each["kernel"] for each in side], -1) for side in sides)
    fields = {"activation": activation_name(cell.activation_fn)}
    if kind != "RNN":
        fields["gate_activation"] = activation_name(cell.gate_fn)
    more = {"reset_after": True} if kind == "GRU" else {}
    return cell_from("Flax", kind, Weights(*kernels, *map(_bias, sides)), **fields, **more)


def _has_start(cell: Any) -> bool:
    """Whether a cell's initial carry is other than zeros."""
    if cell.carry_init in (None, jax.nn.initializers.zeros):
        return False
    width = getattr(cell, "features", None) or cell.hidden_features
    return bool(cell.carry_init(jax.random.key(0), (64, width), jnp.float32).any())


def _inexpressible(cell: Any, option: str) -> ValueError:
    return ValueError(
        f"seqjax's cells cannot express this {type(cell).__name__}'s {option}. "
        "Run the cell unconverted in `seqjax.scan`."
    )


def _linear_arrays(cell: nnx.Module, linear: nnx.Module) -> dict[str, Array]:
    if type(linear) is not nnx.Linear:
        raise _inexpressible(cell, f"{type(linear).__name__}, which is not exactly nnx.Linear")
    for option in ("dot_general", "promote_dtype"):  # the ways in for quantisation
        if getattr(linear, option) is not inspect.signature(nnx.Linear.__init__).parameters[option].default:
            raise _inexpressible(cell, option)
    parameters = {"kernel": linear.kernel, "bias": linear.bias}
    return {name: each[...] for name, each in parameters.items() if each is not None}


def _dense_layers(cell: Any) -> dict[str, Any]:
    """The arrays of a cell's linear maps, under Linen's names: "i" or "h", then the gate if it has one."""
    if isinstance(cell, nnx.Module):
        children = {
            name.removeprefix("dense_").removesuffix("_"): child
            for name, child in vars(cell).items()
            if isinstance(child, nnx.Module) and not isinstance(child, nnx.RngStream)
        }
        return {name: _linear_arrays(cell, child) for name, child in children.items()}
    if cell.scope is None or not cell.variables.get("params"):
        raise ValueError(
            f"A Linen module holds no weights, and none were found for this {type(cell).__name__}. "
            "Call `from_flax(module, variables)`; from a larger model, with the cell and its own parameters."
        )
    return linen.meta.unbox(cell.variables["params"])


def _bias(side: list[Mapping[str, Any]]) -> np.ndarray | None:
    if all(each.get("bias") is None for each in side):
        return None
    return np.concatenate([each.get("bias", np.zeros_like(each["kernel"][0])) for each in side])
