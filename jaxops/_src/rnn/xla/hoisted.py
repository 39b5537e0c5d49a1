"""A layer in JAX: every product that does not depend on the last step, outside the time loop.

The loops themselves come from `scan`, or from a Pallas kernel with the same two functions.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.backend.op import Arrays
from jaxops._src.backend.target import Target
from jaxops._src.rnn import cells
from jaxops._src.rnn.config import GATES
from jaxops._src.rnn.params import Weights
from jaxops._src.rnn.spec import LayerArgs, LayerSpec, Saved
from jaxops._src.rnn.xla.scan import Recurrence


def forward(
    loops: Any, spec: LayerSpec, target: Target, args: LayerArgs, wanted: Any
) -> tuple[Arrays, Arrays]:
    """The outputs, and a `Saved` if gradients are wanted."""
    live, x = _live(spec, args), spec.swap(args.x)
    x = _mask(live, x)
    terms = [_input_term(spec, target, x, weights, args.h.dtype) for weights in args.weights]
    state = tuple(part for part in (args.h, args.c) if part is not None)
    loop = _recurrence(spec, args)
    hs, state, saved = loops.forward(
        spec, target, loop, _to_steps(spec, terms), state, wanted is not None
    )
    y = _mask(live, jnp.concatenate(_from_steps(spec, hs), -1))
    return (spec.swap(y).astype(args.x.dtype), *state), saved or ()


def backward_data(
    loops: Any, spec: LayerSpec, target: Target, args: LayerArgs, saved: Saved, cotangents: Arrays
) -> tuple[Arrays, Arrays]:
    """The gradients of `(x, h)` or `(x, h, c)`, and the deltas."""
    dy, *dstate = cotangents
    live, wide, hidden = _live(spec, args), args.h.dtype, spec.config.hidden_size
    dy = _to_steps(spec, jnp.split(spec.swap(dy).astype(wide), len(args.weights), -1))
    loop = _recurrence(spec, args)
    deltas, dfirst = loops.backward(spec, target, loop, saved, dy, tuple(dstate))

    def through_input(delta: jax.Array, weights: Weights) -> jax.Array:
        delta = delta[..., : GATES[spec.config.cell] * hidden]
        if "input_kernel" not in weights:
            return delta.reshape(*delta.shape[:2], GATES[spec.config.cell], hidden).sum(2)
        return _einsum(
            spec, target, "tbg,ig->tbi", delta, weights["input_kernel"], args.x.dtype, wide
        )

    first, *others = map(through_input, _from_steps(spec, deltas[0]), args.weights)
    dx = spec.swap(_mask(live, sum(others, first))).astype(args.x.dtype)
    return (dx, *dfirst), deltas


def backward_weights(
    spec: LayerSpec, target: Target, args: LayerArgs, saved: Saved, deltas: Arrays
) -> tuple[Weights, ...]:
    """Each weight's gradient, as one product over all steps."""
    config, hidden, live = spec.config, spec.config.hidden_size, _live(spec, args)
    x = _mask(live, spec.swap(args.x))

    def outer(left: jax.Array, right: jax.Array) -> jax.Array:
        return _einsum(spec, target, "tbi,tbg->ig", left, right, args.x.dtype, args.h.dtype)

    def direction(index: int, reverse: bool) -> Weights:
        # Sums over time do not mind its order, so flip the two narrow arrays, not the wide ones.
        mask = live[::-1] if reverse and live is not None else live
        kept, h, delta, *dh = (_mask(mask, each[:, index]) for each in (*saved, *deltas))
        on_input = delta[..., : GATES[config.cell] * hidden]
        found = {
            "input_kernel": outer(x[::-1] if reverse else x, on_input),
            "input_bias": on_input.sum((0, 1)),
        }
        if config.cell == "gru":
            gates, candidate = delta[..., : 2 * hidden], delta[..., 3 * hidden :]
            seen = h if config.reset_after else h * kept[..., :hidden]
            found["recurrent_kernel"] = jnp.hstack([outer(h, gates), outer(seen, candidate)])
            found["recurrent_bias"] = jnp.hstack([gates.sum((0, 1)), candidate.sum((0, 1))])
        else:
            found["recurrent_kernel"] = outer(h, delta)
            found["recurrent_bias"] = found["input_bias"]
        if config.cell == "lstm":
            values = jnp.split(kept, cells.KEPT["lstm"], -1)
            *_, o, c = values
            new_c = cells.lstm_cell_state(config, values)
            di, df, _, do = jnp.split(delta, 4, -1)
            if config.proj_size:
                found["projection"] = outer(o * jnp.tanh(new_c), dh[0])
            if config.peephole:
                found["peephole"] = jnp.stack([di * c, df * c, do * new_c]).sum((1, 2))
        return {name: found[name].astype(w.dtype) for name, w in args.weights[index].items()}

    return tuple(direction(i, name == "reverse") for i, name in enumerate(config.directions))


def _input_term(
    spec: LayerSpec, target: Target, x: jax.Array, weights: Weights, wide: Any
) -> jax.Array:
    """`x W + bW + bR`, less the part of bR that a GRU's reset gate multiplies."""
    if "input_kernel" in weights:
        term = _einsum(spec, target, "tbi,ig->tbg", x, weights["input_kernel"], x.dtype, wide)
    else:
        term = jnp.tile(x.astype(wide), (1, 1, GATES[spec.config.cell]))
    biases = [weights["input_bias"].astype(wide)] if "input_bias" in weights else []
    if "recurrent_bias" in weights:
        bias = weights["recurrent_bias"].astype(wide)
        gru = spec.config.cell == "gru"
        biases.append(bias.at[2 * spec.config.hidden_size :].set(0) if gru else bias)
    return term + sum(biases[1:], biases[0])[None, None] if biases else term


def _recurrence(spec: LayerSpec, args: LayerArgs) -> Recurrence:
    config, wide, live = spec.config, args.h.dtype, _live(spec, args)

    def stacked(name: str, dtype: Any) -> Any:
        if name not in args.weights[0]:
            return None
        return jnp.stack([weights[name] for weights in args.weights]).astype(dtype)

    fresh = None
    if args.resets is not None:
        ahead = spec.swap(args.resets)[..., None]
        ahead = ahead if live is None else ahead & live
        # Going backwards, the boundary between t and t + 1 comes just before step t.
        behind = jnp.concatenate([ahead[1:], jnp.zeros_like(ahead[:1])])
        fresh = _to_steps(spec, [behind if d == "reverse" else ahead for d in config.directions])
    bias = stacked("recurrent_bias", wide) if config.cell == "gru" else None
    peephole = stacked("peephole", wide)
    return Recurrence(
        kernel=stacked("recurrent_kernel", args.x.dtype),
        candidate_bias=None if bias is None else bias[:, None, 2 * config.hidden_size :],
        projection=stacked("projection", args.x.dtype),
        peephole=None if peephole is None else peephole.swapaxes(0, 1)[:, :, None],
        live=None if live is None else _to_steps(spec, [live] * len(args.weights)),
        fresh=fresh,
    )


def _live(spec: LayerSpec, args: LayerArgs) -> jax.Array | None:
    if args.lengths is None:
        return None
    steps = jnp.arange(spec.steps_and_rows(args.x)[0], dtype=jnp.int32)
    return steps[:, None, None] < args.lengths[None, :, None]


def _mask(live: jax.Array | None, array: jax.Array) -> jax.Array:
    return array if live is None else jnp.where(live, array, 0)


def _to_steps(spec: LayerSpec, arrays: list[jax.Array]) -> jax.Array:
    pairs = zip(arrays, spec.config.directions, strict=True)
    return jnp.stack([array[::-1] if name == "reverse" else array for array, name in pairs], 1)


def _from_steps(spec: LayerSpec, array: jax.Array) -> list[jax.Array]:
    names = enumerate(spec.config.directions)
    return [array[::-1, index] if name == "reverse" else array[:, index] for index, name in names]


def _einsum(
    spec: LayerSpec,
    target: Target,
    formula: str,
    left: jax.Array,
    right: jax.Array,
    narrow: Any,
    wide: Any,
) -> jax.Array:
    narrow = target.operand_dtype(narrow)
    operands = left.astype(narrow), right.astype(narrow)
    return jnp.einsum(formula, *operands, precision=spec.precision, preferred_element_type=wide)
