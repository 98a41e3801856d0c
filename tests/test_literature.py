"""Steps from the literature, as their papers write them: each fuses, and gives what `lax.scan` gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

import seqjax
from benchmarks import literature, literature_extra

pytestmark = pytest.mark.usefixtures("on_cpu")
STEPS = literature.STEPS | literature_extra.STEPS
NEEDS = {"eqx_gru": "equinox", "eqx_lstm": "equinox", "haiku_lstm": "haiku"}
SMALLER = {"ltc": {"unfolds": 2}, "kalman": {"N": 3, "M": 2}, "time_warping": {"L": 8}, "graph_gru": {"N": 6}}
LENGTHS = np.array([29, 0, 14])


def loss(implementation, step, carry, xs, context):
    outputs = seqjax.scan(step, carry, xs, context=context, lengths=LENGTHS, implementation=implementation)
    return sum(jnp.sin(a.real).sum() for a in jax.tree.leaves(outputs)), outputs


def gradient(implementation):
    return jax.jit(
        jax.grad(functools.partial(loss, implementation), (0, 1, 2, 3), has_aux=True, allow_int=True)
    )


@pytest.mark.parametrize("name", [name for name in STEPS if name != "ode_rk4"])  # its twin unrolls to it
def test_values_and_gradients_come_from_two_kernels(name):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    args = STEPS[name](len(LENGTHS), LENGTHS.max(), **SMALLER.get(name, {}))
    fused = gradient(None).lower(*args).compile()
    assert fused.as_text().count('custom_call_target="seqjax_') == 2

    def compared(result):
        """The first stabiliser of an xLSTM cancels out, so its gradient is rounding alone."""
        (weights, carry, *others), outputs = result
        carry = carry[:2] if name in ("slstm", "mlstm") else carry
        return [a for a in jax.tree.leaves((weights, carry, others, outputs)) if a.dtype != jax.dtypes.float0]

    assert_close(compared(fused(*args)), compared(gradient("scan")(*args)), 1e-4)


@pytest.mark.parametrize("name", ["gla", "gated_deltanet", "mamba"])
def test_a_matrix_state_takes_a_tenth_of_the_memory(name):
    step, carry, xs, _ = jax.eval_shape(lambda: STEPS[name](4, 512))

    def temporary_bytes(implementation):
        def pull_back(step, xs, carry):
            run = lambda step, xs: seqjax.scan(step, carry, xs, batch_ndim=1, implementation=implementation)  # noqa: E731
            outputs, vjp = jax.vjp(run, step, xs)
            return outputs, vjp(outputs)

        return jax.jit(pull_back).lower(step, xs, carry).compile().memory_analysis().temp_size_in_bytes

    assert 10 * temporary_bytes(None) <= temporary_bytes("scan")
