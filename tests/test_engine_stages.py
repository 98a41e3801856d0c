"""The engine's stages, each by itself: the partition, the residuals, replays and independent axes."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import assert_close, noise

import seqjax
from seqjax import engine
from seqjax.engine import reports, route
from seqjax.engine.ir.equations import POINTWISE
from seqjax.engine.loop import derivatives
from seqjax.engine.loop.finalize import finalize
from seqjax.engine.loop.heads import find_heads
from seqjax.engine.loop.partition import Phase, by_phase

pytestmark = pytest.mark.usefixtures("on_cpu")
W = noise(4, 4)


def staged(step, carry, x):
    closure = engine.close(step, *jax.tree.map(jax.typeof, (carry, x)))
    return route.stage(closure.code, route.count_leaves(carry, None), "cpu")


def names(eqns):
    return [eqn.primitive.name for eqn in eqns]


def test_each_equation_gets_its_phase():
    def step(h, x):
        h = jnp.tanh(h @ jnp.exp(W) + jnp.sin(x))
        return h, jnp.cos(h)

    stages = staged(step, noise(4), noise(4))
    assert names(stages.invariant.eqns) == ["exp"]
    assert {phase: names(eqns) for phase, eqns in by_phase(stages.parts.loop).items()} == {
        Phase.BEFORE: ["sin"],
        Phase.RECURRENT: ["dot_general", "add", "tanh"],
        Phase.AFTER: ["cos"],
    }


def test_what_the_kernel_lacks_leaves_the_loop_with_all_on_its_far_side():
    def step(h, x):
        h = h + jnp.sin(lax.lgamma(jnp.abs(x)))
        return h, jnp.cos(lax.digamma(jnp.exp(h)))

    parts = staged(step, noise(4), noise(4)).parts
    assert [names(part.eqns) for part in parts] == [
        [],
        ["abs", "lgamma"],
        ["sin", "add", "exp"],
        ["digamma", "cos"],
    ]


@pytest.mark.parametrize(("follows_the_state", "counters"), [(False, 1), (True, 0)])
def test_a_key_leaves_the_loop_unless_the_state_affects_it(follows_the_state, counters):
    def step(state, x):
        h, key = state
        key = jax.random.fold_in(key, h.argmax() if follows_the_state else 1)
        return (h + jax.random.normal(key, (4,)), key), h

    parts = staged(step, (noise(4), jax.random.key(0)), noise(4)).parts
    assert (len(parts.counters.inputs.carry), len(parts.loop.inputs.carry)) == (counters, 2 - counters)


def saved(step, carry, x):
    """What makes each value that the gradient stores, and whether it replays instead."""
    loop = route.loops_of(staged(step, carry, x), "always")[0]
    forward, backward = reports.gradient_loops(loop)
    residuals = forward.step.outputs.ys[len(loop.step.outputs.ys) :]
    makers = [
        forward.step.makers[var].primitive.name if var in forward.step.makers else "carry"
        for var in residuals
    ]
    return sorted(makers), backward.replay is not None


RESIDUALS = {
    "an output is free": (lambda h, x: (jnp.tanh(h @ W + x),) * 2, ["carry"]),
    "a product is not redone": (lambda h, x: (jnp.sin(h @ W), x), ["carry", "cos"]),
    "a checkpoint redoes it": (jax.checkpoint(lambda h, x: (jnp.sin(h @ W), x)), ["carry"]),
    "an outer product is redone": (lambda h, x: (jnp.tanh(jnp.einsum("i,j->ij", h, x)).sum(1), x), ["carry"]),
    "a linear step needs nothing": (lambda h, x: (h + x, h), []),
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_what_a_gradient_saves(name):
    step, expected = RESIDUALS[name]
    assert saved(step, noise(4), noise(4)) == (expected, False)


def attend(S, x):
    S = jax.nn.sigmoid(x[..., None]) * S + jnp.tanh(x[..., None] * x[..., None, :])
    return S, jnp.einsum("...k,...kv->...v", x, S)


def test_a_large_state_is_replayed_and_nothing_saved():
    assert saved(attend, noise(32, 32), noise(32)) == ([], True)


TRANSFORMS = {
    "jvp": lambda f: lambda x: jax.jvp(f, [x], [jnp.cos(x)]),
    "vmap of grad": lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, -x])),
    "jvp of grad": lambda f: lambda x: jax.jvp(jax.grad(f), [x], [jnp.cos(x)]),
    "grad of grad": lambda f: jax.grad(lambda x: (jax.grad(f)(x) ** 2).sum()),
    "grad of checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_of_a_replayed_loop(name, monkeypatch):
    def loss(implementation, xs):
        carry = (noise(2, 2, 3, 3),) * 2
        options = {"lengths": [29, 14], "resets": noise(2, 29) > 1.5, "start": (0.0, 0.0)}
        return jnp.sin(
            seqjax.bidirectional(attend, attend, carry, xs, implementation=implementation, **options)[1]
        ).sum()

    asked = []
    monkeypatch.setattr(derivatives, "repays_replay", lambda *_: asked.append(True) or True)
    jax.clear_caches()
    got, expected = (
        jax.jit(TRANSFORMS[name](functools.partial(loss, each)))(noise(2, 29, 2, 3))
        for each in ("fused", "scan")
    )
    jax.clear_caches()
    assert asked
    assert_close(got, expected, 1e-4)


HEADS = {
    "heads": (attend, 6),
    "a sum over them in the output": (lambda S, x: (S * x[..., None], S.sum(0)), 6),
    "merged with the next axis": (lambda S, x: (S * x[..., None], jnp.tanh(S.reshape(24, 4))), 6),
    "a function of their sum": (lambda S, x: (S * x[..., None], jnp.tanh(S.sum(0))), None),
    "their sum in the carry": (lambda S, x: (S + S.sum(0), x), None),
    "a barrier": (lambda S, x: lax.optimization_barrier((x.sum(), S))[::-1], None),
    "a shift along them": (lambda S, x: (jnp.roll(S, 1, 0), x), None),
}


@pytest.mark.parametrize("name", HEADS)
def test_independent_axes(name):
    step, parts = HEADS[name]
    heads = find_heads(finalize(staged(step, noise(6, 4, 4), noise(6, 4)).parts.loop).step, None, POINTWISE)
    assert (heads and heads.axis_class.divisor) == parts
