"""The "xla" convolution: rewritten for a CPU, and left for cuDNN to fuse elsewhere."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src import checks
from jaxops._src.backend.target import Target
from jaxops._src.conv import bare, passes, transposing
from jaxops._src.conv.layout import Layout
from jaxops._src.conv.spec import ConvArgs, ConvSpec
from jaxops._src.conv.xla import formulations, integers


def for_target(target: Target) -> passes.Kernels:
    """The steps for this target."""
    return _CPU if target.platform == "cpu" else _ACCELERATOR


def _cpu_fused(spec: ConvSpec, args: ConvArgs) -> jax.Array:
    wide = checks.accumulator_dtype(args.x.dtype, args.kernel.dtype, spec.out_dtype)
    terms = spec.geometry.taps * args.x.shape[-1] // spec.geometry.groups
    if args.x.dtype == jnp.int8 and terms > integers.EXACT_IN_FLOAT32:
        exact = integers.transposed if spec.transposed else integers.forward
        total = exact(spec.geometry, args.x, args.kernel)
    else:
        convolve = formulations.transposed if spec.transposed else formulations.forward
        total = convolve(spec.geometry, args.x.astype(wide), args.kernel.astype(wide))
    return passes.epilogue(spec, total.astype(wide), args)


def _cpu_kernel_gradient(spec: ConvSpec, image: jax.Array, features: jax.Array) -> jax.Array:
    wide = checks.accumulator_dtype(image.dtype, features.dtype)
    return formulations.kernel_gradient(spec.geometry, image.astype(wide), features.astype(wide))


def _accelerator_fused(spec: ConvSpec, args: ConvArgs) -> jax.Array:
    if args.x.dtype == jnp.int8:
        return passes.epilogue(spec, _integer_total(spec, args), args)
    # cuDNN fuses only a pattern in one dtype, which it then computes in float32 or wider.
    result = jnp.float32 if spec.out_dtype == jnp.int8 else spec.out_dtype
    dtype = checks.common_dtype(args.kernel.dtype, result)
    operands = spec.geometry, args.x.astype(dtype), args.kernel.astype(dtype)
    convolve = bare.transposed if spec.transposed else bare.forward
    return passes.epilogue(spec, convolve(*operands, spec.precision, spec.channels_first), args)


def _integer_total(spec: ConvSpec, args: ConvArgs) -> jax.Array:
    wide = checks.accumulator_dtype(spec.out_dtype)
    if not spec.transposed:
        options = spec.precision, spec.channels_first, jnp.int32
        total = bare.forward(spec.geometry, args.x, args.kernel, *options)
        return total.astype(wide)

    def forward(geometry: Any, image: jax.Array, kernel: jax.Array) -> jax.Array:
        plain = dataclasses.replace(spec, geometry=geometry, transposed=False, channels_first=False)
        return _integer_total(plain, ConvArgs(image, kernel, None, None))

    # cuDNN has integer convolutions in the forward direction only.
    layout = Layout(spec.channels_first)
    x, kernel, _, _ = layout.args_in(args)
    return layout.data_out(transposing.by_phases(forward, spec.geometry, x, kernel, wide))


def _accelerator_kernel_gradient(
    spec: ConvSpec, image: jax.Array, features: jax.Array
) -> jax.Array:
    geometry, axis = spec.geometry, spec.channel_axis
    dtype = checks.common_dtype((features if spec.transposed else image).dtype, spec.out_dtype)
    sizes, window = (
        (image.shape[axis] // geometry.groups, features.shape[axis]),
        geometry.each("window"),
    )
    shape = (*sizes[::-1], *window) if spec.channels_first else (*window, *sizes)

    def forward(kernel: jax.Array) -> jax.Array:
        options = spec.precision, spec.channels_first
        return bare.forward(geometry, image.astype(dtype), kernel, *options)

    kernel = jax.ShapeDtypeStruct(shape, dtype)
    return jax.linear_transpose(forward, kernel)(features.astype(dtype))[0]


_CPU = passes.Kernels(_cpu_fused, _cpu_kernel_gradient, passes.epilogue_gradient)
_ACCELERATOR = passes.Kernels(
    _accelerator_fused, _accelerator_kernel_gradient, passes.epilogue_gradient, on_cpu=False
)
