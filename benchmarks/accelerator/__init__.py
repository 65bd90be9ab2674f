"""The checks and benchmarks that need only JAX or PyTorch. See `__main__`."""
