"""The loss on whole logits, in tuned JAX."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.backend.target import Target
from jaxops._src.losses import moments, tiling
from jaxops._src.losses.moments import Moments
from jaxops._src.losses.spec import LogitsArgs, LossSpec, Targets

_CACHED_LOGITS = 2**19


def softmax_pass(
    spec: LossSpec, logits: jax.Array, targets: Targets, differentiate: bool
) -> tuple[Moments, Any]:
    """The moments, and on request the gradient of the summed loss."""
    tile = moments.whole(spec, logits, targets)
    found = moments.measure(spec, logits, targets, tile)
    return found, moments.gradient(spec, logits, targets, tile, found) if differentiate else None


def forward(spec: LossSpec, target: Target, args: LogitsArgs, wanted: Any) -> Any:
    size = args.logits.size
    large = isinstance(size, int) and size > _CACHED_LOGITS
    if large and (target.platform, target.devices) == ("cpu", 1):
        return moments.results(spec, args.targets, _moments_in_cache(spec, target, args), wanted)
    return moments.results(
        spec, args.targets, softmax_pass(spec, *args, differentiate=False)[0], wanted
    )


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
        found, _ = softmax_pass(dataclasses.replace(spec, axis=1), z, part, differentiate=False)
        return jax.tree.map(lambda old, new: window.put(old, new, axis // 2), carry, found)

    start = Moments(
        *[jnp.zeros((outer, *tail), targets.weight.dtype)] * moments.count(spec, targets)
    )
    return jax.tree.map(
        lambda each: each.reshape(targets.weight.shape), positions.loop(body, start)
    )


def backward(
    spec: LossSpec, target: Target, args: LogitsArgs, wanted: Any, saved: Any, cotangents: Any
) -> Any:
    if moments.needs_reference(cotangents):
        return None
    targets, tile = moments.scaled(args.targets, cotangents[0]), moments.whole(spec, *args)
    gradient = moments.gradient(spec, args.logits, targets, tile, Moments(*saved))
    return LogitsArgs._make([gradient, None])
