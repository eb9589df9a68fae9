"""The rotation with the matmuls before it: in one kernel, or by XLA."""
