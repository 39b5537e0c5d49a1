"""`CudnnConvBackendConfig`: the scales, activation and algorithm of one convolution."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from jaxops._src import checks
from jaxops._src.conv.cudnn.activation_mode import ActivationMode, as_activation_mode

_INT64 = range(-(2**63), 2**63)
_UINT64 = range(2**64)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class CudnnConvBackendConfig:
    """XLA's config of a cuDNN convolution. Frozen, hashable and static under `jax.jit`.

    It describes `activation(conv_result_scale * conv + side_input_scale * side_input + bias)`.
    The defaults are a plain convolution. `conv` does not force the algorithm, its knobs or its
    workspace: only `pin_conv_algorithms` can.

    Attributes:
        algorithm: cuDNN's engine number. Legacy algorithm numbers mean other things.
        tensor_ops_enabled: The math type is `TENSOR_OP_MATH`. False makes `conv` ask XLA for
            `Precision.HIGHEST`.
        conv_result_scale: Multiplies the convolution.
        activation_mode: An `ActivationMode`, or its number or name.
        side_input_scale: Multiplies the side input; 0 when there is none.
        leakyrelu_alpha: The slope of `LEAKY_RELU` below 0.
        tuning_knobs: The engine's `(knob, value)` pairs, or a dict; stored sorted by knob.
        workspace_size: The engine's scratch memory in bytes, or None if unknown.
        is_cudnn_frontend: The engine is of cuDNN's frontend API; today's XLA ignores it.
        reordered_int8_nchw_vect: The int8 filter and bias were shuffled for cuDNN; None if unset.
        serialized_graph: The pointwise ops of a `__cudnn$convForwardGraph`; None if unset.
        unknown_fields: Fields of a newer XLA that `from_bytes` met, in the wire format.

    Example:
        >>> config = jaxops.CudnnConvBackendConfig(conv_result_scale=0.5, activation_mode="relu")
        >>> config.activation_mode
        <ActivationMode.RELU: 2>
    """

    algorithm: int = 0
    tensor_ops_enabled: bool = True
    conv_result_scale: float = 1.0
    activation_mode: ActivationMode = ActivationMode.NONE
    side_input_scale: float = 0.0
    leakyrelu_alpha: float = 0.0
    tuning_knobs: tuple[tuple[int, int], ...] = ()
    workspace_size: int | None = None
    _: dataclasses.KW_ONLY
    is_cudnn_frontend: bool = False
    reordered_int8_nchw_vect: bool | None = None
    serialized_graph: str | None = None
    unknown_fields: bytes = b""

    def __post_init__(self) -> None:
        clean: dict[str, Any] = {
            "algorithm": _as_int_in("algorithm", self.algorithm, _INT64),
            "activation_mode": as_activation_mode("activation_mode", self.activation_mode),
            "tuning_knobs": _as_knobs(self.tuning_knobs),
        }
        for name in ("conv_result_scale", "side_input_scale", "leakyrelu_alpha"):
            clean[name] = checks.as_float(name, getattr(self, name))
        for name in ("tensor_ops_enabled", "is_cudnn_frontend"):
            clean[name] = checks.as_bool(name, getattr(self, name))
        if self.workspace_size is not None:
            clean["workspace_size"] = _as_int_in("workspace_size", self.workspace_size, _UINT64)
        if self.reordered_int8_nchw_vect is not None:
            name = "reordered_int8_nchw_vect"
            clean[name] = checks.as_bool(name, self.reordered_int8_nchw_vect)
        if not isinstance(self.serialized_graph, str | None):
            raise TypeError(
                f"serialized_graph must be a str or None, got {self.serialized_graph!r:.80}"
            )
        for name, value in clean.items():
            object.__setattr__(self, name, value)


def _as_int_in(name: str, value: Any, bounds: range) -> int:
    number = checks.as_int(name, value)
    if number not in bounds:
        raise ValueError(f"{name} must be from {bounds[0]} to {bounds[-1]}, got {number}")
    return number


def _as_knobs(value: Any) -> tuple[tuple[int, int], ...]:
    try:
        pairs = [(k, v) for k, v in (value.items() if isinstance(value, Mapping) else value)]
    except (TypeError, ValueError):
        raise TypeError(
            "tuning_knobs must be (knob, value) pairs such as ((2, 3),), or a dict; "
            f"got {value!r:.80}"
        ) from None
    knobs: dict[int, int] = {}
    for knob, setting in pairs:
        knob = _as_int_in("a knob in tuning_knobs", knob, _INT64)
        if knob in knobs:
            raise ValueError(f"tuning_knobs sets knob {knob} twice; keep one value")
        knobs[knob] = _as_int_in(f"knob {knob} of tuning_knobs", setting, _INT64)
    return tuple(sorted(knobs.items()))
