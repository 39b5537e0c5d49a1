"""The definition of the fused convolution."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src import checks
from jaxops._src.backend.op import Arrays
from jaxops._src.conv.geometry import Geometry
from jaxops._src.conv.spec import ConvArgs, ConvSpec


def fused_conv(spec: ConvSpec, args: ConvArgs) -> Arrays:
    """One of lax's convolutions and the epilogue, all in float32 or wider."""
    wide = checks.accumulator_dtype(args.x.dtype, spec.out_dtype)
    exact = jnp.dtype(jnp.int32) if args.x.dtype == jnp.int8 else wide
    x, kernel = args.x.astype(exact), args.kernel.astype(exact)
    total = (transposed if spec.transposed else forward)(
        spec.geometry, x, kernel, spec.precision, spec.channels_first
    )
    z = before_activation(spec, total.astype(wide), args)
    return (to_output(spec.activation.differentiable(z), spec.out_dtype),)


def forward(
    geometry: Geometry,
    image: jax.Array,
    kernel: jax.Array,
    precision: lax.Precision | None,
    channels_first: bool = False,
    **options: Any,
) -> jax.Array:
    """The bare convolution."""
    padding = geometry.padding
    if not all(isinstance(each, int) for pair in padding for each in pair):  # symbolic sizes
        gaps = options.pop("lhs_dilation", [1] * len(padding))
        spatial = [(*pair, gap - 1) for pair, gap in zip(padding, gaps, strict=True)]
        config = [(0, 0, 0)] * (1 + channels_first) + spatial + [(0, 0, 0)] * (not channels_first)
        image, padding = (
            lax.pad(image, jnp.zeros((), image.dtype), config),
            ((0, 0),) * len(padding),
        )
    space = "DHW"[: len(geometry.dims)]
    data = f"NC{space}" if channels_first else f"N{space}C"
    return lax.conv_general_dilated(
        image,
        kernel,
        geometry.each("stride"),
        padding,
        rhs_dilation=geometry.each("dilation"),
        dimension_numbers=(data, f"OI{space}" if channels_first else f"{space}IO", data),
        feature_group_count=geometry.groups,
        precision=precision,
        **options,
    )


def transposed(
    geometry: Geometry,
    features: jax.Array,
    kernel: jax.Array,
    precision: lax.Precision | None,
    channels_first: bool = False,
) -> jax.Array:
    """The adjoint of `forward`: zeros between the features, and the kernel flipped."""
    rank, groups = len(geometry.dims), geometry.groups
    kernel = kernel if channels_first else jnp.moveaxis(kernel, (-1, -2), (0, 1))
    kernel = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
    kernel = jnp.flip(lax.collapse(kernel, 0, 2), range(2, rank + 2))
    kernel = kernel if channels_first else jnp.moveaxis(kernel, (0, 1), (-1, -2))
    dims = tuple(
        dim._replace(
            stride=1,
            low=dim.span - 1 - dim.low,
            high=dim.size + dim.low - (dim.out - 1) * dim.stride - 1,
        )
        for dim in geometry.dims
    )
    flipped, gaps = Geometry(dims, groups), geometry.each("stride")
    return forward(flipped, features, kernel, precision, channels_first, lhs_dilation=gaps)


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
