"""Stochastic rounding to bfloat16, with noise cheap enough to fuse into the update.

Rounding to nearest drops every change below half a unit in the last place, so an average with a
decay near 1 stalls. Rounding up with a probability equal to the dropped fraction is unbiased.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio


def seeds(count: jax.Array) -> Iterator[jax.Array]:
    """The seeds of one step, one for each parameter that is rounded.

    Each is a hash of the last. With the parameter's number as a constant instead, XLA would compile
    a kernel for each parameter, and not one for each shape: ten times as long for 40 alike.
    """
    seed = count.astype(jnp.uint32)
    while True:
        seed = _materialized(derive(seed, 0))
        yield seed


def derive(seed: jax.Array, stream: int) -> jax.Array:
    """A new seed for each `stream`, by MurmurHash3's finalizer."""
    x = seed + np.uint32((stream + 1) * _GOLDEN % 2**32)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


@jax.custom_jvp
def round_to_bfloat16(value: jax.Array, seed: jax.Array) -> jax.Array:
    """Rounds float32 to one of the two neighbouring bfloat16 values, without bias."""
    # A NaN with a full mantissa, as GPUs make, would carry into the sign and become zero.
    noise = jnp.where(jnp.isnan(value), np.uint32(0), _noise(value.shape, seed))
    bits = (lax.bitcast_convert_type(value, jnp.uint32) + noise) >> 16
    rounded = lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.bfloat16)
    # XLA would recompute a value that ends in a cast inside each of its readers, from the old
    # state, which it must then copy.
    return _materialized(rounded)


@round_to_bfloat16.defjvp
def _round_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # The derivative of a cast. That of the bit operations would be a silent zero.
    return round_to_bfloat16(*primals), tangents[0].astype(jnp.bfloat16)


def _noise(shape: tuple[int, ...], seed: jax.Array) -> jax.Array:
    """The top 16 bits of `seed + index * _GOLDEN`.

    Only the seed needs a strong hash: it alone makes each element's noise uniform, and
    independent from step to step. The golden ratio spreads that noise evenly over the elements.
    """
    x, stride = seed, _GOLDEN
    for axis in reversed(range(len(shape))):  # no reshape of one long iota, which would not shard
        x = x + lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride)
        stride = stride * shape[axis] % 2**32
    return x >> 16


def _materialized(x: jax.Array) -> jax.Array:
    """Returns `x`, which on CPU is then written to memory and not fused into its readers."""

    def through_a_call(x: jax.Array) -> jax.Array:
        # jax 0.10.2 drops lax.optimization_barrier before it fuses, but keeps such a call.
        with set_xla_metadata(inlineable="false"):
            return _identity(x)

    return lax.platform_dependent(x, cpu=through_a_call, default=lambda x: x)


@jax.jit
def _identity(x: jax.Array) -> jax.Array:
    return x
