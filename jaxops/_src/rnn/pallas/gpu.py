"""The plan for NVIDIA GPUs, and the only file that knows they are reached through Triton.

Mosaic GPU is JAX's supported route, but it has no public interpreter to check values with.

A block of 16 rows runs on one multiprocessor with its state in registers. Blocks never wait
for each other, so any number of them may run in any order.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jaxops._src.rnn.config import GATES
from jaxops._src.rnn.padding import round_up
from jaxops._src.rnn.pallas.plan import Plan
from jaxops._src.rnn.pallas.resident import Resident
from jaxops._src.rnn.spec import LayerSpec

_MMA = 16  # the rows and the depth of a tensor core's product
_H100_SHARED_BYTES = 227 * 2**10
_WORKING_BYTES = 32 * 2**10  # of shared memory, for the left operands and for changes of layout
_MOST_RESIDENT_BYTES = 128 * 2**10
_STREAMED_TILE = 128
_CHUNK_BYTES = 32 * 2**10  # of weights; two chunks are on their way while one is multiplied


def plan(spec: LayerSpec, steps: int, rows: int, dtype: Any, interpret: Any) -> Plan:
    """Keeps the weights in shared memory if they fit, and otherwise streams them from L2."""
    hidden = spec.config.hidden_size
    width = max(_MMA, pl.next_power_of_2(hidden))  # Triton's arrays have sizes 2**n
    weight_bytes = GATES[spec.config.cell] * width**2 * dtype.itemsize
    resident = weight_bytes <= min(_MOST_RESIDENT_BYTES, _shared_bytes() - _WORKING_BYTES)
    tile = width if resident else _STREAMED_TILE
    return Plan(
        rows=_MMA,
        steps=steps,
        width=round_up(hidden, tile),
        tile=tile,
        dtype=dtype,
        precision=spec.precision,
        product=functools.partial(Resident, preload=True) if resident else Streamed,
        compiler_params=triton.CompilerParams(
            num_warps=min(8, tile // 8),  # a warp's share of a product is at least 8 columns
            num_stages=1 if resident else 3,
        ),
        interpret=interpret,
        exchange=not resident,
        # Otherwise Triton waits for each read in turn. Wider layers have no registers to spare.
        prefetch=hidden <= 256,
    )


def _shared_bytes() -> int:
    """The shared memory that a block may have: 99 KiB on consumer cards, more on an A100."""
    return getattr(jax.local_devices()[0], "shared_memory_per_block_optin", _H100_SHARED_BYTES)


class Streamed:
    """A `Product` that reads the weights in chunks, in a loop that Triton pipelines.

    Registers cannot be sliced, so the left matrix passes through memory. Steps use its two
    copies in turn: one barrier per step then keeps each write clear of the last reads.
    """

    def __init__(self, plan: Plan, weights: Any, exchange: Any) -> None:
        self._plan, self._weights, self._exchange = plan, weights, exchange

    def put(self, t: jax.Array, column: int, tile: jax.Array) -> None:
        self._exchange[t & 1, :, pl.ds(column, self._plan.tile)] = tile.astype(self._plan.dtype)

    def finish(self) -> None:
        if not self._plan.interpret:  # the interpreter has one thread, and no barrier
            triton.debug_barrier()  # despite its name, the block's ordinary barrier

    def get(self, t: jax.Array, columns: Sequence[int]) -> list[jax.Array]:
        plan = self._plan
        row_bytes = pl.next_power_of_2(len(columns)) * plan.tile * plan.dtype.itemsize
        depth = min(plan.tile, _CHUNK_BYTES // row_bytes)

        def add_chunk(index: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            chunk = pl.ds(index * depth, depth)
            left = self._exchange[t & 1, :, chunk]
            return [
                total + plan.dot(left, self._weights[chunk, pl.ds(column, plan.tile)])
                for total, column in zip(sums, columns, strict=True)
            ]

        zeros = [jnp.zeros((plan.rows, plan.tile), jnp.float32)] * len(columns)
        count = self._weights.shape[0] // depth
        return lax.fori_loop(jnp.int32(0), jnp.int32(count), add_chunk, zeros)
