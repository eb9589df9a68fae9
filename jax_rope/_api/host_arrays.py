"""Reading the arguments of the functions that prepare positions on the host."""

import numpy as np

from jax_rope._base.checks import as_array, as_integers, concrete


def on_host(value: object, name: str) -> np.ndarray:
    array = concrete(as_array(value, name))
    if array is None:
        raise TypeError(f"{name} is traced, but these positions are made on the host; make them outside jit")
    return array


def host_integers(value: object, name: str) -> np.ndarray:
    """int64, which data pipelines also hand over as booleans or whole floats."""
    array = on_host(value, name)
    if array.dtype == bool or (array.dtype.kind == "f" and np.array_equal(array, np.floor(array))):
        array = np.clip(array.astype(np.float64), -(2**53), 2**53).astype(np.int64)
    return np.asarray(as_integers(array, name), np.int64)


def host_grids(grids: object, name: str) -> np.ndarray:
    """`[count, 3]`, all positive."""
    array = host_integers(() if grids is None else grids, name)
    if array.size == 0:
        return array.reshape(0, 3)
    if array.ndim != 2 or array.shape[1] != 3:
        raise ValueError(f"{name} must be [count, 3] (frames, rows, columns), got shape {array.shape}")
    if (empty := (array < 1).any(1)).any():
        raise ValueError(f"{name}[{empty.argmax()}] must be positive, got {array[empty.argmax()].tolist()}")
    return array
