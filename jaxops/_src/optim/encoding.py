"""One state array in a record: integers, float32, float64, or planes of 16 bits.

Plane 0 is the upper half of each float32, which is a bfloat16. Plane 1, if present, is the lower
half. They are stored as uint16, which every serializer knows. float16 would not do, even with a
scale for the whole array: each element needs the range of float32.
"""

import jax.numpy as jnp
import numpy as np


def encode(name: str, array: np.ndarray, precision: str, *, exact: bool = False) -> np.ndarray:
    """A new array that stores `array`. With `exact`, half precision keeps both planes."""
    if array.dtype.kind == "i":
        return array.copy()
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if precision == "double":
        return array.astype(np.float64)
    if array.dtype == jnp.bfloat16:
        return array.view(np.uint16)[None].copy()
    if precision == "full":
        return array.copy()

    finite = np.isfinite(array)
    if np.any(finite & (np.abs(array) > np.finfo(np.float32).max)):
        raise ValueError(f"{name} has values beyond the range of float32; use precision='full'")
    single = array.astype(np.float32)
    if exact:
        bits = single.view(np.uint32)
        return np.stack([bits >> 16, bits & 0xFFFF]).astype(np.uint16)
    largest = np.float32(jnp.finfo(jnp.bfloat16).max)  # above it, rounding would give infinity
    single = np.where(finite, np.clip(single, -largest, largest), single)
    return single.astype(jnp.bfloat16).view(np.uint16)[None]


def fits(stored: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> bool:
    """Whether `stored` has a shape that `encode` gives an array of this dtype and shape."""
    shape += (2,) * (dtype.kind == "c")
    return stored.shape in ([(1, *shape), (2, *shape)] if stored.dtype == np.uint16 else [shape])


def decode(stored: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A new array of `dtype` with the values that `encode` stored."""
    if stored.dtype == np.uint16:
        planes = stored.astype(np.uint32)
        bits = planes[:1] << 16
        if len(planes) == 2:
            bits |= planes[1:]
        stored = bits.view(np.float32)[0, ...]
    if dtype.kind == "c":
        return stored.astype(np.finfo(dtype).dtype, order="C").view(dtype)[..., 0]
    return stored.astype(dtype)


def mean_needs_exact(mean: np.ndarray, variance: np.ndarray) -> bool:
    """Whether 16 bits are too few for the mean gradient of a centered optimizer.

    The next step squares `gradient - mean`, and rounding moves the mean by up to `mean / 256`.
    While the mean is within four standard deviations of 0, that is at most 1/64 of a deviation.
    With a steadier gradient, the error could outweigh the variance itself.
    """
    if variance.dtype.kind == "c":
        return mean_needs_exact(mean.real, variance.real) or mean_needs_exact(
            mean.imag, variance.imag
        )
    return bool(np.any(np.abs(mean).astype(float) > 4 * np.sqrt(variance.astype(float))))
