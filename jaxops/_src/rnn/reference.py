"""The definition of a recurrent layer."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.backend.op import Arrays
from jaxops._src.rnn.config import GATES
from jaxops._src.rnn.params import Weights
from jaxops._src.rnn.spec import LayerArgs, LayerSpec


def layer(spec: LayerSpec, args: LayerArgs) -> Arrays:
    """Runs each direction by itself, a step at a time."""
    x = spec.order.swap(args.x).astype(args.h.dtype)
    steps, rows = x.shape[:2]
    lengths = jnp.full(rows, steps) if args.masks.lengths is None else args.masks.lengths
    live = (jnp.arange(steps)[:, None] < lengths[None, :])[..., None]
    x = jnp.where(live, x, 0)
    resets = (
        jnp.zeros_like(live)
        if args.masks.resets is None
        else spec.order.swap(args.masks.resets)[..., None]
    )
    resets &= live

    outputs, finals = [], []
    for index, direction in enumerate(spec.config.directions):
        weights = {name: w.astype(x.dtype) for name, w in args.weights[index].items()}
        reverse = direction == "reverse"
        # Going backwards, the boundary between t and t + 1 comes just before step t.
        fresh = jnp.roll(resets.at[:1].set(False), -1, axis=0) if reverse else resets
        state = tuple(part[index] for part in (args.h, args.c) if part is not None)
        step = functools.partial(_masked_step, spec, weights)
        state, y = lax.scan(step, state, (x, live, fresh), reverse=reverse)
        outputs.append(y)
        finals.append(state)
    y = spec.order.swap(jnp.concatenate(outputs, axis=-1)).astype(args.x.dtype)
    return y, *map(jnp.stack, zip(*finals, strict=True))


def _masked_step(
    spec: LayerSpec, weights: Weights, state: Arrays, inputs: Arrays
) -> tuple[Arrays, jax.Array]:
    x, live, fresh = inputs
    new = _cell(spec, weights, x, *(jnp.where(live & ~fresh, part, 0) for part in state))
    kept = tuple(jnp.where(live, after, before) for after, before in zip(new, state, strict=True))
    return kept, jnp.where(live, new[0], 0)


def _cell(
    spec: LayerSpec, weights: Weights, x: jax.Array, h: jax.Array, *rest: jax.Array
) -> Arrays:
    config, gates = spec.config, GATES[spec.config.cell]
    dot = functools.partial(jnp.dot, precision=spec.precision)

    def affine(value: jax.Array, side: str) -> list[jax.Array]:
        kernel, bias = weights.get(f"{side}_kernel"), weights.get(f"{side}_bias")
        value = jnp.tile(value, (1, gates)) if kernel is None else dot(value, kernel)
        return jnp.split(value if bias is None else value + bias[None], gates, axis=-1)

    a, b = affine(x, "input"), affine(h, "recurrent")
    if config.cell == "gru":
        r, z = jax.nn.sigmoid(a[0] + b[0]), jax.nn.sigmoid(a[1] + b[1])
        n = jnp.tanh(a[2] + (r * b[2] if config.reset_after else affine(r * h, "recurrent")[2]))
        return ((1 - z) * n + z * h,)
    if config.cell != "lstm":
        return ((jnp.tanh if config.cell == "tanh" else jax.nn.relu)(a[0] + b[0]),)

    def gate(index: int, peephole: int, c: jax.Array) -> jax.Array:
        seen = weights["peephole"][peephole][None] * c if config.peephole else 0
        return jax.nn.sigmoid(a[index] + b[index] + seen)

    (c,) = rest
    c = gate(1, 1, c) * c + gate(0, 0, c) * jnp.tanh(a[2] + b[2])
    if isinstance(config.cell_clip, tuple):
        low, high = config.cell_clip
        c = jnp.where(c < low, low, jnp.where(c > high, high, c))
    h = gate(3, 2, c) * jnp.tanh(c)
    return (dot(h, weights["projection"]) if config.proj_size else h), c
