"""The forward and backward pass of the fused op, around any set of bare convolutions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src import checks
from jaxops._src.backend.op import Arrays
from jaxops._src.conv import reference
from jaxops._src.conv.activations import Activation
from jaxops._src.conv.layout import Layout
from jaxops._src.conv.spec import ConvArgs, ConvSpec


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The steps that differ between implementations and platforms."""

    fused: Callable[[ConvSpec, ConvArgs], jax.Array]
    kernel_gradient: Callable[[ConvSpec, jax.Array, jax.Array], jax.Array]  # (image, features)
    epilogue_gradient: Callable[[ConvSpec, Any, jax.Array], tuple[jax.Array, jax.Array]]
    on_cpu: bool = True  # these need channels last
    swap_axes: Callable[[jax.Array], jax.Array] | None = None  # see `Layout`


def forward(kernels: Kernels, spec: ConvSpec, args: ConvArgs, wanted: Any) -> tuple[Arrays, Arrays]:
    """The output, and what tells the activation's slope: the output again, or its input."""
    layout, inner, args = _laid_out(kernels, spec, args)
    if spec.activation.output_tells_slope(spec.out_dtype):
        y = kept = layout.data_out(kernels.fused(inner, args))
        if wanted is not None and not kernels.on_cpu:
            # Or XLA rewrites the slope in terms of the activation's input, which unfuses it.
            y = kept = lax.optimization_barrier(y)
    else:
        wide = checks.accumulator_dtype(args.x.dtype, spec.out_dtype)
        narrow = wide if spec.out_dtype == jnp.int8 else spec.out_dtype
        # On an accelerator, a wider result would mean a wider convolution.
        dtype = wide if kernels.on_cpu else narrow
        inner = dataclasses.replace(inner, activation=Activation(), out_dtype=dtype)
        z = layout.data_out(kernels.fused(inner, args))
        y = reference.to_output(spec.activation(z.astype(wide)), spec.out_dtype)
        kept = z.astype(narrow)
    return (y,), () if wanted is None or spec.activation == Activation() else (kept,)


def backward(
    kernels: Kernels, spec: ConvSpec, args: ConvArgs, wanted: Any, saved: Arrays, dy: jax.Array
) -> ConvArgs:
    """The gradients that are wanted."""
    layout, inner, args = _laid_out(kernels, spec, args)
    kept = layout.data_in(saved[0]) if saved else None
    dz, dbias = kernels.epilogue_gradient(inner, kept, layout.data_in(dy))
    dx = dkernel = None
    if wanted.x:
        adjoint = dataclasses.replace(
            inner, transposed=not spec.transposed, activation=Activation(), out_dtype=args.x.dtype
        )
        dx = kernels.fused(adjoint, ConvArgs(dz, args.kernel, None, None))
    if wanted.kernel:
        image, features = (dz, args.x) if spec.transposed else (args.x, dz)
        dkernel = kernels.kernel_gradient(inner, image, features) * spec.scale
    dside = layout.data_out(dz * spec.side_scale)
    return ConvArgs(layout.data_out(dx), layout.kernel_out(dkernel), dbias, dside)


def epilogue_gradient(spec: ConvSpec, kept: Any, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The gradients of the activation's input and of the bias."""
    dz = dy.astype(checks.accumulator_dtype(dy.dtype))
    dz = dz if kept is None else spec.activation.backward(kept, dz)
    return dz, jnp.sum(dz, spec.other_axes)


def epilogue(spec: ConvSpec, total: jax.Array, args: ConvArgs) -> jax.Array:
    """Everything after the bare convolution, in `total`'s dtype."""
    z = reference.before_activation(spec, total, args)
    return reference.to_output(spec.activation(z), spec.out_dtype)


def _laid_out(
    kernels: Kernels, spec: ConvSpec, args: ConvArgs
) -> tuple[Layout, ConvSpec, ConvArgs]:
    layout = Layout(spec.channels_first and kernels.on_cpu, kernels.swap_axes)
    inner = dataclasses.replace(spec, channels_first=False) if layout.first else spec
    return layout, inner, layout.args_in(args)
