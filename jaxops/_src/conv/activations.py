"""The ten activations, and their slopes as functions of their outputs."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.conv.cudnn.activation_mode import ActivationMode as Mode


@dataclasses.dataclass(frozen=True)
class Activation:
    """A mode, with the X of `RELU_X` and `BAND_PASS`, or the slope of `LEAKY_RELU`."""

    mode: Mode = Mode.NONE
    parameter: float = 0.0

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The range of the modes that clamp."""
        return {
            Mode.RELU: (0.0, math.inf),
            Mode.RELU6: (0.0, 6.0),
            Mode.RELU_X: (0.0, self.parameter),
            Mode.BAND_PASS: (-self.parameter, self.parameter),
        }.get(self.mode)

    def output_tells_slope(self, dtype: Any) -> bool:
        """Whether the input need not be kept. Half precision rounds a flat curve's slope away.

        ELU in float16 accepts that, as cuDNN does, since keeping the input would unfuse it.
        """
        flat = self.mode in (Mode.SIGMOID, Mode.TANH) or (
            self.mode == Mode.ELU and dtype != jnp.float16
        )
        monotonic = self.mode != Mode.GELU_EXACT and self.parameter >= 0
        return monotonic and not (flat and dtype.itemsize == 2)

    def __call__(self, z: jax.Array) -> jax.Array:
        """Applies it, in the forms that XLA's cuDNN rewriter recognises."""
        if self.mode == Mode.RELU:
            return jax.nn.relu(z)
        if self.bounds:
            low, high = (jnp.asarray(each, z.dtype) for each in self.bounds)
            return lax.clamp(low, z, high)
        if self.mode == Mode.ELU:
            return jnp.where(z > 0, z, jnp.expm1(z))
        if self.mode == Mode.LEAKY_RELU:
            return jnp.where(z > 0, z, z * self.parameter)
        if self.mode == Mode.GELU_EXACT:
            return jax.nn.gelu(z, approximate=False)
        if self.mode == Mode.SIGMOID:
            return jax.nn.sigmoid(z)
        return jnp.tanh(z) if self.mode == Mode.TANH else z

    def differentiable(self, z: jax.Array) -> jax.Array:
        """As calling it, but safe for `jax.grad`, where ELU's unused branch would overflow."""
        return jax.nn.elu(z) if self.mode == Mode.ELU else self(z)

    def backward(self, kept: jax.Array, dy: jax.Array) -> jax.Array:
        """The gradient of the input. `kept` is the output if that tells, or else the input."""
        if not self.output_tells_slope(kept.dtype):
            return jax.vjp(self.differentiable, kept.astype(dy.dtype))[1](dy)[0]
        if self.mode == Mode.RELU:
            return jnp.where(kept > 0, dy, 0)
        if self.bounds:  # compared in the output's dtype, to which a bound was rounded
            return jnp.where((kept > self.bounds[0]) & (kept < self.bounds[1]), dy, 0)
        y = kept.astype(dy.dtype)
        if self.mode in (Mode.ELU, Mode.LEAKY_RELU):
            return jnp.where(y > 0, dy, dy * (y + 1 if self.mode == Mode.ELU else self.parameter))
        return dy * (y * (1 - y) if self.mode == Mode.SIGMOID else 1 - y * y)
