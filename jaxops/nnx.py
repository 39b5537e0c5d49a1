"""Flax nnx modules: each holds parameters and options, and calls one jaxops function."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from jaxops._src import checks
from jaxops._src.conv.api import Padding, conv, conv_transpose
from jaxops._src.conv.cudnn.activation_mode import ActivationMode
from jaxops._src.conv.cudnn.config import CudnnConvBackendConfig
from jaxops._src.losses.api import softmax_cross_entropy
from jaxops._src.rnn.api import rnn
from jaxops._src.rnn.arguments import RnnState
from jaxops._src.rnn.config import RnnConfig, check_config
from jaxops._src.rnn.params import Params, check_params, init_rnn

__all__ = ["GRU", "LSTM", "RNN", "Conv", "ConvTranspose", "SoftmaxCrossEntropy"]

_LECUN_NORMAL = initializers.lecun_normal()


class _Convolution(nnx.Module):
    """What `Conv` and `ConvTranspose` share: all but the function that they call."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        padding: Padding = "SAME",
        kernel_dilation: int | Sequence[int] | None = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        activation: str | ActivationMode | None = None,
        activation_bound: float | None = None,
        config: CudnnConvBackendConfig | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: jax.lax.Precision | str | None = None,
        implementation: str | None = None,
        kernel_init: Callable[..., jax.Array] = _LECUN_NORMAL,
        bias_init: Callable[..., jax.Array] = initializers.zeros,
        kernel_metadata: Mapping[str, Any] | None = None,
        bias_metadata: Mapping[str, Any] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        rank = len(kernel_size) if isinstance(kernel_size, Sequence) else 1
        if not 1 <= rank <= 3:
            raise ValueError(f"kernel_size must have 1 to 3 entries, got {kernel_size!r}")
        self.in_features = checks.as_int("in_features", in_features, 1)
        self.out_features = checks.as_int("out_features", out_features, 1)
        self.kernel_size = _sizes("kernel_size", kernel_size, rank)
        self.strides = _sizes("strides", 1 if strides is None else strides, rank)
        self.kernel_dilation = _sizes(
            "kernel_dilation", 1 if kernel_dilation is None else kernel_dilation, rank
        )
        self.padding = _padding(padding, rank)
        self.feature_group_count = checks.as_int("feature_group_count", feature_group_count, 1)
        if in_features % feature_group_count or out_features % feature_group_count:
            raise ValueError(
                f"feature_group_count ({feature_group_count}) must divide in_features "
                f"({in_features}) and out_features ({out_features})"
            )
        self.use_bias = checks.as_bool("use_bias", use_bias)
        self.activation, self.activation_bound, self.config = activation, activation_bound, config
        self.dtype = None if dtype is None else _float_dtype("dtype", dtype)
        self.param_dtype = _float_dtype("param_dtype", param_dtype)
        self.precision, self.implementation = precision, implementation

        _check_rngs(rngs)
        shape = (*self.kernel_size, in_features // feature_group_count, out_features)
        kernel = self._stored(kernel_init(rngs.params(), shape, param_dtype))
        self.kernel = nnx.Param(kernel, **(kernel_metadata or {}))
        self.bias: nnx.Param[jax.Array] | None = nnx.data(None)
        if use_bias:
            bias = bias_init(rngs.params(), (out_features,), param_dtype)
            self.bias = nnx.Param(bias, **(bias_metadata or {}))

    def __call__(self, x: ArrayLike, side_input: ArrayLike | None = None) -> jax.Array:
        """Convolves `x`, `[*batch, *spatial, in_features]`, with any number of batch axes.

        Args:
            x: The input.
            side_input: Shaped like the result, and added before the activation.

        Returns:
            `[*batch, *spatial_out, out_features]`.
        """
        bias = None if self.bias is None else self.bias[...]
        x, (kernel, bias) = _in_dtype(self.dtype, x, (self.kernel[...], bias))
        rank = len(self.kernel_size)
        if x.ndim <= rank or x.shape[-1] != self.in_features:
            raise ValueError(
                f"x must be [*batch, *spatial, {self.in_features}] (in_features, channels last) "
                f"with {rank} spatial axes, one per entry of kernel_size; got {x.shape}"
            )
        batch = x.shape[: -rank - 1]

        def one_batch_axis(array: jax.Array) -> jax.Array:
            return array.reshape(math.prod(batch), *array.shape[len(batch) :])

        if side_input is not None:
            side_input = checks.as_array("side_input", side_input)
            if side_input.shape[: -rank - 1] != batch:
                raise ValueError(
                    f"side_input must be shaped like the output, whose batch axes are {batch}; "
                    f"got {side_input.shape}"
                )
            side_input = one_batch_axis(side_input)
        y = self._convolve(
            one_batch_axis(x),
            kernel,
            bias=bias,
            side_input=side_input,
            stride=self.strides,
            dilation=self.kernel_dilation,
            groups=self.feature_group_count,
            activation=self.activation,
            activation_bound=self.activation_bound,
            config=self.config,
            precision=self.precision,
            implementation=self.implementation,
        )
        return y.reshape(*batch, *y.shape[1:])

    def _stored(self, kernel: jax.Array) -> jax.Array:
        """A kernel as the initialiser drew it, in the layout of the parameter."""
        return kernel

    def _convolve(self, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
        return conv(x, kernel, padding=self.padding, **options)


class Conv(_Convolution):
    """`nnx.Conv` on `jaxops.conv`: `y = activation(conv(x, kernel) + side_input + bias)`.

    The arguments that it shares with `nnx.Conv` mean the same, and so do its parameters:
    `kernel`, `[*kernel_size, in_features / feature_group_count, out_features]`, and `bias`,
    `[out_features]`. Each can load the other's checkpoints.

    Args:
        in_features: Channels of `x`, on its last axis.
        out_features: Channels of the result.
        kernel_size: One size per spatial dimension. An integer means one dimension.
        strides: One integer, or one per spatial dimension.
        padding: As in `jaxops.conv`.
        kernel_dilation: As `strides`.
        feature_group_count: Independent groups of channels.
        use_bias: Whether there is a bias.
        activation: As in `jaxops.conv`.
        activation_bound: As in `jaxops.conv`.
        config: As in `jaxops.conv`: scales, and an activation with a slope of your choice.
        dtype: Of the computation and the result; by default that of `x` and the parameters.
        param_dtype: Of the parameters.
        precision: As in `jaxops.conv`.
        implementation: As in `jaxops.conv`.
        kernel_init: Called with a key, the kernel's shape and `param_dtype`.
        bias_init: Likewise.
        kernel_metadata: Keyword arguments for the kernel's `nnx.Param`, such as its sharding.
        bias_metadata: Likewise.
        rngs: Its `params` stream draws the parameters.

    Example:
        >>> from flax import nnx
        >>> layer = jaxops.nnx.Conv(3, 16, (3, 3), strides=2, activation="relu", rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 8, 8, 3))).shape
        (2, 4, 4, 16)
    """


class ConvTranspose(_Convolution):
    """`nnx.ConvTranspose` on `jaxops.conv_transpose`, fused as `Conv` is.

    It follows Flax wherever the function follows PyTorch, so that it can load Flax's checkpoints.
    With `span = (kernel_size - 1) * kernel_dilation + 1`, each output size is

        "SAME"         size * stride
        "VALID"        size * stride + max(span - stride, 0)
        (low, high)    (size - 1) * stride + 2 - span + low + high

    Numbers thus pad the input, where those of `jaxops.conv_transpose` crop the output. `low` may
    be up to `span - 1`, and `high` up to `span + stride - 2`.

    Args:
        in_features: Channels of `x`, on its last axis.
        out_features: Channels of the result.
        kernel_size: One size per spatial dimension. An integer means one dimension.
        strides: One integer, or one per spatial dimension.
        transpose_kernel: False gives `kernel` the shape that it has in `Conv`. True stores it as
            `jaxops.conv_transpose` takes it: the window flipped, and
            `[*kernel_size, out_features / feature_group_count, in_features]`. `kernel_init` is
            given the first shape either way, so that its fan-in counts `in_features`.
        rngs: Its `params` stream draws the parameters.
        **options: The other keyword arguments of `Conv`.

    Example:
        >>> from flax import nnx
        >>> layer = jaxops.nnx.ConvTranspose(16, 3, (4, 4), strides=2, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 8, 8, 16))).shape
        (2, 16, 16, 3)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        transpose_kernel: bool = False,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        self.transpose_kernel = checks.as_bool("transpose_kernel", transpose_kernel)
        super().__init__(in_features, out_features, kernel_size, strides, rngs=rngs, **options)
        self._cropping()  # refuses bad padding now, not at the first call

    def _stored(self, kernel: jax.Array) -> jax.Array:
        return self._transposed(kernel) if self.transpose_kernel else kernel

    def _convolve(self, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
        kernel = kernel if self.transpose_kernel else self._transposed(kernel)
        return conv_transpose(x, kernel, **self._cropping(), **options)

    def _transposed(self, kernel: jax.Array) -> jax.Array:
        """From `[*window, in / groups, out]` to `[*flipped window, out / groups, in]`."""
        grouped = kernel.reshape(*kernel.shape[:-1], self.feature_group_count, -1)
        swapped = grouped.swapaxes(-3, -1).reshape(*self.kernel_size, -1, self.in_features)
        return jnp.flip(swapped, range(len(self.kernel_size)))

    def _cropping(self) -> dict[str, Any]:
        """Flax's padding of the input, as `conv_transpose`'s `padding` and `output_padding`."""
        if isinstance(self.padding, str) and self.padding != "VALID":
            return {"padding": self.padding}
        crops, extras = [], []
        for axis, stride in enumerate(self.strides):
            full = (self.kernel_size[axis] - 1) * self.kernel_dilation[axis]
            valid = (full, max(full, stride - 1))
            low, high = valid if isinstance(self.padding, str) else self.padding[axis]
            if low > full or high >= full + stride:
                raise ValueError(
                    f"padding may be at most {(full, full + stride - 1)} on spatial axis {axis}, "
                    f"got {(low, high)}; more would only add outputs that no input reaches"
                )
            crops.append((full - low, max(full - high, 0)))
            extras.append(max(high - full, 0))
        return {"padding": crops, "output_padding": extras}


class RNN(nnx.Module):
    """A whole recurrent network on `jaxops.rnn`. `jaxops.RnnConfig` has the equations.

    Dropout between layers is on in `train()` mode, which is the default, and off in `eval()`
    mode or under `nnx.view(model, deterministic=True)`.

    Args:
        config: The architecture.
        params: Weights to start from, so that `RNN(*jaxops.interop.rnn_from_torch(...))` works.
            By default `jaxops.init_rnn` draws them.
        time_major: Whether time is the first axis of `x`, `y` and `resets`.
        deterministic: True turns dropout off.
        rng_collection: The name of the stream that dropout draws from.
        dtype: Of the computation and of `y`; by default that of `x` and the parameters.
        param_dtype: Of the parameters; by default that of `params`, or else float32.
        precision: As in `jaxops.rnn`.
        implementation: As in `jaxops.rnn`.
        rngs: Its `params` stream draws the parameters, and a network with dropout keeps a fork
            of its `rng_collection` stream. It may be left out when `params` is given.

    Attributes:
        weights: The tree of `jaxops.init_rnn`, with an `nnx.Param` for each array.

    Example:
        >>> from flax import nnx
        >>> model = jaxops.nnx.RNN(jaxops.RnnConfig("tanh", 8, 16), rngs=nnx.Rngs(0))
        >>> y, state = model(jnp.ones((2, 5, 8)), lengths=[5, 3])
        >>> y.shape, state.h.shape
        ((2, 5, 16), (1, 2, 16))
    """

    def __init__(
        self,
        config: RnnConfig,
        params: Params | None = None,
        *,
        time_major: bool = False,
        deterministic: bool = False,
        rng_collection: str = "dropout",
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
        precision: jax.lax.Precision | str | None = None,
        implementation: str | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check_config(config)
        self.config = config
        self.time_major = checks.as_bool("time_major", time_major)
        self.deterministic = checks.as_bool("deterministic", deterministic)
        self.rng_collection = rng_collection
        self.dtype = None if dtype is None else _float_dtype("dtype", dtype)
        self.precision, self.implementation = precision, implementation

        stored = None if param_dtype is None else _float_dtype("param_dtype", param_dtype)
        if params is None:
            key = _check_rngs(rngs).params()
            params = init_rnn(key, config, jnp.float32 if stored is None else stored)
        params = _cast(stored, check_params(config, params))
        self.weights = nnx.data(jax.tree.map(nnx.Param, params))
        # Without dropout there is no stream, so that the state is the parameters alone.
        keeps_stream = rngs is not None and self._has_dropout
        self.rngs = nnx.data(_check_rngs(rngs)[rng_collection].fork() if keeps_stream else None)

    @property
    def params(self) -> Params:
        """The current weights as plain arrays, for `jaxops.rnn` and `jaxops.interop`."""
        return jax.tree.map(
            lambda param: param[...],
            self.weights,
            is_leaf=lambda node: isinstance(node, nnx.Variable),
        )

    def __call__(
        self,
        x: ArrayLike,
        state: RnnState | None = None,
        *,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
    ) -> tuple[jax.Array, RnnState]:
        """Runs the network. It keeps no recurrent state between calls.

        Args:
            x: `[B, T, input_size]`, or `[T, B, input_size]` with `time_major`.
            state: As in `jaxops.rnn`, and so are the next two.
            lengths: `[B]` integers.
            resets: Booleans laid out like the first two axes of `x`.
            deterministic: Overrides the module's mode for this call.
            rngs: Streams, a stream or a key for dropout, in place of the module's stream.

        Returns:
            `y`, shaped like `x` with `config.output_size` features, and the final state.
        """
        deterministic = self.deterministic if deterministic is None else deterministic
        drops = not checks.as_bool("deterministic", deterministic) and self._has_dropout
        x, params = _in_dtype(self.dtype, x, self.params)
        return rnn(
            self.config,
            params,
            x,
            state,
            lengths=lengths,
            resets=resets,
            time_major=self.time_major,
            dropout_key=self._dropout_key(self.rngs if rngs is None else rngs) if drops else None,
            precision=self.precision,
            implementation=self.implementation,
        )

    def set_view(self, deterministic: bool | None = None) -> None:
        """Sets the mode; `nnx.view` calls it.

        Args:
          deterministic: True turns dropout off, False on, and None leaves it.
        """
        # The entry above is indented by two because nnx.view_info parses it, and fails on four.
        if deterministic is not None:
            self.deterministic = deterministic

    @property
    def _has_dropout(self) -> bool:
        return self.config.dropout > 0 and self.config.num_layers > 1

    def _dropout_key(self, source: Any) -> jax.Array:
        if source is None:
            raise ValueError(
                f"dropout={self.config.dropout} needs rngs: pass rngs to the constructor or to "
                "this call, or turn dropout off with model.eval()"
            )
        if isinstance(source, nnx.Rngs):
            return source[self.rng_collection]()
        if isinstance(source, nnx.RngStream):
            return source()
        if isinstance(source, jax.Array):
            return source
        raise TypeError(f"rngs must be an nnx.Rngs, one of its streams or a key, got {source!r}")


class LSTM(RNN):
    """An `RNN` of LSTM cells.

        i, f, o = sigmoid(a + b);  g = tanh(a + b);  c' = f c + i g;  h' = o tanh(c')

    Here `a = x W + bW` and `b = h R + bR` for each gate.

    Args:
        in_features: The last axis of `x`.
        hidden_features: Units per layer and direction.
        rngs: As in `RNN`.
        **options: Keyword arguments of `jaxops.RnnConfig`, such as `num_layers`, `bidirectional`,
            `proj_size` and `dropout`, and of `RNN`, such as `time_major` and `dtype`.

    Example:
        >>> from flax import nnx
        >>> model = jaxops.nnx.LSTM(8, 16, num_layers=2, bidirectional=True, rngs=nnx.Rngs(0))
        >>> y, (h, c) = model(jnp.ones((3, 5, 8)))
        >>> y.shape, c.shape
        ((3, 5, 32), (4, 3, 16))
    """

    def __init__(
        self, in_features: int, hidden_features: int, *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        config, others = _rnn_config("lstm", in_features, hidden_features, options)
        super().__init__(config, rngs=rngs, **others)


class GRU(RNN):
    """An `RNN` of GRU cells.

        r, z = sigmoid(a + b);  n = tanh(a_n + r b_n);  h' = (1 - z) n + z h

    Here `a = x W + bW` and `b = h R + bR` for each gate.

    Args:
        in_features: The last axis of `x`.
        hidden_features: Units per layer and direction.
        rngs: As in `RNN`.
        **options: Keyword arguments of `jaxops.RnnConfig`, such as `num_layers`, `bidirectional`,
            `reset_after` and `dropout`, and of `RNN`, such as `time_major` and `dtype`.

    Example:
        >>> from flax import nnx
        >>> y, state = jaxops.nnx.GRU(8, 16, rngs=nnx.Rngs(0))(jnp.ones((3, 5, 8)))
        >>> y.shape, state.h.shape
        ((3, 5, 16), (1, 3, 16))
    """

    def __init__(
        self, in_features: int, hidden_features: int, *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        config, others = _rnn_config("gru", in_features, hidden_features, options)
        super().__init__(config, rngs=rngs, **others)


class SoftmaxCrossEntropy(nnx.Module):
    """Mila's loss: `logsumexp(logits) - logits[target]` per position, with no parameters.

    A target outside `[0, vocab_size)` is ignored: its loss and gradient are 0. This is
    `jaxops.softmax_cross_entropy` with `reduction="none", ignore_index="out_of_range"`.

    Args:
        vocab_size: The number of classes, which the logits are checked against.
        implementation: As in `jaxops.softmax_cross_entropy`.

    Example:
        >>> loss = jaxops.nnx.SoftmaxCrossEntropy(4)
        >>> [round(each, 4) for each in loss(jnp.zeros((2, 4)), jnp.array([3, -1])).tolist()]
        [1.3863, 0.0]
    """

    def __init__(self, vocab_size: int, *, implementation: str | None = None) -> None:
        self.vocab_size = checks.as_int("vocab_size", vocab_size, 1)
        self.implementation = implementation

    def __call__(self, logits: ArrayLike, targets: ArrayLike) -> jax.Array:
        """The loss of each position.

        Args:
            logits: `[..., vocab_size]`, of rank 2 or more.
            targets: Integers `[...]`.

        Returns:
            `[...]`, in float32 (float64 for float64 logits).
        """
        logits = checks.as_float_array("logits", logits)
        targets = checks.as_index_array("targets", targets)
        if logits.ndim < 2 or logits.shape[-1] != self.vocab_size:
            raise ValueError(
                f"logits must be [batch, ..., {self.vocab_size}], ending in vocab_size; "
                f"got {logits.shape}"
            )
        if targets.shape != logits.shape[:-1]:
            raise ValueError(
                f"targets must have shape {logits.shape[:-1]}, that of logits without its last "
                f"axis; got {targets.shape}"
            )
        if not jnp.issubdtype(targets.dtype, jnp.integer):
            raise TypeError(
                f"targets must be integers, got {targets.dtype}; "
                "convert them with targets.astype(jnp.int32)"
            )
        return softmax_cross_entropy(
            logits,
            targets,
            ignore_index="out_of_range",
            reduction="none",
            implementation=self.implementation,
        )


def _rnn_config(
    cell: str, in_features: int, hidden_features: int, options: dict[str, Any]
) -> tuple[RnnConfig, dict[str, Any]]:
    """The config that `options` describe, and the options that are not its fields."""
    fields = {field.name for field in dataclasses.fields(RnnConfig) if field.kw_only}
    config = RnnConfig(
        cell,
        checks.as_int("in_features", in_features, 1),
        checks.as_int("hidden_features", hidden_features, 1),
        **{name: value for name, value in options.items() if name in fields},
    )
    return config, {name: value for name, value in options.items() if name not in fields}


def _per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    """One entry per spatial axis, in a tuple: `nnx.jit` hashes a module's static attributes."""
    entries = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(entries) != rank:
        raise ValueError(
            f"{name} must have one entry per entry of kernel_size ({rank}), got {value!r}; "
            "an integer kernel_size means one spatial dimension"
        )
    return entries


def _sizes(name: str, value: Any, rank: int) -> tuple[int, ...]:
    return tuple(checks.as_int(name, each, 1) for each in _per_axis(name, value, rank))


def _padding(padding: Any, rank: int) -> str | tuple[tuple[int, int], ...]:
    if isinstance(padding, str):
        names = ("SAME", "SAME_LOWER", "VALID", "CAUSAL")
        checks.check_choice("padding (if not numbers)", padding.upper(), names)
        return padding.upper()
    entries = _per_axis("padding", padding, rank)
    pairs = [each if isinstance(each, Sequence) else (each, each) for each in entries]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding entries must be integers or (low, high) pairs, got {padding!r}")
    return tuple(
        (checks.as_int("padding", low, 0), checks.as_int("padding", high, 0)) for low, high in pairs
    )


def _check_rngs(rngs: Any) -> nnx.Rngs:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0); got {type(rngs).__name__}")
    return rngs


def _float_dtype(name: str, dtype: DTypeLike) -> DTypeLike:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} must be a floating dtype such as jnp.float32, got {dtype}")
    return dtype


def _cast(dtype: DTypeLike | None, tree: Any) -> Any:
    return tree if dtype is None else jax.tree.map(lambda array: array.astype(dtype), tree)


def _in_dtype(dtype: DTypeLike | None, x: ArrayLike, params: Any) -> tuple[jax.Array, Any]:
    """Flax's promotion. Without a `dtype`, the functions promote mixed floats themselves."""
    x, params = checks.as_array("x", x), _cast(dtype, params)
    if jnp.isdtype(x.dtype, ("bool", "integral")):
        x = x.astype(jax.tree.leaves(params)[0].dtype)
    return _cast(dtype, checks.as_float_array("x", x)), params
