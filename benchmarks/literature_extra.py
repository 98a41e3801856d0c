"""Twelve more steps from their papers, in the form of `literature.STEPS`: memories, learners and filters."""

import functools

import jax
import jax.numpy as jnp
from jax.nn import sigmoid, softmax, softplus
from jax.tree_util import Partial

from benchmarks import literature
from benchmarks.literature import dense, gru_init, gru_update, layer_norm, unit

STEPS = {}
model = functools.partial(literature.model, registry=STEPS)


@model
def ttt_linear(d, B, T, H=4, K=32):
    """TTT-Linear (Sun et al. 2024): the state is a layer's weights, and a step is one of gradient descent."""

    def step(p, W, x):
        q, k, v, rate = x

        def layer(W, x):
            return x + layer_norm(jnp.einsum("hk,hkv->hv", x, W)) * p["gain"]

        W = W - sigmoid(rate)[:, None, None] / K**2 * jax.grad(lambda W: ((layer(W, k) - v) ** 2).sum())(W)
        return W, layer(W, q)

    xs = (*(d.normal(B, T, H, K) for _ in "qkv"), d.normal(B, T, H))
    return Partial(step, {"gain": jnp.ones((H, K))}), d.weight(B, H, K, K), xs, None


@model
def titans(d, B, T, H=2, K=48):
    """Titans' linear memory (Behrouz et al. 2025): a gradient step with momentum and forgetting."""

    def step(state, x):
        (M, S), (q, k, v, gates) = state, x
        forget, momentum, rate = sigmoid(gates)[..., None, None]
        error = jnp.einsum("hvk,hk->hv", M, unit(k)) - v
        S = momentum * S - rate * error[:, :, None] * unit(k)[:, None, :]
        M = (1 - forget) * M + S
        return (M, S), jnp.einsum("hvk,hk->hv", M, unit(q))

    xs = (*(d.normal(B, T, H, K) for _ in "qkv"), d.normal(B, T, 3, H) - 1)
    return Partial(step), (jnp.zeros((B, H, K, K)),) * 2, xs, None


@model
def retnet(d, B, T, D=96, H=3):
    """RetNet's recurrent form (Sun et al. 2023), with its projections and a rotation by the step's number."""

    def step(p, state, x):
        (S, t), K = state, D // H
        angle = t * 10000 ** -jnp.linspace(0, 1, K // 2)

        def rotated(a):
            even, odd = a[:, ::2], a[:, 1::2]
            pairs = even * jnp.cos(angle) - odd * jnp.sin(angle), odd * jnp.cos(angle) + even * jnp.sin(angle)
            return jnp.stack(pairs, -1).reshape(H, K)

        q, k, v = ((x @ p[name]).reshape(H, K) for name in "qkv")
        S = (1 - 2.0 ** (-5 - jnp.arange(H)))[:, None, None] * S + rotated(k)[..., None] * v[:, None] / K**0.5
        return (S, t + 1), layer_norm(jnp.einsum("hk,hkv->hv", rotated(q), S)).reshape(D)

    carry = jnp.zeros((B, H, D // H, D // H)), jnp.zeros(B, jnp.int32)
    return Partial(step, {name: d.weight(D, D) for name in "qkv"}), carry, d.normal(B, T, D), None


@model
def ntm(d, B, T, D=16, H=64, N=64, M=20):
    """A neural Turing machine (Graves et al. 2014) with one head, which addresses by content and by place."""

    def step(p, state, x):
        h, memory, w, read = state
        h = gru_update(p["gru"], h, jnp.concatenate([x, read]))
        key, erase, add, rest = jnp.split(dense(p["head"], h), [M, 2 * M, 3 * M])
        content = softmax(softplus(rest[0]) * (unit(memory) @ unit(key)))
        w = sigmoid(rest[1]) * content + (1 - sigmoid(rest[1])) * w
        w = sum(
            share * jnp.roll(w, shift) for shift, share in zip((-1, 0, 1), softmax(rest[2:5]), strict=True)
        )
        w = w ** (1 + softplus(rest[5]))
        w = w / w.sum()
        memory = memory * (1 - jnp.outer(w, sigmoid(erase))) + jnp.outer(w, jnp.tanh(add))
        return (h, memory, w, w @ memory), h

    p = {"gru": gru_init(d, D + M, H), "head": d.dense(H, 3 * M + 6)}
    carry = jnp.zeros((B, H)), d.normal(B, N, M), jnp.full((B, N), 1 / N), jnp.zeros((B, M))
    return Partial(step, p), carry, d.normal(B, T, D), None


@model
def stack_rnn(d, B, T, D=16, H=40, S=10, L=32):
    """The stack-augmented RNN (Joulin and Mikolov 2015): S soft stacks of depth L."""

    def step(p, state, x):
        h, stacks = state
        h = sigmoid(dense(p["h"], jnp.concatenate([x, h, stacks[:, :2].ravel()])))
        push, pop, keep = softmax(dense(p["action"], h).reshape(3, S, 1), 0)
        pushed = jnp.concatenate([sigmoid(dense(p["value"], h))[:, None], stacks[:, :-1]], 1)
        popped = jnp.pad(stacks[:, 1:], ((0, 0), (0, 1)), constant_values=-1)
        return (h, push * pushed + pop * popped + keep * stacks), h

    p = {"h": d.dense(D + H + 2 * S, H), "action": d.dense(H, 3 * S), "value": d.dense(H, S)}
    return Partial(step, p), (jnp.zeros((B, H)), jnp.zeros((B, S, L))), d.normal(B, T, D), None


@model
def fast_weights(d, B, T, D=32, H=50):
    """Fast weights (Ba et al. 2016): an inner loop settles the state against a Hebbian matrix."""

    def step(p, state, x):
        h, A = state
        drive = h @ p["W"] + x @ p["C"]
        A = 0.9 * A + 0.5 / H * jnp.outer(h, h)
        h = jax.lax.fori_loop(0, 2, lambda _, h: jnp.tanh(layer_norm(drive + A @ h)), jnp.tanh(drive))
        return (h, A), h

    p = {"W": 0.3 * d.weight(H, H), "C": d.weight(D, H)}
    return Partial(step, p), (jnp.zeros((B, H)), jnp.zeros((B, H, H))), d.normal(B, T, D), None


@model
def extended_kalman(d, B, T, dt=0.05):
    """An extended Kalman filter for a pendulum (Särkkä 2013), whose Jacobians JAX takes within the step."""

    def step(p, state, y):
        def swing(m):
            return jnp.array([m[0] + dt * m[1], m[1] - dt * p["g"] * jnp.sin(m[0])])

        def observe(m):
            return jnp.sin(m[:1])

        m, P = state
        F = jax.jacfwd(swing)(m)
        m, P = swing(m), F @ P @ F.T + jnp.diag(p["q"])
        H = jax.jacfwd(observe)(m)
        S = H @ P @ H.T + p["r"]
        K = P @ H.T @ jnp.linalg.inv(S)
        return (m + K @ (y - observe(m)), P - K @ S @ K.T), m

    p = {"g": jnp.float32(2), "q": jnp.full(2, 0.01), "r": jnp.float32(0.5)}
    return (
        Partial(step, p),
        (jnp.zeros((B, 2)), jnp.tile(jnp.eye(2), (B, 1, 1))),
        0.3 * d.normal(B, T, 1),
        None,
    )


@model
def particle_filter(d, B, T, N=64):
    """A bootstrap filter (Gordon et al. 1993) for stochastic volatility, with systematic resampling."""

    def step(p, particles, x):
        y, noise, offset = x
        particles = p["decay"] * particles + p["scale"] * noise
        log_weights = jax.scipy.stats.norm.logpdf(y, 0, jnp.exp(particles / 2))
        parents = jnp.searchsorted(jnp.cumsum(softmax(log_weights)), (jnp.arange(N) + offset) / N)
        return particles[parents], jax.nn.logsumexp(log_weights) - jnp.log(N)

    p = {"decay": jnp.float32(0.9), "scale": jnp.float32(0.3)}
    return Partial(step, p), d.normal(B, N), (d.normal(B, T), d.normal(B, T, N), d.uniform(B, T)), None


@model
def holt_winters(d, B, T, P=24):
    """Holt-Winters smoothing, as in ES-RNN (Smyl 2020): the season is a ring, indexed by a counter."""

    def step(p, state, y):
        (level, trend, season, t), (alpha, beta, gamma) = state, sigmoid(p)
        forecast = level + trend + season[t]
        new_level = alpha * (y - season[t]) + (1 - alpha) * (level + trend)
        trend = beta * (new_level - level) + (1 - beta) * trend
        season = season.at[t].set(gamma * (y - new_level) + (1 - gamma) * season[t])
        return (new_level, trend, season, (t + 1) % P), forecast

    carry = jnp.zeros(B), jnp.zeros(B), d.normal(B, P), jnp.zeros(B, jnp.int32)
    return Partial(step, d.normal(3) - 1), carry, d.normal(B, T), None


@model
def scheduled_sampling(d, B, T, V=500, D=32, H=96):
    """A decoder (Bengio et al. 2015) that reads either the true token or its own last guess."""

    def step(p, state, x):
        (h, guess), (token, is_forced) = state, x
        h = gru_update(p["gru"], h, p["embedding"][jnp.where(is_forced, token, guess)])
        logits = dense(p["out"], h)
        return (h, logits.argmax().astype(jnp.int32)), jax.nn.log_softmax(logits)

    p = {"embedding": d.normal(V, D), "gru": gru_init(d, D, H), "out": d.dense(H, V)}
    xs = d.uniform(B, T, high=V).astype(jnp.int32), d.uniform(B, T) < 0.7
    return Partial(step, p), (jnp.zeros((B, H)), jnp.zeros(B, jnp.int32)), xs, None


@model
def time_warping(d, B, T, L=100, D=12):
    """Dynamic time warping (Sakoe and Chiba 1978) against a template in `context`, one row at a time."""

    def step(row, x, template):
        distance = jnp.linalg.norm(template - x, axis=1)
        arriving = jnp.minimum(row, jnp.pad(row[:-1], (1, 0), constant_values=1e4)) + distance
        walked = jnp.cumsum(distance)
        row = walked + jax.lax.cummin(arriving - walked)
        return row, row[-1]

    return Partial(step), d.uniform(B, L), d.normal(B, T, D), d.normal(B, L, D)


@model
def graph_gru(d, B, T, N=24, D=4, H=32):
    """A diffusion-convolutional GRU (Li et al. 2018): a state for each of N nodes, mixed along the edges."""

    def step(p, h, x):
        def diffuse(layer, a):
            return dense(layer, jnp.concatenate([a, p["edges"] @ a], 1))

        reset, update = jnp.split(sigmoid(diffuse(p["gates"], jnp.concatenate([x, h], 1))), 2, 1)
        h = update * h + (1 - update) * jnp.tanh(diffuse(p["new"], jnp.concatenate([x, reset * h], 1)))
        return h, h

    p = {
        "edges": softmax(d.normal(N, N)),
        "gates": d.dense(2 * (D + H), 2 * H),
        "new": d.dense(2 * (D + H), H),
    }
    return Partial(step, p), jnp.zeros((B, N, H)), d.normal(B, T, N, D), None
