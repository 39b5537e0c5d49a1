"""Padding with the input's own values. It is done first, and leaves the op no padding to do."""

import jax
import jax.numpy as jnp

from jaxops._src import checks
from jaxops._src.conv.geometry import Dim
from jaxops._src.conv.spec import ConvSpec

_NUMPY_NAMES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
MODES = ("zeros", *_NUMPY_NAMES)


def check(mode: str, dims: tuple[Dim, ...] = ()) -> None:
    """Raises unless `mode` is known and `x` is long enough for it, by PyTorch's rules."""
    checks.check_choice("padding_mode", mode, MODES)
    for dim in dims:
        sizes = (dim.size, dim.low, dim.high)
        if mode == "zeros" or not all(isinstance(each, int) for each in sizes) or dim.out == 0:
            continue
        widest = max(dim.low, dim.high)
        needed = {"reflect": widest + 1, "replicate": 1, "circular": widest}[mode]
        if dim.size < needed:
            raise ValueError(
                f"padding_mode={mode!r} with padding {(dim.low, dim.high)} needs x to have a size "
                f"of at least {needed}, got {dim.size}; use less padding, or another padding_mode"
            )


def pad(spec: ConvSpec, mode: str, x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Pads `x`. With `lengths` each row is padded at its own end, as it would be alone."""
    dims = spec.geometry.dims
    if lengths is not None:
        places = _places(mode, dims[0], jnp.maximum(lengths, 1)[:, None])
        return jnp.take_along_axis(x, spec.over_channels(places), spec.time_axis, mode="clip")
    for axis, dim in enumerate(dims, spec.time_axis):
        if all(isinstance(each, int) for each in (dim.size, dim.low, dim.high)):
            widths = [(dim.low, dim.high) if at == axis else (0, 0) for at in range(x.ndim)]
            x = jnp.pad(x, widths, _NUMPY_NAMES[mode])
        else:  # `jnp.pad` cannot do these modes on symbolic sizes.
            x = jnp.take(x, _places(mode, dim, jnp.int32(dim.size))[0], axis, mode="clip")
    return x


def _places(mode: str, dim: Dim, length: jax.Array) -> jax.Array:
    """For each position of the padded row, the position of `x` that it copies."""
    at: jax.Array = jnp.arange(dim.low + dim.size + dim.high, dtype=jnp.int32)[None] - jnp.int32(
        dim.low
    )
    if mode == "replicate":
        return jnp.clip(at, 0, length - 1)
    if mode == "circular":
        return at % length
    period = jnp.maximum(2 * (length - 1), 1)
    return jnp.minimum(at % period, period - at % period)
