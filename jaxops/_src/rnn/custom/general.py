"""The "xla" implementation for a cell that is not elementwise, such as one with a layer norm.

It is plain JAX, on the shapes that the cell was traced with. Two things make its gradient faster
than a scan's: the kernel's is one product outside the loop, and each step keeps only its products
and state, from which it runs the cell again.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.backend.op import Arrays
from jaxops._src.rnn.custom import reference
from jaxops._src.rnn.custom.spec import CellArgs, CellSpec
from jaxops._src.rnn.custom.xla import flags_of, from_steps, to_steps
from jaxops._src.rnn.steps import Flags, cleared, held, only


def scan_cell(spec: CellSpec, args: CellArgs) -> Arrays:
    """As `reference.scan_cell`."""
    wide, flags = args.state[0].dtype, flags_of(spec, args)
    inputs = to_steps(spec, args.inputs).astype(wide)
    hs, final = _loop(spec, args.kernel.astype(wide), inputs, args.state, args.weights, flags)
    return from_steps(spec, only(flags.live, hs)).astype(args.inputs.dtype), *final


def _steps(
    spec: CellSpec,
    kernel: jax.Array,
    flags: Flags,
    inputs: jax.Array,
    state: Arrays,
    weights: Arrays,
    probe: jax.Array,
) -> tuple[jax.Array, Arrays]:
    """Returns the h after each step, and the final state.

    `probe` is zeros, shaped like `inputs`. Its tangent is added to that of each step's `b`, which
    lets `_loop_jvp` compute the kernel's part of that tangent outside the loop.
    """
    cell = jax.checkpoint(functools.partial(reference.guarded, spec.cell, spec), prevent_cse=False)

    def step(old: Arrays, xs: tuple[jax.Array, jax.Array, Flags]) -> tuple[Arrays, jax.Array]:
        a, probe, (live, fresh) = xs
        state = cleared(fresh, old)
        b = _with_tangent_of(jnp.dot(state[0], kernel, precision=spec.precision), probe)
        new = held(live, cell(a, b, state, weights, live), old)
        return new, new[0]

    final, hs = lax.scan(step, state, (inputs, probe, flags))
    return hs, final


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _loop(
    spec: CellSpec,
    kernel: jax.Array,
    inputs: jax.Array,
    state: Arrays,
    weights: Arrays,
    flags: Flags,
) -> tuple[jax.Array, Arrays]:
    return _steps(spec, kernel, flags, inputs, state, weights, jnp.zeros_like(inputs))


_Arguments = tuple[jax.Array, jax.Array, Arrays, Arrays, Flags]


@_loop.defjvp
def _loop_jvp(
    spec: CellSpec, primals: _Arguments, tangents: _Arguments
) -> tuple[tuple[jax.Array, Arrays], tuple[jax.Array, Arrays]]:
    """Differentiates the loop with the kernel held fixed, and passes in its tangent as the probe's.

    That tangent is one product over all steps, so its transpose, the kernel's gradient, is too.
    """
    kernel, inputs, state, weights, flags = primals
    steps = functools.partial(_steps, spec, kernel, flags)
    (hs, final), linear = jax.linearize(steps, inputs, state, weights, jnp.zeros_like(inputs))
    (read,) = cleared(flags.fresh, [jnp.concatenate([state[0][None], hs])[:-1]])
    through_kernel = jnp.dot(only(flags.live, read), tangents[0], precision=spec.precision)
    return (hs, final), linear(*tangents[1:4], through_kernel)


@jax.custom_jvp
def _with_tangent_of(value: jax.Array, probe: jax.Array) -> jax.Array:
    """`value + probe` for a probe of zeros. Only the tangents are really added."""
    return value


_with_tangent_of.defjvp(lambda primals, tangents: (primals[0], tangents[0] + tangents[1]))
