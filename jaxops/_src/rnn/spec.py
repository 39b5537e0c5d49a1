"""One layer with all its directions: the unit that implementations compute.

Shape letters: T steps, B rows, I inputs, H hidden units, P the size of `h`, G gates and
D directions. Arrays that only the passes exchange are `[T, D, B, ...]` in *step order*: a
reverse direction has its time axis flipped. Their values at padded steps are unspecified.
"""

import dataclasses
from typing import NamedTuple

import jax
from jax import lax

from jaxops._src.rnn.config import RnnConfig
from jaxops._src.rnn.params import Weights


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """The static part of a layer's call."""

    config: RnnConfig
    time_major: bool
    precision: lax.Precision | None

    @property
    def batch_axis(self) -> int:
        """Where `x`, `y` and `resets` have B."""
        return int(self.time_major)

    def steps_and_rows(self, x: jax.Array) -> tuple[int, int]:
        """T and B."""
        return x.shape[1 - self.batch_axis], x.shape[self.batch_axis]

    def swap(self, array: jax.Array) -> jax.Array:
        """From the caller's layout to time-major, or back."""
        return array if self.time_major else array.swapaxes(0, 1)


class LayerArgs(NamedTuple):
    """The arrays of a layer's call. The outputs are `(y, h)`, and `c` for an LSTM."""

    x: jax.Array  # [B, T, I] or [T, B, I]; y has its dtype
    weights: tuple[Weights, ...]  # one per direction
    h: jax.Array  # [D, B, P], float32 or wider
    c: jax.Array | None  # [D, B, H], float32 or wider
    lengths: jax.Array | None  # [B] int32, in [0, T]
    resets: jax.Array | None  # bool, laid out like x


class Saved(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    gates: jax.Array  # [T, D, B, n * H]: the n values that `cells.step` keeps, side by side
    h: jax.Array  # [T, D, B, P]: the h that each step read
