"""The recurrent product with weights that stay on the chip for the whole sequence."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax

from jaxops._src.rnn.pallas.plan import Plan


class Resident:
    """A `Product`. With `preload` it reads the weights once, before the time loop."""

    def __init__(self, plan: Plan, weights: Any, exchange: None, *, preload: bool) -> None:
        self._plan, self._weights = plan, weights
        self._filling: dict[int, jax.Array] = {}
        self._left: dict[int, jax.Array] = {}
        rows, columns = (range(0, size, plan.tile) for size in weights.shape)
        self._loaded = {(i, j): self._load(i, j) for i in rows for j in columns if preload}

    def put(self, t: jax.Array, column: int, tile: jax.Array) -> None:
        self._filling[column] = tile.astype(self._plan.dtype)

    def finish(self) -> None:
        self._left, self._filling = self._filling, {}

    def get(self, t: jax.Array, columns: Sequence[int]) -> list[jax.Array]:
        def term(row: int, column: int) -> jax.Array:
            right = self._loaded[row, column] if self._loaded else self._load(row, column)
            return self._plan.dot(self._left[row], right)

        return [functools.reduce(operator.add, (term(i, j) for i in self._left)) for j in columns]

    def _load(self, row: int, column: int) -> jax.Array:
        return self._weights[row : row + self._plan.tile, column : column + self._plan.tile]
