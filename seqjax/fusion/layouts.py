"""What a jaxpr does with the xs and the ys of its scans, and so how those should lie in memory.

`lax.scan` wants time first, so most libraries transpose their batch before it and again after it. If the
kernel then takes the batch first, XLA drops those copies. A wrong guess costs a copy, never a wrong result.
"""

import collections
from typing import Any

from seqjax.engine import jaxprs
from seqjax.engine.internals import Equation, Var
from seqjax.engine.loop.work import byte_count
from seqjax.fusion.calls import ScanCall, call_of


class Layouts:
    """For the scans of one jaxpr, taken in order."""

    def __init__(self, jaxpr: Any) -> None:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        self._results = set(jaxprs.variables(jaxpr.outvars))
        self._batch_major = jaxprs.made_by(filter(_moves_time, jaxpr.eqns))
        self._readers: dict[Var, list[Equation]] = collections.defaultdict(list)
        for eqn in jaxpr.eqns:
            for var in jaxprs.variables(eqn.invars):
                self._readers[var].append(eqn)

    def is_time_major(self, call: ScanCall) -> bool:
        """Whether that takes fewer bytes to be copied. A scan that reads the ys follows this one's choice."""
        xs = jaxprs.variables(call.xs)
        transposed = [x for x in xs if x in self._batch_major]
        transposed += [y for y in call.ys if any(map(_moves_time, self._readers[y]))]
        direct = [x for x in xs if x not in self._batch_major]
        direct += [y for y in call.ys if y in self._results or any(map(_reads_in_place, self._readers[y]))]
        return byte_count(direct) > byte_count(transposed)

    def note(self, call: ScanCall, time_major: bool) -> None:
        """Records how the engine writes a scan's ys."""
        if not time_major:
            self._batch_major.update(call.ys)

    def only_reader(self, call: ScanCall) -> tuple[ScanCall, list[Var]] | None:
        """A later scan that alone reads some of the ys, and as its xs; and those ys."""
        private = [y for y in call.ys if len(self._readers[y]) == 1 and y not in self._results]
        scans = (self._readers[y][0] for y in private if self._readers[y][0].primitive.name == "scan")
        if (reader := next(map(call_of, scans), None)) is None:
            return None
        xs, others = jaxprs.variables(reader.xs), jaxprs.variables([*reader.consts, *reader.carry])
        read = [y for y in private if y in xs and y not in others]
        return (reader, read) if read else None


def _moves_time(eqn: Equation) -> bool:
    return eqn.primitive.name == "transpose" and eqn.params["permutation"][0] != 0


def _reads_in_place(eqn: Equation) -> bool:
    return eqn.primitive.name != "scan" and not _moves_time(eqn)
