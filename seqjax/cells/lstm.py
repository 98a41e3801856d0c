"""Long short-term memory."""

import dataclasses
import numbers
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn.initializers import glorot_uniform
from jax.typing import DTypeLike

from seqjax.cells.base import STATIC, by_gate, init_dense, is_size, like, scaled, shifted, with_gate_bias
from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.options import Activation, GatedCell, LayerNorm, normalized, register_with_activations


class LSTMState(NamedTuple):
    """The memory `c` and the output `h`, each `[*batch, its width]`, in Flax's order."""

    c: Array
    h: Array


@register_with_activations
@dataclasses.dataclass(frozen=True, eq=False)
class LSTMCell(GatedCell):
    """Long short-term memory (Hochreiter and Schmidhuber 1997), and its variants, which all combine.

        i, f, g, o = split(norm(x W) + norm(h U) + b)
        c' = clip(sigmoid(f + p_f c) c + sigmoid(i + p_i c) tanh(g))
        h' = (sigmoid(o + p_o c') tanh(norm(c'))) P

    The plain cell has no norm, p, clip or P.

    Attributes:
        peepholes: `(p_i, p_f, p_o)`, each `[hidden_size]` (Graves 2013), or None.
        projection: P, `[hidden_size, output_size]` (Sak et al. 2014), or None.
        layer_norm: the parameters of the three norms (Ba et al. 2016), or None.
        coupled: whether the forget gate is one minus the input gate (Greff et al. 2017). The gates are
            then i, g, o, and the peepholes `(p_i, p_o)`.
        clip: the largest size of c', or None. ONNX's `clip` is another thing: it bounds the gates' inputs.

    Example:
        >>> cell = LSTMCell.init(jax.random.key(0), 3, 5, projection_size=4, layer_norm=True)
        >>> x = jnp.ones((2, 3))
        >>> state, y = cell(cell.initial_carry(x), x)
        >>> state.c.shape, y.shape
        ((2, 5), (2, 4))
    """

    peepholes: tuple[Array, ...] | None = None
    projection: Array | None = None
    layer_norm: LayerNorm | None = None
    coupled: bool = dataclasses.field(default=False, kw_only=True, metadata=STATIC)
    clip: float | None = dataclasses.field(default=None, kw_only=True, metadata=STATIC)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clip is not None and not (isinstance(self.clip, numbers.Real) and self.clip > 0):
            raise ValueError(f"clip must be a positive number, or None for no clipping; got {self.clip!r}.")

    @property
    def hidden_size(self) -> int:
        return self.recurrent_weights.shape[-1] // (3 if self.coupled else 4)

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        peepholes: bool = False,
        projection_size: int | None = None,
        layer_norm: bool = False,
        coupled: bool = False,
        clip: float | None = None,
        activation: Activation = "tanh",
        gate_activation: Activation = "sigmoid",
        use_bias: bool = True,
        forget_bias: float = 1.0,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        **initializers: Any,
    ) -> Self:
        """A new cell. Peepholes start at zero, gains at one, and P Glorot-uniform.

        Args:
            forget_bias: added to the forget gate's part of b, or taken from a coupled input gate's.
            **initializers: `kernel_init`, `recurrent_kernel_init` and `bias_init`, for each gate's block.
        """
        if projection_size is not None and not is_size(projection_size):
            raise ValueError(f"projection_size must be a positive integer or None, got {projection_size!r}.")
        gates = 3 if coupled else 4
        w, u, b = init_dense(
            key, input_size, hidden_size, gates, dtype, use_bias, projection_size, **initializers
        )
        b = with_gate_bias(b, 0 if coupled else 1, hidden_size, -forget_bias if coupled else forget_bias)
        vectors = tuple(jnp.zeros(hidden_size, dtype) for _ in range(gates - 1)) if peepholes else None
        projection = norm = None
        if projection_size:
            projection = by_gate(
                glorot_uniform(), jax.random.fold_in(key, 5), (hidden_size, projection_size), 1, dtype
            )
        if layer_norm:
            g_x, g_h, g_c = (jnp.ones(n * hidden_size, dtype) for n in (gates, gates, 1))
            norm = LayerNorm(g_x, g_h, g_c, jnp.zeros(hidden_size, dtype) if use_bias else None)
        settings: dict[str, Any] = {
            "activation": activation,
            "gate_activation": gate_activation,
            "precision": precision,
        }
        return cls(w, u, b, vectors, projection, norm, coupled=coupled, clip=clip, **settings)

    def initial_carry(self, x: Array) -> LSTMState:
        """A zero state for one step's input `x`, `[*batch, input_size]`."""
        return LSTMState(self.zeros(x, self.hidden_size), self.zeros(x, self.output_size))

    @jit_if_built_in
    def __call__(
        self, state: LSTMState, x: Array, *, recurrent_mask: Array | None = None
    ) -> tuple[LSTMState, Array]:
        """One step: `x` is `[*batch, input_size]`, and the output is h'. `recurrent_mask` scales h in h U."""
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise ValueError(
                f"An LSTM's carry is a pair (c, h), got {jax.tree.map(jnp.shape, state)} as its shape. "
                "Start from `cell.initial_carry(x)`."
            )
        c, h = state
        self.check_widths(x, h, c)
        (sigmoid, tanh), (g_x, g_h, g_c, b_c) = self.functions(), self.layer_norm or (None,) * 4
        z = shifted(normalized(self.affine(x, self.input_weights), g_x), self.bias)
        z += normalized(self.affine(scaled(h, recurrent_mask), self.recurrent_weights), g_h)
        if self.coupled:
            i, g, o = jnp.split(z, 3, axis=-1)
            written = sigmoid(self._peep(i, 0, c))
            c = (1 - written) * c + written * tanh(g)
        else:
            i, f, g, o = jnp.split(z, 4, axis=-1)
            c = sigmoid(self._peep(f, 1, c)) * c + sigmoid(self._peep(i, 0, c)) * tanh(g)
        if self.clip is not None:
            c = jnp.clip(c, -self.clip, self.clip)
        h = sigmoid(self._peep(o, -1, c)) * tanh(shifted(normalized(c, g_c), b_c))
        if self.projection is not None:
            h = self.affine(h, self.projection)
        return LSTMState(c, h), h

    def _peep(self, gate: Array, index: int, c: Array) -> Array:
        return gate if self.peepholes is None else gate + like(gate, self.peepholes[index]) * c
