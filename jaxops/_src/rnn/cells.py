"""The arithmetic of one step and of its gradient, shared by the scan, Pallas and CUDA.

Everything here is elementwise, on one array per gate. The caller does the matrix products.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.backend.op import Arrays
from jaxops._src.rnn.config import RnnConfig

# How many H-wide values a step keeps for its gradient, and how many deltas that gives.
KEPT = {"lstm": 5, "gru": 4, "tanh": 1, "relu": 1}
DELTAS = {"lstm": 4, "gru": 4, "tanh": 1, "relu": 1}

Gates = Sequence[jax.Array]


def lstm(
    config: RnnConfig, sums: Gates, c: jax.Array, peephole: Gates = ()
) -> tuple[jax.Array, jax.Array, Arrays]:
    """From the gates' sums and the old `c`: the unprojected `h`, the new `c`, and what is kept."""
    i, f, g, o = sums
    if config.peephole:
        i, f = i + peephole[0] * c, f + peephole[1] * c
    i, f, g = jax.nn.sigmoid(i), jax.nn.sigmoid(f), jnp.tanh(g)
    new_c = _clip(config, f * c + i * g)
    o = jax.nn.sigmoid(o + peephole[2] * new_c if config.peephole else o)
    return o * jnp.tanh(new_c), new_c, (i, f, g, o, c)


def lstm_joined(
    config: RnnConfig, sums: jax.Array, c: jax.Array
) -> tuple[jax.Array, jax.Array, Arrays]:
    """`lstm` without peepholes, on all four sums in one array, `[D, B, 4 * H]`.

    On a CPU, XLA is so much slower on slices that both functions of every sum cost half as much.
    """
    is_g = (np.arange(sums.shape[-1]) // config.hidden_size == 2)[None, None]
    kept = (*jnp.split(jnp.where(is_g, jnp.tanh(sums), jax.nn.sigmoid(sums)), 4, -1), c)
    new_c = lstm_cell_state(config, kept)
    return kept[3] * jnp.tanh(new_c), new_c, kept


def lstm_cell_state(config: RnnConfig, kept: Gates) -> jax.Array:
    """The new `c` again, from what was kept."""
    i, f, g, _, c = kept
    return _clip(config, f * c + i * g)


def lstm_backward(
    config: RnnConfig, kept: Gates, dh: jax.Array, dc: jax.Array, peephole: Gates = ()
) -> tuple[Arrays, jax.Array]:
    """The gradients of the gates' sums (the deltas), and of the old `c`."""
    i, f, g, o, c = kept
    squashed = jnp.tanh(lstm_cell_state(config, kept))
    do = dh * squashed * o * (1 - o)
    dc = dc + dh * o * (1 - squashed * squashed)
    if config.peephole:
        dc = dc + peephole[2] * do
    if isinstance(config.cell_clip, tuple):
        unclipped = f * c + i * g
        dc = jnp.where((unclipped < config.cell_clip[0]) | (unclipped > config.cell_clip[1]), 0, dc)
    di, df, dg = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g)
    dc = dc * f
    return (di, df, dg, do), dc + peephole[0] * di + peephole[1] * df if config.peephole else dc


def peephole_gradients(config: RnnConfig, kept: Gates, deltas: Gates) -> Arrays:
    """One step's share of the gradients of the three peepholes."""
    di, df, _, do = deltas
    return di * kept[4], df * kept[4], do * lstm_cell_state(config, kept)


def gru(
    a: Gates, b: Gates, h: jax.Array, candidate: Callable[[jax.Array], jax.Array] | None = None
) -> tuple[jax.Array, Arrays]:
    """From the input and recurrent terms: the new `h`, and what is kept.

    With `reset_after=False`, `candidate` maps `r * h` to the recurrent term of n.
    """
    r, z = jax.nn.sigmoid(a[0] + b[0]), jax.nn.sigmoid(a[1] + b[1])
    b_n = candidate(r * h) if candidate else b[2]
    n = jnp.tanh(a[2] + (b_n if candidate else r * b_n))
    return (1 - z) * n + z * h, (r, z, n, b_n)


def gru_backward(
    kept: Gates, h: jax.Array, dh: jax.Array, candidate: Callable[[Any], Any] | None = None
) -> tuple[Arrays, jax.Array]:
    """The deltas of r, z, `a_n` and `b_n`, and the gradient of `h` that bypasses `b`.

    With `reset_after=False`, `candidate` is the transpose of the forward pass's.
    """
    r, z, n, b_n = kept
    dn = dh * (1 - z) * (1 - n * n)
    dz = dh * (h - n) * z * (1 - z)
    if candidate:
        d_reset = candidate(dn)
        return (d_reset * h * r * (1 - r), dz, dn, dn), dh * z + d_reset * r
    return (dn * b_n * r * (1 - r), dz, dn, dn * r), dh * z


def plain(config: RnnConfig, total: jax.Array) -> jax.Array:
    """The new `h` of a tanh or ReLU cell, which is also what it keeps."""
    return jnp.tanh(total) if config.cell == "tanh" else jax.nn.relu(total)


def plain_backward(config: RnnConfig, h: jax.Array, dh: jax.Array) -> jax.Array:
    """The delta of a tanh or ReLU cell, from its new `h`."""
    return dh * (1 - h * h) if config.cell == "tanh" else jnp.where(h > 0, dh, 0)


def _clip(config: RnnConfig, c: jax.Array) -> jax.Array:
    if not isinstance(config.cell_clip, tuple):
        return c
    low, high = config.cell_clip
    return jnp.where(c < low, low, jnp.where(c > high, high, c))
