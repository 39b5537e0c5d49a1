"""From labels, masks, weights and a reduction to one weight per position."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.losses.spec import LossSpec, Targets


@dataclasses.dataclass(frozen=True)
class Counting:
    """The static options that say which positions count, and for how much."""

    classes: int
    ignore_index: int | str | None
    mean: bool


class Given(NamedTuple):
    """The caller's arrays, checked."""

    labels: jax.Array
    weights: jax.Array | None  # broadcasts to the positions
    class_weights: jax.Array | None
    denominator: jax.Array | None


def weigh(
    spec: LossSpec, counting: Counting, given: Given, positions: tuple[int, ...], dtype: jnp.dtype
) -> tuple[Targets, jax.Array]:
    """The targets, and the total weight of the positions that count."""
    labels = given.labels
    weight = jnp.ones(positions, dtype)
    if given.weights is not None:
        weight = jnp.broadcast_to(given.weights.astype(dtype), positions)
    class_weights = None if given.class_weights is None else given.class_weights.astype(dtype)
    bad, label_weight = None, weight
    if jnp.issubdtype(labels.dtype, jnp.integer):
        known, ignored = classify(labels, counting.classes, counting.ignore_index)
        labels = jnp.where(known, labels, 0).astype(jnp.int32)
        label_weight = weight = jnp.where(ignored, 0, weight)
        bad = ~known & (weight != 0)
        if class_weights is not None:
            label_weight = weight * jnp.where(known & _inside(labels), class_weights[labels], 1)
        # Without smoothing only the label's class counts, and its weight is already applied.
        if not spec.label_smoothing:
            weight, class_weights = label_weight, None
    counted = weight != 0
    # This changes no value, but keeps any gradient from the weights of skipped positions.
    weight, label_weight = jnp.where(counted, weight, 0), jnp.where(counted, label_weight, 0)

    total = label_weight.sum()
    factor = mean_factor(total, given.denominator) if counting.mean else jnp.ones((), dtype)
    if bad is not None:
        factor = jnp.where(bad, jnp.nan, factor)
    return Targets(labels, weight * factor, label_weight * factor, class_weights), total


def mean_factor(total: jax.Array, denominator: jax.Array | None) -> jax.Array:
    """What turns a weighted sum into a mean. A divisor of 0 gives 0."""
    divisor = total if denominator is None else denominator.astype(total.dtype)
    return jnp.where(divisor == 0, 0, 1 / jnp.where(divisor == 0, 1, divisor))


def classify(
    labels: jax.Array, classes: int, ignore: int | str | None = None
) -> tuple[jax.Array, jax.Array]:
    """Two masks: which labels are classes, and which are to be ignored.

    The labels keep their dtype, which may be as small as uint8. So they are compared only with
    constants that fit it: any other would wrap round, and match the wrong label.
    """
    limits = jnp.iinfo(labels.dtype)

    def constant(value: int) -> jax.Array:
        return jnp.asarray(value, labels.dtype)

    known = (labels >= 0) & (labels <= constant(min(classes - 1, limits.max)))
    if isinstance(ignore, int) and limits.min <= ignore <= limits.max:
        return known, labels == constant(ignore)
    return known, ~known if ignore == "out_of_range" else jnp.zeros_like(known)


def _inside(array: jax.Array) -> jax.Array:
    """All true, but false in the padding that XLA adds where devices do not divide an axis.

    XLA's scatter would add that padding to the gradient of `class_weights`. The barrier keeps it
    from seeing that the comparison always holds.
    """
    inside = jnp.ones(array.shape, bool)
    for axis, size in enumerate(array.shape):
        limit = lax.optimization_barrier(jnp.asarray(size, jnp.int32))
        inside &= lax.broadcasted_iota(jnp.int32, array.shape, axis) < limit
    return inside
