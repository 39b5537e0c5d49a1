"""The primitive that gives a function fast passes and keeps every JAX transformation.

`jax.custom_vjp` would give the fast passes, but it loses forward mode, and it must choose them
before it knows the hardware. So one equation of this primitive stands for one pass of a `Call`.
Its results are the call's outputs, followed by residuals if its parameter `wanted` says that
gradients will be asked for. Its rules are these:

- Lowering chooses an implementation, now that the target is known, and runs it. Under a sharded
  `jit`, partitioning.py may run it on each device's shard.
- The JVP runs the forward pass again, this time with residuals, and gives the tangents to a
  `LinearMap`. Forward mode evaluates that map as the reference's JVP. Reverse mode transposes it
  to the fast backward pass, which is again this primitive, so it too can be transformed.
- Residuals are only a cache, and get zero tangents. That is sound because every derivative of a
  backward pass comes from the reference, which reads the arguments and never the residuals.
- `vmap` binds the primitive again with a call from mapping.py. Over examples it becomes one
  larger batch, and otherwise it maps the implementation.
- A call that is `untransformed_only` skips all that: both rules transform its reference.
- Dead code elimination stops a pass from saving residuals that nothing reads.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import cast

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxops._src.backend import mapping, partitioning, sharding, tracing
from jaxops._src.backend.call import Call, Wanted, backward_of
from jaxops._src.backend.linear import LinearMap
from jaxops._src.backend.op import Arrays
from jaxops._src.backend.target import target_of
from jaxops._src.backend.tracing import Batched, MappedAxes, Tangents, Value, Values


def bind(call: Call, wanted: Wanted, args: Sequence[jax.Array]) -> tuple[Arrays, Arrays]:
    """Returns the outputs, and the residuals for the gradients that are `wanted`."""
    count = len(call.result_types(wanted, tracing.types_of(args))[0])
    results = tuple(_call_p.bind(*args, call=call, wanted=wanted))
    return results[:count], results[count:]


def _result_avals(*avals: ShapedArray, call: Call, wanted: Wanted) -> list[ShapedArray]:
    outputs, saved = call.result_types(wanted, tracing.types_of(avals))
    return tracing.avals_like(avals[0], outputs + saved)


def _run_eagerly(*args: jax.Array, call: Call, wanted: Wanted) -> list[jax.Array]:
    # Only lowering can run a call, so under `jax.disable_jit` this would call itself for ever.
    with jax.disable_jit(False):
        results: list[jax.Array] = _compiled(*args, call=call, wanted=wanted)
    return results


@functools.partial(jax.jit, static_argnames=("call", "wanted"))
def _compiled(*args: jax.Array, call: Call, wanted: Wanted) -> list[jax.Array]:
    return list(_call_p.bind(*args, call=call, wanted=wanted))


def _lower(ctx: mlir.LoweringRuleContext, *values: Value, call: Call, wanted: Wanted) -> Values:
    target, types = target_of(ctx), tracing.aval_types(ctx.avals_in)
    if partitioning.applies(ctx, call, wanted, target):
        return partitioning.lower(ctx, values, call, wanted, target)
    choice = call.choose(target, types)
    choice.log(call.name)
    # Such a kernel is one device's code, so it is traced in the same way on any mesh.
    with sharding.without_mesh() if choice.backend.runs_on_shards else contextlib.nullcontext():
        return tracing.lower(functools.partial(call.run, choice, wanted), ctx, values)


def _jvp(
    args: Sequence[jax.Array], given: Sequence[jax.Array | ad.Zero], *, call: Call, wanted: Wanted
) -> tuple[Arrays, list[jax.Array | ad.Zero]]:
    tangents = tracing.zeros_to_none(given)
    moving = tracing.are_present(tangents)
    found: Tangents
    if call.untransformed_only:
        plain, found = tracing.partial_jvp(call.reference, args, tangents)
        return tuple(plain), tracing.none_to_zeros(plain, found)
    if call.has_backward and any(moving):
        outputs, residuals = bind(call, moving, args)
        found = _transposable_tangents(call, args, residuals, tangents, outputs)
        # This equation must still return the residuals that it promised, for its own `wanted`.
        if wanted is None:
            saved: Arrays = ()
        else:
            saved = residuals if wanted == moving else bind(call, wanted, args)[1]
    else:
        outputs, saved = bind(call, wanted, args)
        found = call.tangents(args, tangents) if any(moving) else [None] * len(outputs)
    return outputs + saved, tracing.none_to_zeros(outputs + saved, [*found, *[None] * len(saved)])


def _transposable_tangents(
    call: Call, args: Sequence[jax.Array], saved: Arrays, tangents: Tangents, outputs: Arrays
) -> Tangents:
    """The tangents of the outputs, from a linear map whose transpose is the fast backward pass."""
    moving = tracing.are_present(tangents)
    floats = [tracing.is_float(each) for each in outputs]
    arg_count, saved_count = len(args), len(saved)

    def evaluate(*flat: jax.Array) -> list[jax.Array]:
        tangents = tracing.scatter(flat[arg_count + saved_count :], moving)
        return tracing.select(call.tangents(flat[:arg_count], tangents), floats)

    def transpose(args_and_saved: Sequence[jax.Array], of_floats: Tangents) -> Arrays:
        cotangents = tracing.scatter(of_floats, floats)
        backward = backward_of(call, moving, saved_count, tracing.are_present(cotangents))
        return bind(backward, None, [*args_and_saved, *tracing.present(cotangents)])[0]

    results = tracing.types_of(tracing.select(outputs, floats))
    linear = LinearMap(evaluate, transpose, arg_count + saved_count, results)
    return tracing.scatter(linear(*args, *saved, *tracing.present(tangents)), floats)


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero], *args: jax.Array, call: Call, wanted: Wanted
) -> Tangents:
    """For `jax.linear_transpose`. A linear function's transpose is its VJP, at any point."""
    moving = tuple(map(ad.is_undefined_primal, args))
    if not call.is_linear(moving):
        raise ValueError(f"this {call.name} is not linear, so it has no transpose; use jax.vjp")
    point = [ad.zeros_like_aval(arg.aval) if ad.is_undefined_primal(arg) else arg for arg in args]
    gradients = tracing.partial_vjp(
        lambda *xs: bind(call, None, xs)[0], point, moving, [ad.instantiate_zeros(cotangents[0])]
    )
    return tracing.scatter(gradients, moving)


def _batch(args: Sequence[jax.Array], axes: MappedAxes, *, call: Call, wanted: Wanted) -> Batched:
    if call.untransformed_only:
        plain = jax.vmap(call.reference, axes)(*args)
        return plain, [0] * len(plain)
    types = tracing.types_of(args)
    vmapped = mapping.vmap(call, axes, types)
    outputs, saved = bind(vmapped, wanted, args)
    in_outputs, in_saved = vmapped.places(wanted, types)
    return outputs + saved, in_outputs + in_saved


def _drop_unused(used: list[bool], *rest: object) -> tuple[list[bool], JaxprEqn | None]:
    """Returns which arguments are still needed, and the equation that remains.

    The first pass of `jax.checkpoint` is one that asks for residuals and then reads none.
    """
    eqn = cast(JaxprEqn, rest[-1])  # newer versions of JAX put another argument before it
    if not any(used):
        return [False] * len(eqn.invars), None
    types = tracing.aval_types([each.aval for each in eqn.invars])
    count = len(eqn.params["call"].result_types(eqn.params["wanted"], types)[0])
    if len(used) > count and not any(used[count:]):
        eqn = eqn.replace(outvars=eqn.outvars[:count], params={**eqn.params, "wanted": None})
    return [True] * len(eqn.invars), eqn


_call_p = Primitive("jaxops")
_call_p.multiple_results = True
_call_p.def_impl(_run_eagerly)
_call_p.def_abstract_eval(_result_avals)
mlir.register_lowering(_call_p, _lower)
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
batching.primitive_batchers[_call_p] = tracing.batching_rule(_batch)
partial_eval.dce_rules[_call_p] = _drop_unused
