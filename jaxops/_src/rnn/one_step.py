"""A layer on a single step, as in a stream or in the caller's own loop.

There is nothing to hoist, and no GPU or TPU kernel repays preparing its weights. So the step is
plain JAX, which fuses with the caller's loop, and whose derivatives XLA can sum across that loop.
Only on a CPU, and outside derivatives and `vmap`, is a kernel faster.
"""

import functools

import jax
import jax.numpy as jnp

from jaxops._src import checks
from jaxops._src.backend import dispatch
from jaxops._src.backend.backends import XLA
from jaxops._src.backend.op import Arrays, Implementation, Op
from jaxops._src.cpu.library import NATIVE
from jaxops._src.rnn import op, reference
from jaxops._src.rnn.spec import LayerArgs, LayerSpec
from jaxops._src.rnn.steps import cleared, held, only


def suits(spec: LayerSpec, args: LayerArgs) -> bool:
    """Whether the call has one step."""
    return spec.order.steps_and_rows(args.x)[0] == 1


def layer(spec: LayerSpec, args: LayerArgs) -> Arrays:
    """As `reference.layer`, but `h` comes and goes in the caller's dtype.

    A conversion beside the kernel would make JAX hand a lone step to another thread, which takes
    longer than the step.
    """
    return dispatch.apply(_STEP, spec, args, None)


def _plain(spec: LayerSpec, args: LayerArgs) -> Arrays:
    order, narrow = spec.order, args.h.dtype
    args = args._replace(h=args.h.astype(checks.accumulator_dtype(args.x.dtype)))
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

    h, *c = held(live, list(map(jnp.stack, parts)), args.state)
    return (
        sequence(parts[0]).astype(args.x.dtype),
        h.astype(narrow),
        *c,
        *map(sequence, parts[1 : 1 + spec.every_c]),
    )


_STEP: Op[LayerSpec, LayerArgs] = Op(
    op.LAYER.name,
    _plain,
    (
        op.LAYER.named(NATIVE.name),
        Implementation(XLA, lambda spec, target, args, wanted: (_plain(spec, args), ())),
    ),
    untransformed_only=True,
)
