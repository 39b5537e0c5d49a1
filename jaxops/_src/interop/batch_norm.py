"""Folding a trained batch normalisation into the convolution before it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src import checks
from jaxops._src.interop import arrays


def fold_batch_norm(
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    scale: ArrayLike | None,
    offset: ArrayLike | None,
    mean: ArrayLike,
    variance: ArrayLike,
    eps: float = 1e-5,
    channels_first: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The kernel and bias of one `conv` that also does a batch normalisation, for inference.

        scale * (conv(x, kernel, bias) - mean) / sqrt(variance + eps) + offset

    Args:
        kernel: That of `jaxops.conv`, not of `conv_transpose`, whose outputs lie on another axis.
            Like the other arrays, it may be a PyTorch tensor, or a Keras or Flax variable.
        bias: `[C_out]`, or None.
        scale: `[C_out]`: PyTorch's `weight`, Keras's `gamma`. None is 1.
        offset: `[C_out]`: PyTorch's `bias`, Keras's `beta`. None is 0.
        mean: The running mean, `[C_out]`.
        variance: The running variance, `[C_out]`.
        eps: That of the normalisation. Keras's default is 1e-3.
        channels_first: Whether `kernel` is `[C_out, C_in / groups, *window]`, as in PyTorch.

    Returns:
        The kernel, in its layout and dtype, and the bias, in its own dtype or else the kernel's.

    Example:
        >>> kernel, bias = jaxops.interop.fold_batch_norm(
        ...     jnp.ones((3, 1, 1)), scale=[4.0], offset=[1.0], mean=[3.0], variance=[4.0], eps=0
        ... )
        >>> kernel.ravel().tolist(), bias.tolist()
        ([2.0, 2.0, 2.0], [-5.0])
    """
    weights, eps = arrays.read("kernel", kernel), checks.as_float("eps", eps, 0)
    if not 3 <= weights.ndim <= 5:
        raise ValueError(
            f"kernel must have 1 to 3 spatial dimensions and two more, got shape {weights.shape}"
        )
    axis = 0 if checks.as_bool("channels_first", channels_first) else weights.ndim - 1
    given = {"bias": bias, "scale": scale, "offset": offset}
    given = {name: value for name, value in given.items() if value is not None}
    vectors = {
        name: arrays.read(name, value)
        for name, value in {**given, "mean": mean, "variance": variance}.items()
    }
    for name, vector in vectors.items():
        why = f"(one per output channel of kernel, with channels_first={channels_first})"
        arrays.check_shape(name, vector, (weights.shape[axis],), why)

    traced = any(isinstance(each, jax.core.Tracer) for each in (weights, *vectors.values()))
    wide = checks.accumulator_dtype(*(each.dtype for each in (weights, *vectors.values())))
    wide = jax.dtypes.canonicalize_dtype(wide) if traced else wide
    values = {name: vector.astype(wide) for name, vector in vectors.items()}
    spread = values["variance"] + eps
    if not traced and not np.all(spread > 0):
        raise ValueError("variance + eps must be positive; check that variance is not the mean")
    factor = values.get("scale", 1) / (jnp if traced else np).sqrt(spread)
    shift = (values.get("bias", 0) - values["mean"]) * factor + values.get("offset", 0)
    along_outputs = [-1 if at == axis else 1 for at in range(weights.ndim)]
    scaled = factor.reshape(along_outputs) * weights.astype(wide)
    bias_dtype = weights.dtype if bias is None else vectors["bias"].dtype
    return arrays.to_jax(scaled.astype(weights.dtype)), arrays.to_jax(shift.astype(bias_dtype))
