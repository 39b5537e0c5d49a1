"""A primitive for a linear function that brings its own transpose.

JAX differentiates in reverse by transposing the linear function from tangents to tangents that a
JVP rule gives it. Normally it transposes that function one equation at a time. This primitive
keeps it in one piece, as two Python functions:

- Forward mode runs `evaluate`. So does any further derivative, which differentiates `evaluate`.
- Reverse mode runs `transpose` in its place.
- `vmap` maps both.

Neither is traced until it is needed, so reverse mode never pays for `evaluate`.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._src.backend import lists, rules
from jaxops._src.backend.lists import FlatFunction, MappedAxes, Tangents, Types
from jaxops._src.backend.rules import Batched, Value, Values


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LinearMap:
    """A function of some fixed arrays, and then of some tangents in which it is linear.

    Attributes:
        evaluate: `(*fixed, *tangents) -> results`.
        transpose: `(fixed, cotangents of the results) ->` a gradient for each of the tangents.
        fixed_count: How many of the arguments are fixed.
        results: Their types, given here so that `evaluate` need not be traced to find them.
    """

    evaluate: FlatFunction
    transpose: Callable[[Sequence[jax.Array], Tangents], Sequence[jax.Array]]
    fixed_count: int
    results: Types

    def __call__(self, *args: jax.Array) -> Sequence[jax.Array]:
        results: Sequence[jax.Array] = _linear_p.bind(*args, fun=self)
        return results

    def __repr__(self) -> str:
        return "linear"


def _evaluate(*args: jax.Array, fun: LinearMap) -> Sequence[jax.Array]:
    return fun.evaluate(*args)


def _result_avals(*avals: ShapedArray, fun: LinearMap) -> list[ShapedArray]:
    return rules.avals_like(avals[0], fun.results)


def _lower(ctx: mlir.LoweringRuleContext, *values: Value, fun: LinearMap) -> Values:
    return rules.lower(fun.evaluate, ctx, values)


def _jvp(
    args: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], *, fun: LinearMap
) -> tuple[list[jax.Array], list[jax.Array]]:
    return lists.partial_jvp(fun.evaluate, args, rules.zeros_to_none(tangents))


def _transpose(
    given: Sequence[jax.Array | ad.Zero], *args: jax.Array, fun: LinearMap
) -> list[jax.Array | None]:
    """A gradient for each argument that JAX asks about, and None for the others."""
    cotangents = rules.zeros_to_none(given)
    if not lists.present(cotangents):
        return [None] * len(args)
    fixed, tangents = args[: fun.fixed_count], args[fun.fixed_count :]
    pairs = zip(tangents, fun.transpose(fixed, cotangents), strict=True)
    # JAX asks about an argument by passing an "undefined primal" in its place.
    found = [gradient if ad.is_undefined_primal(arg) else None for arg, gradient in pairs]
    return [*[None] * len(fixed), *found]


def _batch(args: Sequence[jax.Array], axes: MappedAxes, *, fun: LinearMap) -> Batched:
    """Maps both functions. The result is again a `LinearMap`, so it keeps its fast transpose."""
    fixed_axes, tangent_axes = axes[: fun.fixed_count], axes[fun.fixed_count :]

    def transpose(fixed: Sequence[jax.Array], cotangents: Tangents) -> list[jax.Array]:
        gradients = jax.vmap(fun.transpose, (fixed_axes, 0))(tuple(fixed), cotangents)
        return lists.sum_unmapped(gradients, tangent_axes)

    size = args[axes.index(0)].shape[0]
    types = tuple(jax.ShapeDtypeStruct((size, *each.shape), each.dtype) for each in fun.results)
    results = LinearMap(jax.vmap(fun.evaluate, axes), transpose, fun.fixed_count, types)(*args)
    return results, [0] * len(results)


_linear_p = Primitive("jaxops_tangent")
_linear_p.multiple_results = True
_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(_result_avals)
mlir.register_lowering(_linear_p, _lower)
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = rules.batching_rule(_batch)
