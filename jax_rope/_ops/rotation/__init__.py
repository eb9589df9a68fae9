"""The norm and the rotation: forward, backward and in `jax.numpy`."""
