"""The two public convolutions."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.conv import run
from jaxops._src.conv.cudnn.activation_mode import ActivationMode
from jaxops._src.conv.cudnn.config import CudnnConvBackendConfig

Padding = str | int | Sequence[int | tuple[int, int]]


def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    side_input: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = "SAME",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    activation: str | ActivationMode | None = None,
    activation_bound: float | None = None,
    config: CudnnConvBackendConfig | None = None,
    channels_first: bool = False,
    out_dtype: DTypeLike | None = None,
    precision: jax.lax.Precision | str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """A convolution in 1, 2 or 3 dimensions, fused with its bias, side input and activation.

        y = activation(conv_result_scale * conv(x, kernel) + side_input_scale * side_input + bias)

    As in other deep-learning libraries, the kernel is not flipped.

    Args:
        x: `[N, *spatial, C_in]`, floating or int8.
        kernel: `[*window, C_in / groups, C_out]`, floating or int8.
        bias: `[C_out]`.
        side_input: Shaped like the result, such as a residual connection.
        stride: One integer, or one per spatial dimension.
        padding: `"SAME"`, `"SAME_LOWER"`, `"VALID"`, `"CAUSAL"`, an integer, or one integer or
            `(low, high)` pair per dimension.
        dilation: Of the kernel; as `stride`.
        groups: Independent groups of channels; `C_in` of them make it depthwise.
        activation: An `ActivationMode` or its name: `"relu"`, `"relu6"`, `"relu_x"`,
            `"band_pass"`, `"leaky_relu"` (slope 0.01), `"elu"`, `"sigmoid"`, `"tanh"`,
            `"gelu_exact"`.
        activation_bound: The X of `"relu_x"` and `"band_pass"`.
        config: Gives the activation and both scales, which are otherwise 1.
        channels_first: PyTorch's layout: `[N, C_in, *spatial]`, `[C_out, C_in / groups, *window]`.
        out_dtype: By default that of `x` and `kernel`. int8 input accumulates in int32 and
            gives float32, or rounds and saturates with `out_dtype=jnp.int8`.
        precision: In both passes. `"highest"` rules out TF32 and Winograd's method.
        implementation: None for the fastest, or `"reference"`, `"xla"`, `"native"`.

    Returns:
        `[N, *spatial_out, C_out]`, or channels first.

    Example:
        >>> x, kernel = jnp.ones((2, 8, 8, 3)), jnp.ones((3, 3, 3, 16))
        >>> y = jaxops.conv(x, kernel, jnp.zeros(16), stride=2, activation="relu6")
        >>> y.shape, float(y.max())
        ((2, 4, 4, 16), 6.0)
    """
    options = dict(locals(), output_padding=0)
    return run.checked((x, kernel, bias, side_input), options, transposed=False)


def conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    side_input: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = "SAME",
    output_padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    activation: str | ActivationMode | None = None,
    activation_bound: float | None = None,
    config: CudnnConvBackendConfig | None = None,
    channels_first: bool = False,
    out_dtype: DTypeLike | None = None,
    precision: jax.lax.Precision | str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The adjoint of `conv` with the same kernel array, fused in the same way.

    Each output size is `size * stride` under `"SAME"` and `"SAME_LOWER"`, and otherwise

        (size - 1) * stride + (window - 1) * dilation + 1 - low - high + output_padding

    The options not listed here are those of `conv`.

    Args:
        x: `[N, *spatial, C_in]`.
        kernel: `[*window, C_out / groups, C_in]`. With `channels_first` it is
            `[C_in, C_out / groups, *window]`: PyTorch's weight, as it is.
        output_padding: Extra positions at the high end, less than the stride or the dilation.

    Example:
        >>> jaxops.conv_transpose(jnp.ones((2, 8, 16)), jnp.ones((4, 3, 16)), stride=2).shape
        (2, 16, 3)
    """
    return run.checked((x, kernel, bias, side_input), dict(locals()), transposed=True)
