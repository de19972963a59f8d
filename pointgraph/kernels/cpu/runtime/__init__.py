"""What the CPU kernels are built on: vectors, compilation and threads."""
