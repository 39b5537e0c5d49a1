"""The definition of `scan_cell`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.backend.op import Arrays
from jaxops._src.rnn import reference
from jaxops._src.rnn.custom.spec import CellArgs, CellSpec
from jaxops._src.rnn.steps import held, only

Cell = Callable[[Arrays, Arrays, Arrays, Arrays], Arrays]  # (a, b, state, weights) -> state


def scan_cell(cell: Cell, spec: CellSpec, args: CellArgs) -> Arrays:
    """Runs `cell`, which is `spec.cell` for some shapes, a step at a time."""
    wide = args.state[0].dtype
    kernel = args.kernel.astype(wide)

    def step(a: jax.Array, state: Arrays, live: jax.Array | None) -> Arrays:
        b = jnp.dot(state[0], kernel, precision=spec.precision)
        return guarded(cell, spec, a, b, state, args.weights, live)

    final, (y, *_) = reference.scan(
        step, spec.order, args.inputs.astype(wide), args.state, args.masks
    )
    return y.astype(args.inputs.dtype), *final


def guarded(
    cell: Cell,
    spec: CellSpec,
    a: jax.Array,
    b: jax.Array,
    state: Arrays,
    weights: Arrays,
    live: jax.Array | None,
) -> Arrays:
    """One step, in which rows that are not live pass no gradient, even if the cell's is NaN."""

    def stopped(array: jax.Array) -> jax.Array:
        has_rows = array.shape == state[0].shape and jnp.issubdtype(array.dtype, jnp.floating)
        return held(live, [array], [lax.stop_gradient(array)])[0] if has_rows else array

    terms = (tuple(jnp.split(each, spec.cell.gates, -1)) for each in (only(live, a), b))
    return cell(*jax.tree.map(stopped, (*terms, state, weights)))
