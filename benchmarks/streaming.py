"""One step at batch 1, called from Python and waited for."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import cases, timing
from benchmarks.contenders import flax_rnn, ours

SIZES = [(32, 64), (64, 128), (128, 256)]


def looped(step, carry, x, wait=lambda y: y.block_until_ready()):
    """A function that advances one stream by 100 steps."""

    def run():
        state = carry
        for _ in range(100):
            state, y = step(state, x)
            wait(y)
        return y

    return run


def torch_run(problem):
    import torch

    from benchmarks.contenders.pytorch import DEVICE, module_of

    case, x = problem.case, torch.tensor(problem.x[:, 0], device=DEVICE)
    cell = getattr(torch.nn, f"{case.cell}Cell")(case.inputs, case.hidden, device=DEVICE)
    cell.load_state_dict(
        {k.removesuffix("_l0"): v for k, v in module_of(case.cell, problem.cells).state_dict().items()}
    )

    def step(state, x):
        state = cell(x, state)
        return state, state[0] if case.cell == "LSTM" else state

    run = looped(step, None, x, wait=id if DEVICE == "cpu" else lambda _: torch.cuda.synchronize())
    return lambda: torch.inference_mode()(run)().cpu()


def measure():
    rows = []
    for problem in (
        cases.make_problem(cases.Case(cell, 1, 1, *size)) for cell in cases.STANDARD for size in SIZES
    ):
        case, ((cell,),), x = problem.case, problem.cells, jnp.asarray(problem.x[:, 0])
        flax_cell = flax_rnn.converted(flax_rnn.KINDS[case.cell][0], cell)
        model, start = ours.model_of(jax.device_put(problem._replace(case=None))), cell.initial_carry(x)
        runs = {
            "seqjax": looped(model.step, (start,), x),
            "seqjax, jitted": looped(jax.jit(model.step), (start,), x),
            "Flax, jitted": looped(
                jax.jit(flax_cell.__call__), tuple(start) if case.cell == "LSTM" else start, x
            ),
        }
        if importlib.util.find_spec("torch") and jax.default_backend() != "tpu":
            runs["PyTorch"] = torch_run(problem)
        for run in runs.values():
            np.testing.assert_allclose(run(), runs["seqjax"](), atol=1e-2)
        seconds = {name: value / 100 for name, value in timing.in_turns(runs).items()}
        rows.append({"case": f"{case.cell} ({case.inputs}, {case.hidden})", "seconds": seconds})
    return rows
