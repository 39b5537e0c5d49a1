"""Small tools for writing the rules of a primitive."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._src.backend import sharding

Signature = tuple[tuple[tuple[int, ...], Any], ...]


def signature(arrays: Sequence[Any]) -> Signature:
    """Shapes and dtypes, in hashable form."""
    return tuple((tuple(each.shape), each.dtype) for each in arrays)


def types_like(aval: Any, results: Signature) -> list[Any]:
    """Result types on the mesh of an argument, varying over the same manual axes."""
    return [
        aval.update(
            shape=shape,
            dtype=dtype,
            weak_type=False,
            sharding=NamedSharding(aval.sharding.mesh, PartitionSpec(*[None] * len(shape))),
        )
        for shape, dtype in results
    ]


def lower(fun: Callable[..., Any], ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
    """Lowers `fun` with types that forget `shard_map`, so that loops may start from constants."""
    plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]  # type: ignore[attr-defined]
    inner = ctx.replace(avals_in=plain)
    outputs = mlir.lower_fun(lambda *xs: fun(*xs, **params))(inner, *args)
    ctx.set_tokens_out(inner.tokens_out)
    return outputs


def is_float(array: Any) -> bool:
    """Whether an array can have a derivative."""
    return jnp.issubdtype(array.dtype, jnp.floating)


def zeros_to_none(tangents: Sequence[Any]) -> list[Any]:
    """Replaces symbolic zeros, and the tangents of integers, by None."""
    return [None if type(each) is ad.Zero or not is_float(each) else each for each in tangents]


def zero_tangent(array: jax.Array) -> ad.Zero:
    """A symbolic zero tangent for `array`."""
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def select(items: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    """The items where `mask` is true."""
    return [item for item, keep in zip(items, mask, strict=True) if keep]


def scatter(items: Sequence[Any], mask: Sequence[bool], others: Sequence[Any] = ()) -> list[Any]:
    """Undoes `select`, taking the remaining places from `others` or leaving them None."""
    chosen = iter(items)
    others = others or [None] * len(mask)
    return [next(chosen) if keep else other for keep, other in zip(mask, others, strict=True)]


def partial_jvp(fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`jax.jvp` over the arguments whose tangent is not None."""
    mask = [each is not None for each in tangents]
    return jax.jvp(
        lambda *moving: list(fun(*scatter(moving, mask, primals))),
        select(primals, mask),
        select(tangents, mask),
    )


def partial_vjp(
    fun: Callable[..., Any], primals: Sequence[Any], wanted: Sequence[bool], cotangents: Any
) -> list[jax.Array]:
    """The wanted gradients, from the cotangents that are not None."""
    present = [each is not None for each in cotangents]
    _, pullback = jax.vjp(
        lambda *moving: select(fun(*scatter(moving, wanted, primals)), present),
        *select(primals, wanted),
    )
    return list(pullback(select(cotangents, present)))


def batching_rule(rule: Callable[..., Any]) -> Callable[..., Any]:
    """From `rule(args, in_axes, size, **params) -> (outputs, dims)`, given mapped axes first."""

    def batch(args: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
        pairs = list(zip(args, dims, strict=True))
        args = [arg if dim is None else jnp.moveaxis(arg, dim, 0) for arg, dim in pairs]
        axes = tuple(None if dim is None else 0 for dim in dims)
        size, names = args[axes.index(0)].shape[0], sharding.axes_of(args[axes.index(0)])[0]
        if names is None:
            return rule(args, axes, size, **params)

        def to_front(*args: jax.Array) -> list[jax.Array]:
            results = zip(*rule(args, axes, size, **params), strict=True)
            return [jnp.moveaxis(output, dim, 0) for output, dim in results]

        outputs = sharding.on_automatic_axes(to_front, tuple(args), PartitionSpec(names))
        return outputs, [0] * len(outputs)

    return batch


def sum_unmapped(gradients: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    """Sums the per-example gradients of arguments that all examples shared."""
    pairs = zip(gradients, axes, strict=True)
    return [grad.sum(0) if axis is None else grad for grad, axis in pairs]
