"""Running an op: from a family's pytrees and implementations to the flat primitive."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jaxops._src.backend import choice, primitive, sharding, tracing
from jaxops._src.backend.op import Args, Arrays, Op, Spec
from jaxops._src.backend.target import Target


def apply(op: Op[Spec, Args], spec: Spec, args: Args, implementation: str | None) -> Arrays:
    """Computes `op` on a pytree of arrays."""
    return _bind(op, spec, args, implementation, saving=False)[0]


def apply_saving(
    op: Op[Spec, Args], spec: Spec, args: Args, implementation: str | None
) -> tuple[Arrays, Arrays]:
    """As `apply`, and also returns what the op saves for its backward pass.

    Those arrays have zero tangents, so only an op whose reference ignores them may read them.
    """
    return _bind(op, spec, args, implementation, saving=True)


def _bind(op: Op[Spec, Args], spec: Spec, args: Args, requested: str | None, saving: bool) -> Any:
    args = sharding.vary_together(args)
    if requested == "reference":
        choice.log(op, requested, "it was asked for")
        return op.reference(spec, args), ()
    choice.check_support(op, spec, args, requested)
    flat, tree = jax.tree.flatten(args)
    wanted = tuple(map(tracing.is_float, flat)) if saving else None
    outputs, saved = primitive.bind(_flat_call(op, spec, tree, requested), wanted, flat)
    return tuple(outputs), tuple(saved)


@functools.lru_cache(maxsize=1024)
def _flat_call(op: Op[Spec, Args], spec: Spec, tree: Any, requested: str | None) -> primitive.Call:
    portable = op.implementations[-1]

    def reference(*flat: jax.Array) -> list[jax.Array]:
        return list((op.smooth or op.reference)(spec, tree.unflatten(flat)))

    def forward(target: Target | None, wanted: primitive.Wanted, *flat: jax.Array) -> Any:
        args = tree.unflatten(flat)
        flags = None if wanted is None else tree.unflatten(wanted)
        chosen = portable if target is None else choice.choose(op, spec, args, requested, target)
        outputs, saved = chosen.forward(spec, target or Target(), args, flags)
        if flags is not None and op.residuals:
            declared = op.residuals(spec, args, flags)
            assert [each.shape for each in saved] == [each.shape for each in declared]
            saved = tuple(
                each.astype(like.dtype) for each, like in zip(saved, declared, strict=True)
            )
        return outputs, saved

    def backward(target: Target, wanted: Any, flat: Any, saved: Any, cotangents: Any) -> Any:
        args = tree.unflatten(flat)
        fast = choice.choose(op, spec, args, requested, target, backward=True).backward
        assert fast
        found = _per_leaf(args, fast(spec, target, args, tree.unflatten(wanted), saved, cotangents))
        missing = [want and grad is None for want, grad in zip(wanted, found, strict=True)]
        if any(missing):
            rest = tracing.partial_vjp(reference, flat, missing, cotangents)
            found = tracing.scatter(rest, missing, found)
        pairs = tracing.select(list(zip(found, flat, strict=True)), wanted)
        return [grad.astype(arg.dtype) for grad, arg in pairs]

    def tangent(flat: Sequence[Any], tangents: Sequence[Any]) -> Any:
        assert op.tangent
        return op.tangent(spec, tree.unflatten(flat), tree.unflatten(tangents))

    axes = None
    if op.example_axes:
        arg_axes, output_axes, saved_axes = op.example_axes(spec)
        axes = (_per_leaf(tree.unflatten([0] * tree.num_leaves), arg_axes), output_axes, saved_axes)
    return primitive.Call(
        op.name,
        reference,
        forward,
        backward if portable.backward else None,
        tangent if op.tangent else None,
        axes,
        lambda flags: op.is_linear(spec, tree.unflatten(flags)),
    )


def _per_leaf(args: Any, prefix: Any) -> list[Any]:
    """One entry per array of `args`, from a tree in which a leaf or None covers a subtree."""
    entries: list[Any] = []
    jax.tree.map(
        lambda entry, subtree: entries.extend([entry] * len(jax.tree.leaves(subtree))),
        prefix,
        args,
        is_leaf=lambda node: node is None,
    )
    return entries
