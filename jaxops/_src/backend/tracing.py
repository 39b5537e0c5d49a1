"""Small tools for writing the rules of a primitive.

A rule sees flat lists of arrays, of which only some matter: those that have a tangent, say. A
list of bools marks them, `select` picks them out, and `scatter` puts results back in their places.
None stands for a tangent or cotangent that is known to be zero, so that nothing is spent on it.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.interpreters import ad, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._src.backend import sharding

T = TypeVar("T")

Flags = tuple[bool, ...]  # one per array
Types = tuple[jax.ShapeDtypeStruct, ...]
Tangents = Sequence[jax.Array | None]  # or cotangents; None is zero
MappedAxes = tuple[int | None, ...]  # per argument: 0 if `vmap` maps it, and otherwise None
Batched = tuple[Sequence[jax.Array], Sequence[int]]  # results, and the mapped axis of each
FlatFunction = Callable[..., Sequence[jax.Array]]  # from arrays, passed one by one
Value: TypeAlias = "mlir.Value[mlir.ir.Type]"  # an array in the program that is being lowered
Values = Sequence[Value]


class Shaped(Protocol):
    """An array, or the description of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def types_of(arrays: Sequence[Shaped]) -> Types:
    """Shapes and dtypes alone, which can be hashed."""
    return tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arrays)


def aval_types(avals: Sequence[AbstractValue]) -> Types:
    """The same, from JAX's types for an equation that has only arrays."""
    return types_of(cast(Sequence[ShapedArray], avals))


def plain_avals(types: Types) -> list[ShapedArray]:
    """JAX's types, on no mesh."""
    return [ShapedArray(each.shape, each.dtype) for each in types]


def unmapped(types: Types, axes: MappedAxes) -> Types:
    """The types that a function under `vmap` sees."""
    return tuple(
        each if axis is None else jax.ShapeDtypeStruct(each.shape[1:], each.dtype)
        for each, axis in zip(types, axes, strict=True)
    )


def avals_like(aval: ShapedArray, results: Types) -> list[ShapedArray]:
    """JAX's types for results: on the mesh of an argument, varying over the same manual axes."""
    return [
        aval.update(
            shape=each.shape,
            dtype=each.dtype,
            weak_type=False,
            sharding=NamedSharding(aval.sharding.mesh, PartitionSpec(*[None] * each.ndim)),
        )
        for each in results
    ]


def lower(fun: FlatFunction, ctx: mlir.LoweringRuleContext, values: Values) -> Values:
    """Lowers `fun` in place of a primitive.

    Inside `shard_map`, a loop's carry must vary over the same mesh axes from its first step on, so
    it could not start from zeros. `fun` is therefore traced with types that name no mesh axes.
    """
    inner = ctx.replace(avals_in=plain_avals(aval_types(ctx.avals_in)))
    results: Values = mlir.lower_fun(fun)(inner, *values)
    ctx.set_tokens_out(inner.tokens_out)
    return results


def is_float(array: Shaped) -> bool:
    """Whether an array can have a derivative."""
    return jnp.issubdtype(array.dtype, jnp.floating)


def zeros_to_none(tangents: Sequence[jax.Array | ad.Zero]) -> list[jax.Array | None]:
    """Replaces JAX's symbolic zeros, and the tangents of integers, by None."""
    return [None if isinstance(each, ad.Zero) or not is_float(each) else each for each in tangents]


def none_to_zeros(values: Sequence[jax.Array], tangents: Tangents) -> list[jax.Array | ad.Zero]:
    """The tangents of `values` as JAX wants them from a rule, undoing `zeros_to_none`."""
    return [
        ad.Zero(jax.typeof(value).to_tangent_aval()) if dot is None or not is_float(value) else dot
        for value, dot in zip(values, tangents, strict=True)
    ]


def are_present(items: Sequence[object]) -> Flags:
    """Whether each item is something other than None."""
    return tuple(each is not None for each in items)


def present(items: Sequence[T | None]) -> list[T]:
    """The items that are not None."""
    return [each for each in items if each is not None]


@overload
def select(items: Sequence[jax.Array | None], mask: Sequence[bool]) -> list[jax.Array]: ...
@overload
def select(items: Sequence[T], mask: Sequence[bool]) -> list[T]: ...
def select(items: Sequence[object], mask: Sequence[bool]) -> Sequence[object]:
    """The items where `mask` is true. Among arrays, it must not mark one that is absent."""
    return [item for item, keep in zip(items, mask, strict=True) if keep]


@overload
def scatter(items: Sequence[T], mask: Sequence[bool]) -> list[T | None]: ...
@overload
def scatter(items: Sequence[T], mask: Sequence[bool], others: Sequence[T]) -> list[T]: ...
def scatter(
    items: Sequence[T], mask: Sequence[bool], others: Sequence[T | None] = ()
) -> Sequence[T | None]:
    """Undoes `select`, taking the remaining places from `others` or leaving them None."""
    chosen = iter(items)
    others = others or [None] * len(mask)
    return [next(chosen) if keep else other for keep, other in zip(mask, others, strict=True)]


def partial_jvp(
    fun: FlatFunction, args: Sequence[jax.Array], tangents: Tangents
) -> tuple[list[jax.Array], list[jax.Array]]:
    """`jax.jvp` over the arguments whose tangent is not None."""
    moving = are_present(tangents)
    outputs, output_tangents = jax.jvp(
        lambda *some: list(fun(*scatter(some, moving, args))),
        select(args, moving),
        present(tangents),
    )
    return outputs, output_tangents


def partial_vjp(
    fun: FlatFunction, args: Sequence[jax.Array], wanted: Sequence[bool], cotangents: Tangents
) -> list[jax.Array]:
    """The wanted gradients, from the cotangents that are not None."""
    _, pullback = jax.vjp(
        lambda *some: select(fun(*scatter(some, wanted, args)), are_present(cotangents)),
        *select(args, wanted),
    )
    return list(pullback(present(cotangents)))


def batching_rule(rule: Callable[..., Batched]) -> Callable[..., Batched]:
    """JAX's rule for `vmap`, from a simpler `rule(args, axes, **params)`.

    That rule finds every mapped axis moved to the front, and need not think of explicit mesh axes.
    """

    def batch(args: Sequence[jax.Array], dims: Sequence[int | None], **params: object) -> Batched:
        pairs = zip(args, dims, strict=True)
        args = [arg if dim is None else jnp.moveaxis(arg, dim, 0) for arg, dim in pairs]
        axes = tuple(None if dim is None else 0 for dim in dims)
        mesh_axes = sharding.axes_of(args[axes.index(0)])[0]
        if mesh_axes is None:
            return rule(args, axes, **params)

        def to_front(*args: jax.Array) -> list[jax.Array]:
            results = zip(*rule(args, axes, **params), strict=True)
            return [jnp.moveaxis(result, dim, 0) for result, dim in results]

        results = sharding.on_automatic_axes(to_front, tuple(args), PartitionSpec(mesh_axes))
        return results, [0] * len(results)

    return batch


def sum_unmapped(gradients: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    """Sums the per-example gradients of arguments that all examples shared."""
    pairs = zip(gradients, axes, strict=True)
    return [grad.sum(0) if axis is None else grad for grad, axis in pairs]
