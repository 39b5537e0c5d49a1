"""The definition of the fused convolution."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src import checks
from jaxops._src.backend.op import Arrays
from jaxops._src.conv import bare
from jaxops._src.conv.spec import ConvArgs, ConvSpec


def fused_conv(spec: ConvSpec, args: ConvArgs) -> Arrays:
    """One of lax's convolutions and the epilogue, all in float32 or wider."""
    wide = checks.accumulator_dtype(args.x.dtype, spec.out_dtype)
    exact = jnp.dtype(jnp.int32) if args.x.dtype == jnp.int8 else wide
    x, kernel = args.x.astype(exact), args.kernel.astype(exact)
    total = _convolve(spec, x, kernel)
    z = before_activation(spec, total.astype(wide), args)
    return (to_output(spec.activation.differentiable(z), spec.out_dtype),)


def _convolve(spec: ConvSpec, x: jax.Array, kernel: jax.Array) -> jax.Array:
    # Padding `x` itself keeps negative padding out of the derivatives of lax's convolution.
    geometry, first, gaps = spec.geometry, spec.channels_first, None
    if spec.transposed:
        kernel = bare.flipped(geometry, kernel, first)
        geometry, gaps = geometry.adjoint, geometry.each("stride")
    x, geometry = bare.padded(geometry, x, first, gaps)
    return bare.forward(geometry, x, kernel, spec.precision, first)


def before_activation(spec: ConvSpec, total: jax.Array, args: ConvArgs) -> jax.Array:
    """Scales and adds, in `total`'s dtype and in the order that XLA's cuDNN rewriter expects."""
    z = total if spec.scale == 1 else total * spec.scale
    if args.bias is not None:
        z += lax.broadcast_in_dim(args.bias.astype(z.dtype), z.shape, (spec.channel_axis,))
    if args.side_input is not None:
        side = args.side_input.astype(z.dtype)
        z += side if spec.side_scale == 1 else side * spec.side_scale
    return z


def to_output(y: jax.Array, dtype: Any) -> jax.Array:
    """Converts the result. int8 rounds half to even, and saturates."""
    return (jnp.clip(jnp.round(y), -128, 127) if dtype == jnp.int8 else y).astype(dtype)
