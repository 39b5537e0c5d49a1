"""Small tools for writing the rules of a primitive."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, mlir
from jax.sharding import NamedSharding, PartitionSpec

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


def mapped_to_front(args: Sequence[Any], dims: Sequence[int | None]) -> tuple[Any, Any, int]:
    """For a batching rule: the arguments with mapped axes first, their `in_axes`, and the size."""
    pairs = list(zip(args, dims, strict=True))
    return (
        [arg if dim is None else jnp.moveaxis(arg, dim, 0) for arg, dim in pairs],
        tuple(None if dim is None else 0 for dim in dims),
        next(arg.shape[dim] for arg, dim in pairs if dim is not None),
    )


def sum_unmapped(gradients: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    """Sums the per-example gradients of arguments that all examples shared."""
    pairs = zip(gradients, axes, strict=True)
    return [grad.sum(0) if axis is None else grad for grad, axis in pairs]
