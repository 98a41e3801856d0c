"""What all kernels share: the compiler, the entry point that XLA calls, and its threads."""
