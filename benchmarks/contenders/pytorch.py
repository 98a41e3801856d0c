"""PyTorch's layers: oneDNN on a CPU, cuDNN on a GPU. Ragged batches are tried packed, and reversed by row."""

import itertools
from typing import NamedTuple

import jax
import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.cases import STANDARD
from benchmarks.contenders.job import Job
from seqjax.interop import to_torch
from seqjax.nn import Recurrent

DEVICE = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())


def module_of(kind, layers):
    """A time-major module. `layers` holds our cells of that `kind`, by layer and direction."""
    module = to_torch(Recurrent(*zip(*layers, strict=True), time_major=True))
    assert isinstance(module, getattr(torch.nn, kind))
    return module


class Padding(NamedTuple):
    """A batch's lengths, and for each `[time * rows]` the position that reversing its row brings there."""

    lengths: torch.Tensor
    mirror: torch.Tensor

    @classmethod
    def of(cls, lengths, steps):
        t = np.arange(steps)[:, None]
        mirror = np.where(t < lengths, lengths - 1 - t, t) * len(lengths) + np.arange(len(lengths))
        return cls(torch.tensor(lengths), torch.tensor(mirror.ravel(), device=DEVICE))

    def reverse(self, x):
        return x.flatten(0, 1).index_select(0, self.mirror).view(x.shape)


class Dense(torch.nn.Module):
    def __init__(self, kind, layers, dropout=0.0):
        super().__init__()
        self.rnn = module_of(kind, layers)
        self.rnn.dropout = dropout

    def forward(self, x, padding):
        return self.rnn(x)[0]


class Packed(Dense):
    def forward(self, x, padding):
        packed, _ = self.rnn(pack_padded_sequence(x, padding.lengths, enforce_sorted=False))
        return pad_packed_sequence(packed, total_length=len(x))[0]


class Reversing(torch.nn.Module):
    """Dense one-way layers; the backward ones see each row reversed within its length."""

    def __init__(self, kind, layers, dropout=0.0):
        super().__init__()
        self.rnns = torch.nn.ModuleList(module_of(kind, [[cell]]) for cells in layers for cell in cells)
        self.dropout = torch.nn.Dropout(dropout)

    def forward(self, x, padding):
        for index, (forward, backward) in enumerate(zip(self.rnns[::2], self.rnns[1::2], strict=True)):
            x = self.dropout(x) if index else x
            x = torch.cat([forward(x)[0], padding.reverse(backward(padding.reverse(x))[0])], -1)
        return x


def job(module, problem, training, dtype=torch.float32):
    module = module.to(DEVICE, dtype).train(training)
    x, cotangent = (
        torch.tensor(a.swapaxes(0, 1).copy()).to(DEVICE, dtype) for a in (problem.x, problem.cotangent)
    )
    padding = None if problem.case.lengths is None else Padding.of(problem.case.lengths, problem.case.steps)
    wanted = [x.requires_grad_(training), *module.parameters()]

    def run():
        with torch.inference_mode(not training):
            ys = module(x, padding)
            out = (ys, *torch.autograd.grad(ys, wanted, cotangent)) if training else (ys,)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return out

    def memory():
        with torch.autograd.profiler.profile(
            profile_memory=True, use_device="cuda" if DEVICE == "cuda" else None
        ) as profile:
            out = run()
        events = sorted(
            (e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
        )
        return max(itertools.accumulate(e.nbytes() for e in events)) - sum(a.nbytes for a in out)

    return Job(run, lambda: [a.detach().float().cpu().numpy().swapaxes(0, 1) for a in run()[:2]], memory)


def jobs(problem, training, dtype=torch.float32):
    case = problem.case
    if DEVICE is None or case.cell not in STANDARD or not case.padding.keys() <= {"lengths"}:
        return {}
    ways = {"dense": Dense}
    if case.lengths is not None:
        ways = {"packed": Packed} | ({"reversed": Reversing} if case.bidirectional else ways)
    return {name: job(way(case.cell, problem.cells), problem, training, dtype) for name, way in ways.items()}
