"""The loss on whole logits, on the C++ kernel (cpu/losses/)."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.backend.target import Target
from jaxops._src.cpu import library
from jaxops._src.losses import moments
from jaxops._src.losses.moments import Moments
from jaxops._src.losses.spec import LogitsArgs, LossSpec, Targets


def softmax_pass(
    spec: LossSpec, logits: jax.Array, targets: Targets, differentiate: bool
) -> tuple[Moments, Any]:
    """As `xla.softmax_pass`, reading the logits from memory once."""
    count = moments.count(spec, targets)
    sums = [targets.weight.shape] * count + [None] * (5 - count)
    labels = (None, targets.labels) if targets.soft else (targets.labels, None)
    *found, gradient = library.call(
        "cross_entropy",
        [*sums, logits.shape if differentiate else None],
        [logits, *labels, targets.weight, targets.label_weight, targets.class_weights],
        {
            "classes": logits.shape[spec.axis],
            "inner": math.prod(logits.shape[spec.axis + 1 :]),
            "label_smoothing": spec.label_smoothing,
            "z_loss": spec.z_loss,
            "soft_cap": spec.soft_cap or 0,
        },
        vmap_method="broadcast_all",
    )
    return Moments(*found), gradient


def forward(spec: LossSpec, target: Target, args: LogitsArgs, wanted: Any) -> Any:
    # For a sum, both passes make the very same call. XLA merges the two, and drops the product
    # with a cotangent of 1, so loss and gradient take one trip through memory. Yet where the
    # passes are compiled apart, nothing as large as the logits is saved between them.
    early = spec.summed and wanted is not None and wanted.logits
    return moments.results(
        spec, args.targets, softmax_pass(spec, *args, differentiate=early)[0], wanted
    )


def backward(
    spec: LossSpec, target: Target, args: LogitsArgs, wanted: Any, saved: Any, cotangents: Any
) -> Any:
    if moments.needs_reference(cotangents):
        return None
    if spec.summed:
        gradient = jnp.multiply(softmax_pass(spec, *args, differentiate=True)[1], cotangents[0])
    else:
        targets = moments.scaled(args.targets, cotangents[0])
        gradient = softmax_pass(spec, args.logits, targets, differentiate=True)[1]
    return LogitsArgs._make([gradient, None])
