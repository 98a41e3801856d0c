"""The properties of a sound cell, and what to do when one fails."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.adapters import as_cell
from seqjax.cells.wrappers import innermost
from seqjax.sequence.carries import is_key
from seqjax.sequence.records import IMPLEMENTATIONS
from seqjax.testing.trial import ROWS, Trial, at, floats, stacked, with_floats

BE_PURE = "Let the step depend on nothing but its arguments. If it does, this is a fault in seqjax."
FIXES = {
    "one step": "The cell must map one row's (carry, x) to a pair (carry, y). Check the shapes of both.",
    "carry types": "Return the carry with the shapes and types that it came in, and floats as float32.",
    "purity": "Keep state in the carry, and pass noise in x or context. Put an NNX cell in eval mode.",
    "jit": "Use jax.numpy, and jnp.where in place of a Python `if` on an array.",
    "batch axes": "Give every reduction, split and join axis=-1, or skip this if the cell is only for scan.",
    "loop": "Guard logarithms, roots and divisions, also at the first carry, or pass an x in their range.",
    "padding": BE_PURE,
    "masks": BE_PURE,
    "segments": "Later segments start from `initial_carry(x)`, or else from `carry`. Guard both.",
    "direction": BE_PURE,
    "gradients": "Add an epsilon under roots and norms that can be zero, and guard both sides of jnp.where.",
    "row independence": BE_PURE,
    "finite differences": "Correct the custom derivative, or skip this if the gradient is altered by design.",
    "jvp": "Forward mode needs jax.custom_jvp in place of jax.custom_vjp.",
    "vmap": "Give each callback in the step a `vmap_method`.",
}


def check_cell(
    cell: Any,
    x: Any = None,
    *,
    carry: Any = None,
    context: Any = None,
    implementations: Collection[str] = ("fused", "parallel", "xla", "scan"),
    skip: Collection[str] = (),
    tolerance: float = 1e-4,
) -> list[str]:
    """Checks a cell on random sequences against a Python loop, on each implementation that can serve it.

    Args:
        cell: a pytree, an NNX module or a function.
        x: an example of one row's input at one step; by default, zeros of `input_size` or `in_features`.
            Trials draw a normal for a zero, another float from half to all of it, an integer from 0 to it.
        carry: one row's first carry, if the cell has no `initial_carry`.
        context: one row's context, if the step takes one.
        skip: the names of properties that may fail.
        tolerance: relative to the largest value of each array, or to 1.

    Returns:
        The implementations that served the cell.

    Raises:
        AssertionError: with the name of the first property that fails, and the likely fix.
    """
    if unknown := set(skip) - set(FIXES):
        raise ValueError(f"skip must be a list of names from {list(FIXES)}, got {sorted(unknown)}.")
    if set(implementations) - set(known := [*IMPLEMENTATIONS, "parallel"]):
        raise ValueError(f"implementations must be a list of names from {known}, got {implementations!r}.")
    inner = innermost(cell)
    width = getattr(inner, "input_size", getattr(inner, "in_features", None))
    if x is None and width is None:
        raise ValueError("This cell does not tell its `input_size`. Pass `x`, one row's input at one step.")
    if carry is None and not hasattr(as_cell(cell), "initial_carry"):
        raise ValueError("This cell has no `initial_carry`. Pass `carry`, one row's first carry.")
    if x is None:
        space = (3,) * (getattr(cell, "num_feature_axes", 1) - 1)
        x = np.zeros((*space, width or 0), np.float32)
    trial = Trial(as_cell(cell), x, carry, context)
    suite = _Suite(trial, skip, tolerance)
    with jax.default_matmul_precision("highest"):
        suite.check_step()
        return suite.check_sequences(implementations)


class _Suite:
    def __init__(self, trial: Trial, skip: Collection[str], tolerance: float) -> None:
        self.trial, self.skip, self.tolerance = trial, skip, tolerance

    @contextlib.contextmanager
    def expect(self, name: str, where: str = "", needed: bool = False) -> Iterator[None]:
        """Turns any error into a failure of this property. One that later checks need cannot be skipped."""
        try:
            yield
        except Exception as error:
            if needed or name not in self.skip:
                found = str(error).strip().split("\n")[0]
                raise AssertionError(
                    f"The cell fails '{name}'{where}: {found}\nFix: {FIXES[name]}"
                ) from error

    def agree(self, got: Any, wanted: Any) -> None:
        for a, b in zip(*(map(_numbers, jax.tree.leaves(tree)) for tree in (got, wanted)), strict=True):
            _require(a.shape == b.shape, f"shapes {a.shape} and {b.shape} differ.")
            _require(np.isfinite([a, b]).all(), "a result is NaN or infinite.")
            error = np.abs(a - b).max(initial=0) / np.abs(b).max(initial=1)
            _require(error <= self.tolerance, f"results that should be equal differ by {error:.1e}.")

    def check_step(self) -> None:
        trial = self.trial
        cell = with_floats(trial.cell, trial.operands[0])  # a copy, in case it changes itself
        with self.expect("one step", needed=True):
            args = trial.first_arguments()
            carry, _ = result = cell(*args)
        with self.expect("carry types", needed=True):
            before, after = _types(args[0]), _types(carry)
            _require(before == after, f"{before} became {after}.")
        with self.expect("loop"):
            self.agree(result, result)
        with self.expect("purity"):
            self.agree(cell(*args), result)
        with self.expect("jit"):
            self.agree(trial.step(trial.operands[0], *args), result)
        with self.expect("batch axes"):
            rows = [trial.first_arguments(row % len(ROWS)) for row in range(7)]  # unlike most widths
            wanted = stacked([trial.step(trial.operands[0], *row) for row in rows])
            got = None
            with contextlib.suppress(Exception):  # a step that plainly takes one row is sound
                got = trial.step(trial.operands[0], *stacked(rows))
            if _types(got) == _types(wanted):
                self.agree(got, wanted)

    def check_sequences(self, implementations: Collection[str]) -> list[str]:
        trial = self.trial
        with self.expect("loop", needed=True):
            served = list(filter(trial.is_served_by, implementations))
            wanted = trial.looped(trial.operands)
        self.check_rows(wanted, wanted, " in a Python loop")
        cotangents, gradient = trial.noise(floats(wanted)), None

        def with_gradient(fun: Callable[[Any], Any], operands: Any) -> tuple[Any, Any]:
            if "gradients" in self.skip:
                return fun(operands), None
            _, pull_back, results = jax.vjp(lambda a: (floats(r := fun(a)), r), operands, has_aux=True)
            return results, pull_back(cotangents)[0]

        with self.expect("gradients", " in a Python loop"):
            _, gradient = with_gradient(trial.looped, trial.operands)
            self.agree(gradient, gradient)
        for name in served:
            where, scanned = f" on {name!r}", functools.partial(trial.scanned, implementation=name)
            run = jax.jit(functools.partial(with_gradient, scanned))
            with self.expect("loop", where, needed=True):
                results, its_gradient = run(trial.operands)
            self.check_rows(results, wanted, where)
            with self.expect("gradients", where):
                self.agree(its_gradient, gradient)
            with self.expect("row independence", where):
                self.agree(*(_later_rows(*run(operands)) for operands in (trial.spoiled(), trial.operands)))
        if served:
            self.check_transforms(served[0], cotangents, gradient)
        return served

    def check_rows(self, got: Any, wanted: Any, where: str) -> None:
        for row, name in enumerate(ROWS):
            with self.expect(name, where):
                self.agree(at(got[0], row), at(wanted[0], row))
        with self.expect("direction", where):
            self.agree(got[1], wanted[1])

    def check_transforms(self, implementation: str, cotangents: Any, gradient: Any) -> None:
        trial, tangents = self.trial, self.trial.noise(self.trial.operands)

        def scanned(operands: Any) -> Any:
            return trial.scanned(operands, implementation)

        def moved(by: float) -> Any:
            return jax.tree.map(lambda a, t: (a + by * t).astype(a.dtype), trial.operands, tangents)

        def difference(by: float) -> float:
            ahead, behind = (_products(floats(trial.looped(moved(d))), cotangents).sum() for d in (by, -by))
            return (ahead - behind) / (2 * by)

        def check_differences() -> None:  # kinks spoil long steps, and rounding short ones
            agrees = any(abs(difference(by) - slope) < 0.03 * scale for by in (1e-3, 1e-4, 1e-2, 1e-5))
            _require(agrees, "the gradient is not the slope of the values.")

        def check_jvp() -> None:
            forward = jax.jit(lambda *args: jax.jvp(lambda a: floats(scanned(a)), *args)[1])
            found = _products(forward((trial.operands,), (tangents,)), cotangents).sum()
            self.agree((found - slope) / scale, 0)

        def check_vmap() -> None:
            members = [trial.operands, moved(1e-2)]
            self.agree(jax.jit(jax.vmap(scanned))(stacked(members)), stacked([*map(trial.looped, members)]))

        checks = {"vmap": check_vmap} if jax.tree.leaves(tangents) else {}
        if gradient is not None:
            terms = _products(gradient, tangents)
            slope, scale = terms.sum(), max(float(np.linalg.norm(terms)), 1)
            checks = {"finite differences": check_differences, "jvp": check_jvp} | checks
        for name, check in checks.items():
            if name not in self.skip:
                with self.expect(name):
                    check()


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _numbers(a: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(a) if is_key(a) else a).astype(complex)


def _products(first: Any, second: Any) -> np.ndarray:
    """The terms of the inner product of two pytrees."""
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return np.hstack([0, *((_numbers(a) * _numbers(b)).real.ravel() for a, b in pairs)])


def _types(tree: Any) -> list[str]:
    return [f"{jnp.result_type(a)}{list(jnp.shape(a))}" for a in jax.tree.leaves(tree)]


def _later_rows(results: Any, gradient: Any) -> Any:
    """The results and the inputs' gradient of all rows but the first."""
    return at((results, gradient and gradient[1]), slice(1, None))
