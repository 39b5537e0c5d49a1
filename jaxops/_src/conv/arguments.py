"""Checking the arguments of a convolution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._src import checks
from jaxops._src.conv import geometry
from jaxops._src.conv.activations import Activation
from jaxops._src.conv.cudnn.activation_mode import ActivationMode, as_activation_mode
from jaxops._src.conv.cudnn.config import CudnnConvBackendConfig
from jaxops._src.conv.spec import ConvArgs, ConvSpec

_LEAK = 0.01  # of "leaky_relu" by name, as in jax.nn and PyTorch


def check_call(given: Any, options: dict[str, Any], transposed: bool) -> tuple[ConvSpec, ConvArgs]:
    """Returns the description of a call and its arrays, or raises."""
    x, kernel, dtype = _check_operands(given.x, given.kernel)
    first = checks.as_bool("channels_first", options["channels_first"])
    groups = checks.as_int("groups", options["groups"], 1)
    _check_channels(x.shape, kernel.shape, groups, first, transposed)
    sizes, window = (x.shape[2:], kernel.shape[2:]) if first else (x.shape[1:-1], kernel.shape[:-2])
    config = _check_config(options, has_side_input=given.side_input is not None)
    spec = ConvSpec(
        geometry.Geometry(geometry.resolve(sizes, window, options, transposed), groups),
        transposed,
        first,
        _check_precision(options["precision"], config),
        _check_out_dtype(options["out_dtype"], dtype),
        config.conv_result_scale,
        config.side_input_scale,
        _check_activation(config, options["activation_bound"]),
    )
    shape = output_shape(spec, x, kernel)
    bias = _check_addend("bias", given.bias, (shape[spec.channel_axis],), "one per output channel")
    side_input = _check_addend("side_input", given.side_input, shape, "that of the output")
    return spec, ConvArgs(x, kernel, bias, side_input)


def output_shape(spec: ConvSpec, x: jax.Array, kernel: jax.Array) -> tuple[int, ...]:
    """The shape of `y`."""
    _, channels = _channels(
        kernel.shape, spec.geometry.groups, spec.channels_first, spec.transposed
    )
    sizes = spec.geometry.each("size" if spec.transposed else "out")
    return (x.shape[0], channels, *sizes) if spec.channels_first else (x.shape[0], *sizes, channels)


def _check_operands(x: Any, kernel: Any) -> tuple[jax.Array, jax.Array, np.dtype]:
    quantised = [getattr(each, "dtype", None) == np.int8 for each in (x, kernel)]
    if any(quantised) and not all(quantised):
        raise TypeError("x and kernel must both be int8 or both be floating; convert one of them")
    convert = checks.as_array if all(quantised) else checks.as_float_array
    x, kernel = convert("x", x), convert("kernel", kernel)
    if not 3 <= x.ndim <= 5 or kernel.ndim != x.ndim:
        fix = "; add a batch axis with x[None]" if kernel.ndim == x.ndim + 1 else ""
        raise ValueError(
            "x and kernel must have the same rank: 1 to 3 spatial dimensions and two more; "
            f"got shapes {x.shape} and {kernel.shape}{fix}"
        )
    if 0 in kernel.shape:
        raise ValueError(f"kernel must not be empty, got shape {kernel.shape}")
    return x, kernel, checks.common_dtype(x.dtype, kernel.dtype)


def _channels(kernel: Any, groups: int, first: bool, transposed: bool) -> tuple[int, int]:
    """The channels that a kernel of this shape reads and writes."""
    features, per_group = kernel[:2] if first else kernel[:-3:-1]
    return (features, per_group * groups) if transposed else (per_group * groups, features)


def _check_channels(x: Any, kernel: Any, groups: int, first: bool, transposed: bool) -> None:
    def misfit(first: bool) -> str | None:
        has, features = (x[1], kernel[0]) if first else (x[-1], kernel[-1])
        reads, _ = _channels(kernel, groups, first, transposed)
        if has != reads:
            return f"x has {has} channels, but kernel reads {reads} with groups={groups}"
        return f"groups={groups} does not divide {features} channels" if features % groups else None

    if problem := misfit(first):
        names = ("C_out", "C_in") if transposed else ("C_in", "C_out")
        layouts = f"[N, *spatial, C_in] and [*window, {names[0]} / groups, {names[1]}]"
        if first:
            layouts = f"[N, C_in, *spatial] and [{names[1]}, {names[0]} / groups, *window]"
        fix = "" if misfit(not first) else f"; they would fit with channels_first={not first}"
        raise ValueError(f"{problem}: x and kernel must be {layouts}, got {x} and {kernel}{fix}")


def _check_config(options: dict[str, Any], has_side_input: bool) -> CudnnConvBackendConfig:
    config, activation = options["config"], options["activation"]
    if config is None:
        mode = ActivationMode.NONE
        if activation is not None:
            mode = as_activation_mode("activation", activation)
        return CudnnConvBackendConfig(
            activation_mode=mode, side_input_scale=float(has_side_input), leakyrelu_alpha=_LEAK
        )
    if not isinstance(config, CudnnConvBackendConfig):
        raise TypeError(f"config must be a CudnnConvBackendConfig, got {type(config).__name__}")
    if activation is not None:
        raise ValueError("pass config or activation, not both; config has an activation_mode")
    if config.conv_result_scale == 0:
        raise ValueError("config.conv_result_scale is 0, which would drop the convolution; set it")
    if has_side_input and config.side_input_scale == 0:
        raise ValueError("config.side_input_scale is 0, which would drop side_input; set it")
    if config.side_input_scale != 0 and not has_side_input:
        raise ValueError(
            f"config.side_input_scale is {config.side_input_scale}, but there is no side_input; "
            "pass one, or set the scale to 0"
        )
    for name in ("serialized_graph", "reordered_int8_nchw_vect"):
        if getattr(config, name):
            raise ValueError(f"config.{name} describes work that only cuDNN can do; clear it")
    for name in ("conv_result_scale", "side_input_scale", "leakyrelu_alpha"):
        checks.as_float(f"config.{name}", getattr(config, name))
    return config


def _check_activation(config: CudnnConvBackendConfig, bound: Any) -> Activation:
    mode = config.activation_mode
    if mode in (ActivationMode.RELU_X, ActivationMode.BAND_PASS):
        if bound is None:
            raise ValueError(f"activation {mode.name} needs its X: pass activation_bound")
        return Activation(mode.name.lower(), checks.as_float("activation_bound", bound, 0))
    if bound is not None:
        raise ValueError(
            f"activation_bound is for RELU_X and BAND_PASS, not {mode.name}; remove it"
        )
    return Activation(
        mode.name.lower(), config.leakyrelu_alpha if mode == ActivationMode.LEAKY_RELU else 0.0
    )


def _check_precision(precision: Any, config: CudnnConvBackendConfig) -> lax.Precision | None:
    resolved = checks.as_precision(precision)
    if config.tensor_ops_enabled:
        return resolved
    if precision is not None and resolved != lax.Precision.HIGHEST:
        raise ValueError(
            f"precision={precision!r} contradicts config.tensor_ops_enabled=False, which asks "
            "for 'highest'; remove one of them"
        )
    return lax.Precision.HIGHEST


def _check_out_dtype(out_dtype: Any, dtype: np.dtype) -> np.dtype:
    if out_dtype is None:
        return np.dtype(np.float32) if dtype == np.int8 else dtype
    allowed = [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64] + [jnp.int8] * (
        dtype == np.int8
    )
    try:
        result = jax.dtypes.canonicalize_dtype(out_dtype)
    except TypeError:
        result = None
    if result is None or result not in allowed:
        raise TypeError(f"out_dtype must be floating, or int8 for int8 input; got {out_dtype!r}")
    return result


def _check_addend(name: str, value: Any, shape: tuple[int, ...], meaning: str) -> jax.Array | None:
    if value is None:
        return None
    array = checks.as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.signedinteger):
        array = checks.as_float_array(name, array)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} ({meaning}), got {array.shape}")
    return array
