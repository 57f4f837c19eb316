"""What code generation shares between the CPU and the GPU: a nest's body, and the scalar functions."""
