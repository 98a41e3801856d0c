"""PyTorch's layers: oneDNN on a CPU, cuDNN on a GPU. Ragged batches are tried packed, and reversed by row."""

import itertools

import jax
import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.cases import STANDARD
from benchmarks.contenders.job import Job
from benchmarks.contenders.layouts import reordered

DEVICE = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())


def module_of(kind, layers):
    """`layers` holds our cells by layer and direction. PyTorch has its gates in the same order."""
    first = layers[0][0]
    module = getattr(torch.nn, kind)(
        first.input_size, first.hidden_size, len(layers), bidirectional=len(layers[0]) == 2
    )
    arrays = [a for cells in layers for cell in cells for a in reordered(cell, range(3 + (kind == "LSTM")))]
    module.load_state_dict(
        {name: torch.tensor(a.T) for name, a in zip(module.state_dict(), arrays, strict=True)}
    )
    return module


class Whole(torch.nn.Module):
    def __init__(self, problem, packed):
        super().__init__()
        self.rnn, self.steps = module_of(problem.case.cell, problem.cells), problem.case.steps
        self.lengths = torch.tensor(problem.case.lengths) if packed else None

    def forward(self, x):
        if self.lengths is None:
            return self.rnn(x)[0]
        packed, _ = self.rnn(pack_padded_sequence(x, self.lengths, enforce_sorted=False))
        return pad_packed_sequence(packed, total_length=self.steps)[0]


class Reversing(torch.nn.Module):
    """Dense one-way layers; the backward ones see each row reversed within its length."""

    def __init__(self, problem):
        super().__init__()
        case, t = problem.case, np.arange(problem.case.steps)[:, None]
        self.rnns = torch.nn.ModuleList(
            module_of(case.cell, [[cell]]) for cells in problem.cells for cell in cells
        )
        source = np.where(t < case.lengths, case.lengths - 1 - t, t) * case.rows + np.arange(case.rows)
        self.register_buffer("source", torch.tensor(source.ravel()))

    def reverse(self, x):
        return x.flatten(0, 1).index_select(0, self.source).view(x.shape)

    def forward(self, x):
        for forward, backward in zip(self.rnns[::2], self.rnns[1::2], strict=True):
            x = torch.cat([forward(x)[0], self.reverse(backward(self.reverse(x))[0])], -1)
        return x


def job(module, problem, training, dtype=torch.float32):
    module = module.to(DEVICE, dtype).train(training)
    x, cotangent = (
        torch.tensor(a.swapaxes(0, 1).copy()).to(DEVICE, dtype) for a in (problem.x, problem.cotangent)
    )
    wanted = [x.requires_grad_(training), *module.parameters()]

    def run():
        with torch.inference_mode(not training):
            ys = module(x)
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
    modules = {} if case.lengths is None else {"packed": Whole(problem, packed=True)}
    if case.lengths is not None and case.bidirectional:
        modules["reversed"] = Reversing(problem)
    else:
        modules["dense"] = Whole(problem, packed=False)
    return {name: job(module, problem, training, dtype) for name, module in modules.items()}
