"""Masked losses and metrics, against PyTorch on the real steps alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from seqjax import heads

LENGTHS = np.array([4, 0, 2])
REAL = np.arange(4) < LENGTHS[:, None]
RNG = np.random.default_rng(0)
OUTPUTS = RNG.normal(size=(3, 4, 5)).astype(np.float32)
LABELS = RNG.integers(5, size=(3, 4))
TARGETS = RNG.random((3, 4, 5)).astype(np.float32)


def in_pytorch(name, **options):
    return lambda *args: getattr(pytest.importorskip("torch.nn.functional"), name)(*args, **options)


LOSSES = {
    "cross_entropy": (heads.cross_entropy, in_pytorch("cross_entropy"), LABELS),
    "smoothed": (
        lambda *args, **kwargs: heads.cross_entropy(*args, label_smoothing=0.2, **kwargs),
        in_pytorch("cross_entropy", label_smoothing=0.2),
        LABELS,
    ),
    "binary": (heads.binary_cross_entropy, in_pytorch("binary_cross_entropy_with_logits"), TARGETS),
    "squared_error": (heads.squared_error, in_pytorch("mse_loss"), TARGETS),
    "masked_mean": (lambda x, _, **kwargs: heads.masked_mean(x, **kwargs), lambda x, _: x.mean(), TARGETS),
}
METRICS = {
    "accuracy": (heads.accuracy, lambda x, y: (x.argmax(-1) == y).float().mean(), LABELS),
    "binary_accuracy": (heads.binary_accuracy, lambda x, y: ((x > 0) == (y > 0.5)).float().mean(), TARGETS),
}
HEADS = LOSSES | METRICS


def spoiled(array):
    array = array.copy()
    array[~REAL] = -100 if array.dtype.kind == "i" else np.nan
    return array


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("padding", [{"lengths": LENGTHS}, {"mask": REAL}], ids=["lengths", "mask"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_value_and_gradient_are_those_of_the_real_steps(name, padding, transform, torch):
    head, oracle, targets = HEADS[name]
    value, gradient = transform(jax.value_and_grad(head))(spoiled(OUTPUTS), spoiled(targets), **padding)

    real = torch.tensor(OUTPUTS[REAL], requires_grad=True)
    expected, expected_gradient = oracle(real, torch.tensor(targets[REAL])), np.zeros_like(OUTPUTS)
    if name in LOSSES:
        expected.backward()
        expected_gradient[REAL] = real.grad
    np.testing.assert_allclose(value, expected.item(), rtol=1e-5)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-6)


@pytest.mark.parametrize("name", HEADS)
def test_nothing_but_padding_gives_zero(name):
    head, _, targets = HEADS[name]
    value, gradient = jax.value_and_grad(head)(spoiled(OUTPUTS), spoiled(targets), lengths=np.zeros(3, int))
    assert value == 0
    np.testing.assert_array_equal(gradient, 0)


@pytest.mark.parametrize("name", HEADS)
def test_a_nan_at_a_real_step_is_not_hidden(name):
    head, _, targets = HEADS[name]
    assert np.isnan(head(jnp.asarray(OUTPUTS).at[0, 1, 2].set(np.nan), targets, lengths=LENGTHS))


@pytest.mark.parametrize("name", ["cross_entropy", "accuracy", "binary", "binary_accuracy"])
@pytest.mark.parametrize("bad", [-1, 5])
def test_an_impossible_label_is_an_error_or_nan(name, bad):
    head, _, targets = HEADS[name]
    targets = jnp.asarray(targets).at[2, 1].set(bad)
    with pytest.raises(ValueError, match=f"must be .*, got {bad}"):
        head(OUTPUTS, targets, lengths=LENGTHS)
    assert np.isnan(jax.jit(head)(OUTPUTS, targets, lengths=LENGTHS))


def test_lengths_and_mask_combine():
    assert heads.masked_mean([[1, 2, 4, 8]], lengths=[3], mask=[[1, 0, 1, 1]]) == 2.5


def test_one_label_a_sequence_with_a_mask_over_rows(torch):
    expected = torch.nn.functional.cross_entropy(
        torch.tensor(OUTPUTS[[0, 2], 0]), torch.tensor(LABELS[[0, 2], 0])
    )
    np.testing.assert_allclose(
        heads.cross_entropy(OUTPUTS[:, 0], LABELS[:, 0], mask=LENGTHS > 0), expected, 1e-5
    )


def test_a_forbidden_class_leaves_the_loss_finite():
    value, gradient = jax.value_and_grad(heads.cross_entropy)(jnp.array([[0, 0, -np.inf]]), jnp.array([1]))
    np.testing.assert_allclose(value, np.log(2), 1e-6)
    np.testing.assert_allclose(gradient, [[0.5, -0.5, 0]], atol=1e-6)


def test_narrow_types_are_widened():
    labels = jnp.full(3000, 255, jnp.uint8)
    np.testing.assert_allclose(
        heads.cross_entropy(jnp.zeros((3000, 256), jnp.bfloat16), labels), np.log(256), 1e-5
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: heads.cross_entropy(OUTPUTS, TARGETS), "not one-hot"),
        (lambda: heads.cross_entropy(OUTPUTS, LABELS, label_smoothing=2), "from 0 to 1, got 2"),
        (lambda: heads.squared_error(OUTPUTS[..., :1], TARGETS[..., 0]), "one shape"),
        (lambda: heads.accuracy(OUTPUTS, LABELS, lengths=[5, 0, 0]), "lengths"),
        (lambda: heads.accuracy(OUTPUTS, LABELS, lengths=[1, 1]), "lengths"),
        (lambda: heads.accuracy(OUTPUTS, LABELS, mask=REAL.T), "mask"),
        (lambda: heads.accuracy(OUTPUTS, LABELS, mask=LENGTHS), "mask"),
    ],
)
def test_wrong_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
