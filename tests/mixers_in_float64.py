"""The sequence-mixing layers by their papers' equations, in NumPy, on one whole sequence `[time, features]`.

They take complex numbers too, for derivatives by the complex step.
"""

import numpy as np
from float64 import sigmoid


def silu(x):
    return x * sigmoid(x)


def softplus(x):
    return np.log(1 + np.exp(x))


def rms(x, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def standardized(x, epsilon):
    return rms(x - x.mean(-1, keepdims=True), epsilon)


def unit(x, epsilon):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + epsilon)


def by_head(x, heads):
    return x.reshape(len(x), heads, -1)


def flat(x):
    return x.reshape(len(x), -1)


def convolved(cell, xs):
    pairs = zip((xs @ cell.input_weights).T, cell.conv_weights.T, strict=True)
    u = np.stack([np.convolve(channel, taps[::-1])[: len(xs)] for channel, taps in pairs], 1)
    return u if cell.conv_bias is None else u + cell.conv_bias


def qkv(projected, width, heads):
    keys = (projected.shape[-1] - width) // 2
    q, k, v = (by_head(part, heads) for part in np.split(projected, [keys, 2 * keys], -1))
    return q, k, v


def recall(q, transitions, k, v):
    """S' = transition S + k v^T for each head, read by q."""
    state, recalled = np.zeros((*k.shape[1:], v.shape[-1])), []
    for t in range(len(q)):
        state = transitions[t] @ state + k[t, ..., :, None] * v[t, ..., None, :]
        recalled.append((q[t, ..., None, :] @ state)[..., 0, :])
    return np.array(recalled)


def diagonal(x):
    return x[..., None] * np.eye(x.shape[-1])


def outer(a, b):
    return a[..., :, None] * b[..., None, :]


def slstm(cell, xs):
    """Without the stabiliser, which changes nothing."""
    heads = len(cell.bias)
    update = np.einsum("thm,hmn->thn", by_head(silu(convolved(cell, xs)), heads), cell.update_weights)
    content = np.einsum("thm,hmn->thn", by_head(xs @ cell.input_weights, heads), cell.content_weights)
    c = n = h = np.zeros(cell.norm_gain.shape)
    hs = []
    for from_x in np.concatenate([update, content], -1):
        i, f, z, o = np.split(from_x + np.einsum("hm,hmn->hn", h, cell.recurrent_weights) + cell.bias, 4, -1)
        c, n = sigmoid(f) * c + np.exp(i) * np.tanh(z), sigmoid(f) * n + np.exp(i)
        h = sigmoid(o) * c / n
        hs.append(h)
    return flat(standardized(np.array(hs), 1e-5) * cell.norm_gain)


def mlstm(cell, xs):
    """In its form as attention."""
    q, k, v = qkv(xs @ cell.input_weights, cell.hidden_size, len(cell.norm_gain))
    i, f = np.split(15 * np.tanh((xs @ cell.update_weights + cell.update_bias) / 15), 2, -1)
    kept = np.cumsum(np.log(sigmoid(f)), 0)
    weights = np.exp(kept[:, None] - kept[None] + i[None]) * np.tri(len(xs))[..., None]
    scores = weights * np.einsum("thk,shk->tsh", q, k) / np.sqrt(k.shape[-1])
    total = scores.sum(1)[..., None]
    size = np.where(abs(total.real) > 1, total * np.sign(total.real), 1)
    h = standardized(np.einsum("tsh,shv->thv", scores, v) / size, 1e-6) * cell.norm_gain
    return (flat(h) * sigmoid(xs @ cell.gate_weights)) @ cell.output_weights


def mamba(cell, xs):
    """Each channel is a head with values of one feature."""
    u, rank = silu(convolved(cell, xs)), len(cell.time_step_weights)
    r, b, c = np.split(u @ cell.selection_weights, [rank, rank + len(cell.log_rate)], -1)
    dt = softplus(r @ cell.time_step_weights + cell.time_step_bias)[..., None]
    y = recall(c[:, None], diagonal(np.exp(-dt * np.exp(cell.log_rate.T))), dt * b[:, None], u[..., None])
    return ((y[..., 0] + cell.skip * u) * silu(xs @ cell.gate_weights)) @ cell.output_weights


def mamba2(cell, xs):
    u, shared = np.split(silu(convolved(cell, xs)), [len(cell.norm_gain)], -1)
    u, (b, c) = by_head(u, len(cell.skip)), np.split(shared[:, None], 2, -1)
    dt = softplus(xs @ cell.time_step_weights + cell.time_step_bias)[..., None]
    decay = np.exp(-dt * np.exp(cell.log_rate)[:, None]) * np.ones(b.shape[-1])
    y = flat(recall(c, diagonal(decay), dt * b, u) + cell.skip[:, None] * u)
    return (rms(y * silu(xs @ cell.gate_weights), 1e-5) * cell.norm_gain) @ cell.output_weights


def gla(cell, xs):
    heads = cell.hidden_size // len(cell.norm_gain)
    q, k, v = qkv(xs @ cell.input_weights, cell.hidden_size, heads)
    decay = by_head(sigmoid(xs @ cell.decay_down @ cell.decay_up + cell.decay_bias) ** (1 / 16), heads)
    y = rms(recall(q / np.sqrt(k.shape[-1]), diagonal(decay), k, v), 1e-5) * cell.norm_gain
    return (flat(y) * silu(xs @ cell.gate_weights)) @ cell.output_weights


def gated_deltanet(cell, xs):
    q, k, v = qkv(silu(convolved(cell, xs)), cell.hidden_size, len(cell.log_rate))
    q, k = unit(q, 1e-6) / np.sqrt(k.shape[-1]), unit(k, 1e-6)
    beta, r = np.split(xs @ cell.update_weights, 2, -1)
    beta, alpha = sigmoid(beta)[..., None], np.exp(-np.exp(cell.log_rate) * softplus(r + cell.time_step_bias))
    transitions = alpha[..., None, None] * (np.eye(k.shape[-1]) - outer(beta * k, k))
    y = rms(recall(q, transitions, k, beta * v), 1e-6) * cell.norm_gain
    return (flat(y) * silu(xs @ cell.gate_weights)) @ cell.output_weights


def rwkv7(cell, xs):
    last, heads = np.concatenate([0 * xs[:1], xs[:-1]]), len(cell.bonus)
    x_r, x_w, x_k, x_v, x_a, x_g = (share * last + (1 - share) * xs for share in cell.shift)
    w = np.exp(-np.exp(-0.5) * sigmoid(np.tanh(x_w @ cell.decay.down) @ cell.decay.up + cell.decay.bias))
    a = sigmoid(x_a @ cell.rate.down @ cell.rate.up + cell.rate.bias)
    r, k, v = x_r @ cell.input_weights, x_k @ cell.key_weights, x_v @ cell.value_weights
    r, k, v, w, a = (by_head(each, heads) for each in (r, k, v, w, a))
    removed, k = unit(k * cell.removal_gain, 1e-12), k * (1 + (a - 1) * cell.replacement_gain)
    y = recall(r, diagonal(w) - outer(a * removed, removed), k, v)
    y = standardized(y, v.shape[-1] * 1e-5) * cell.norm_gain + cell.norm_bias
    y = y + (r * k * cell.bonus).sum(-1, keepdims=True) * v
    return (flat(y) * (sigmoid(x_g @ cell.gate.down) @ cell.gate.up)) @ cell.output_weights


def rglru(cell, xs):
    u = convolved(cell, xs)
    gates = np.einsum("thm,hmn->thn", by_head(u, len(cell.update_bias)), cell.update_weights)
    r, i = map(flat, np.split(sigmoid(gates + cell.update_bias), 2, -1))
    a = sigmoid(-cell.rate) ** (8 * r)
    h = np.sqrt(1 - a * a) * i * u
    for t in range(1, len(h)):
        h[t] += a[t] * h[t - 1]
    g = xs @ cell.gate_weights
    return (h * g * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3))) / 2) @ cell.output_weights


LAYERS = {
    "SLSTM": slstm,
    "MLSTM": mlstm,
    "Mamba": mamba,
    "Mamba2": mamba2,
    "GLA": gla,
    "GatedDeltaNet": gated_deltanet,
    "RWKV7": rwkv7,
    "RGLRU": rglru,
}


def on_rows(layer, cell, xs, mask, resets, reverse):
    """Runs each sequence of a packed batch alone, without its masked steps."""
    ys = np.zeros((*mask.shape, cell.hidden_size), xs.dtype)
    ids = np.cumsum(resets, 1)
    for row in range(len(xs)):
        for sequence in np.unique(ids[row, mask[row]]):
            steps = np.flatnonzero(mask[row] & (ids[row] == sequence))[:: -1 if reverse else 1]
            ys[row, steps] = layer(cell, xs[row, steps])
    return ys
