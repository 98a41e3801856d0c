"""Sampling and beam search, against Python loops and enumeration."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax
from support import assert_close, noise

import seqjax
from seqjax import decode

KEY = jax.random.key(0)
EMBEDDING, RECURRENT, OUTPUT = noise(3, 4), noise(4, 4), noise(4, 3, seed=3)
PROMPTS, LENGTHS = np.array([[0, 2, 1], [1, 99, -5], [2, 2, 99], [0, 0, 0]]), np.array([3, 1, 2, 3])


def step(h, tokens, xp=jnp):
    h = xp.tanh(xp.asarray(EMBEDDING)[tokens] + h @ RECURRENT)
    return h, h @ OUTPUT


def next_log_p(row, tokens):
    h = np.zeros(4)
    for token in [*PROMPTS[row, : LENGTHS[row]], *tokens]:
        h, logits = step(h, token, np)
    return log_softmax(logits)


def log_p(row, tokens):
    return sum(next_log_p(row, tokens[:t])[token] for t, token in enumerate(tokens))


def continuations(steps, end):
    every = itertools.product(range(3), repeat=steps)
    return sorted({tokens[: tokens.index(end) + 1] if end in tokens else tokens for tokens in every})


def run(search, **options):
    search = functools.partial(search, step, np.zeros((4, 4), np.float32), **options)
    return jax.device_get(jax.jit(search)(PROMPTS, lengths=LENGTHS))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0.5}, [0.04, 0.16, 0.01, 0.09]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-38, "top_k": 9, "top_p": 1.0}, [0, 1, 0, 0]),
        ({"top_k": 3}, [2, 4, 0, 3]),
        ({"top_p": 0.5}, [0, 4, 0, 3]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
    ],
)
def test_temperature_top_k_and_top_p(options, weights):
    logits = np.tile(np.log([0.2, 0.4, 0.1, 0.3]), (10_000, 1))
    counts = np.bincount(jax.jit(functools.partial(decode.sample_token, **options))(KEY, logits), minlength=4)
    np.testing.assert_allclose(counts / 10_000, np.divide(weights, sum(weights)), rtol=0.15)


def test_generation_from_ragged_prompts_follows_the_model():
    def draw(key):
        return decode.generate(step, jnp.zeros((4, 4)), PROMPTS, lengths=LENGTHS, steps=3, key=key, end=1)

    tokens, lengths = jax.device_get(jax.jit(jax.vmap(draw))(jax.random.split(KEY, 5000)))
    for row in range(4):
        every = continuations(3, end=1)
        padded, _ = seqjax.data.pad([np.array(c) for c in every])
        same = (tokens[:, row, None] == padded).all(-1) & (lengths[:, row, None] == [len(c) for c in every])
        assert same.any(1).all()
        np.testing.assert_allclose(same.mean(0), np.exp([log_p(row, c) for c in every]), atol=0.025)


def test_a_beam_of_one_and_a_temperature_of_zero_are_greedy():
    greedy = [[] for _ in PROMPTS]
    for _, row in itertools.product(range(6), range(4)):
        greedy[row].append(next_log_p(row, greedy[row]).argmax())
    assert run(decode.generate, steps=6, key=KEY, temperature=0).tokens.tolist() == greedy
    assert run(decode.beam_search, steps=6, beam_size=1).tokens.tolist() == greedy


@pytest.mark.parametrize(("end", "penalty"), [(None, 1.0), (1, 0.0), (2, 0.7)])
def test_a_wide_beam_is_exact(end, penalty):
    found = run(decode.beam_search, steps=4, beam_size=27, end=end, length_penalty=penalty)
    for row in range(4):
        score, best = max((log_p(row, c) / len(c) ** penalty, c) for c in continuations(4, end))
        assert (found.tokens[row].tolist(), found.lengths[row]) == ([*best, 0, 0, 0][:4], len(best))
        np.testing.assert_allclose(found.score[row], score, rtol=1e-4)


@pytest.mark.parametrize(("steps", "end"), [(4, 1), (2, 0)])
def test_the_n_best_of_a_wide_beam_are_exact(steps, end):
    found = run(decode.beam_search, steps=steps, beam_size=27, n_best=9, end=end, length_penalty=0.5)
    for row in range(4):
        ranked = sorted(((log_p(row, c) / len(c) ** 0.5, c) for c in continuations(steps, end)), reverse=True)
        scores, best = zip(*[*ranked, (-np.inf, ()), (-np.inf, ())][:9], strict=True)  # two steps allow seven
        assert found.tokens[row].tolist() == [[*c, 0, 0, 0, 0][:steps] for c in best]
        assert found.lengths[row].tolist() == [len(c) for c in best]
        np.testing.assert_allclose(found.score[row], scores, rtol=1e-4)


def test_each_row_and_each_place_in_its_beam_get_that_rows_context():
    biases = 3 * noise(4, 3, seed=5)

    def biased(h, tokens, context):
        h, logits = step(h, tokens)
        return h, logits + context["bias"]

    def biased_log_p(row, tokens):
        steps = (
            log_softmax(next_log_p(row, tokens[:t]) + biases[row])[each] for t, each in enumerate(tokens)
        )
        return sum(steps)

    @jax.jit
    def both(context):
        given = {"carry": jnp.zeros((4, 4)), "prompts": PROMPTS, "lengths": LENGTHS, "context": context}
        greedy = decode.generate(biased, **given, steps=1, key=KEY, temperature=0)
        return greedy.tokens, decode.beam_search(biased, **given, steps=3, beam_size=9).tokens

    greedy, searched = both({"bias": biases})
    for found, steps in (greedy, 1), (searched, 3):
        best = [max(continuations(steps, None), key=functools.partial(biased_log_p, row)) for row in range(4)]
        assert list(map(tuple, found.tolist())) == best


def test_more_results_than_the_beam_holds_are_refused():
    with pytest.raises(ValueError, match="at most the beam_size of 2"):
        decode.beam_search(step, noise(4, 4), PROMPTS, steps=2, beam_size=2, n_best=3)


def test_a_live_hypothesis_overtakes_a_finished_one():
    p = np.zeros((5, 5))  # of each token given the last; 0 starts and 1 ends
    p[0, 1:3], p[2, 3], p[3, 1], p[4, 1:] = np.exp([-1.0, -1.2]), 1, 1, 0.25
    p[0, [0, 4]] = (1 - p[0].sum()) / 2

    @jax.jit
    def search(p):
        return decode.beam_search(
            lambda _, last: ((), jnp.log(p[last])), (), [[0]], steps=5, beam_size=2, end=1
        )

    assert_close(search(p), ([np.array([[2, 3, 1, 0, 0]]), np.array([3]), np.array([-0.4])]))
    p[3, 0] = np.nan
    assert np.isnan(search(p).score).all()


def test_unroll_continues_a_module_as_one_pass_over_the_whole_sequence_would():
    model, prompts = seqjax.nn.LSTM(3, 3, rngs=nnx.Rngs(0)), noise(2, 4, 3)
    prompts[1, 2:] = np.nan
    unroll = functools.partial(decode.unroll, model.step, lambda _, y: 2 * y, None, steps=3, key=KEY)
    drawn = np.asarray(jax.jit(unroll)(prompts, lengths=np.array([4, 2])))
    whole, lengths = seqjax.data.pad(
        [np.vstack([prompts[0], drawn[0]]), np.vstack([prompts[1, :2], drawn[1]])]
    )
    outputs = np.asarray(model(whole, lengths=lengths))
    assert_close(drawn, 2 * np.stack([outputs[0, 3:6], outputs[1, 1:4]]))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_decoding_lowers_for_accelerators(platform):
    def both(h):
        sampled = decode.generate(step, h, PROMPTS, steps=3, key=KEY, top_k=2, top_p=0.9)
        return sampled, decode.beam_search(step, h, PROMPTS, lengths=LENGTHS, steps=3, end=1)

    assert "while" in jax.jit(both).trace(noise(4, 4)).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [3, 0, 1, 1]}, "start token"),
        ({"lengths": [4, 1, 1, 1]}, "lengths must lie"),
        ({"prompts": PROMPTS[0]}, "1 batch axes"),
        ({"step": lambda h, tokens: (0, step(h, tokens)[1])}, "start with the 4 rows"),
        ({"context": np.zeros(3)}, "context must start with the batch axis"),
        ({"end": 3}, "token in 0..2"),
        ({"steps": -1}, "steps must be"),
        ({"top_k": 0}, "top_k must be"),
        ({"top_p": 0}, "top_p must be"),
        ({"temperature": np.nan}, "temperature must be"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    options = {"step": step, "carry": noise(4, 4), "prompts": PROMPTS, "steps": 2, "key": KEY} | options
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: decode.generate(**options))
