"""The primitive that gives a function fast passes and keeps every JAX transformation.

Its JVP runs the forward pass, saving residuals, and hands the tangents to a linear primitive
that evaluates as the reference's JVP and transposes to the fast backward pass. That backward
pass is again this primitive. Residuals are only a cache: they get zero tangents, and all higher
derivatives come from the reference, which never reads them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxops._src.backend import tracing
from jaxops._src.backend.linear import linear_call
from jaxops._src.backend.target import Target, target_of

Wanted = tuple[bool, ...] | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Call:
    """One use of an op, over flat arguments. A target of None asks only for shapes."""

    name: str
    reference: Callable[..., Any]  # (*args) -> outputs
    forward: Callable[..., Any]  # (target, wanted, *args) -> (outputs, saved)
    backward: Callable[..., Any] | None = None  # (target, wanted, args, saved, cts) -> gradients
    tangent: Callable[..., Any] | None = None  # (args, tangents) -> output tangents
    example_axes: tuple[Sequence[int | None], Sequence[int], Sequence[int]] | None = None
    is_linear: Callable[[Sequence[bool]], bool] = lambda flags: False

    def __repr__(self) -> str:
        return self.name


_call_p = Primitive("jaxops")
_call_p.multiple_results = True


def bind(call: Call, wanted: Wanted, args: Sequence[jax.Array]) -> tuple[list[Any], list[Any]]:
    """Returns the outputs, and the residuals for the gradients that are `wanted`."""
    count = len(_results(call, wanted, tracing.signature(args))[0])
    results = _call_p.bind(*args, call=call, wanted=wanted)
    return list(results[:count]), list(results[count:])


@functools.lru_cache(maxsize=1024)
def _results(call: Call, wanted: Wanted, args: tracing.Signature) -> tuple[Any, Any]:
    structs = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in args]
    outputs, saved = jax.eval_shape(lambda *xs: call.forward(None, wanted, *xs), *structs)
    return tracing.signature(outputs), tracing.signature(saved)


def _abstract_eval(*avals: Any, call: Call, wanted: Wanted) -> list[Any]:
    outputs, saved = _results(call, wanted, tracing.signature(avals))
    return tracing.types_like(avals[0], outputs + saved)


def _run(*args: jax.Array, call: Call, wanted: Wanted) -> Any:
    with jax.disable_jit(False):
        return _compiled(*args, call=call, wanted=wanted)


@functools.partial(jax.jit, static_argnames=("call", "wanted"))
def _compiled(*args: jax.Array, call: Call, wanted: Wanted) -> Any:
    return _call_p.bind(*args, call=call, wanted=wanted)


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, call: Call, wanted: Wanted) -> Any:
    target = target_of(ctx)

    def forward(*arrays: jax.Array) -> list[jax.Array]:
        with jax.named_scope(call.name):
            outputs, saved = call.forward(target, wanted, *arrays)
        return [*outputs, *saved]

    return tracing.lower(forward, ctx, *args)


def _tangent(call: Call, args: Sequence[Any], tangents: Sequence[Any]) -> Any:
    if call.tangent:
        return call.tangent(args, tangents)
    return tracing.partial_jvp(call.reference, args, tangents)[1]


def _jvp(args: Any, tangents: Any, *, call: Call, wanted: Wanted) -> Any:
    tangents = tracing.zeros_to_none(tangents)
    moving = tuple(each is not None for each in tangents)
    if call.backward and any(moving):
        outputs, residuals = bind(call, moving, args)
        saved = residuals if wanted == moving else bind(call, wanted, args)[1] if wanted else []
        found = _linear_tangent(call, args, residuals, tangents, outputs)
    else:
        outputs, saved = bind(call, wanted, args)
        found = _tangent(call, args, tangents) if any(moving) else [None] * len(outputs)
    pairs = zip(outputs + saved, [*found, *[None] * len(saved)], strict=True)
    return outputs + saved, [
        tracing.zero_tangent(value) if dot is None or not tracing.is_float(value) else dot
        for value, dot in pairs
    ]


def _linear_tangent(call: Call, args: Any, saved: Any, tangents: Any, outputs: Any) -> list[Any]:
    moving = tuple(each is not None for each in tangents)
    floats = [tracing.is_float(each) for each in outputs]
    count, fixed_count = len(args), len(args) + len(saved)

    def evaluate(*flat: jax.Array) -> list[jax.Array]:
        dots = tracing.scatter(flat[fixed_count:], moving)
        return tracing.select(_tangent(call, flat[:count], dots), floats)

    def transpose(fixed: Sequence[jax.Array], cotangents: Sequence[Any]) -> list[jax.Array]:
        cotangents = tracing.scatter(cotangents, floats)
        present = [each is not None for each in cotangents]
        pullback = _pullback(call, moving, fixed_count, tuple(present))
        return bind(pullback, None, [*fixed, *tracing.select(cotangents, present)])[0]

    dots, results = tracing.select(tangents, moving), tracing.select(outputs, floats)
    return tracing.scatter(linear_call(evaluate, transpose, [*args, *saved], dots, results), floats)


@functools.lru_cache(maxsize=1024)
def _pullback(call: Call, wanted: tuple[bool, ...], fixed: int, present: tuple[bool, ...]) -> Call:
    """The backward pass, as a call over the arguments, the residuals and the cotangents."""
    count = len(wanted)

    def reference(*flat: jax.Array) -> list[jax.Array]:
        cotangents = tracing.scatter(flat[fixed:], present)
        return tracing.partial_vjp(call.reference, flat[:count], wanted, cotangents)

    def forward(target: Target | None, _: Wanted, *flat: jax.Array) -> Any:
        assert call.backward
        if target is None:
            return tracing.select(flat[:count], wanted), ()
        cotangents = tracing.scatter(flat[fixed:], present)
        return call.backward(target, wanted, flat[:count], flat[count:fixed], cotangents), ()

    return Call(f"{call.name}_backward", reference, forward)


def _transpose(cotangents: Any, *args: Any, call: Call, wanted: Wanted) -> list[Any]:
    moving = tuple(map(ad.is_undefined_primal, args))
    if not call.is_linear(moving):
        raise ValueError(f"this {call.name} is not linear, so it has no transpose; use jax.vjp")
    points = [ad.zeros_like_aval(arg.aval) if ad.is_undefined_primal(arg) else arg for arg in args]
    gradients = tracing.partial_vjp(
        lambda *xs: bind(call, None, xs)[0], points, moving, [ad.instantiate_zeros(cotangents[0])]
    )
    return tracing.scatter(gradients, moving)


def _batch(args: Any, axes: Any, size: int, *, call: Call, wanted: Wanted) -> Any:
    if call.example_axes and size != 0:
        pairs = zip(axes, call.example_axes[0], strict=True)
        if not any(axis == 0 and examples is None for axis, examples in pairs):
            return _fold(call, wanted, args, axes, size)
    outputs, saved = bind(_mapped(call, axes), wanted, args)
    return outputs + saved, [0] * len(outputs + saved)


def _fold(call: Call, wanted: Wanted, args: Any, axes: Any, size: int) -> Any:
    """Runs a map over examples as one larger batch."""
    assert call.example_axes
    arg_axes, output_axes, saved_axes = call.example_axes

    def merge(arg: jax.Array, axis: int | None, at: int | None) -> jax.Array:
        if at is None:
            return arg
        arg = jnp.broadcast_to(arg, (size, *arg.shape)) if axis is None else arg
        return jax.lax.collapse(jnp.moveaxis(arg, 0, at), at, at + 2)

    def split(array: jax.Array, at: int) -> jax.Array:
        shape = array.shape
        return array.reshape(*shape[:at], size, shape[at] // size, *shape[at + 1 :])

    outputs, saved = bind(call, wanted, list(map(merge, args, axes, arg_axes)))
    places = [*output_axes[: len(outputs)], *saved_axes[: len(saved)]]
    return list(map(split, outputs + saved, places)), places


@functools.lru_cache(maxsize=1024)
def _mapped(call: Call, axes: tuple[int | None, ...]) -> Call:
    """`vmap` of a call, with the choice of implementation still open."""

    def forward(target: Target | None, wanted: Wanted, *args: jax.Array) -> Any:
        return jax.vmap(functools.partial(call.forward, target, wanted), axes)(*args)

    def backward(target: Target, wanted: Any, args: Any, saved: Any, cotangents: Any) -> Any:
        assert call.backward
        mapped = jax.vmap(functools.partial(call.backward, target, wanted), (axes, 0, 0))
        gradients = mapped(tuple(args), saved, cotangents)
        return tracing.sum_unmapped(gradients, tracing.select(axes, wanted))

    reference = jax.vmap(call.reference, axes)
    return Call(call.name, reference, forward, call.backward and backward, is_linear=call.is_linear)


def _drop_unused(used: list[bool], *rest: Any) -> Any:
    """Stops saving residuals that nothing reads, as in the first pass of `jax.checkpoint`."""
    eqn = rest[-1]  # newer versions of JAX put another argument before it
    if not any(used):
        return [False] * len(eqn.invars), None
    arguments = tracing.signature([each.aval for each in eqn.invars])
    count = len(_results(eqn.params["call"], eqn.params["wanted"], arguments)[0])
    if len(used) > count and not any(used[count:]):
        eqn = eqn.replace(outvars=eqn.outvars[:count], params={**eqn.params, "wanted": None})
    return [True] * len(eqn.invars), eqn


_call_p.def_impl(_run)
_call_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_call_p, _lower)
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
batching.primitive_batchers[_call_p] = tracing.batching_rule(_batch)
partial_eval.dce_rules[_call_p] = _drop_unused
