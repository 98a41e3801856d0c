"""Guesses whether a scan's arrays lie time-major in memory.

`lax.scan` wants time first, so most libraries transpose their batch before it and again after it. If the
kernel then takes the batch first, XLA drops those copies. A wrong guess costs a copy, never a wrong result.
"""

import collections
from typing import Any

from seqjax.engine import internals, jaxprs
from seqjax.engine.internals import Equation, Var
from seqjax.engine.loop.work import byte_count


class Layouts:
    """For the scans of one jaxpr, taken in order."""

    def __init__(self, jaxpr: Any) -> None:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        live, _ = jaxprs.needed(jaxpr.eqns, jaxpr.outvars)
        self._results = set(jaxprs.variables(jaxpr.outvars))
        self._batch_major = jaxprs.made_by(filter(_moves_time, live))
        self._readers: dict[Var, list[Equation]] = collections.defaultdict(list)
        for eqn in live:
            for var in jaxprs.variables(eqn.invars):
                self._readers[var].append(eqn)

    def is_time_major(self, scan: Equation) -> bool:
        """Whether that takes fewer bytes to be copied. A scan that reads the ys follows this one's choice."""
        consts, carry = internals.scan_operand_counts(scan)
        xs, ys = jaxprs.variables(scan.invars[consts + carry :]), scan.outvars[carry:]
        transposed = [x for x in xs if x in self._batch_major]
        transposed += [y for y in ys if any(map(_moves_time, self._readers[y]))]
        direct = [x for x in xs if x not in self._batch_major]
        direct += [y for y in ys if y in self._results or any(map(_reads_in_place, self._readers[y]))]
        return byte_count(direct) > byte_count(transposed)

    def note(self, scan: Equation, time_major: bool) -> None:
        """Records how the engine writes a scan's ys."""
        if not time_major:
            self._batch_major.update(scan.outvars)


def _moves_time(eqn: Equation) -> bool:
    return eqn.primitive.name == "transpose" and eqn.params["permutation"][0] != 0


def _reads_in_place(eqn: Equation) -> bool:
    return eqn.primitive.name != "scan" and not _moves_time(eqn)
