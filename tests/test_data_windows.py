"""Windows for truncated backpropagation."""

import numpy as np
import pytest
from support import add

import seqjax
from seqjax.data import windows

LENGTHS = [4, 0, 8, 1, 3, 13]  # some start just where a window of 4 does


@pytest.mark.parametrize("seed", [None, 0, 1])
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_every_step_is_in_one_window(rows, seed):
    batches = windows(LENGTHS, rows=rows, width=4, seed=seed)
    assert {array.shape for window in batches for array in window} == {(rows, 5)}
    assert sorted(np.concatenate([w.steps[w.scored] for w in batches])) == list(range(sum(LENGTHS)))


@pytest.mark.parametrize(("rows", "seed", "cuts"), [(1, None, 0), (1, 0, 1), (3, 1, 3)])
def test_the_state_crosses_windows_but_not_sequences(rows, seed, cuts):
    positions = np.concatenate([np.arange(1, n + 1) for n in LENGTHS])
    carry, counts = np.zeros(rows, np.float32), np.zeros(len(positions))
    for window in windows(LENGTHS, rows=rows, width=4, seed=seed):
        steps, mask, _, scored = window
        ones = np.ones(steps.shape, np.float32)
        carry, ys = seqjax.scan(add, carry, ones, mask=mask, resets=window.resets, start=0)
        counts[steps[scored]] = ys[scored]
    restarts = counts != np.append(0, counts[:-1]) + 1
    assert (counts[restarts | (positions == 1)] == 1).all()
    assert (restarts & (positions > 1)).sum() <= cuts
