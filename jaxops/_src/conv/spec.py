"""What a convolution's implementations are told."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jaxops._src.conv.activations import Activation
from jaxops._src.conv.geometry import Geometry


@dataclasses.dataclass(frozen=True)
class ConvSpec:
    """The static part of `activation(scale * conv(x, kernel) + side_scale * side + bias)`."""

    geometry: Geometry
    transposed: bool
    channels_first: bool
    precision: lax.Precision | None
    out_dtype: np.dtype
    scale: float = 1.0
    side_scale: float = 1.0
    activation: Activation = Activation()  # noqa: RUF009 (it is immutable)

    @property
    def channel_axis(self) -> int:
        """Where `x` and `y` have their channels."""
        return 1 if self.channels_first else len(self.geometry.dims) + 1

    @property
    def other_axes(self) -> tuple[int, ...]:
        """The batch and spatial axes."""
        axes = range(len(self.geometry.dims) + 2)
        return tuple(axis for axis in axes if axis != self.channel_axis)


class ConvArgs(NamedTuple):
    """The arrays of a call. `x` and `kernel` have one dtype."""

    x: jax.Array
    kernel: jax.Array
    bias: jax.Array | None
    side_input: jax.Array | None
