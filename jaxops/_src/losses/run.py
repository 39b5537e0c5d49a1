"""From checked arguments to a loss: weigh the positions, run the op, shape the result."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxops._src import checks
from jaxops._src.backend import dispatch, sharding
from jaxops._src.backend.target import Target
from jaxops._src.losses import tiling
from jaxops._src.losses.op import CROSS_ENTROPY, LINEAR_CROSS_ENTROPY
from jaxops._src.losses.spec import LinearArgs, LogitsArgs, LossSpec, Targets
from jaxops._src.losses.weighting import Counting, Given, weigh


class LossAux(NamedTuple):
    """What a loss also returns with `return_aux=True`.

    Attributes:
        total_weight: The sum of `weights * class_weights[labels]` over the counted positions:
            the mean's divisor, unless `denominator` is given.
        logsumexp: Per position, after any soft cap.
        predictions: Per position, the class with the largest logit.

    Example:
        >>> _, aux = jaxops.softmax_cross_entropy([[1.0, 3.0]], [0], return_aux=True)
        >>> float(aux.total_weight), aux.predictions.tolist()
        (1.0, [1])
    """

    total_weight: jax.Array
    logsumexp: jax.Array
    predictions: jax.Array


jax.export.register_namedtuple_serialization(LossAux, serialized_name="jaxops.LossAux")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def on_logits(
    spec: LossSpec, counting: Counting, implementation: str | None, logits: jax.Array, given: Given
) -> Any:
    """The plain loss."""

    def without_classes(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
        return sizes[: spec.axis] + sizes[spec.axis + 1 :]

    def compute(logits: jax.Array, given: Given) -> Any:
        dtype = checks.accumulator_dtype(logits.dtype)
        targets, total = weigh(spec, counting, given, without_classes(logits.shape), dtype)
        loss, *lse = dispatch.apply(
            CROSS_ENTROPY, spec, LogitsArgs(logits, targets), implementation
        )
        if not spec.aux:
            return loss
        return loss, LossAux(total, lse[0], lax.argmax(logits, spec.axis, jnp.int32))

    return _sharded(spec, compute, (logits, given), without_classes(sharding.axes_of(logits)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def on_features(
    spec: LossSpec, counting: Counting, implementation: str | None, layer: Any, given: Given
) -> Any:
    """The linear loss, of `layer = (x, kernel, bias)`."""
    tokens = sharding.shard_count(layer[0], slice(-1))
    classes = sharding.shard_count(layer[1], slice(1, 2))
    if tokens and classes:
        spec = dataclasses.replace(spec, shards=(tokens, classes))

    def compute(layer: Any, given: Given) -> Any:
        x, kernel, bias = layer
        positions, dtype = x.shape[:-1], checks.accumulator_dtype(x.dtype, kernel.dtype)
        targets, total = weigh(spec, counting, given, positions, dtype)
        flat = Targets._make([*map(jnp.ravel, targets[:3]), targets.class_weights])
        args = LinearArgs(x.reshape(flat.weight.size, x.shape[-1]), kernel, bias, flat)
        tiling.check_limit(spec, Target(), args)
        loss, *aux = dispatch.apply(LINEAR_CROSS_ENTROPY, spec, args, implementation)
        loss = loss if spec.summed else loss.reshape(positions)
        if not spec.aux:
            return loss
        return loss, LossAux(total, *(each.reshape(positions) for each in aux))

    return _sharded(spec, compute, (layer, given), sharding.axes_of(layer[0])[:-1])


@functools.partial(jax.jit, static_argnums=1)
def probabilities(logits: jax.Array, axis: int) -> jax.Array:
    """The softmax, apart from the loss so that XLA can drop it when it goes unused."""
    wide = logits.astype(checks.accumulator_dtype(logits.dtype))
    return _softmax(wide, axis).astype(logits.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _softmax(logits: jax.Array, axis: int) -> jax.Array:
    return jax.nn.softmax(logits, axis)


@_softmax.defjvp
def _softmax_jvp(axis: int, primals: Any, tangents: Any) -> Any:
    """The usual rule, except that the NaN of an ignored pixel must reach no gradient."""
    result = _softmax(primals[0], axis)
    p = jnp.where(jnp.isnan(result), 0, result)
    return result, p * (tangents[0] - (p * tangents[0]).sum(axis, keepdims=True))


def _sharded(spec: LossSpec, compute: Callable[..., Any], args: Any, axes: tuple[Any, ...]) -> Any:
    scalar: Any = PartitionSpec()
    each: Any = PartitionSpec(*axes)
    loss = scalar if spec.summed else each
    specs = (loss, LossAux(scalar, each, each)) if spec.aux else loss
    return sharding.on_automatic_axes(compute, args, specs)
