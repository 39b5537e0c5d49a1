"""The two kernels, for any chip: a block of rows of one direction, through a block of steps.

Their arguments are dicts of refs, with hidden units padded to `plan.width`:
    steps: `[steps, rows, n * width]` each, and "flags" `[steps, rows, 1]` if there are any.
    fixed: the "weights", and "vectors" `[1, n * width]`: peepholes, or a GRU's candidate bias.
    first, last: the state or its cotangent, a tuple of `[rows, width]`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxops._src.backend.op import Arrays
from jaxops._src.rnn import cells
from jaxops._src.rnn.config import GATES, RnnConfig
from jaxops._src.rnn.pallas.plan import Plan

# A row's flag at each step.
PADDED, LIVE, FRESH = 0, 1, 2

Refs = dict[str, Any]
State = list[Arrays]  # `(h,)` or `(h, c)` for each tile
Read = Callable[[int], dict[str, list[jax.Array]]]  # this step's inputs, for the tile at a unit


def forward(config: RnnConfig, plan: Plan, total: int, refs: Refs, out: Refs) -> None:
    """From each step's "inputs" to its new "h" and, if there is a ref for it, what is "kept"."""
    product = plan.product(plan, refs["weights"], out.get("exchange"))
    gates = range(GATES[config.cell])

    def step(t: jax.Array, read: Read, flags: Any, state: State) -> State:
        for unit, (h, *_) in zip(plan.tiles, state, strict=True):
            product.put(t, unit, _zero(flags, h))
        product.finish()
        after = []
        for unit, old in zip(plan.tiles, state, strict=True):
            a, vectors = read(unit)["inputs"], _vectors(plan, refs, unit)
            b = product.get(t, [gate * plan.width + unit for gate in gates])
            if config.cell == "lstm":
                sums = [a[gate] + b[gate] for gate in gates]
                *new, kept = cells.lstm(config, sums, _zero(flags, old[1]), vectors)
            else:
                b[2] = b[2] + vectors[0] if vectors else b[2]
                *new, kept = cells.gru(a, b, _zero(flags, old[0]))
            after.append(_hold(flags, new, old))
            _write(plan, out["h"], t, unit, after[-1][:1])
            if "kept" in out:
                _write(plan, out["kept"], t, unit, kept)
        return after

    _run(plan, total, refs, out, step, backwards=False)


def backward(config: RnnConfig, plan: Plan, total: int, refs: Refs, out: Refs) -> None:
    """From each step's "kept", "dy" and a GRU's "h" to its "deltas". The weights are transposed."""
    product = plan.product(plan, refs["weights"], out.get("exchange"))

    def step(t: jax.Array, read: Read, flags: Any, dstate: State) -> State:
        bypassing = []  # the gradient of the old c, or of the old h apart from the product
        for unit, (dh, *dc) in zip(plan.tiles, dstate, strict=True):
            given = read(unit)
            dh = dh + given["dy"][0]
            if config.cell == "lstm":
                peephole = _vectors(plan, refs, unit)
                deltas, rest = cells.lstm_backward(config, given["kept"], dh, dc[0], peephole)
                recurrent = deltas
            else:
                deltas, rest = cells.gru_backward(given["kept"], given["h"][0], dh)
                recurrent = (*deltas[:2], deltas[3])
            _write(plan, out["deltas"], t, unit, deltas)
            for gate, delta in enumerate(recurrent):
                product.put(t, gate * plan.width + unit, delta)
            bypassing.append(rest)
        product.finish()
        before = []
        for dh, rest, old in zip(product.get(t, plan.tiles), bypassing, dstate, strict=True):
            new = (dh, rest) if config.cell == "lstm" else (dh + rest,)
            before.append(_hold(flags, [_zero(flags, part) for part in new], old))
        return before

    _run(plan, total, refs, out, step, backwards=True)


def _run(
    plan: Plan, total: int, refs: Refs, out: Refs, step: Callable[..., State], backwards: bool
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

    def time(index: jax.Array) -> jax.Array:
        return count - 1 - index if backwards else index

    def read(t: jax.Array, unit: int) -> dict[str, list[jax.Array]]:
        return {name: _tiles(plan, ref, unit, t) for name, ref in refs["steps"].items()}

    def read_flags(t: jax.Array) -> jax.Array | None:
        if "flags" not in refs:
            return None
        return jnp.broadcast_to(refs["flags"][t], (plan.rows, plan.tile))

    def fetch(index: jax.Array) -> Any:
        t = time(jnp.minimum(index, count - 1))
        return (
            ({unit: read(t, unit) for unit in plan.tiles}, read_flags(t)) if plan.prefetch else ()
        )

    def body(index: jax.Array, carry: Any) -> Any:
        t, (state, fetched), ahead = time(index), carry, fetch(index + 1)
        if fetched:
            return step(t, fetched[0].get, fetched[1], state), ahead
        return step(t, lambda unit: read(t, unit), read_flags(t), state), ahead

    state = [tuple(ref[:, pl.ds(unit, plan.tile)] for ref in start) for unit in plan.tiles]
    state, _ = lax.fori_loop(jnp.int32(0), count, body, (state, fetch(jnp.int32(0))))
    for unit, parts in zip(plan.tiles, state, strict=True):
        for ref, part in zip(out["last"], parts, strict=True):
            ref[:, pl.ds(unit, plan.tile)] = part


def _tiles(plan: Plan, ref: Any, unit: int, *index: jax.Array) -> list[jax.Array]:
    """The tile at `unit` of each value that lies side by side in `ref[index]`."""
    columns = range(unit, ref.shape[-1], plan.width)
    return [ref[*index, :, pl.ds(column, plan.tile)] for column in columns]


def _vectors(plan: Plan, refs: Refs, unit: int) -> list[jax.Array]:
    return _tiles(plan, refs["vectors"], unit) if "vectors" in refs else []


def _write(plan: Plan, ref: Any, t: jax.Array, unit: int, values: Arrays) -> None:
    for index, value in enumerate(values):
        ref[t, :, pl.ds(index * plan.width + unit, plan.tile)] = value


def _zero(flags: jax.Array | None, value: jax.Array) -> jax.Array:
    return value if flags is None else jnp.where(flags == FRESH, jnp.zeros_like(value), value)


def _hold(flags: jax.Array | None, new: Any, old: Arrays) -> Arrays:
    if flags is None:
        return tuple(new)
    return tuple(jnp.where(flags == PADDED, was, now) for now, was in zip(new, old, strict=True))
