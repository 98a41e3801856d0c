"""Other libraries' models, as their authors wrote them, each as a `Case` to run with and without `fuse`."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx


class Size(NamedTuple):
    batch: int
    time: int
    inputs: int
    hidden: int


class Case(NamedTuple):
    """`function(parameters, data)` gives arrays. An update takes its own gradients, and is timed as it is."""

    function: Callable
    parameters: Any
    data: Any
    is_update: bool = False


def normal(seed, *shape):
    return jax.random.normal(jax.random.key(seed), shape)


def sequences(size):
    lengths = jax.random.randint(jax.random.key(1), (size.batch,), size.time // 6, size.time + 1)
    return normal(0, size.batch, size.time, size.inputs), lengths


def flax_nnx(cell, bidirectional, size):
    def layer():
        return nnx.RNN(cell(size.inputs, size.hidden, rngs=nnx.Rngs(0)))

    graph, parameters, rest = nnx.split(
        nnx.Bidirectional(layer(), layer()) if bidirectional else layer(), nnx.Param, ...
    )

    def function(parameters, data):
        x, lengths = data
        return nnx.merge(graph, parameters, rest, copy=True)(
            x, seq_lengths=lengths if bidirectional else None
        )

    return Case(function, parameters, sequences(size))


def flax_linen(cell, bidirectional, size):
    layers = [linen.RNN(cell(size.hidden)) for _ in range(2)]
    model = linen.Bidirectional(*layers) if bidirectional else layers[0]

    def function(parameters, data):
        x, lengths = data
        return model.apply(parameters, x, seq_lengths=lengths if bidirectional else None)

    data = sequences(size)
    return Case(function, model.init(jax.random.key(0), data[0]), data)


def keras_layer(name, size):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    layer, (x, lengths) = getattr(keras.layers, name)(size.hidden, return_sequences=True), sequences(size)
    layer.build(x.shape)
    rest = [variable.value for variable in layer.non_trainable_variables]

    def function(parameters, data):
        return layer.stateless_call(parameters, rest, data[0], mask=data[1])[0]

    parameters = [variable.value for variable in layer.trainable_variables]
    return Case(function, parameters, (x, jnp.arange(size.time) < lengths[:, None]))


def equinox_cell(name, size):
    import equinox

    cell = getattr(equinox.nn, name)(size.inputs, size.hidden, key=jax.random.key(0))
    zeros = jnp.zeros(size.hidden)

    def on_sequence(cell, xs):
        def step(state, x):
            state = cell(x, state)
            return state, jax.tree.leaves(state)[0]

        return jax.lax.scan(step, (zeros, zeros) if name == "LSTMCell" else zeros, xs)[1]

    return Case(jax.vmap(on_sequence, (None, 0)), cell, sequences(size)[0])


class Memory(linen.Module):
    @functools.partial(linen.scan, variable_broadcast="params", split_rngs={"params": False})
    @linen.compact
    def __call__(self, h, inputs):
        x, done = inputs
        return linen.GRUCell(h.shape[-1])(jnp.where(done[:, None], 0, h), x)


class ActorCritic(linen.Module):
    @linen.compact
    def __call__(self, h, observations, done):
        width = h.shape[-1]
        _, ys = Memory()(h, (linen.relu(linen.Dense(width)(observations)), done))
        return linen.log_softmax(linen.Dense(4)(ys)), linen.Dense(1)(ys)[..., 0]


def ppo(size, seeds=4, minibatches=2):
    """Advantages, then a scan of Adam over minibatches of rollouts, for several seeds under `vmap`."""
    network, optimizer = (
        ActorCritic(),
        optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4, eps=1e-5)),
    )
    shape, h = (seeds, size.time, size.batch), jnp.zeros((size.batch // minibatches, size.hidden))
    rollouts = {
        "observation": normal(0, *shape, size.inputs),
        "done": normal(1, *shape) > 1.6,
        "action": jax.random.randint(jax.random.key(2), shape, 0, 4),
        "reward": normal(3, *shape),
        "value": normal(4, *shape),
    }

    def advantage_step(carry, now):
        advantage, next_value = carry
        delta = now["reward"] + 0.99 * next_value * (1 - now["done"]) - now["value"]
        advantage = delta + 0.99 * 0.95 * (1 - now["done"]) * advantage
        return (advantage, now["value"]), advantage

    def loss(parameters, rollout, advantage):
        log_policy, value = network.apply(parameters, h, rollout["observation"], rollout["done"])
        ratio = 4 * jnp.exp(jnp.take_along_axis(log_policy, rollout["action"][..., None], -1)[..., 0])
        scaled = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        gain = jnp.minimum(ratio * scaled, jnp.clip(ratio, 0.8, 1.2) * scaled).mean()
        entropy = -(jnp.exp(log_policy) * log_policy).sum(-1).mean()
        return 0.25 * jnp.mean((value - advantage - rollout["value"]) ** 2) - gain - 0.01 * entropy

    def learn(state, minibatch):
        value, gradient = jax.value_and_grad(loss)(state[0], *minibatch)
        updates, optimizer_state = optimizer.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), optimizer_state), value

    def update(parameters, rollout):
        zeros = jnp.zeros(size.batch)
        _, advantages = jax.lax.scan(advantage_step, (zeros, zeros), rollout, reverse=True, unroll=16)
        parts = jax.tree.map(lambda a: jnp.stack(jnp.split(a, minibatches, 1)), (rollout, advantages))
        (parameters, _), losses = jax.lax.scan(learn, (parameters, optimizer.init(parameters)), parts)
        return parameters, losses

    first = jnp.zeros((1, len(h), size.inputs)), jnp.zeros((1, len(h)), bool)
    parameters = jax.vmap(lambda key: network.init(key, h, *first))(
        jax.random.split(jax.random.key(0), seeds)
    )
    return Case(jax.vmap(update), parameters, rollouts, is_update=True)


def dynamax_hmm(size):
    from dynamax.hidden_markov_model import hmm_filter

    states = size.hidden // 8

    def function(logits, log_likelihoods):
        initial, transitions = map(jax.nn.softmax, logits)
        return jax.vmap(lambda each: hmm_filter(initial, transitions, each).marginal_loglik)(log_likelihoods)

    return Case(
        function, (normal(0, states), normal(1, states, states)), normal(2, size.batch, size.time, states)
    )


def dynamax_kalman(size):
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM, lgssm_filter

    model = LinearGaussianSSM(state_dim=size.hidden // 32 + 2, emission_dim=size.inputs // 32 + 1)
    parameters, _ = model.initialize(jax.random.key(0))

    def function(parameters, emissions):
        return jax.vmap(lambda each: lgssm_filter(parameters, each).marginal_loglik)(emissions)

    return Case(function, parameters, normal(1, size.batch, size.time, model.emission_dim))


def optax_ctc(size):
    logits, lengths = sequences(size)
    labels = jax.random.randint(jax.random.key(2), (size.batch, size.time // 4), 1, size.inputs)
    paddings = 1.0 * (jnp.arange(size.time) >= lengths[:, None])
    label_paddings = 1.0 * (jnp.arange(size.time // 4) >= lengths[:, None] // 4)
    return Case(
        lambda logits, data: optax.ctc_loss(logits, *data), logits, (paddings, labels, label_paddings)
    )


def spyx_layer(size):
    import spyx

    graph, parameters = nnx.split(spyx.nn.RLIF((size.hidden,), rngs=nnx.Rngs(0)))

    def function(parameters, currents):
        return spyx.nn.run(nnx.merge(graph, parameters), currents)[0]

    return Case(function, parameters, normal(0, size.time, size.batch, size.hidden))


NETWORKS = {
    "Flax NNX LSTM, bidirectional, lengths": functools.partial(flax_nnx, nnx.OptimizedLSTMCell, True),
    "Flax NNX GRU": functools.partial(flax_nnx, nnx.GRUCell, False),
    "Flax Linen LSTM": functools.partial(flax_linen, linen.OptimizedLSTMCell, False),
    "Flax Linen GRU, bidirectional, lengths": functools.partial(flax_linen, linen.GRUCell, True),
    "Keras LSTM, mask": functools.partial(keras_layer, "LSTM"),
    "Keras GRU, mask": functools.partial(keras_layer, "GRU"),
    "Equinox LSTM": functools.partial(equinox_cell, "LSTMCell"),
    "Equinox GRU": functools.partial(equinox_cell, "GRUCell"),
    "PPO update, 4 seeds": ppo,
}
OTHERS = {
    "dynamax HMM filter": dynamax_hmm,
    "dynamax Kalman filter": dynamax_kalman,
    "optax CTC loss": optax_ctc,
    "spyx RLIF": spyx_layer,
}
