"""The loss and its gradient from a few sums per position, over all classes or a tile of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.losses.spec import LossSpec, Targets


class Moments(NamedTuple):
    """The log-sum-exp, in parts that lose nothing when the label is nearly certain."""

    peak: jax.Array  # the largest logit, but finite
    rest: jax.Array  # sum of exp(logit - peak), without the label
    picked: jax.Array  # the label's logit; `peak` for probability labels
    gap: Any = None  # sum of q * (peak - logit), where there is a q (see `Targets`)
    mass: Any = None  # sum of q


class Tile(NamedTuple):
    """Some of the classes, spread over `axes` of the logits. Arrays broadcast against those."""

    axes: tuple[int, ...]
    classes: int  # V
    columns: jax.Array  # each column's class, or -1 if an earlier tile had it
    class_weights: jax.Array | None
    overlaps: bool = False  # whether `columns` may hold -1


def whole(spec: LossSpec, logits: jax.Array, targets: Targets) -> Tile:
    """The tile that has every class."""
    others = [axis for axis in range(logits.ndim) if axis != spec.axis]
    index = lax.broadcasted_iota(jnp.int32, logits.shape, spec.axis)
    weights = targets.class_weights
    weights = None if weights is None else jnp.expand_dims(weights, others)
    return Tile((spec.axis,), logits.shape[spec.axis], index, weights)


def count(spec: LossSpec, targets: Targets) -> int:
    """How many of the moments there are: the last two only if the target has a `q`."""
    return 5 if targets.soft or spec.label_smoothing > 0 else 3


def measure(spec: LossSpec, logits: jax.Array, targets: Targets, tile: Tile) -> Moments:
    """The moments of a tile. Comparing with an index, not gathering, suits sharded classes."""
    z = _capped(spec, logits, targets, tile)
    peak = jnp.maximum(z.max(tile.axes), jnp.finfo(z.dtype).min)
    below = jnp.expand_dims(peak, tile.axes) - z
    if targets.soft:
        left_out, picked = below == 0, peak
        ties = left_out.sum(tile.axes, dtype=z.dtype) - 1
    else:
        left_out, ties = tile.columns == jnp.expand_dims(targets.labels, tile.axes), None
        picked = jnp.where(left_out, z, 0).sum(tile.axes)
    rest = jnp.where(left_out, 0, jnp.exp(-below)).sum(tile.axes)
    rest = rest if ties is None else rest + ties
    if count(spec, targets) == 3:
        return Moments(peak, rest, picked)
    q = jnp.broadcast_to(_spread(spec, targets, tile), z.shape)
    gap = jnp.where(q == 0, 0, q * below).sum(tile.axes)
    return Moments(peak, rest, picked, gap, q.sum(tile.axes))


def merge(first: Moments, second: Moments) -> Moments:
    """The moments of two tiles together, for integer labels."""
    peak = jnp.maximum(first.peak, second.peak)

    def rebased(part: Moments) -> Moments:
        rise = peak - part.peak
        gap = (
            None if part.gap is None else part.gap + jnp.where(part.mass == 0, 0, part.mass * rise)
        )
        return part._replace(rest=part.rest * jnp.exp(-rise), gap=gap)

    return jax.tree.map(jnp.add, rebased(first), rebased(second))._replace(peak=peak)


def outputs(spec: LossSpec, moments: Moments, targets: Targets) -> tuple[jax.Array, ...]:
    """The loss, and with `spec.aux` the log-sum-exp."""
    log_sum = _log_sum(moments)
    lse, loss = moments.peak + log_sum, jnp.zeros_like(log_sum)
    if share := _label_share(spec, targets):
        loss += targets.label_weight * share * (moments.peak - moments.picked + log_sum)
    if moments.gap is not None:
        loss += targets.weight * (moments.gap + moments.mass * log_sum)
    if spec.z_loss:
        loss += targets.label_weight * spec.z_loss * lse**2
    loss = jnp.where(targets.weight != 0, loss, 0)
    return (loss.sum() if spec.summed else loss, lse)[: 1 + spec.aux]


def needs_reference(cotangents: Any) -> bool:
    """Whether the log-sum-exp in `LossAux` is being differentiated, which is rare."""
    return any(each is not None for each in cotangents[1:])


def results(spec: LossSpec, targets: Targets, found: Moments, wanted: Any) -> Any:
    """What a forward pass returns: the outputs, and the moments if gradients are wanted."""
    return outputs(spec, found, targets), () if wanted is None else tuple(jax.tree.leaves(found))


def gradient(
    spec: LossSpec, logits: jax.Array, targets: Targets, tile: Tile, moments: Moments
) -> jax.Array:
    """The gradient of the summed loss for a tile, given the moments over all classes."""

    def column(value: jax.Array) -> jax.Array:
        return jnp.expand_dims(value, tile.axes)

    z, at_label = _capped(spec, logits, targets, tile), jnp.exp(moments.picked - moments.peak)
    total = moments.rest + at_label
    on_label = targets.label_weight * _label_share(spec, targets)
    on_all: Any = 0 if moments.mass is None else targets.weight * moments.mass
    if spec.z_loss:
        on_all += 2 * spec.z_loss * targets.label_weight * (moments.peak + _log_sum(moments))
    result = jnp.exp(z - column(moments.peak)) * column((on_label + on_all) / total)
    if not targets.soft:
        exact = (on_all * at_label - on_label * moments.rest) / total  # p - 1 would cancel
        result = jnp.where(tile.columns == column(targets.labels), column(exact), result)
    if moments.mass is not None:
        result -= column(targets.weight) * _spread(spec, targets, tile)
    if spec.soft_cap is not None:
        result = jnp.where(jnp.isneginf(z), 0, result * (1 - (z / spec.soft_cap) ** 2))
    keep = column(targets.weight != 0)
    return jnp.where(keep & (tile.columns >= 0) if tile.overlaps else keep, result, 0)


def scaled(targets: Targets, cotangent: jax.Array) -> Targets:
    """Targets whose summed loss has the gradient that `cotangent` asks for."""
    weight, label_weight = (
        jnp.where(targets.weight != 0, each * cotangent, 0) for each in targets[1:3]
    )
    return targets._replace(weight=weight, label_weight=label_weight)


def _log_sum(moments: Moments) -> jax.Array:
    return jnp.log1p(moments.rest + jnp.expm1(moments.picked - moments.peak))


def _label_share(spec: LossSpec, targets: Targets) -> float:
    return 0.0 if targets.soft else 1 - spec.label_smoothing


def _capped(spec: LossSpec, logits: jax.Array, targets: Targets, tile: Tile) -> jax.Array:
    z = logits.astype(targets.weight.dtype)
    if spec.soft_cap is not None:
        z = jnp.where(jnp.isneginf(z), z, spec.soft_cap * jnp.tanh(z / spec.soft_cap))
    return jnp.where(tile.columns >= 0, z, -jnp.inf) if tile.overlaps else z


def _spread(spec: LossSpec, targets: Targets, tile: Tile) -> jax.Array:
    q = jnp.asarray(spec.label_smoothing / tile.classes, targets.weight.dtype)
    if targets.soft:
        q += (1 - spec.label_smoothing) * targets.labels.astype(q.dtype)
    if tile.class_weights is not None:
        q *= tile.class_weights
    return jnp.where(tile.columns >= 0, q, 0) if tile.overlaps else q
