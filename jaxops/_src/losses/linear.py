"""The passes of the linear loss: which loop runs in which pass."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxops._src.backend import tracing
from jaxops._src.backend.op import Arrays
from jaxops._src.backend.target import Target
from jaxops._src.losses import class_tiles, moments, reference, tiling, token_tiles
from jaxops._src.losses.spec import LinearArgs, LossSpec, Targets


def forward(
    softmax_pass: Callable[..., Any], spec: LossSpec, target: Target, args: LinearArgs, wanted: Any
) -> tuple[Arrays, Arrays]:
    saved: Any
    if tiling.splits_classes(spec, args):
        found, predictions = class_tiles.forward(spec, target, args)
        saved = found
    else:
        # A sum's cotangent only scales its gradients, so they can be formed while the logits
        # are at hand: three products in all, as with dense logits.
        early = wanted[:3] if wanted and spec.summed else [False] * 3
        found, predictions, saved = token_tiles.sweep(softmax_pass, spec, target, args, early)
    outputs = moments.outputs(spec, found, args.targets)
    saved = tuple(jax.tree.leaves(saved)) if wanted else ()
    return (*outputs, predictions) if spec.aux else outputs, saved


def backward(
    softmax_pass: Callable[..., Any],
    spec: LossSpec,
    target: Target,
    args: LinearArgs,
    wanted: Any,
    saved: Arrays,
    cotangents: Any,
) -> Any:
    if moments.needs_reference(cotangents):
        return None
    flags = [bool(each) for each in wanted[:3]]
    scaled = args._replace(targets=moments.scaled(args.targets, cotangents[0]))
    if tiling.splits_classes(spec, args):
        gradients = class_tiles.backward(spec, target, scaled, flags, moments.Moments(*saved))
    elif spec.summed:
        gradients = tracing.scatter([each * cotangents[0] for each in saved], flags)
    else:
        gradients = token_tiles.sweep(softmax_pass, spec, target, scaled, flags)[2]
    return LinearArgs._make([*gradients, None])


def reference_by_tiles(spec: LossSpec, args: LinearArgs) -> Arrays:
    """The reference, a few tokens at a time, so that higher derivatives hold few logits too."""
    tokens, classes = tiling.tile_shape(spec, Target("cpu"), args)
    unsummed = dataclasses.replace(spec, summed=False)

    @jax.checkpoint
    def one_token(row: Any) -> Any:
        x, *targets = (each[None] for each in row)
        one = args._replace(x=x, targets=Targets._make([*targets, args.targets.class_weights]))
        return [each[0] for each in reference.linear_cross_entropy(unsummed, one)]

    size = max(tokens * classes // args.kernel.shape[1], 1)
    loss, *aux = lax.map(one_token, (args.x, *args.targets[:3]), batch_size=size)
    return loss.sum() if spec.summed else loss, *aux
