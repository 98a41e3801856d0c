"""Vocabularies, padding, bucketing and packing."""

import subprocess
import sys

import numpy as np
import pytest

from seqjax.data import Vocabulary, bucket_batches, bucket_length, pack, pad

LENGTHS = np.random.default_rng(0).integers(0, 60, size=500)


def test_data_needs_no_jax():
    subprocess.run(
        [sys.executable, "-c", "import sys, seqjax.data; assert 'jax' not in sys.modules"], check=True
    )


def test_a_vocabulary_is_ordered_by_count_whatever_the_order_of_the_text():
    assert Vocabulary.build("cbbaadd" + "d").tokens == ("<unk>", "d", "a", "b", "c")
    assert Vocabulary.build("cbbaaddd") == Vocabulary.build("dddaabbc")
    assert Vocabulary.build("cbbaaddd", max_size=3).tokens == ("<unk>", "d", "a")
    assert Vocabulary.build("cbbaaddd", max_size=3, unknown=None).tokens == ("d", "a", "b")


def test_text_that_already_holds_the_unknown_token():
    vocabulary = Vocabulary.build(["<unk>", "<unk>", "a", "b"], max_size=3)
    assert vocabulary.encode(["b", "<unk>", "new"]).tolist() == [2, 0, 0]


def test_pad_keeps_features_and_type_beside_an_empty_sequence():
    batch, lengths = pad([[], np.ones((2, 3), np.int8)], length=4, value=-1)
    assert (batch.dtype, lengths.tolist()) == (np.int8, [0, 2])
    np.testing.assert_array_equal(batch[..., 0], [[-1, -1, -1, -1], [1, 1, -1, -1]])


@pytest.mark.parametrize("by_example", [False, True], ids=["dict of lists", "list of dicts"])
def test_a_bucket_pads_dicts_and_labels_that_are_one_a_row(by_example):
    columns = {
        "x": [np.full((n, 2), n / 2) for n in (3, 9, 1)],
        "tags": [[7] * 3, [8] * 9, [9]],
        "y": [4, 5, 6],
    }
    examples = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    short, _ = bucket_batches([3, 9, 1], steps_per_batch=12, shortest=4)
    batch, lengths = short.pad(examples if by_example else columns, value=-1)
    assert lengths.tolist() == [3, 1, 0] and batch["y"].tolist() == [4, 6, -1]
    assert batch["tags"].tolist() == [[7, 7, 7, -1], [9, -1, -1, -1], [-1] * 4]
    np.testing.assert_array_equal(batch["x"], short.pad(columns["x"], value=-1)[0])
    assert [part.tolist() for part in short.pad(columns["y"])] == [[4, 6, 0], [1, 1, 0]]
    assert short.take(np.eye(3)).tolist() == [[1, 0, 0], [0, 0, 1], [0, 0, 0]]
    with pytest.raises(ValueError, match=r"1 steps in 'x' and 3 in 'vector'.*`take`"):
        short.pad(columns | {"vector": np.eye(3)})
    with pytest.raises(ValueError, match="Vocabulary"):
        short.pad(["cat", "dog", "cat"])


def test_pad_rounds_nothing():
    np.testing.assert_array_equal(pad([[1, 2], [0.5]], value=np.nan)[0], [[1, 2], [0.5, np.nan]])


@pytest.mark.parametrize("growth", [1.25, 2])
def test_buckets_hold_each_sequence_once_in_few_shapes(growth):
    sequences = [np.full(length, index) for index, length in enumerate([*LENGTHS, 1000])]
    buckets = bucket_batches([len(s) for s in sequences], 256, seed=1, growth=growth)
    assert sorted(np.concatenate([bucket.indices for bucket in buckets])) == list(range(501))
    shapes = set()
    for bucket in buckets:
        batch, lengths = bucket.pad(sequences)
        shapes.add(batch.shape)
        assert batch.size <= 256 or len(batch) == 1
        assert not lengths[len(bucket.indices) :].any()
        for row, index in enumerate(bucket.indices):
            np.testing.assert_array_equal(batch[row, : lengths[row]], sequences[index])
    assert len(shapes) <= 1 + np.ceil(np.log(1000 / 8) / np.log(growth))


def test_the_seed_decides_the_batches():
    first, again, other = (
        [b.indices.tolist() for b in bucket_batches(LENGTHS, 256, seed=s)] for s in (0, 0, 1)
    )
    assert first == again != other


def test_packing_keeps_sequences_whole_and_fills_rows():
    packing, offsets = pack(LENGTHS, 64), LENGTHS.cumsum() - LENGTHS
    for index, (start, length) in enumerate(zip(packing.starts, LENGTHS, strict=True)):
        slots = np.flatnonzero(packing.segment_ids == index)
        np.testing.assert_array_equal(slots, start + np.arange(length))
        np.testing.assert_array_equal(packing.steps.flat[slots], offsets[index] + np.arange(length))
        assert len(set(slots // 64)) <= 1
    np.testing.assert_array_equal(packing.segment_ids >= 0, np.arange(64) < packing.lengths[:, None])
    assert packing.lengths.mean() > 0.8 * 64


def test_no_sequences_give_no_batches():
    assert bucket_batches([], 10) == []
    assert pack([], 4).steps.shape == (0, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Vocabulary("aba"), "'a' 2 times"),
        (lambda: Vocabulary("ab", unknown=None).encode("c"), "got 'c'"),
        (lambda: Vocabulary("ab").decode([-1]), r"0\.\.2, got -1"),
        (lambda: pad([[1, 2, 3]], length=2), "never cuts"),
        (lambda: pad([[1], [2]], rows=1), "never cuts"),
        (lambda: pad([1, 2]), "list of lists"),
        (lambda: pad([np.ones((2, 3)), np.ones((2, 1))]), "first axis"),
        (lambda: pack([5], 4), "at least 5, got 4"),
        (lambda: bucket_batches([3, -1], 8), "non-negative"),
        (lambda: bucket_batches([3], 0), "steps_per_batch"),
        (lambda: bucket_length(9, growth=1), "growth > 1"),
    ],
)
def test_wrong_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
