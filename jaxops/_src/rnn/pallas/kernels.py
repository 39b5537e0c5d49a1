"""The two TPU kernels: a block of rows of one direction, through a block of steps.

Their arguments are dicts of refs, with hidden units padded to `plan.width`:
    steps: `[steps, rows, n * width]` each, and "flags" `[steps, rows, 1]` if there are any.
    fixed: the "weights", and "vectors" `[1, n * width]`: peepholes, or a GRU's candidate bias.
    first, last: the state or its cotangent, a tuple of `[rows, width]`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxops._src.backend.op import Arrays
from jaxops._src.rnn import cells
from jaxops._src.rnn.config import GATES, RnnConfig
from jaxops._src.rnn.pallas.plan import Plan
from jaxops._src.rnn.steps import Flags, cleared, held

# A row's flag at each step.
PADDED, LIVE, FRESH = 0, 1, 2

Refs = dict[str, Any]


def forward(config: RnnConfig, plan: Plan, total: int, refs: Refs, out: Refs) -> None:
    """From each step's "inputs" to its new "h" and, if there is a ref for it, what is "kept"."""
    columns = [pl.ds(gate * plan.width, plan.width) for gate in range(GATES[config.cell])]

    def step(t: jax.Array, flags: Flags, old: Arrays) -> Arrays:
        h, *c = cleared(flags.fresh, old)
        a, vectors = _parts(plan, refs["steps"]["inputs"], t), _vectors(plan, refs)
        b = [plan.dot(h, refs["weights"][:, gate]) for gate in columns]
        if config.cell == "lstm":
            *new, kept = cells.lstm(config, list(map(jnp.add, a, b)), c[0], vectors)
        else:
            *new, kept = cells.gru(a, [*b[:2], sum(vectors, b[2])], h)
        state = held(flags.live, new, old)
        _write(plan, out["h"], t, state[:1])
        if "kept" in out:
            _write(plan, out["kept"], t, kept)
        return state

    _run(plan, total, refs, out, step, backwards=False)


def backward(config: RnnConfig, plan: Plan, total: int, refs: Refs, out: Refs) -> None:
    """From each step's "kept", "dy" and a GRU's "h" to its "deltas". The weights are transposed."""

    def step(t: jax.Array, flags: Flags, dstate: Arrays) -> Arrays:
        given = {name: _parts(plan, ref, t) for name, ref in refs["steps"].items()}
        dh = dstate[0] + given["dy"][0]
        # `rest` is the gradient of the old c, or of the old h apart from the product.
        if config.cell == "lstm":
            peephole = _vectors(plan, refs)
            deltas, rest = cells.lstm_backward(config, given["kept"], dh, dstate[1], peephole)
            recurrent = deltas
        else:
            deltas, rest = cells.gru_backward(given["kept"], given["h"][0], dh)
            recurrent = (*deltas[:2], deltas[3])
        _write(plan, out["deltas"], t, deltas)
        terms = [
            plan.dot(delta, refs["weights"][pl.ds(gate * plan.width, plan.width), :])
            for gate, delta in enumerate(recurrent)
        ]
        dh = functools.reduce(jnp.add, terms)
        before = (dh, rest) if config.cell == "lstm" else (dh + rest,)
        return held(flags.live, cleared(flags.fresh, before), dstate)

    _run(plan, total, refs, out, step, backwards=True)


def _run(
    plan: Plan,
    total: int,
    refs: Refs,
    out: Refs,
    step: Callable[[jax.Array, Flags, Arrays], Arrays],
    backwards: bool,
) -> None:
    """Takes the state through this block's share of the `total` steps."""
    start, count = refs["first"], jnp.int32(plan.steps)
    if plan.steps < total:
        # All blocks of steps see the same block of "last", which so carries the state.
        start, block = out["last"], pl.program_id(2)
        position = pl.cdiv(total, plan.steps) - 1 - block if backwards else block
        count = jnp.minimum(count, total - position * plan.steps)

        @pl.when(block == 0)
        def _() -> None:
            for source, carrier in zip(refs["first"], start, strict=True):
                carrier[...] = source[...]

    def body(index: jax.Array, state: Arrays) -> Arrays:
        t = count - 1 - index if backwards else index
        if "flags" not in refs:
            return step(t, Flags(None, None), state)
        flags = jnp.broadcast_to(refs["flags"][t], (plan.rows, plan.width))
        return step(t, Flags(flags != PADDED, flags == FRESH), state)

    state = lax.fori_loop(jnp.int32(0), count, body, tuple(ref[...] for ref in start))
    for ref, part in zip(out["last"], state, strict=True):
        ref[...] = part


def _parts(plan: Plan, ref: jax.Ref, *index: jax.Array) -> list[jax.Array]:
    """Each of the values that lie side by side in `ref[index]`."""
    columns = range(0, ref.shape[-1], plan.width)
    return [ref[*index, :, pl.ds(column, plan.width)] for column in columns]


def _vectors(plan: Plan, refs: Refs) -> list[jax.Array]:
    return _parts(plan, refs["vectors"]) if "vectors" in refs else []


def _write(plan: Plan, ref: jax.Ref, t: jax.Array, values: Sequence[jax.Array]) -> None:
    for index, value in enumerate(values):
        ref[t, :, pl.ds(index * plan.width, plan.width)] = value
