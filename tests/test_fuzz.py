"""Random steps: a slice of the fuzzer's seeds, and evidence that it notices faults."""

import pathlib

import fuzz
import pytest
import random_steps

# A worker with a fault for each of the seeds 4 to 6. A float read and then thrown away changes no result.
FAULTY_WORKER = f"""
import sys
sys.path.insert(0, {str(pathlib.Path(__file__).parent)!r})
import fuzz
from seqjax.engine.backends.cpu.codegen import arithmetic, kernel

def touch(pointer):
    pointer.code.do(f"load volatile float, {{pointer}}")

def read_before_an_operand(part):
    touch(next(iter(part.externals.values())).start + -1)

def read_past_the_scratch(part):
    scratch = part.frame.workspaces()
    touch(scratch.data + scratch.dims[0] * scratch.dims[1])

def multiply_wrongly(part):
    arithmetic._FLOATING["mul"] = lambda a, b: a * b * 1.002

fault = [read_before_an_operand, read_past_the_scratch, multiply_wrongly][int(sys.argv[1]) - 4]
emit = kernel._Part.emit
kernel._Part.emit = lambda part, zeroed: (fault(part), emit(part, zeroed))
fuzz.main()
"""


def test_a_slice_of_the_seeds():
    assert fuzz.run_in_subprocesses(range(16)) == ["ok"] * 16


def test_planted_faults_are_caught_and_the_run_goes_on():
    *overruns, mismatch = fuzz.run_in_subprocesses(range(4, 7), ["-c", FAULTY_WORKER])
    assert len(overruns) == 2 and set(overruns) <= {"FAILED with SIGSEGV", "FAILED with SIGBUS"}
    assert mismatch == "FAILED with AssertionError"


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("seed", range(4))
def test_the_portable_loop(seed):
    random_steps.check(seed, ["xla"])
