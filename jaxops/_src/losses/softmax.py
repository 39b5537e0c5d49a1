"""The loss on whole logits, as an op for the back end."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.backend import choice, library
from jaxops._src.backend.op import Implementation, Op, Target
from jaxops._src.losses import moments, reference, tiling
from jaxops._src.losses.moments import Moments
from jaxops._src.losses.spec import LogitsArgs, LossSpec, Targets

_CACHED_LOGITS = 2**19


def xla_pass(
    spec: LossSpec, logits: jax.Array, targets: Targets, differentiate: bool
) -> tuple[Moments, Any]:
    """The moments, and on request the gradient of the summed loss."""
    tile = moments.whole(spec, logits, targets)
    found = moments.measure(spec, logits, targets, tile)
    return found, moments.gradient(spec, logits, targets, tile, found) if differentiate else None


def native_pass(
    spec: LossSpec, logits: jax.Array, targets: Targets, differentiate: bool
) -> tuple[Moments, Any]:
    """As `xla_pass`, reading the logits from memory once (cpu/losses/)."""
    count = moments.count(spec, targets)
    sums = [targets.weight.shape] * count + [None] * (5 - count)
    labels = (None, targets.labels) if targets.soft else (targets.labels, None)
    *found, gradient = library.call(
        "cross_entropy",
        [*sums, logits.shape if differentiate else None],
        [logits, *labels, targets.weight, targets.label_weight, targets.class_weights],
        [logits.shape[spec.axis], math.prod(logits.shape[spec.axis + 1 :])],
        [spec.label_smoothing, spec.z_loss, spec.soft_cap or 0],
        vmap_method="broadcast_all",
    )
    return Moments(*found), gradient


def needs_reference(cotangents: Any) -> bool:
    """Whether the log-sum-exp in `LossAux` is being differentiated, which is rare."""
    return any(each is not None for each in cotangents[1:])


def _results(spec: LossSpec, args: LogitsArgs, found: Moments, wanted: Any) -> Any:
    saved = () if wanted is None else tuple(jax.tree.leaves(found))
    return moments.outputs(spec, found, args.targets), saved


def _xla_forward(spec: LossSpec, target: Target, args: LogitsArgs, wanted: Any) -> Any:
    size = args.logits.size
    large = isinstance(size, int) and size > _CACHED_LOGITS
    if large and (target.platform, target.devices) == ("cpu", 1):
        return _results(spec, args, _moments_in_cache(spec, target, args), wanted)
    return _results(spec, args, xla_pass(spec, *args, differentiate=False)[0], wanted)


def _moments_in_cache(spec: LossSpec, target: Target, args: LogitsArgs) -> Moments:
    """On a CPU, XLA writes out whatever it sums. For a few positions at a time, that is cheap."""
    logits, targets = args
    outer, inner = math.prod(logits.shape[: spec.axis]), math.prod(logits.shape[spec.axis + 1 :])
    tail = (inner,) if inner > 1 else ()  # XLA would copy the logits to drop an axis of size 1
    arrays, shape = (logits, *targets[:3]), (outer, -1, *tail)
    axis, length = (0, outer) if outer >= inner else (2, inner)
    positions = tiling.Axis.of(length, max(_CACHED_LOGITS * length // logits.size, 1), 1)

    def body(window: tiling.Window, carry: Moments) -> Moments:
        z, labels, *weights = (window.take_large(target, each, shape, axis) for each in arrays)
        labels = labels if targets.soft else labels[:, 0]
        part = Targets(labels, weights[0][:, 0], weights[1][:, 0], targets.class_weights)
        found, _ = xla_pass(dataclasses.replace(spec, axis=1), z, part, differentiate=False)
        return jax.tree.map(lambda old, new: window.put(old, new, axis // 2), carry, found)

    start = Moments(
        *[jnp.zeros((outer, *tail), targets.weight.dtype)] * moments.count(spec, targets)
    )
    return jax.tree.map(
        lambda each: each.reshape(targets.weight.shape), positions.loop(body, start)
    )


def _xla_backward(
    spec: LossSpec, target: Target, args: LogitsArgs, wanted: Any, saved: Any, cotangents: Any
) -> Any:
    if needs_reference(cotangents):
        return None
    targets, tile = moments.scaled(args.targets, cotangents[0]), moments.whole(spec, *args)
    gradient = moments.gradient(spec, args.logits, targets, tile, Moments(*saved))
    return LogitsArgs._make([gradient, None])


def _native_forward(spec: LossSpec, target: Target, args: LogitsArgs, wanted: Any) -> Any:
    # For a sum, both passes make the very same call. XLA merges the two, and drops the product
    # with a cotangent of 1, so loss and gradient take one trip through memory. Yet where the
    # passes are compiled apart, nothing as large as the logits is saved between them.
    early = spec.summed and wanted is not None and wanted.logits
    return _results(spec, args, native_pass(spec, *args, differentiate=early)[0], wanted)


def _native_backward(
    spec: LossSpec, target: Target, args: LogitsArgs, wanted: Any, saved: Any, cotangents: Any
) -> Any:
    if needs_reference(cotangents):
        return None
    if spec.summed:
        gradient = jnp.multiply(native_pass(spec, *args, differentiate=True)[1], cotangents[0])
    else:
        targets = moments.scaled(args.targets, cotangents[0])
        gradient = native_pass(spec, args.logits, targets, differentiate=True)[1]
    return LogitsArgs._make([gradient, None])


CROSS_ENTROPY = Op(
    "softmax_cross_entropy",
    reference.cross_entropy,
    (
        Implementation(
            "native", _native_forward, _native_backward, lambda _, args: choice.needs_float32(args)
        ),
        Implementation("xla", _xla_forward, _xla_backward),
    ),
)
