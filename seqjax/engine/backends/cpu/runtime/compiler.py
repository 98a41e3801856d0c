"""Compiles modules with LLVM, and makes a kernel's handler known to XLA."""

import ctypes
import functools
import hashlib
import re
import threading
from collections.abc import Iterable
from typing import Any, NoReturn

import jax

from seqjax.engine.backends.cpu.host import Target

_lock = threading.Lock()
_loaded: set[tuple[Target, str]] = set()
_registered: set[str] = set()


class BoundToProcess:
    """Kept with each executable that calls a kernel, so that it fails when saved, not when loaded."""

    def __reduce__(self) -> NoReturn:
        raise ValueError(
            "A serialized executable cannot hold seqjax's CPU kernels, whose code lives in this process, but "
            "this one calls some. To keep them, use JAX's persistent cache (`jax_compilation_cache_dir`). "
            "To save a program without them, use `jax.export`, or compile with SEQJAX_IMPLEMENTATION=xla."
        )


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def _machine(target: Target) -> Any:
    llvm_target = _llvm().Target.from_triple(target.triple)
    return llvm_target.create_target_machine(cpu=target.cpu, features=target.features, opt=2, jit=True)


@functools.cache
def _engine(target: Target) -> Any:
    """Owns the machine code. It lives as long as the process, as executables may point into it."""
    return _llvm().create_mcjit_compiler(_llvm().parse_assembly(""), _machine(target))


def _optimized(text: str, target: Target) -> Any:
    llvm, machine = _llvm(), _machine(target)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    passes = llvm.create_new_module_pass_manager()
    if hasattr(passes, "add_sroa_pass"):  # all that these loops need, in a tenth of a pipeline's time
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
    else:  # llvmlite 0.44
        passes = builder.getModulePassManager()
    passes.run(module, builder)
    return module


def assembly(text: str, target: Target) -> str:
    """A module's machine code as text. The target need not be this host."""
    with _lock:
        return _machine(target).emit_assembly(_optimized(text, target))


def load(modules: Iterable[str], function: str, target: Target) -> int:
    """Compiles those of the modules that are new, and returns the address of a function in them."""
    with _lock:
        engine = _engine(target)
        for text in modules:
            if (target, text) not in _loaded:
                engine.add_module(_optimized(text, target))
                _loaded.add((target, text))
        engine.finalize_object()
        return engine.get_function_address(function)


def register(kernel: str, libraries: Iterable[str], target: Target) -> str:
    """Compiles a kernel unless that is done already, and returns the name by which XLA calls it.

    The name is a hash of the code, so a program from JAX's persistent cache finds the right kernel.
    """
    name = "seqjax_" + hashlib.sha256(f"{target.name}\n{kernel}".encode()).hexdigest()[:32]
    renamed = re.sub(r"@(handler|prepare|run)\b", rf"@{name}_\1", kernel)
    handler = ctypes.CFUNCTYPE(None)(load([*libraries, renamed], f"{name}_handler", target))
    with _lock:
        if name not in _registered:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            _registered.add(name)
    return name
