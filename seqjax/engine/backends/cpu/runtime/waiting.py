"""How a thread waits for another: it spins, then lets others run, then sleeps, which spares a CPU quota."""

from collections.abc import Callable

from seqjax.engine.backends.cpu.llvm import Function, Value

SPINS = 2000  # a few microseconds, as between two products
YIELDS = 2000  # on the order of a millisecond, beside which oversleeping costs little
NAP_MICROSECONDS = 30


def wait_while(code: Function, condition: Callable[[], Value]) -> None:
    rounds = code.variable(0)
    with code.while_(condition):
        rounds.add(1)
        with code.when(rounds.get() > SPINS):
            is_long = rounds.get() > SPINS + YIELDS
            with code.when(is_long):
                code.call("i32", "usleep", code.value(NAP_MICROSECONDS, "i32"))
            with code.when(is_long.equals(0)):
                code.call("i32", "sched_yield")
