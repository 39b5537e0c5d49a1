"""The definition of a recurrent layer."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxops._src.backend.op import Arrays
from jaxops._src.rnn.config import GATES
from jaxops._src.rnn.params import Weights
from jaxops._src.rnn.spec import LayerArgs, LayerSpec
from jaxops._src.rnn.steps import Masks, Order, cleared, dropped, held, only

Step = Callable[[jax.Array, Arrays, jax.Array | None], Arrays]  # (input, state, live) -> state


def cell(
    spec: LayerSpec,
    weights: Weights,
    dropout: jax.Array | None,
    operands: DTypeLike,
    x: jax.Array,
    state: Sequence[jax.Array],
) -> Arrays:
    """The new state of one direction. `operands` is the dtype of the products' arguments."""
    config, gates, h = spec.config, GATES[spec.config.cell], state[0]

    def dot(value: jax.Array, kernel: jax.Array) -> jax.Array:
        value, kernel = value.astype(operands), kernel.astype(operands)
        return jnp.dot(value, kernel, precision=spec.precision, preferred_element_type=h.dtype)

    def affine(value: jax.Array, side: str) -> list[jax.Array]:
        kernel, bias = weights.get(f"{side}_kernel"), weights.get(f"{side}_bias")
        value = (
            jnp.tile(value.astype(h.dtype), (1, gates)) if kernel is None else dot(value, kernel)
        )
        return jnp.split(
            value if bias is None else value + bias.astype(h.dtype)[None], gates, axis=-1
        )

    seen = dropped(dropout, h)
    a, b = affine(x, "input"), affine(seen, "recurrent")
    if config.cell == "gru":
        r, z = jax.nn.sigmoid(a[0] + b[0]), jax.nn.sigmoid(a[1] + b[1])
        n = jnp.tanh(a[2] + (r * b[2] if config.reset_after else affine(r * seen, "recurrent")[2]))
        return ((1 - z) * n + z * h,)
    if config.cell != "lstm":
        return ((jnp.tanh if config.cell == "tanh" else jax.nn.relu)(a[0] + b[0]),)

    def gate(index: int, peephole: int, c: jax.Array) -> jax.Array:
        seen = weights["peephole"].astype(c.dtype)[peephole][None] * c if config.peephole else 0
        return jax.nn.sigmoid(a[index] + b[index] + seen)

    c = state[1]
    c = gate(1, 1, c) * c + gate(0, 0, c) * jnp.tanh(a[2] + b[2])
    if isinstance(config.cell_clip, tuple):
        low, high = config.cell_clip
        c = jnp.where(c < low, low, jnp.where(c > high, high, c))
    h = gate(3, 2, c) * jnp.tanh(c)
    return (dot(h, weights["projection"]) if config.proj_size else h), c


def layer(spec: LayerSpec, args: LayerArgs) -> Arrays:
    """Runs each direction by itself, a step at a time."""
    wide = args.h.dtype

    def direction(index: int, reverse: bool) -> tuple[Arrays, Arrays]:
        weights = {name: each.astype(wide) for name, each in args.weights[index].items()}
        dropout = None if args.dropout is None else args.dropout[index]

        def step(x: jax.Array, state: Arrays, live: jax.Array | None) -> Arrays:
            return cell(spec, weights, dropout, wide, x, [only(live, part) for part in state])

        state = tuple(part[index] for part in args.state)
        return scan(
            step, Order(spec.time_major, (reverse,)), args.x.astype(wide), state, args.masks
        )

    finals, sequences = zip(
        *(direction(*each) for each in enumerate(spec.order.reverse)), strict=True
    )
    y, *cs = (jnp.concatenate(part, -1) for part in zip(*sequences, strict=True))
    return y.astype(args.x.dtype), *map(jnp.stack, zip(*finals, strict=True)), *cs[: spec.every_c]


def scan(
    step: Step, order: Order, x: jax.Array, state: Arrays, masks: Masks
) -> tuple[Arrays, Arrays]:
    """The final state of one direction, and the state of every step, laid out like `x`.

    A step that is not live is as if it were not there, and its reset with it.
    """
    x, (reverse,) = order.swap(x), order.reverse
    resets = None if masks.resets is None else order.swap(masks.resets)[..., None]

    def body(
        carry: tuple[Arrays, jax.Array | None],
        inputs: tuple[jax.Array, jax.Array | None, jax.Array | None],
    ) -> tuple[tuple[Arrays, jax.Array | None], Arrays]:
        (state, pending), (x, live, reset) = carry, inputs
        # Going backwards, a reset comes after its own step, so it waits for the next live one.
        new = step(only(live, x), cleared(pending if reverse else reset, state), live)
        if pending is not None and reset is not None:
            (pending,) = held(live, [reset], [pending])
        return (held(live, new, state), pending), tuple(only(live, part) for part in new)

    pending = (
        jnp.zeros_like(resets, shape=resets.shape[1:]) if reverse and resets is not None else None
    )
    inputs = x, masks.live(order, x.shape[0]), resets
    (state, _), sequences = lax.scan(body, (state, pending), inputs, reverse=reverse)
    return state, tuple(map(order.swap, sequences))
