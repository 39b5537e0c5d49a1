"""From checked arguments to a convolution's result."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxops._src import checks
from jaxops._src.backend import choice, dispatch, sharding
from jaxops._src.conv import arguments, passes
from jaxops._src.conv.op import CONV
from jaxops._src.conv.spec import ConvArgs, ConvSpec


def checked(given: Any, options: dict[str, Any], transposed: bool) -> jax.Array:
    """Checks a call, then runs it."""
    choice.check_name(CONV, options["implementation"])
    spec, args = arguments.check_call(ConvArgs(*given), options, transposed)
    return _run(spec, options["implementation"], args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(spec: ConvSpec, implementation: str | None, args: ConvArgs) -> jax.Array:
    shape = arguments.output_shape(spec, args.x, args.kernel)

    def compute(args: ConvArgs) -> jax.Array:
        dtype = checks.common_dtype(args.x.dtype, args.kernel.dtype)
        wide = checks.accumulator_dtype(dtype, spec.out_dtype)
        if args.x.size == 0 or math.prod(shape) == 0:
            return passes.epilogue(spec, jnp.zeros_like(args.x, wide, shape), args)
        args = args._replace(x=args.x.astype(dtype), kernel=args.kernel.astype(dtype))
        return dispatch.apply(CONV, spec, args, implementation)[0]

    return sharding.on_automatic_axes(compute, (args,), _output_spec(spec, args, shape))


def _output_spec(spec: ConvSpec, args: ConvArgs, shape: tuple[int, ...]) -> PartitionSpec:
    """`x`'s sharding wherever its size is kept, and otherwise the kernel's for the channels."""
    sizes = zip(sharding.axes_of(args.x), args.x.shape, shape, strict=True)
    axes = [names if before == after else None for names, before, after in sizes]
    written = (1 if spec.transposed else 0) if spec.channels_first else -1 - spec.transposed
    axes[spec.channel_axis] = None
    names = sharding.axes_of(args.kernel)[written]
    if not set(jax.tree.leaves(names)) & set(jax.tree.leaves(axes)):
        axes[spec.channel_axis] = names
    return PartitionSpec(*axes)
