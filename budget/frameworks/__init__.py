"""What a user's own loop needs of NumPy, PyTorch and JAX. None is imported before the user has."""
