"""The linear loss over tiles of tokens with all their classes: loss and gradients in one loop."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.backend.target import Target
from jaxops._src.losses import tiling
from jaxops._src.losses.moments import Moments
from jaxops._src.losses.products import Products, sum_of_terms, token_tile
from jaxops._src.losses.spec import LinearArgs, LossSpec


def sweep(
    softmax_pass: Callable[..., Any], spec: LossSpec, target: Target, args: LinearArgs, wanted: Any
) -> tuple[Moments, Any, list[Any]]:
    """The moments, any predictions, and the summed loss's gradients for `(x, kernel, bias)`.

    `wanted` says which of those three to form; the others are None.
    """
    tokens, _ = tiling.axes(spec, target, args)
    products, tile_spec = Products.of(spec, target, args), dataclasses.replace(spec, axis=2)

    def compute(window: tiling.Window) -> Any:
        x, targets = token_tile(tokens, window, args)
        logits = products.logits(x, args.kernel, args.bias)
        found, dlogits = softmax_pass(tile_spec, logits, targets, any(wanted))
        per_token = (
            found,
            lax.argmax(logits, 2, jnp.int32) if spec.aux else None,
            products.for_x(dlogits, args.kernel, targets) if wanted[0] else None,
        )
        return per_token, (
            products.for_kernel(dlogits, x, targets) if wanted[1] else None,
            dlogits.sum(1) if wanted[2] else None,
        )

    def body(window: tiling.Window, carry: Any) -> Any:
        per_token, sums = compute(window)
        per_token = jax.tree.map(lambda old, new: window.put(old, new, 1), carry[0], per_token)
        return per_token, jax.tree.map(jnp.add, carry[1], sums)

    per_token, sums = jax.eval_shape(lambda: compute(tiling.Window(0, tokens.tile, None)))
    start = (
        jax.tree.map(
            lambda s: jnp.zeros((tokens.blocks, tokens.length, *s.shape[2:]), s.dtype), per_token
        ),
        jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), sums),
    )
    per_token, (dkernel, dbias) = tokens.loop(body, start)
    found, predictions, dx = jax.tree.map(lambda each: lax.collapse(each, 0, 2), per_token)
    dkernel = None if dkernel is None else products.lowered(sum_of_terms(dkernel))
    return found, predictions, [dx, dkernel, sum_of_terms(dbias)]
