"""Running a jaxpr that was traced on `[B, H]` arrays on any other shape, scalars included.

That is possible if it is elementwise. It is how a cell reaches the CUDA kernel, and how it takes
part in a `vmap` or a sharded `jit` as one larger or smaller batch.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxops._src.backend import sharding
from jaxops._src.backend.op import Arrays
from jaxops._src.cuda import translate

# These change where an array lies or what its type says, and none of its values.
_PLACING = ("pvary", "reshard", "sharding_constraint")


def knows(equation: JaxprEqn) -> bool:
    """Whether an equation, which calls no other function, is elementwise."""
    return _only_places(equation) or translate.knows(equation.primitive.name)


def evaluate(closed: ClosedJaxpr, arguments: Sequence[jax.Array]) -> Arrays:
    """The results for arguments that all have one shape. Raises `UntranslatableError`."""
    jaxpr, like = closed.jaxpr, arguments[0]
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def constant(value: jax.Array, atom: Var | Literal) -> jax.Array:
        if jnp.size(value) != 1:
            raise translate.UntranslatableError("an array that a nested function closes over")
        scalar = jnp.asarray(np.asarray(value, _type(atom).dtype).reshape(()))
        return sharding.vary_together((jnp.broadcast_to(scalar, like.shape), like))[0]

    def read(atom: Var | Literal) -> jax.Array:
        return constant(atom.val, atom) if isinstance(atom, Literal) else values[atom]

    values.update(zip(jaxpr.constvars, map(constant, closed.consts, jaxpr.constvars), strict=True))
    for equation in jaxpr.eqns:
        results = _apply(jaxpr, equation, [read(each) for each in equation.invars], like)
        values.update(zip(equation.outvars, results, strict=True))
    return tuple(map(read, jaxpr.outvars))


def excerpt(
    jaxpr: Jaxpr,
    arguments: Sequence[Var],
    equations: Sequence[JaxprEqn],
    results: Sequence[Var | Literal],
) -> Jaxpr:
    """A function made of some of a jaxpr's equations."""
    effects = frozenset().union(*(each.effects for each in equations))
    return Jaxpr(
        [],
        list(arguments),
        list(results),
        list(equations),
        effects,
        jaxpr.debug_info.with_unknown_names(),
    )


def _apply(
    jaxpr: Jaxpr, equation: JaxprEqn, operands: list[jax.Array], like: jax.Array
) -> Sequence[jax.Array]:
    name, called = equation.primitive.name, translate.called_jaxpr(equation)
    if called and not operands:  # `evaluate` needs an argument to tell it the shape
        unused = excerpt(called.jaxpr, jaxpr.invars[:1], called.jaxpr.eqns, called.jaxpr.outvars)
        return evaluate(ClosedJaxpr(unused, ()), [like])
    if called and name in ("custom_jvp_call", "custom_vjp_call"):
        inputs = called.jaxpr.invars
        alone = excerpt(jaxpr, inputs, [equation.replace(invars=inputs)], equation.outvars)
        wrap = _with_custom_jvp if name == "custom_jvp_call" else _with_custom_vjp
        return wrap(called, functools.partial(jax.core.eval_jaxpr, alone, ()))(*operands)
    if called:
        return evaluate(called, operands)
    if _only_places(equation):
        return operands
    if name == "convert_element_type":
        return [lax.convert_element_type(operands[0], equation.params["new_dtype"])]
    if not translate.knows(name):
        raise translate.UntranslatableError(f"the primitive {name!r}")
    return [equation.primitive.bind(*operands, **equation.params)]


def _only_places(equation: JaxprEqn) -> bool:
    """A broadcast counts if it lines up the last axes, as NumPy's would."""
    name = equation.primitive.name
    if name not in ("broadcast_in_dim", "reshape", "squeeze"):
        return name in _PLACING
    before, after = _type(equation.invars[0]).shape, _type(equation.outvars[0]).shape
    if name == "broadcast_in_dim":
        lined_up = tuple(range(len(after) - len(before), len(after)))
        return len(after) <= 2 and tuple(equation.params["broadcast_dimensions"]) == lined_up
    return (
        equation.params.get("dimensions") is None
        and (1, 1, *before)[-2:] == (1, 1, *after)[-2:]
        and len(after) <= 2
    )


Function = Callable[..., Sequence[jax.Array]]


def _with_custom_jvp(primal: ClosedJaxpr, original: Function) -> Function:
    """`primal` on any shape, with the derivative that `original` has on its own shapes."""
    types = [_type(each) for each in primal.jaxpr.invars]
    floats = [at for at, each in enumerate(types) if jnp.issubdtype(each.dtype, jnp.floating)]

    def rule(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        def both(primals: Arrays, moving: Arrays) -> object:
            return jax.jvp(
                _of_some(original, primals, floats), [primals[at] for at in floats], moving
            )

        jaxpr = jax.make_jaxpr(both)(types, [types[at] for at in floats])
        found = evaluate(jaxpr, [*primals, *(tangents[at] for at in floats)])
        return found[: len(found) // 2], found[len(found) // 2 :]

    function = jax.custom_jvp(lambda *operands: evaluate(primal, operands))
    function.defjvp(rule)
    return function


def _with_custom_vjp(primal: ClosedJaxpr, original: Function) -> Function:
    """As `_with_custom_jvp`, for reverse mode."""
    types = [_type(each) for each in primal.jaxpr.invars]
    floats = [at for at, each in enumerate(types) if jnp.issubdtype(each.dtype, jnp.floating)]

    def rule(primals: Arrays, cotangents: Arrays) -> tuple[jax.Array | None, ...]:
        def gradients(primals: Arrays, cotangents: Arrays) -> object:
            moving = [primals[at] for at in floats]
            return jax.vjp(_of_some(original, primals, floats), *moving)[1](cotangents)

        jaxpr = jax.make_jaxpr(gradients)(types, [_type(each) for each in primal.jaxpr.outvars])
        found = dict(zip(floats, evaluate(jaxpr, [*primals, *cotangents]), strict=True))
        return tuple(map(found.get, range(len(types))))

    function = jax.custom_vjp(lambda *operands: evaluate(primal, operands))
    function.defvjp(lambda *operands: (evaluate(primal, operands), operands), rule)
    return function


def _of_some(function: Function, arguments: Arrays, places: Sequence[int]) -> Function:
    """`function` of the arguments at these places, with the others fixed."""

    def restricted(*moving: jax.Array) -> Sequence[jax.Array]:
        changed = dict(zip(places, moving, strict=True))
        return function(*(changed.get(at, each) for at, each in enumerate(arguments)))

    return restricted


def _type(atom: Var | Literal) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype)  # type: ignore[attr-defined]
