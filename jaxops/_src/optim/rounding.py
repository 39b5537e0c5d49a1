"""Stochastic rounding to bfloat16, with noise cheap enough to fuse into the update.

Rounding to nearest drops every change below half a unit in the last place, so an average with a
decay near 1 stalls. Rounding up with a probability equal to the dropped fraction is unbiased.
"""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio


def seeds(count: jax.Array) -> Iterator[jax.Array]:
    """The seeds of one step, one for each parameter that is rounded.

    XLA compiles one kernel for all parameters of a shape only if no constant in it tells them
    apart. It moves scalar constants into kernels but leaves arrays outside, so each parameter's
    number is looked up in an array of two, at an index that XLA cannot know.
    """
    seed = _materialized(_hash(count.astype(jnp.uint32)))
    index = _materialized(seed & 1)
    for number in itertools.count():
        yield _offset(seed, np.random.SeedSequence(number).generate_state(2), index)


# This and `round_with_stream` are jitted so that they are traced and lowered once for each shape,
# and not once for each parameter.
@jax.jit
def _offset(seed: jax.Array, offsets: jax.Array, index: jax.Array) -> jax.Array:
    offset: jax.Array = lax.dynamic_index_in_dim(offsets, index, keepdims=False)
    return seed + offset


@functools.partial(jax.jit, static_argnames="stream")
def round_with_stream(value: jax.Array, seed: jax.Array, stream: int) -> jax.Array:
    """Rounds to bfloat16. The slots of one parameter share a seed, and each has its own stream.

    A stream is the seed times an odd number, which is still uniform. Hashing it again would serve
    as well, but would double the time to compile.
    """
    multiplier = np.uint32(pow(0x85EBCA6B, stream, 2**32))
    return round_to_bfloat16(value.astype(jnp.float32), seed * multiplier)


def _hash(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer."""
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
    # XLA would otherwise compute this again inside each of its readers. They would all need the old
    # state, so it would have to copy that rather than update it in place.
    return _materialized(rounded)


@round_to_bfloat16.defjvp
def _round_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # This is the derivative of a cast. JAX would take that of the bit operations, which is 0.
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
            x = _identity(x)
        return x

    x = lax.platform_dependent(x, cpu=through_a_call, default=lambda x: x)
    return x


@jax.jit
def _identity(x: jax.Array) -> jax.Array:
    return x
