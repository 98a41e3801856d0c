"""What runs a loop: portable XLA operations, or a kernel for the device."""
