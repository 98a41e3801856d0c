"""Other packages' forms of the sequence-mixing layers, with the weights of a seqjax cell.

Each function here takes a cell whose input and output have one width, and gives a `Peer`. The tests
compare with them too.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

JLA_OPTIONS = {"key": jax.random.key(0), "compute_dtype": "float32"}


class Peer(NamedTuple):
    """Attributes:

    module: PyTorch's or Equinox's.
    weights: from a cell to the module's parameters, by their dotted names.
    call: from the module and `[batch, time, features]` to the outputs.
    """

    module: Any
    weights: Callable
    call: Callable = lambda module, x: module(x)


def torch_gradient(peer, cell):
    """`(x, cotangent) -> (outputs, gradients of the weights, gradient of x)`, in tensors."""
    import torch

    parameters = {name: operator.attrgetter(name)(peer.module) for name in peer.weights(cell)}
    for name, array in peer.weights(cell).items():
        assert parameters[name].shape == array.shape, name
        parameters[name].data = torch.tensor(np.array(array))

    def run(x, cotangent):
        x = torch.tensor(x, requires_grad=True)
        y = peer.call(peer.module, x)
        by_x, *by_weights = torch.autograd.grad(y, [x, *parameters.values()], torch.tensor(cotangent))
        return y.detach(), dict(zip(parameters, by_weights, strict=True)), by_x

    return run


def equinox_gradient(peer, cell):
    """`torch_gradient` for a module of Equinox, under `jit`."""
    import equinox

    def layer(weights, x):
        module = equinox.tree_at(operator.attrgetter(*weights), peer.module, tuple(weights.values()))
        return peer.call(module, x)

    return jax_gradient(layer, peer.weights(cell))


def jax_gradient(layer, weights):
    @jax.jit
    def run(weights, x, cotangent):
        y, pull_back = jax.vjp(layer, weights, x)
        return y, *pull_back(cotangent)

    return functools.partial(run, weights)


def _join(*arrays):
    return jnp.concatenate(arrays, -1)


def _conv(cell):
    return cell.conv_weights.T[:, None]


def _qkv(cell, weights=None):
    keys = (cell.input_weights.shape[-1] - cell.hidden_size) // 2
    return jnp.split(cell.input_weights if weights is None else weights, [keys, 2 * keys], -1)


# transformers and xlstm


def mamba_in_transformers(cell, chunk=None):
    from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

    config = MambaConfig(
        hidden_size=cell.hidden_size,
        state_size=len(cell.log_rate),
        time_step_rank=len(cell.time_step_weights),
        num_hidden_layers=1,
    )
    return Peer(
        MambaMixer(config, 0),
        lambda cell: {
            "in_proj.weight": _join(cell.input_weights, cell.gate_weights).T,
            "conv1d.weight": _conv(cell),
            "conv1d.bias": cell.conv_bias,
            "x_proj.weight": cell.selection_weights.T,
            "dt_proj.weight": cell.time_step_weights.T,
            "dt_proj.bias": cell.time_step_bias,
            "A_log": cell.log_rate.T,
            "D": cell.skip,
            "out_proj.weight": cell.output_weights.T,
        },
    )


def _mamba2_sizes(cell):
    heads, channels = len(cell.skip), len(cell.norm_gain)
    return heads, channels // heads, (len(cell.conv_bias) - channels) // 2


def mamba2_in_transformers(cell, chunk):
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    heads, size, states = _mamba2_sizes(cell)
    config = Mamba2Config(
        hidden_size=cell.hidden_size,
        num_heads=heads,
        head_dim=size,
        state_size=states,
        n_groups=1,
        chunk_size=chunk,
        num_hidden_layers=1,
    )
    return Peer(
        Mamba2Mixer(config, 0),
        lambda cell: {
            "in_proj.weight": _join(cell.gate_weights, cell.input_weights, cell.time_step_weights).T,
            "conv1d.weight": _conv(cell),
            "conv1d.bias": cell.conv_bias,
            "dt_bias": cell.time_step_bias,
            "A_log": cell.log_rate,
            "D": cell.skip,
            "norm.weight": cell.norm_gain,
            "out_proj.weight": cell.output_weights.T,
        },
    )


def deltanet_in_transformers(cell, chunk=None):
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextConfig, Qwen3NextGatedDeltaNet

    heads = len(cell.log_rate)
    config = Qwen3NextConfig(
        hidden_size=cell.hidden_size,
        linear_num_key_heads=heads,
        linear_num_value_heads=heads,
        linear_key_head_dim=_qkv(cell)[0].shape[-1] // heads,
        linear_value_head_dim=len(cell.norm_gain),
    )

    def head_by_head(*matrices):
        return _join(*(a.reshape(len(a), heads, -1) for a in matrices)).reshape(cell.input_size, -1).T

    return Peer(
        Qwen3NextGatedDeltaNet(config, 0),
        lambda cell: {
            "in_proj_qkvz.weight": head_by_head(*_qkv(cell), cell.gate_weights),
            "in_proj_ba.weight": head_by_head(*jnp.split(cell.update_weights, 2, -1)),
            "conv1d.weight": _conv(cell),
            "dt_bias": cell.time_step_bias,
            "A_log": cell.log_rate,
            "norm.weight": cell.norm_gain,
            "out_proj.weight": cell.output_weights.T,
        },
    )


def rglru_in_transformers(cell, chunk=None):
    import torch
    from transformers.models.recurrent_gemma import modeling_recurrent_gemma as gemma

    config = gemma.RecurrentGemmaConfig(
        hidden_size=cell.hidden_size, lru_width=len(cell.rate), num_attention_heads=len(cell.update_bias)
    )
    module = gemma.RecurrentGemmaRecurrentBlock(config, 0)
    module.linear_x.bias = module.linear_y.bias = module.linear_out.bias = None

    def weights(cell):
        recurrence_weights, input_weights = jnp.split(cell.update_weights, 2, -1)
        recurrence_bias, input_bias = jnp.split(cell.update_bias, 2, -1)
        return {
            "linear_x.weight": cell.input_weights.T,
            "linear_y.weight": cell.gate_weights.T,
            "linear_out.weight": cell.output_weights.T,
            "conv_1d.weight": _conv(cell),
            "conv_1d.bias": cell.conv_bias,
            "rg_lru.recurrent_param": cell.rate,
            "rg_lru.recurrent_gate_weight": recurrence_weights,
            "rg_lru.recurrent_gate_bias": recurrence_bias,
            "rg_lru.input_gate_weight": input_weights,
            "rg_lru.input_gate_bias": input_bias,
        }

    def call(module, x):
        positions = torch.ones(x.shape[:2])  # at position 0 it leaves out the paper's factor sqrt(1 - a^2)
        return module(x, positions, None, use_cache=False)[0]

    return Peer(module, weights, call)


def mlstm_in_xlstm(cell, chunk):
    """The layer that transformers runs too, wherever xlstm is installed."""
    from xlstm.xlstm_large.model import mLSTMBackendConfig, mLSTMLayer, mLSTMLayerConfig

    backend = mLSTMBackendConfig(
        chunkwise_kernel="chunkwise--native_autograd",
        mode="train",
        chunk_size=chunk,
        autocast_kernel_dtype="float32",
        return_last_states=True,
        eps=0.0,
    )
    config = mLSTMLayerConfig(
        cell.hidden_size,
        len(cell.norm_gain),
        qk_dim_factor=_qkv(cell)[0].shape[-1] / cell.hidden_size,
        mlstm_backend=backend,
        weight_mode="fused",
    )
    return Peer(
        mLSTMLayer(config),
        lambda cell: {
            "qkv_opreact.weight": _join(cell.input_weights, cell.gate_weights).T,
            "ifgate_preact.weight": cell.update_weights.T,
            "ifgate_preact.bias": cell.update_bias,
            "multihead_norm.weight": cell.norm_gain.ravel(),
            "out_proj.weight": cell.output_weights.T,
        },
        lambda module, x: module(x)[0],
    )


def slstm_in_xlstm(cell, chunk=None):
    import torch
    from xlstm.blocks.slstm.layer import sLSTMLayer, sLSTMLayerConfig

    heads, width = len(cell.bias), cell.hidden_size
    config = sLSTMLayerConfig(embedding_dim=width, num_heads=heads, backend="vanilla", dtype="float32")

    def weights(cell):
        i, f, z, o = jnp.split(_join(cell.update_weights, cell.content_weights).mT, 4, -2)
        return {
            "0.weight": cell.input_weights.T,
            "1.conv1d.conv.weight": _conv(cell),
            "1.conv1d.conv.bias": cell.conv_bias,
            "1.fgate.weight": i,  # the layer feeds each of these two to the other's gate
            "1.igate.weight": f,
            "1.zgate.weight": z,
            "1.ogate.weight": o,
            "1.slstm_cell._recurrent_kernel_": cell.recurrent_weights.mT,
            "1.slstm_cell._bias_": cell.bias.reshape(heads, 4, -1).swapaxes(0, 1).ravel(),
            "1.group_norm.weight": cell.norm_gain.ravel() - 1,
        }

    return Peer(torch.nn.Sequential(torch.nn.Linear(width, width, bias=False), sLSTMLayer(config)), weights)


# jax-linear-attention. A chunk of None stands for its step-by-step reference.


def _jla_way(chunk):
    return {"implementation": "chunked" if chunk else "reference", "chunk_size": chunk or 64}


def _jla_attention(kind, cell, heads, chunk, norm_eps, **options):
    from jla.layers.linear_attention import make_mixer
    from jla.models.config import LinearAttentionConfig

    keys = _qkv(cell)[0].shape[-1]
    sizes = heads, heads, keys // heads, cell.hidden_size // heads
    config = LinearAttentionConfig(*sizes, **_jla_way(chunk), **options)
    return make_mixer(kind, cell.hidden_size, config, std=0.02, norm_eps=norm_eps, **JLA_OPTIONS)


def _jla_projections(cell):
    q, k, v = _qkv(cell)
    named = {"q": q, "k": k, "v": v, "g": cell.gate_weights, "o": cell.output_weights}
    return {f"{name}_proj.weight": weights for name, weights in named.items()}


def gla_in_jla(cell, chunk):
    heads = cell.hidden_size // len(cell.norm_gain)
    return Peer(
        _jla_attention("gla", cell, heads, chunk, 1e-5, conv_size=0, gate_low_rank_dim=len(cell.decay_up)),
        lambda cell: {
            **_jla_projections(cell),
            "gk_proj.down.weight": cell.decay_down,
            "gk_proj.up.weight": cell.decay_up,
            "gk_proj.up.bias": cell.decay_bias,
            "o_norm.weight": cell.norm_gain,
        },
    )


def deltanet_in_jla(cell, chunk):
    def weights(cell):
        strength, decay = jnp.split(cell.update_weights, 2, -1)
        convolutions = zip("qkv", _qkv(cell, cell.conv_weights), strict=True)
        return {
            **_jla_projections(cell),
            **{f"{name}_conv.weight": each.T for name, each in convolutions},
            "b_proj.weight": strength,
            "a_proj.weight": decay,
            "A_log": cell.log_rate,
            "dt_bias": cell.time_step_bias,
            "o_norm.weight": cell.norm_gain,
        }

    return Peer(_jla_attention("gated_deltanet", cell, len(cell.log_rate), chunk, 1e-6), weights)


def mlstm_in_jla(cell, chunk):
    """Its norm does not subtract the mean, and its heads share a gain. So it serves for timing only."""

    def weights(cell):
        i, f = jnp.split(cell.update_weights, 2, -1)
        i_bias, f_bias = jnp.split(cell.update_bias, 2)
        gates = {"i_proj.weight": i, "i_proj.bias": i_bias, "f_proj.weight": f, "f_proj.bias": f_bias}
        return {**_jla_projections(cell), **gates, "o_norm.weight": cell.norm_gain[0]}

    return Peer(_jla_attention("mlstm", cell, len(cell.norm_gain), chunk, 1e-6, conv_size=0), weights)


def mamba_in_jla(cell, chunk):
    from jla.layers.mamba1 import Mamba1
    from jla.models.config import SSMConfig

    config = SSMConfig(d_state=len(cell.log_rate), dt_rank=len(cell.time_step_weights), **_jla_way(chunk))
    return Peer(
        Mamba1(cell.hidden_size, config, std=0.02, norm_eps=0, **JLA_OPTIONS),
        lambda cell: {
            "in_proj.weight": jnp.stack([cell.input_weights, cell.gate_weights], 1),
            "conv.weight": cell.conv_weights.T,
            "conv.bias": cell.conv_bias,
            "x_proj.weight": cell.selection_weights,
            "dt_proj.weight": cell.time_step_weights,
            "dt_bias": cell.time_step_bias,
            "A_log": cell.log_rate.T,
            "D": cell.skip,
            "out_proj.weight": cell.output_weights,
        },
    )


def mamba2_in_jla(cell, chunk):
    from jla.layers.ssm import Mamba2
    from jla.models.config import SSMConfig

    heads, size, states = _mamba2_sizes(cell)
    channels = heads * size

    def weights(cell):
        return {
            "zx_proj.weight": jnp.stack([cell.gate_weights, cell.input_weights[:, :channels]], 1),
            "bc_proj.weight": cell.input_weights[:, channels:].reshape(-1, 2, states),
            "dt_proj.weight": cell.time_step_weights,
            "x_conv.weight": cell.conv_weights.T[:channels],
            "x_conv.bias": cell.conv_bias[:channels],
            "bc_conv.weight": cell.conv_weights.T[channels:],
            "bc_conv.bias": cell.conv_bias[channels:],
            "A_log": cell.log_rate,
            "dt_bias": cell.time_step_bias,
            "D": cell.skip,
            "norm.weight": cell.norm_gain,
            "out_proj.weight": cell.output_weights,
        }

    config = SSMConfig(d_state=states, head_dim=size, **_jla_way(chunk))
    return Peer(Mamba2(cell.hidden_size, config, std=0.02, norm_eps=1e-5, **JLA_OPTIONS), weights)


def rwkv7_in_jla(cell, chunk):
    from jla.layers.rwkv7 import RWKV7TimeMix

    way = _jla_way(chunk)
    module = RWKV7TimeMix(
        cell.hidden_size,
        head_dim=cell.bonus.shape[-1],
        layer_idx=0,
        n_layers=1,
        lora_dims=(len(cell.gate.up),) * 4,
        impl=way["implementation"],
        chunk_size=way["chunk_size"],
        **JLA_OPTIONS,
    )

    def weights(cell):
        maps = {"w_lora": cell.decay, "a_lora": cell.rate, "g_lora": cell.gate}
        return {
            **{f"{name}.down.weight": each.down for name, each in maps.items()},
            **{f"{name}.up.weight": each.up for name, each in maps.items()},
            "w_lora.up.bias": cell.decay.bias,
            "a_lora.up.bias": cell.rate.bias,
            "mu": cell.shift,
            "r_proj.weight": cell.input_weights,
            "k_proj.weight": cell.key_weights,
            "v_proj.weight": cell.value_weights,
            "o_proj.weight": cell.output_weights,
            "k_k": cell.removal_gain.ravel(),
            "k_a": cell.replacement_gain.ravel(),
            "r_k": cell.bonus,
            "norm_weight": cell.norm_gain.ravel(),
            "norm_bias": cell.norm_bias.ravel(),
        }

    return Peer(module, weights, lambda module, x: module(x, None)[0])


PEERS = {
    "SLSTM": {"xlstm": slstm_in_xlstm},
    "MLSTM": {"xlstm": mlstm_in_xlstm, "jla": mlstm_in_jla},
    "Mamba": {"transformers": mamba_in_transformers, "jla": mamba_in_jla},
    "Mamba2": {"transformers": mamba2_in_transformers, "jla": mamba2_in_jla},
    "GLA": {"jla": gla_in_jla},
    "GatedDeltaNet": {"transformers": deltanet_in_transformers, "jla": deltanet_in_jla},
    "RWKV7": {"jla": rwkv7_in_jla},
    "RGLRU": {"transformers": rglru_in_transformers},
}


def gradient(name, package, cell, chunk):
    """A peer's `weights`, and its function from x and a cotangent to its outputs and gradients."""
    peer = PEERS[name][package](cell, chunk)
    return peer.weights, (equinox_gradient if package == "jla" else torch_gradient)(peer, cell)
