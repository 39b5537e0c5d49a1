"""The convolution on the C++ kernels (cpu/conv/). Channels last, apart from `_has_planes`."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.backend.target import Target
from jaxops._src.conv import passes, transposing
from jaxops._src.conv.activations import Activation
from jaxops._src.conv.geometry import Dim, Geometry
from jaxops._src.conv.spec import ConvArgs, ConvSpec, Sequences
from jaxops._src.cpu import library

# Activation::Kind in cpu/math/epilogue.h, where 1 clamps.
_KINDS = {"none": 0, "leaky_relu": 2, "elu": 3, "sigmoid": 4, "tanh": 5}
_KINDS |= {"silu": 6, "gelu_tanh": 7, "hardswish": 8}
_FEWEST_TO_WIDEN = 256
_WIDEST_IN_PLANES = 256  # Planes::kWidest
_SHORTEST_ROW = 32  # Below this, two transposes cost less than the work per row.
_FEW_FRAMES, _LARGE_KERNEL = 8, 4096


def lacks(spec: ConvSpec, target: Target, args: ConvArgs) -> str | None:
    """The kernels compute in float32, to which half precision is widened."""
    for dtype in (args.x.dtype, spec.out_dtype):
        if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            return f"{dtype} (it computes in float32)"
    return None


def slower(spec: ConvSpec, target: Target, args: ConvArgs) -> str | None:
    """The kernels first pack the weights and widen half precision, which a small call feels."""
    dims = spec.geometry.dims
    frames = len(dims) == 1 and not spec.transposed and args.x.shape[0] * dims[0].out <= _FEW_FRAMES
    if frames and args.kernel.size >= _LARGE_KERNEL:
        return "so few frames do not repay packing the kernel"
    if args.x.dtype != jnp.float32 and args.x.size * spec.geometry.taps < _FEWEST_TO_WIDEN:
        return f"converting so little {args.x.dtype} costs more than the kernel saves"
    return None


def for_call(spec: ConvSpec, target: Target, args: ConvArgs) -> passes.Kernels:
    """The steps for this call."""
    return _CHANNELS_FIRST if _has_planes(spec, args) else _CHANNELS_LAST


def _has_planes(spec: ConvSpec, args: ConvArgs) -> bool:
    """Whether cpu/conv/planes.h can take a channels-first call as it lies, with rows that pay."""
    dims = spec.geometry.dims
    plain = all(dim.stride == 1 and dim.window * dim.dilation <= _WIDEST_IN_PLANES for dim in dims)
    whole = all(each is None for each in (*args.source, *args.result))
    depthwise = spec.channels_first and spec.group_sizes(args.kernel) == (1, 1)
    return depthwise and plain and whole and len(dims) < 3 and dims[-1].out >= _SHORTEST_ROW


def _widened(spec: ConvSpec, args: ConvArgs) -> jax.Array:
    x, kernel, bias, side = jax.tree.map(lambda array: array.astype(jnp.float32), args[:4])
    side = None if side is None else jnp.broadcast_to(side, spec.output_shape(x, kernel))
    args = ConvArgs(x, kernel, bias, side, args.source, args.result)
    if spec.activation.name == "gelu_exact":  # The kernels have no error function.
        return passes.activated(spec, _fused(spec.without_activation(x.dtype), args), args)
    return _fused(dataclasses.replace(spec, out_dtype=x.dtype), args).astype(spec.out_dtype)


def _fused(spec: ConvSpec, args: ConvArgs) -> jax.Array:
    if spec.channels_first:
        return _call(spec, args, _sizes_as_planes(spec, args.x))
    geometry, x, kernel = spec.geometry, args.x, args.kernel
    channels = kernel.shape[-2] * geometry.groups, kernel.shape[-1]

    def bare_transposed(geometry: Geometry, features: jax.Array, kernel: jax.Array) -> jax.Array:
        bare = ConvSpec(geometry, True, False, spec.precision, spec.out_dtype)
        segments = Sequences(segments=args.result.segments)
        return _fused(bare, ConvArgs(features, kernel, None, None, args.source, segments))

    packed = args.source.segments is not None
    if spec.transposed and not packed and transposing.suits_overlap_add(geometry, kernel):
        total = transposing.by_overlap_add(bare_transposed, geometry, x, kernel)
        return passes.epilogue(spec, total, args)
    if copies := _small_multiplier(geometry, *channels):
        depthwise = _with_groups(spec, channels[1])
        if not spec.transposed:
            return _fused(depthwise, args._replace(x=jnp.repeat(x, copies, axis=-1)))
        each = bare_transposed(depthwise.geometry, x, kernel)
        total = functools.reduce(jnp.add, (each[..., at::copies] for at in range(copies)))
        return passes.epilogue(spec, total, args)
    return _call(spec, args, _sizes(spec, x.shape[0], *channels))


def _call(spec: ConvSpec, args: ConvArgs, sizes: dict[str, int]) -> jax.Array:
    constants = {
        **sizes,
        **_activation(spec.activation),
        "transposed": spec.transposed,
        "scale": spec.scale,
        "side_scale": spec.side_scale,
    }
    arguments = [*args[:4], *_sequences(args)]
    y: jax.Array = library.call(
        "conv", [spec.output_shape(args.x, args.kernel)], arguments, constants
    )[0]
    return y


def _kernel_gradient(spec: ConvSpec, args: ConvArgs, dz: jax.Array) -> jax.Array:
    x = args.x.astype(jnp.float32)
    image, features = (dz, x) if spec.transposed else (x, dz)
    copies = _small_multiplier(spec.geometry, image.shape[-1], features.shape[-1])
    if copies and not spec.channels_first:
        spec, image = _with_groups(spec, features.shape[-1]), jnp.repeat(image, copies, -1)
    sizes = (
        _sizes_as_planes(spec, x)
        if spec.channels_first
        else _sizes(spec, image.shape[0], image.shape[-1], features.shape[-1])
    )
    arguments = [image, features, *_sequences(args)]
    found: list[jax.Array] = library.call(
        "conv_kernel_gradient", [args.kernel.shape], arguments, sizes
    )
    return found[0]


def _sequences(args: ConvArgs) -> list[jax.Array | None]:
    """The last four arguments of a kernel, which most calls leave off."""
    arrays = [*args.source, *args.result]
    return arrays if any(each is not None for each in arrays) else []


def _small_multiplier(geometry: Geometry, inputs: int, outputs: int) -> int:
    """A depthwise multiplier too small to fill a vector, or 0. Repeating the image makes it 1."""
    return (
        outputs // inputs
        if geometry.groups == inputs and 1 < outputs // inputs <= 8 < outputs
        else 0
    )


def _with_groups(spec: ConvSpec, groups: int) -> ConvSpec:
    return dataclasses.replace(spec, geometry=Geometry(spec.geometry.dims, groups))


def _swap_axes(array: jax.Array) -> jax.Array:
    if array.dtype != jnp.float32:
        return array.mT
    sizes = dict(zip(("batch", "rows", "columns"), array.shape, strict=True))
    swapped: jax.Array = library.call("conv_swap_axes", [array.mT.shape], [array], sizes)[0]
    return swapped


def _epilogue_gradient(
    spec: ConvSpec, y: jax.Array | None, dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    if y is not None and y.dtype != jnp.float32:  # XLA does this as it widens.
        dy, y = spec.activation.gradient_from_output(y, dy), None
    activation = _activation(Activation() if y is None else spec.activation)
    pixels, channels = math.prod(dy.shape[:-1]), dy.shape[-1]
    joined = (
        math.gcd(pixels, 16) if channels < 8 else 1
    )  # pixels, so that few channels fill vectors
    results = [None if y is None else dy.shape, (joined * channels,)]
    constants = {"pixels": pixels // joined, "channels": joined * channels, **activation}
    dz, dbias = library.call("conv_epilogue_gradient", results, [dy, y], constants)
    return dy if dz is None else dz, dbias.reshape(joined, channels).sum(0)


def _activation(activation: Activation) -> dict[str, float]:
    a, b = activation.bounds or (activation.parameter, 0.0)
    kind = 1 if activation.bounds else _KINDS[activation.name]
    return {"activation": kind, "activation_a": a, "activation_b": b}


def _sizes_as_planes(spec: ConvSpec, x: jax.Array) -> dict[str, int]:
    """Each channel as an image of its own."""
    return _sizes(_with_groups(spec, 1), x.shape[0] * x.shape[1], 1, 1)


def _sizes(spec: ConvSpec, batch: int, inputs: int, outputs: int) -> dict[str, int]:
    """`Convolution` in cpu/conv/convolution.h, which always has three dimensions."""
    dims = (Dim(1, 1), Dim(1, 1), *spec.geometry.dims)[-3:]
    fields = ("size", "out", "window", "stride", "dilation", "low")
    return {
        "batch": batch,
        "groups": spec.geometry.groups,
        "inputs": inputs,
        "outputs": outputs,
        "exact": spec.precision == lax.Precision.HIGHEST,
        **{f"{name}{at}": getattr(dim, name) for at, dim in enumerate(dims) for name in fields},
    }


_CHANNELS_LAST = passes.Kernels(_widened, _kernel_gradient, _epilogue_gradient, _swap_axes)
_CHANNELS_FIRST = passes.Kernels(_widened, _kernel_gradient)
