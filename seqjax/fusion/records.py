"""What a plan is made for."""

from typing import NamedTuple

from seqjax.engine import Code
from seqjax.engine.internals import Atom, Var
from seqjax.engine.loop.step import Inputs, Outputs


class Target(NamedTuple):
    platform: str
    implementation: str | None


class Scan(NamedTuple):
    """The arguments of `code` are so many constants, then so many arrays of the carry, then the xs."""

    code: Code
    consts: int
    carry: int
    length: int
    reverse: bool

    @property
    def inputs(self) -> Inputs[Var]:
        jaxpr = self.code.jaxpr
        consts, rest = jaxpr.invars[: self.consts], jaxpr.invars[self.consts :]
        return Inputs([*jaxpr.constvars, *consts], [], rest[: self.carry], rest[self.carry :])

    @property
    def outputs(self) -> Outputs[Atom]:
        results = self.code.jaxpr.outvars
        return Outputs(results[: self.carry], results[self.carry :], [])
