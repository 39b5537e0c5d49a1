"""A primitive for a linear function that brings its own transpose."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._src.backend import tracing

_linear_p = Primitive("jaxops_tangent")
_linear_p.multiple_results = True


def linear_call(
    evaluate: Callable[..., Sequence[jax.Array]],
    transpose: Callable[..., Sequence[jax.Array]],
    fixed: Sequence[jax.Array],
    linear: Sequence[jax.Array],
    results: Sequence[Any],
) -> Sequence[jax.Array]:
    """Returns `evaluate(*fixed, *linear)`, whose transpose is `transpose(fixed, cotangents)`.

    Neither function is traced until it is needed, so reverse mode never pays for `evaluate`.
    A cotangent is None where it is zero. `results` gives the shapes and dtypes of the result.
    """
    return _linear_p.bind(
        *fixed,
        *linear,
        evaluate=evaluate,
        transpose=transpose,
        count=len(fixed),
        results=tracing.signature(results),
    )


def _evaluate(*args: jax.Array, evaluate: Callable[..., Any], **_: Any) -> Any:
    return evaluate(*args)


def _jvp(primals: Any, tangents: Any, *, evaluate: Callable[..., Any], **_: Any) -> Any:
    return tracing.partial_jvp(evaluate, primals, tracing.zeros_to_none(tangents))


def _transpose(cotangents: Any, *args: Any, transpose: Any, count: int, **_: Any) -> list[Any]:
    cotangents = tracing.zeros_to_none(cotangents)
    if all(each is None for each in cotangents):
        return [None] * len(args)
    pairs = zip(args[count:], transpose(args[:count], cotangents), strict=True)
    return [None] * count + [grad if ad.is_undefined_primal(arg) else None for arg, grad in pairs]


def _batch(
    args: Any, axes: Any, size: int, *, evaluate: Any, transpose: Any, count: int, results: Any
) -> Any:
    def mapped_transpose(fixed: Any, cotangents: Any) -> list[jax.Array]:
        gradients = jax.vmap(transpose, (axes[:count], 0))(tuple(fixed), cotangents)
        return tracing.sum_unmapped(gradients, axes[count:])

    mapped = [jax.ShapeDtypeStruct((size, *shape), dtype) for shape, dtype in results]
    outputs = linear_call(
        jax.vmap(evaluate, axes), mapped_transpose, args[:count], args[count:], mapped
    )
    return outputs, [0] * len(outputs)


_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(lambda *avals, results, **_: tracing.types_like(avals[0], results))
mlir.register_lowering(_linear_p, lambda ctx, *a, **k: tracing.lower(_evaluate, ctx, *a, **k))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = tracing.batching_rule(_batch)
