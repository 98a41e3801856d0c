"""Compiling for programs that may run only once."""

import functools

import jax

# XLA leaves its own loops unoptimised, and compiles in under half the time. The arithmetic is in seqjax's
# kernels and in matrix products, which this does not touch.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
