"""The rotation with its k and v written into caches."""
