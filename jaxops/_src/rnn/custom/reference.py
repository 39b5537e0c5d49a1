"""The definition of `scan_cell`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.backend.op import Arrays
from jaxops._src.rnn import reference
from jaxops._src.rnn.custom.spec import CellArgs, CellSpec

Cell = Callable[[Arrays, Arrays, Arrays, Arrays], Arrays]  # (a, b, state, weights) -> state


def scan_cell(cell: Cell, spec: CellSpec, args: CellArgs) -> Arrays:
    """Runs `cell` a step at a time. It is `spec.cell`, or `spec.step` if the shapes may differ."""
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
    """One step, in which rows that are not live pass no gradient.

    A NaN derivative there would still reach the weights that all rows share. So those rows get
    values that differ from each other and from 0, which is safe for a norm, a logarithm or a ratio.
    """
    terms = [tuple(jnp.split(each, spec.cell.gates, -1)) for each in (a, b)]
    if live is None:
        return cell(terms[0], terms[1], state, weights)
    draws = np.random.default_rng(0)

    def harmless(array: jax.Array) -> jax.Array:
        return jnp.where(
            live, array, draws.uniform(0.25, 0.75, (1, array.shape[1])).astype(array.dtype)
        )

    inputs, products, state = jax.tree.map(harmless, (*terms, state))
    return cell(inputs, products, state, weights)
