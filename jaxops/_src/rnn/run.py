"""Stacking layers into a network, with dropout between them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jaxops._src import checks
from jaxops._src.backend import dispatch, sharding
from jaxops._src.backend.op import Arrays
from jaxops._src.rnn import one_step, op
from jaxops._src.rnn.arguments import Inputs, RnnState, describe
from jaxops._src.rnn.params import Params, Weights
from jaxops._src.rnn.spec import LayerArgs, LayerSpec
from jaxops._src.rnn.steps import Masks


class Record(NamedTuple):
    """One layer's part of a reserve. The backward pass fills the last two fields."""

    args: LayerArgs
    kept: jax.Array | None  # the dropout mask of this layer's input
    saved: Arrays
    cotangents: Arrays = ()
    deltas: Arrays = ()


class Results(NamedTuple):
    """Of a network. The last two fields are filled on request."""

    y: jax.Array
    final: RnnState
    states: RnnState | None
    records: tuple[Record, ...]


@functools.partial(jax.jit, static_argnames=("spec", "implementation", "every_state", "saving"))
def network(
    spec: LayerSpec,
    implementation: str | None,
    inputs: Inputs,
    every_state: bool = False,
    saving: bool = False,
) -> Results:
    """Runs every layer. With `saving`, also returns a record of each."""
    rows = sharding.axes_of(inputs.x)[spec.order.batch_axis]
    sequence, state = result_specs(spec, rows)
    records = record_specs(spec, inputs.params, rows) if saving else ()
    specs = Results._make([sequence, state, PartitionSpec(None, *sequence), records])
    layers = functools.partial(_layers, spec, implementation, every_state, saving)
    return sharding.on_automatic_axes(layers, (inputs,), specs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def step(
    spec: LayerSpec,
    implementation: str | None,
    params: Params,
    x: jax.Array,
    state: RnnState | None,
    resets: jax.Array | None,
) -> tuple[jax.Array, RnnState]:
    """A network on a time-major sequence of one step."""
    if state is not None and resets is not None:
        fresh = resets.astype(bool)[None, :, None]
        state = jax.tree.map(lambda part: jnp.where(fresh, 0, part), state)
    found = network(spec, implementation, Inputs(params, x[None], state, Masks(), None))
    return found.y[0], found.final


def _layers(
    spec: LayerSpec, implementation: str | None, every_state: bool, saving: bool, inputs: Inputs
) -> Results:
    config, count, order = spec.config, len(spec.config.directions), spec.order
    spec = dataclasses.replace(spec, every_c=every_state and config.cell == "lstm")
    dtype = checks.common_dtype(*(each.dtype for each in jax.tree.leaves(inputs[:2])))
    x, key = inputs.x.astype(dtype), inputs.dropout_key
    state = widened_state(spec, x, inputs.state)
    masks = inputs.masks.simplified(order, order.steps_and_rows(x)[0])
    factors = None
    if config.recurrent_dropout and key is not None:
        # The masks between layers take the key's other folds.
        rate = config.recurrent_dropout
        chosen = jax.random.bernoulli(jax.random.fold_in(key, 0), 1 - rate, state.h.shape)
        factors = _drop(rate, chosen, jnp.ones_like(state.h))

    finals, sequences, records = [], [], []
    for layer in range(config.num_layers):
        kept = None
        if layer and config.dropout and key is not None:
            # Drawn time-major, so that the layout does not change the result.
            shape = order.swap(x).shape
            kept = order.swap(
                jax.random.bernoulli(jax.random.fold_in(key, layer), 1 - config.dropout, shape)
            )
        h, c, dropout = jax.tree.map(
            lambda part, at=layer * count: part[at : at + count], (*state, factors)
        )
        weights = layer_weights(spec, inputs.params, layer)
        args = LayerArgs(drop(spec, kept, x), weights, h, c, masks, dropout)
        if saving:
            outputs, saved = dispatch.apply_saving(op.LAYER, spec, args, implementation)
            records.append(Record(args, kept, saved))
        elif implementation is None and one_step.suits(spec, args):
            given = dtype if inputs.state is None else inputs.state.h.dtype
            outputs = one_step.layer(spec, args._replace(h=h.astype(given)))
        else:
            outputs = dispatch.apply(op.LAYER, spec, args, implementation)
        x = outputs[0]
        finals.append(outputs[1 : 1 + len(args.state)])
        if every_state:
            sequences.append([jnp.stack(jnp.split(each, count, -1)) for each in (x, *outputs[3:])])
    states = joined_state(sequences, dtype, inputs.state) if every_state else None
    return Results(x, joined_state(finals, dtype, inputs.state), states, tuple(records))


def layer_weights(spec: LayerSpec, params: Params, layer: int) -> tuple[Weights, ...]:
    """One layer's weights, in the order of its directions."""
    return tuple(params[f"layer_{layer}"][name] for name in spec.config.directions)


def widened_state(spec: LayerSpec, x: jax.Array, state: RnnState | None) -> RnnState:
    """The state as the layers carry it: float32 or wider, and zero if none was given."""
    wide, descriptors = checks.accumulator_dtype(x.dtype), describe(spec, x)
    if state is None:
        shapes = RnnState(descriptors.hx_desc, descriptors.cx_desc)  # type: ignore[arg-type]
        return jax.tree.map(lambda each: jnp.zeros(each.shape, wide), shapes)
    return jax.tree.map(lambda part: part.astype(wide), state)


def joined_state(
    layers: Sequence[Sequence[jax.Array]], dtype: DTypeLike, given: RnnState | None
) -> RnnState:
    """One state from each layer's, in the dtypes of the one given, so that it can be a carry."""
    state = RnnState(*map(jnp.concatenate, zip(*layers, strict=True)))
    if given is None:
        return state._replace(h=state.h.astype(dtype))
    return jax.tree.map(lambda part, like: part.astype(like.dtype), state, given)


def drop(spec: LayerSpec, kept: jax.Array | None, x: jax.Array) -> jax.Array:
    """Applies a dropout mask, to an input or to its gradient."""
    return x if kept is None else _drop(spec.config.dropout, kept, x)


def _drop(rate: float, kept: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(kept, x / (1 - rate) if rate < 1 else x, 0)


def result_specs(spec: LayerSpec, rows: Any) -> tuple[PartitionSpec, PartitionSpec]:
    """The shardings of a sequence and of a state, with the batch over the mesh axes `rows`."""
    state = PartitionSpec(None, rows)
    return state if spec.time_major else PartitionSpec(rows), state


def record_specs(spec: LayerSpec, params: Params, rows: Any) -> tuple[Any, ...]:
    """The shardings of each layer's `Record`."""
    sequence, state = result_specs(spec, rows)
    steps: Any = PartitionSpec(None, None, rows)
    specs = jax.tree.map(lambda each: PartitionSpec(*sharding.axes_of(each)), params)
    fields: Any = (state, state, Masks._make([PartitionSpec(rows), sequence, sequence]), state)
    return tuple(
        Record(LayerArgs(sequence, layer_weights(spec, specs, layer), *fields), sequence, steps)  # type: ignore[arg-type]
        for layer in range(spec.config.num_layers)
    )
