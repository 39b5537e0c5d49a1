"""An elementwise cell on the kernel that the built-in cells use."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops._src.backend.op import Arrays
from jaxops._src.backend.target import Target
from jaxops._src.cuda.kernel import lacks_dtype
from jaxops._src.rnn.cuda.recurrence import FLOAT32, Cell, Gradients, Recurrence, is_exact
from jaxops._src.rnn.cuda.sweep import Frame, Scalars, Stream
from jaxops._src.rnn.custom import xla
from jaxops._src.rnn.custom.spec import CellArgs, CellSpec, Saved


def lacks(spec: CellSpec, target: Target, args: CellArgs) -> str | None:
    """Objects to a dtype, or to weights that the chip cannot hold."""
    if (reason := lacks_dtype(args.inputs.dtype)) or target.gpu is None or args.inputs.size == 0:
        return reason
    return recurrence(spec, args).lacks(target.gpu)


def slower(spec: CellSpec, target: Target, args: CellArgs) -> str | None:
    """Whether the cost model prefers a scan for the forward pass."""
    assert target.gpu
    if args.inputs.size == 0:
        return "there is nothing to compute"
    return recurrence(spec, args).forward_sweep(True).slower(target.gpu)


def slower_backward(spec: CellSpec, target: Target, args: CellArgs) -> str | None:
    """The same for the backward pass."""
    assert target.gpu
    return recurrence(spec, args).backward_sweep().slower(target.gpu)


def recurrence(
    spec: CellSpec, args: CellArgs, saving: bool = True, learning: bool = True
) -> Recurrence:
    """Describes the call to the kernel. `learning` says whether the weights need gradients."""
    gates, states, dtype, adds = (
        spec.cell.gates,
        spec.cell.states,
        args.inputs.dtype,
        spec.only_adds,
    )

    def step(a: Scalars, b: Scalars, state: Scalars, weights: Scalars) -> tuple[Scalars, Scalars]:
        terms = list(map(jnp.add, a, b)) if adds else b
        return spec.step(a, b, state, weights), (*terms, *state[1:]) if saving else ()

    def step_backward(recalled: Scalars, dstate: Scalars, weights: Scalars) -> Gradients:
        b, state = recalled[:gates], recalled[gates : gates + states]
        a = [jnp.zeros_like(b[0])] * gates if adds else recalled[gates + states :]
        da, db, dold, dweights = spec.step_backward(a, b, state, weights, dstate)
        return Gradients(() if adds else da, db, dold, dweights if learning else ())

    h = Stream(dtype, 1, in_step_order=True)
    terms = [h] * gates
    others = [Stream(FLOAT32, 1, in_step_order=True)] * (states - 1)
    cell = Cell(
        step,
        step_backward,
        gates=gates,
        states=states,
        weights=len(args.weights),
        learned=len(args.weights) * learning,
        extras=(*terms, *others) if saving else (),
        recalled=(*terms, h, *others, *[Stream(dtype, gates)] * (not adds)),
        shares_deltas=adds,
    )
    sizes = *spec.order.steps_and_rows(args.inputs), args.kernel.shape[0]
    frame = Frame("cell", spec.order, *sizes, dtype, is_exact(dtype, spec.precision))
    return Recurrence(frame, cell, args.masks.skips, args.masks.resets is not None, biased=False)


def forward(
    spec: CellSpec, target: Target, args: CellArgs, saving: bool
) -> tuple[Arrays, Saved | None]:
    """As `xla.forward`."""
    if args.inputs.size == 0:  # a grid cannot be empty, and there is nothing to compute
        return xla.forward(spec, target, args, saving)
    loop = recurrence(spec, args, saving)
    flags = args.masks.in_steps(spec.order, loop.frame.steps)
    y, final, read, extras = loop.forward(
        target,
        args.inputs,
        None,
        args.kernel[None],
        _directed(args.state),
        _directed(args.weights),
        flags,
        saving,
    )
    gates = spec.cell.gates
    saved = None if read is None else Saved(extras[:gates], (read, *extras[gates:]))
    return (y, *(each[0] for each in final)), saved


def backward(
    spec: CellSpec, target: Target, args: CellArgs, learning: bool, saved: Saved, cotangents: Arrays
) -> CellArgs:
    """As `xla.backward`."""
    if args.inputs.size == 0:
        return xla.backward(spec, target, args, learning, saved, cotangents)
    loop = recurrence(spec, args, learning=learning)
    flags = args.masks.in_steps(spec.order, loop.frame.steps)
    recalled = [*saved.terms, *saved.state, *[args.inputs] * (not spec.only_adds)]
    found = loop.backward(
        target,
        cotangents[0],
        args.kernel[None],
        _directed(cotangents[1:]),
        _directed(args.weights),
        flags,
        recalled,
    )
    dkernel = loop.kernel_gradient(target, saved.state[0], found.products[0], flags)
    dstate, dweights = (tuple(each[0] for each in part) for part in (found.state, found.weights))
    return CellArgs._make([found.inputs[0], dkernel[0], dstate, dweights or None, None])


def _directed(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    return [each[None] for each in arrays]
