"""The linear loss over tiles of tokens and classes, for the tightest memory.

The backward pass computes the logits again, and finishes the kernel's gradient a tile at a
time, so it needs no wide copy of the whole.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.backend.target import Target
from jaxops._src.losses import moments, tiling
from jaxops._src.losses.moments import Moments, Tile
from jaxops._src.losses.products import Products, sum_of_terms, token_tile
from jaxops._src.losses.spec import LinearArgs, LossSpec
from jaxops._src.losses.tiling import Axis, Window

_NO_CLASS = 2**31 - 1


def forward(spec: LossSpec, target: Target, args: LinearArgs) -> tuple[Moments, Any]:
    """The moments, and with `spec.aux` the predictions."""
    tokens, classes = tiling.axes(spec, target, args)
    products = Products.of(spec, target, args)

    def nothing_yet(length: int) -> Any:
        zero = jnp.zeros((tokens.blocks, length), products.wide)
        sums = [zero] * (moments.count(spec, args.targets) - 1)
        best = (zero - jnp.inf, jnp.zeros(zero.shape, jnp.int32)) if spec.aux else None
        return Moments(zero + jnp.finfo(zero.dtype).min, *sums), best

    def over_tokens(rows: Window, carry: Any) -> Any:
        x, targets = token_tile(tokens, rows, args)

        def over_classes(columns: Window, carry: Any) -> Any:
            kernel, bias, tile = _class_tile(target, classes, columns, args)
            logits = products.logits(x, kernel, bias)
            found = moments.merge(carry[0], moments.measure(spec, logits, targets, tile))
            return found, _better(carry[1], logits, tile) if spec.aux else None

        found = classes.loop(over_classes, nothing_yet(rows.size))
        return jax.tree.map(lambda old, new: rows.put(old, new, 1), carry, found)

    found, best = jax.tree.map(jnp.ravel, tokens.loop(over_tokens, nothing_yet(tokens.length)))
    return found, best and best[1]


def backward(
    spec: LossSpec, target: Target, args: LinearArgs, wanted: Any, found: Moments
) -> list[Any]:
    """The summed loss's gradients for those of `(x, kernel, bias)` that are `wanted`."""
    tokens, classes = tiling.axes(spec, target, args)
    products = Products.of(spec, target, args)
    held = tokens.blocks if tiling.reduces_once(spec, target, args) else 1

    def over_classes(columns: Window, carry: Any) -> Any:
        kernel, bias, tile = _class_tile(target, classes, columns, args)

        def over_tokens(rows: Window, carry: Any) -> Any:
            dx, dkernel, dbias = carry
            x, targets = token_tile(tokens, rows, args)
            known = jax.tree.map(lambda each: rows.take(tokens.split(each), 1), found)
            dlogits = moments.gradient(spec, products.logits(x, kernel, bias), targets, tile, known)
            if wanted[0]:
                dx = rows.put(dx, rows.take(dx, 1) + products.for_x(dlogits, kernel, targets), 1)
            if wanted[1]:
                dkernel += products.for_kernel(dlogits, x, targets)
            return dx, dkernel, dbias + dlogits.sum(1) if wanted[2] else dbias

        terms = jnp.zeros((tokens.blocks, *kernel.shape), products.wide)
        dx, terms, dbias = tokens.loop(over_tokens, (carry[0], terms, terms[:, 0]))
        terms = products.lowered(terms if held > 1 else terms.sum(0, keepdims=True))
        dkernel = _stored(target, terms.astype(args.kernel.dtype))
        return (
            dx,
            columns.put(carry[1], dkernel, 3) if wanted[1] else None,
            columns.put(carry[2], dbias, 2) if wanted[2] else None,
        )

    def zeros(terms: int, like: Any, dtype: Any) -> jax.Array:
        return classes.split(jnp.zeros((terms, *like.shape), dtype), like.ndim)

    start = (
        tokens.split(jnp.zeros(args.x.shape, products.wide)) if wanted[0] else None,
        _stored(target, zeros(held, args.kernel, args.kernel.dtype)) if wanted[1] else None,
        zeros(tokens.blocks, args.bias, products.wide) if wanted[2] else None,
    )
    dx, dkernel, dbias = classes.loop(over_classes, start)
    dkernel = lax.bitcast_convert_type(dkernel, args.kernel.dtype) if wanted[1] else None
    gradients = ((dx, 0), (sum_of_terms(dkernel), 1), (sum_of_terms(dbias), 0))
    return [None if grad is None else lax.collapse(grad, at, at + 2) for grad, at in gradients]


def _class_tile(
    target: Target, classes: Axis, window: Window, args: LinearArgs
) -> tuple[jax.Array, Any, Tile]:
    def take(vector: Any) -> Any:
        return None if vector is None else window.take(classes.split(vector), 1)

    block, column = jnp.indices((classes.blocks, window.size), jnp.int32)
    index = block * classes.length + window.start + column
    overlaps = window.new is not None
    if window.new is not None:
        index = jnp.where(window.new[None], index, -1)
    weights = take(args.targets.class_weights)
    weights = None if weights is None else weights[None, None]
    tile = Tile((2, 3), args.kernel.shape[1], index[None, None], weights, overlaps)
    shape = (args.kernel.shape[0], classes.blocks, classes.length)
    return window.take_large(target, args.kernel, shape, 2), take(args.bias), tile


def _stored(target: Target, kernel: jax.Array) -> jax.Array:
    return (
        lax.bitcast_convert_type(kernel, jnp.uint16)
        if tiling.slices_bits(target, kernel)
        else kernel
    )


def _better(best: Any, logits: jax.Array, tile: Tile) -> Any:
    """The largest logit so far, and the lowest class that has it, as `argmax` would find."""
    logits = jnp.where(tile.columns >= 0, jnp.where(jnp.isnan(logits), jnp.inf, logits), -jnp.inf)
    value = logits.max(tile.axes)
    has_it = (logits == jnp.expand_dims(value, tile.axes)) & (tile.columns >= 0)
    index = jnp.where(has_it, tile.columns, _NO_CLASS).min(tile.axes)
    wins = (value > best[0]) | ((value == best[0]) & (index < best[1]))
    return jnp.where(wins, value, best[0]), jnp.where(wins, index, best[1])
