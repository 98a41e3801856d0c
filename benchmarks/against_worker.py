"""Times the checkout on PYTHONPATH for `benchmarks.against`, with that checkout's own cases.

It prints its cases' names as JSON. Then, for each name that it reads, it prints the seconds of one call.
"""

import functools
import json
import sys

import jax
import jax.numpy as jnp

import seqjax
from benchmarks import cases, streaming, timing
from benchmarks.contenders import ours


def layer(case, training):
    return ours.job(cases.make_problem(case), training).run


def stream(case, jitted):
    problem = cases.make_problem(case)
    model, x = ours.model_of(jax.device_put(problem._replace(case=None))), jnp.asarray(problem.x[:, 0])
    start = problem.cells[0][0].initial_carry(x)
    return streaming.looped(jax.jit(model.step) if jitted else model.step, (start,), x)


def builders():
    found = {}
    for suite in (cases.dense, cases.ragged, cases.unfused):
        for case in suite():
            found[f"{suite.__name__}: {case}, forward"] = functools.partial(layer, case, False)
            found[f"{suite.__name__}: {case}, training"] = functools.partial(layer, case, True)
    for case in (cases.Case(cell, 1, 1, *size) for cell in cases.STANDARD for size in streaming.SIZES):
        name = f"streaming: {case.cell} ({case.inputs}, {case.hidden}), 100 steps"
        found[name] = functools.partial(stream, case, False)
        found[f"{name}, jitted"] = functools.partial(stream, case, True)
    return found


def main():
    found = builders()
    built = functools.lru_cache(1)(lambda name: found[name]())
    print(json.dumps({"package": seqjax.__file__, "cases": list(found)}), flush=True)
    for line in sys.stdin:
        (seconds,) = timing.in_turns({"": built(line.strip())}, rounds=1, turn=0.05).values()
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
