"""Moving between PyTorch's layout and channels last, which the CPU code works in."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.conv.spec import ConvArgs, ConvSpec


def data_in(spec: ConvSpec, array: Any) -> Any:
    """An image or features, or None, to channels last."""
    return jnp.moveaxis(array, 1, -1) if spec.channels_first and array is not None else array


def data_out(spec: ConvSpec, array: Any) -> Any:
    """Undoes `data_in`."""
    return jnp.moveaxis(array, -1, 1) if spec.channels_first and array is not None else array


def kernel_out(spec: ConvSpec, kernel: Any) -> Any:
    """A kernel, or None, from `[*window, in, out]` to the caller's layout."""
    return (
        jnp.moveaxis(kernel, (-1, -2), (0, 1))
        if spec.channels_first and kernel is not None
        else kernel
    )


def args_in(spec: ConvSpec, args: ConvArgs) -> ConvArgs:
    """All arguments to channels last."""
    kernel: jax.Array = args.kernel
    kernel = jnp.moveaxis(kernel, (0, 1), (-1, -2)) if spec.channels_first else kernel
    return ConvArgs(data_in(spec, args.x), kernel, args.bias, data_in(spec, args.side_input))
