"""A layer on a single step, as plain JAX that fuses with the caller's own loop."""

import functools

import jax
import jax.numpy as jnp

from jaxops._src.backend.op import Arrays
from jaxops._src.rnn import reference
from jaxops._src.rnn.spec import LayerArgs, LayerSpec
from jaxops._src.rnn.steps import cleared, held, only


def suits(spec: LayerSpec, args: LayerArgs) -> bool:
    """With one step there is nothing to hoist, and no kernel repays preparing its weights."""
    return spec.order.steps_and_rows(args.x)[0] == 1


def layer(spec: LayerSpec, args: LayerArgs) -> Arrays:
    """As `reference.layer`."""
    order = spec.order
    live, fresh = (None if each is None else each[0] for each in args.masks.in_steps(order, 1))
    row_live = None if live is None else live[0]
    x = only(row_live, order.swap(args.x)[0])
    old = [only(live, part) for part in cleared(fresh, args.state)]

    # In the caller's loop, stacking every intermediate value costs more than computing it again.
    @functools.partial(
        jax.checkpoint,
        static_argnums=0,
        prevent_cse=False,
        policy=jax.checkpoint_policies.dots_saveable,
    )
    def direction(index: int) -> Arrays:
        dropout = None if args.dropout is None else args.dropout[index]
        return reference.cell(
            spec, args.weights[index], dropout, args.x.dtype, x, [part[index] for part in old]
        )

    parts = list(zip(*map(direction, range(len(args.weights))), strict=True))

    def sequence(each: tuple[jax.Array, ...]) -> jax.Array:
        return order.swap(only(row_live, jnp.concatenate(each, -1))[None])

    final = held(live, list(map(jnp.stack, parts)), args.state)
    return (
        sequence(parts[0]).astype(args.x.dtype),
        *final,
        *map(sequence, parts[1 : 1 + spec.every_c]),
    )
