"""What a chip decides about a kernel: how the work is cut up, and how it multiplies."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax


class Product(Protocol):
    """Multiplies one matrix per step, handed over a tile at a time, by the recurrent weights."""

    def put(self, t: jax.Array, column: int, tile: jax.Array) -> None:
        """Sets the tile of step `t`'s matrix that starts at `column`."""

    def finish(self) -> None:
        """Says that all of this step's tiles have been put."""

    def get(self, t: jax.Array, columns: Sequence[int]) -> list[jax.Array]:
        """The tiles of the result that start at `columns`, in float32."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """A kernel's grid is (directions, blocks of rows, blocks of steps), the last in order."""

    rows: int  # per block; the batch is padded to a multiple
    steps: int  # per block; the last may be short
    width: int  # the hidden size, padded
    tile: int  # how many hidden units are computed at once; divides `width`
    dtype: Any  # of the products' operands
    precision: lax.Precision | None
    product: Callable[["Plan", Any, Any], Product]  # from the refs of the weights and the exchange
    compiler_params: Any
    interpret: Any  # as `pallas_call` takes it
    exchange: bool = False  # whether `product` needs memory for two steps' matrices
    prefetch: bool = False  # whether to start each step's reads during the step before

    @property
    def tiles(self) -> range:
        """The first hidden unit of each tile."""
        return range(0, self.width, self.tile)

    def dot(self, left: jax.Array, right: jax.Array) -> jax.Array:
        """One product of tiles, summed in float32."""
        # Products of 16-bit floats are exact in float32, and Mosaic refuses to be asked for more.
        precision = self.precision if self.dtype == jnp.float32 else lax.Precision.DEFAULT
        return jnp.dot(left, right, precision=precision, preferred_element_type=jnp.float32)
