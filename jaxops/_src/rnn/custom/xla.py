"""An elementwise cell as two scans, with the kernel's gradient as one product outside the loop."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.backend.op import Arrays
from jaxops._src.backend.target import Target
from jaxops._src.rnn.custom.spec import CellArgs, CellSpec, Saved
from jaxops._src.rnn.steps import Flags, cleared, held, only
from jaxops._src.rnn.xla.scan import states_read, unroll


def forward(
    spec: CellSpec, target: Target, args: CellArgs, saving: bool
) -> tuple[Arrays, Saved | None]:
    """`(y, *state)`, and with `saving` what the backward pass needs."""
    wide, narrow = args.state[0].dtype, args.inputs.dtype
    inputs, flags = _to_steps(spec, args.inputs).astype(wide), _flags(spec, args)
    kernel = args.kernel.astype(target.operand_dtype(narrow))

    def step(old: Arrays, xs: tuple[jax.Array, Flags]) -> tuple[Arrays, tuple[jax.Array, Saved]]:
        a, (live, fresh) = xs
        state = cleared(fresh, old)
        b = _product(spec, state[0], kernel)
        terms = _split(spec, a + b if spec.only_adds else b)
        new = held(live, spec.step(_inputs(spec, a, terms), terms, state, args.weights), old)
        return new, (new[0], Saved(terms, state[1:]) if saving else Saved((), ()))

    final, stacked = lax.scan(step, args.state, (inputs, flags), unroll=unroll(target, inputs))
    hs, kept = stacked
    outputs = _from_steps(spec, only(flags.live, hs)).astype(narrow), *final
    if not saving:
        return outputs, None
    kept = kept._replace(state=(states_read(flags.fresh, args.state[0], hs), *kept.state))
    return outputs, jax.tree.map(lambda each: each[:, None], kept)


def backward(
    spec: CellSpec, target: Target, args: CellArgs, learning: bool, saved: Saved, cotangents: Arrays
) -> CellArgs:
    """The gradients. Those of the weights are None unless `learning`."""
    wide, flags = args.state[0].dtype, _flags(spec, args)
    kernel = args.kernel.astype(target.operand_dtype(args.inputs.dtype)).T
    inputs, dy = (_to_steps(spec, each).astype(wide) for each in (args.inputs, cotangents[0]))
    terms, states = jax.tree.map(lambda each: each[:, 0].astype(wide), saved)

    def step(
        carry: tuple[Arrays, Arrays],
        xs: tuple[jax.Array, Arrays, Arrays, jax.Array, Flags],
    ) -> tuple[tuple[Arrays, Arrays], Arrays]:
        (dstate, totals), (a, terms, state, dy, (live, fresh)) = carry, xs
        dnew = dstate[0] + dy, *dstate[1:]
        da, db, dold, dweights = spec.step_backward(
            _inputs(spec, a, terms), terms, state, args.weights, dnew
        )
        deltas = tuple(
            only(live, _joined(each)) for each in ((db,) if spec.only_adds else (da, db))
        )
        dold = dold[0] + _product(spec, deltas[-1], kernel), *dold[1:]
        totals = tuple(
            total + only(live, each) for total, each in zip(totals, dweights, strict=False)
        )
        return (held(live, cleared(fresh, dold), dstate), totals), deltas

    start = tuple(cotangents[1:]), tuple(map(jnp.zeros_like, args.weights if learning else ()))
    xs = inputs, terms, states, dy, flags
    (dfirst, dweights), deltas = lax.scan(step, start, xs, reverse=True, unroll=unroll(target, dy))
    operands = only(flags.live, states[0]).astype(kernel.dtype), deltas[-1].astype(kernel.dtype)
    dkernel = jnp.einsum(
        "tbh,tbg->hg", *operands, precision=spec.precision, preferred_element_type=wide
    )
    return CellArgs._make([_from_steps(spec, deltas[0]), dkernel, dfirst, dweights or None, None])


def _inputs(spec: CellSpec, a: jax.Array, terms: Arrays) -> Arrays:
    """The cell's `a`. One that only adds it to `b` finds it in the terms already."""
    return tuple(map(jnp.zeros_like, terms)) if spec.only_adds else _split(spec, a)


def _split(spec: CellSpec, array: jax.Array) -> Arrays:
    return tuple(jnp.split(array, spec.cell.gates, -1))


def _joined(gates: Arrays) -> jax.Array:
    return jnp.concatenate(gates, -1)


def _product(spec: CellSpec, value: jax.Array, kernel: jax.Array) -> jax.Array:
    operand = value.astype(kernel.dtype)
    return jnp.dot(operand, kernel, precision=spec.precision, preferred_element_type=value.dtype)


def _to_steps(spec: CellSpec, array: jax.Array) -> jax.Array:
    return spec.order.to_steps([spec.order.swap(array)])[:, 0]


def _from_steps(spec: CellSpec, array: jax.Array) -> jax.Array:
    return spec.order.swap(spec.order.from_steps(array[:, None])[0])


def _flags(spec: CellSpec, args: CellArgs) -> Flags:
    flags = args.masks.in_steps(spec.order, spec.order.steps_and_rows(args.inputs)[0])
    return Flags._make(None if each is None else each[:, 0] for each in flags)
