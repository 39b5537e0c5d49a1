"""The JAX primitive that runs an op's fast passes, and still allows every transformation.

`jax.custom_vjp` would give an op fast forward and backward passes, but it forbids forward mode,
and it would have to choose an implementation while tracing, before the hardware is known. So a
pass is one equation of the primitive `jaxops`, which has two parameters:

- `call` says what to compute (call.py). A call has a *reference* in plain JAX, which can be
  transformed in any way, and implementations, which are fast but opaque.
- `wanted` has a bool for each argument: whether its gradient will be asked for. The equation then
  returns *residuals* after its outputs, for the backward pass to read. With None it returns none.

For an op `f(x, labels)`, these are the equations that JAX ends up with:

    f(x, labels)    y        = jaxops[call=f, wanted=None] x labels

    jax.jvp         y, saved = jaxops[call=f, wanted=(True, False)] x labels
                    y_dot    = jaxops_tangent x labels saved x_dot

    jax.vjp         y, saved = jaxops[call=f, wanted=(True, False)] x labels
                    x_bar    = jaxops[call=f_backward, wanted=None] x labels saved y_bar

JAX gets the third from the second, by transposing the equation that is linear in `x_dot`. That
equation is the primitive of linear.py. Evaluated, it is the JVP of the reference. Transposed, it
is the fast backward pass. The backward pass is again a `jaxops` equation, so it can itself be
differentiated, mapped and sharded.

The rules below come in this order:

1. Types: `_result_avals`.
2. Running: `_lower` chooses an implementation, now that the hardware is known.
3. Derivatives: `_jvp` writes the two equations shown for `jax.jvp`. `_transpose` is only for
   `jax.linear_transpose`.
4. `vmap`: `_batch` replaces the call by a mapped one (mapping.py).
5. Dead code: `_drop_unused` stops a pass from saving residuals that nothing reads.
"""

import contextlib
import functools
from collections.abc import Sequence

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxops._src.backend import lists, mapping, partitioning, rules, sharding
from jaxops._src.backend.call import Call, Wanted, backward_of
from jaxops._src.backend.linear import LinearMap
from jaxops._src.backend.lists import MappedAxes, Tangents
from jaxops._src.backend.op import Arrays
from jaxops._src.backend.rules import Batched, Value, Values
from jaxops._src.backend.target import target_of


def bind(call: Call, wanted: Wanted, args: Sequence[jax.Array]) -> tuple[Arrays, Arrays]:
    """Adds one equation to the program. Returns its outputs, and its residuals."""
    output_types, _ = call.result_types(wanted, lists.types_of(args))
    results = tuple(_call_p.bind(*args, call=call, wanted=wanted))
    return results[: len(output_types)], results[len(output_types) :]


def _result_avals(*avals: ShapedArray, call: Call, wanted: Wanted) -> list[ShapedArray]:
    """The types of the outputs and then of the residuals."""
    outputs, saved = call.result_types(wanted, lists.types_of(avals))
    # Inside `shard_map`, dispatch.py has made all arguments vary alike, so any of them will do.
    return rules.avals_like(avals[0], outputs + saved)


def _run_eagerly(*args: jax.Array, call: Call, wanted: Wanted) -> list[jax.Array]:
    """Outside `jit`, compiles the equation by itself, since only `_lower` can run a call."""
    # Under the user's `jax.disable_jit`, `_compiled` would come straight back here, for ever.
    with jax.disable_jit(False):
        results: list[jax.Array] = _compiled(*args, call=call, wanted=wanted)
    return results


@functools.partial(jax.jit, static_argnames=("call", "wanted"))
def _compiled(*args: jax.Array, call: Call, wanted: Wanted) -> list[jax.Array]:
    return list(_call_p.bind(*args, call=call, wanted=wanted))


def _lower(ctx: mlir.LoweringRuleContext, *values: Value, call: Call, wanted: Wanted) -> Values:
    """Chooses an implementation for the target, and puts its code in place of the equation."""
    target = target_of(ctx)
    if partitioning.applies(ctx, call, wanted, target):
        # The choice depends on each device's shard, which XLA has yet to decide.
        return partitioning.lower(ctx, values, call, wanted, target)
    choice = call.choose(target, rules.aval_types(ctx.avals_in))
    choice.log(call.name)
    # A C++ or CUDA kernel is one device's code. Traced under the user's mesh, it would have
    # reshardings added to it.
    with sharding.without_mesh() if choice.backend.runs_on_shards else contextlib.nullcontext():
        return rules.lower(functools.partial(call.run, choice, wanted), ctx, values)


def _jvp(
    args: Sequence[jax.Array], given: Sequence[jax.Array | ad.Zero], *, call: Call, wanted: Wanted
) -> tuple[Arrays, list[jax.Array | ad.Zero]]:
    """The equation's results, and their tangents. Both modes of differentiation start here."""
    tangents = rules.zeros_to_none(given)
    moving = lists.are_present(tangents)  # the arguments that are being differentiated

    if call.untransformed_only:  # the op has asked to be differentiated as plain JAX
        plain, plain_tangents = lists.partial_jvp(call.reference, args, tangents)
        return tuple(plain), rules.none_to_zeros(plain, plain_tangents)

    output_tangents: Tangents
    if call.has_backward and any(moving):
        # The usual case. A rule cannot tell whether it serves reverse mode or forward mode, so the
        # forward pass always saves residuals.
        outputs, for_backward = bind(call, moving, args)
        output_tangents = _transposable_tangents(call, args, for_backward, tangents, outputs)
        # The equation may have had residuals of its own, as it does in a second derivative. The
        # rest of the program expects just those, which may be for other gradients than ours.
        if wanted is None:
            saved: Arrays = ()
        elif wanted == moving:
            saved = for_backward
        else:
            _, saved = bind(call, wanted, args)
    else:
        # There is no fast backward pass, as when the call is one itself. The tangents are then
        # plain JAX, which reverse mode transposes without our help.
        outputs, saved = bind(call, wanted, args)
        output_tangents = call.tangents(args, tangents) if any(moving) else [None] * len(outputs)

    # Residuals do depend on the arguments, yet a zero tangent is sound. Only a backward pass reads
    # them, and its derivative comes from its reference, which starts again from the arguments.
    saved_tangents = [None] * len(saved)
    results = outputs + saved
    return results, rules.none_to_zeros(results, [*output_tangents, *saved_tangents])


def _transposable_tangents(
    call: Call, args: Sequence[jax.Array], saved: Arrays, tangents: Tangents, outputs: Arrays
) -> Tangents:
    """The tangents of the outputs, from a linear map whose transpose is the fast backward pass.

    The map's operands are the arguments, the residuals, and the tangents that are not zero. Its
    two functions must take every array from those operands. They run after this trace has ended,
    so a tracer that they closed over would have leaked.
    """
    moving = lists.are_present(tangents)
    floating = [lists.is_float(each) for each in outputs]  # integer outputs have no tangent
    arg_count, saved_count = len(args), len(saved)
    fixed_count = arg_count + saved_count

    def evaluate(*operands: jax.Array) -> list[jax.Array]:
        """Forward mode, which has no use for the residuals."""
        args, nonzero_tangents = operands[:arg_count], operands[fixed_count:]
        return lists.select(call.tangents(args, lists.scatter(nonzero_tangents, moving)), floating)

    def transpose(args_and_saved: Sequence[jax.Array], float_cotangents: Tangents) -> Arrays:
        """Reverse mode. Cotangents that are zero are left out, so that they cost nothing."""
        cotangents = lists.scatter(float_cotangents, floating)
        backward = backward_of(call, moving, saved_count, lists.are_present(cotangents))
        gradients, _ = bind(backward, None, [*args_and_saved, *lists.present(cotangents)])
        return gradients

    tangent_types = lists.types_of(lists.select(outputs, floating))
    linear = LinearMap(evaluate, transpose, fixed_count, tangent_types)
    return lists.scatter(linear(*args, *saved, *lists.present(tangents)), floating)


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero], *args: jax.Array, call: Call, wanted: Wanted
) -> Tangents:
    """`jax.linear_transpose` of a call that is linear, as a plain convolution is in its input."""
    # In place of each argument that is being transposed, JAX passes only a note of its type.
    moving = tuple(map(ad.is_undefined_primal, args))
    if not call.is_linear(moving):
        raise ValueError(f"this {call.name} is not linear, so it has no transpose; use jax.vjp")
    # A linear function's transpose is its VJP, which is the same at every point. So take zero.
    point = [ad.zeros_like_aval(arg.aval) if ad.is_undefined_primal(arg) else arg for arg in args]
    gradients = lists.partial_vjp(
        lambda *xs: bind(call, None, xs)[0], point, moving, [ad.instantiate_zeros(cotangents[0])]
    )
    return lists.scatter(gradients, moving)


def _batch(args: Sequence[jax.Array], axes: MappedAxes, *, call: Call, wanted: Wanted) -> Batched:
    """The results under `vmap`, and where each has the mapped axis."""
    if call.untransformed_only:  # the op has asked to be mapped as plain JAX
        plain = jax.vmap(call.reference, axes)(*args)
        return plain, [0] * len(plain)
    types = lists.types_of(args)
    vmapped = mapping.vmap(call, axes, types)
    outputs, saved = bind(vmapped, wanted, args)
    output_axes, saved_axes = vmapped.result_axes(wanted, types)
    return outputs + saved, output_axes + saved_axes


def _drop_unused(used: list[bool], *rest: object) -> tuple[list[bool], JaxprEqn | None]:
    """From which results are `used`: which arguments are, and the equation that remains.

    XLA cannot look inside a kernel to remove the work of saving residuals, so it is done here.
    The first pass of `jax.checkpoint` is one that asks for residuals and then reads none.
    """
    eqn = rest[-1]  # newer versions of JAX put another argument before it
    assert isinstance(eqn, JaxprEqn)
    if not any(used):
        return [False] * len(eqn.invars), None
    call, wanted = eqn.params["call"], eqn.params["wanted"]
    output_types, _ = call.result_types(wanted, rules.aval_types([v.aval for v in eqn.invars]))
    outputs, saved_used = eqn.outvars[: len(output_types)], used[len(output_types) :]
    if saved_used and not any(saved_used):
        eqn = eqn.replace(outvars=outputs, params={**eqn.params, "wanted": None})
    return [True] * len(eqn.invars), eqn


_call_p = Primitive("jaxops")
_call_p.multiple_results = True
_call_p.def_abstract_eval(_result_avals)
_call_p.def_impl(_run_eagerly)
mlir.register_lowering(_call_p, _lower)
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
batching.primitive_batchers[_call_p] = rules.batching_rule(_batch)
partial_eval.dce_rules[_call_p] = _drop_unused
