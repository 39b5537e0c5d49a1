"""Stacking layers into a network, with dropout between them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxops._src import checks
from jaxops._src.backend import dispatch, sharding
from jaxops._src.backend.op import Arrays
from jaxops._src.rnn import op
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


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def network(
    spec: LayerSpec, implementation: str | None, saving: bool, inputs: Inputs
) -> tuple[jax.Array, RnnState, tuple[Record, ...]]:
    """Runs every layer. With `saving`, also returns a record of each."""
    rows = sharding.axes_of(inputs.x)[spec.order.batch_axis]
    sequence, state = result_specs(spec, rows)
    record = record_specs(spec, inputs.params, rows) if saving else ()
    layers = functools.partial(_layers, spec, implementation, saving)
    return sharding.on_automatic_axes(layers, (inputs,), (sequence, state, record))


def _layers(spec: LayerSpec, implementation: str | None, saving: bool, inputs: Inputs) -> Any:
    config, count = spec.config, len(spec.config.directions)
    dtype = checks.common_dtype(*(each.dtype for each in jax.tree.leaves(inputs[:2])))
    x = inputs.x.astype(dtype)
    state = widened_state(spec, x, inputs.state)
    lengths, resets = inputs.lengths, inputs.resets
    if lengths is not None:
        # Clip in the lengths' own dtype first, which may be narrower or wider than int32.
        lengths = jnp.clip(lengths, 0, min(jnp.iinfo(lengths.dtype).max, 2**31 - 1))
        lengths = jnp.minimum(lengths.astype(jnp.int32), spec.order.steps_and_rows(x)[0])
    resets = None if resets is None else resets.astype(bool)

    finals, records = [], []
    for layer in range(config.num_layers):
        kept = None
        if layer and config.dropout and inputs.dropout_key is not None:
            # Drawn time-major, so that the layout does not change the result.
            key = jax.random.fold_in(inputs.dropout_key, layer)
            kept = spec.order.swap(
                jax.random.bernoulli(key, 1 - config.dropout, spec.order.swap(x).shape)
            )
        h, c = jax.tree.map(lambda part, at=layer * count: part[at : at + count], state)
        weights = layer_weights(spec, inputs.params, layer)
        args = LayerArgs(drop(spec, kept, x), weights, h, c, Masks(lengths, resets))
        if saving:
            (x, *final), saved = dispatch.apply_saving(op.LAYER, spec, args, implementation)
            records.append(Record(args, kept, saved))
        else:
            x, *final = dispatch.apply(op.LAYER, spec, args, implementation)
        finals.append(final)
    return x, joined_state(finals, dtype, inputs.state), tuple(records)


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


def joined_state(layers: list[Any], dtype: Any, given: RnnState | None) -> RnnState:
    """One state from each layer's, in the dtypes of the one given, so that it can be a carry."""
    state = RnnState(*map(jnp.concatenate, zip(*layers, strict=True)))
    if given is None:
        return state._replace(h=state.h.astype(dtype))
    return jax.tree.map(lambda part, like: part.astype(like.dtype), state, given)


def drop(spec: LayerSpec, kept: jax.Array | None, x: jax.Array) -> jax.Array:
    """Applies a dropout mask, to an input or to its gradient."""
    rate = spec.config.dropout
    return x if kept is None else jnp.where(kept, x / (1 - rate) if rate < 1 else x, 0)


def result_specs(spec: LayerSpec, rows: Any) -> tuple[PartitionSpec, PartitionSpec]:
    """The shardings of a sequence and of a state, with the batch over the mesh axes `rows`."""
    state = PartitionSpec(None, rows)
    return state if spec.time_major else PartitionSpec(rows), state


def record_specs(spec: LayerSpec, params: Params, rows: Any) -> tuple[Any, ...]:
    """The shardings of each layer's `Record`."""
    sequence, state = result_specs(spec, rows)
    steps: Any = PartitionSpec(None, None, rows)
    specs = jax.tree.map(lambda each: PartitionSpec(*sharding.axes_of(each)), params)
    fields: Any = (state, state, Masks._make([PartitionSpec(rows), sequence]))
    return tuple(
        Record(LayerArgs(sequence, layer_weights(spec, specs, layer), *fields), sequence, steps)  # type: ignore[arg-type]
        for layer in range(spec.config.num_layers)
    )
