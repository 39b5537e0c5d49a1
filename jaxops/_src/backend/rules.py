"""Conversions between JAX's internal values and ours, for the rules of the two primitives.

JAX calls the type of a traced array its aval. Unlike our `Types`, an aval also names a mesh.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
from jax.core import AbstractValue, ShapedArray
from jax.interpreters import ad, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxops._src.backend import sharding
from jaxops._src.backend.lists import FlatFunction, Tangents, Types, is_float, types_of

Batched = tuple[Sequence[jax.Array], Sequence[int]]  # results, and the mapped axis of each
Value: TypeAlias = "mlir.Value[mlir.ir.Type]"  # an array in the program that is being lowered
Values = Sequence[Value]


def aval_types(avals: Sequence[AbstractValue]) -> Types:
    """The shapes and dtypes in the avals of an equation that has only arrays."""
    return types_of(cast(Sequence[ShapedArray], avals))


def plain_avals(types: Types) -> list[ShapedArray]:
    """Avals that are on no mesh."""
    return [ShapedArray(each.shape, each.dtype) for each in types]


def avals_like(aval: ShapedArray, results: Types) -> list[ShapedArray]:
    """Avals for results: on the mesh of an argument, and varying over the same manual axes."""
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


def zeros_to_none(tangents: Sequence[jax.Array | ad.Zero]) -> list[jax.Array | None]:
    """Replaces JAX's symbolic zeros, and the tangents of integers, by None."""
    return [None if isinstance(each, ad.Zero) or not is_float(each) else each for each in tangents]


def none_to_zeros(values: Sequence[jax.Array], tangents: Tangents) -> list[jax.Array | ad.Zero]:
    """The tangents of `values` as JAX wants them from a rule, undoing `zeros_to_none`."""
    return [
        ad.Zero(jax.typeof(value).to_tangent_aval()) if dot is None or not is_float(value) else dot
        for value, dot in zip(values, tangents, strict=True)
    ]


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

        # The mapped axis is sharded over an explicit mesh axis, which the types of our results do
        # not track. So the compiler takes over for the rule, and the results are typed after it.
        def to_front(*args: jax.Array) -> list[jax.Array]:
            results = zip(*rule(args, axes, **params), strict=True)
            return [jnp.moveaxis(result, dim, 0) for result, dim in results]

        results = sharding.on_automatic_axes(to_front, tuple(args), PartitionSpec(mesh_axes))
        return results, [0] * len(results)

    return batch
