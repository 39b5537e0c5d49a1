"""A layer as ops for the back end: whole, and as the two halves of its backward pass."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._src.backend.backends import XLA, Backend
from jaxops._src.backend.op import (
    Arrays,
    Cotangents,
    Implementation,
    Objection,
    Op,
    Split,
    no_objection,
)
from jaxops._src.backend.target import Target
from jaxops._src.cpu.library import NATIVE
from jaxops._src.cuda.backend import CUDA
from jaxops._src.rnn import cells, native, pallas, reference
from jaxops._src.rnn.cuda import layer as cuda
from jaxops._src.rnn.params import Weights
from jaxops._src.rnn.spec import LayerArgs, LayerSpec, Saved
from jaxops._src.rnn.steps import Masks
from jaxops._src.rnn.xla import hoisted, scan

_AllWeights = tuple[Weights, ...]


class BackwardArgs(NamedTuple):
    """The arrays of either half. Its reference reads only the first two."""

    layer: LayerArgs
    cotangents: Arrays
    saved: Arrays
    deltas: Arrays = ()


@dataclasses.dataclass(frozen=True)
class _Passes:
    """One back end's functions, as in hoisted.py. `backward` does both halves at once."""

    backend: Backend
    forward: Callable[[LayerSpec, Target, LayerArgs, LayerArgs | None], tuple[Arrays, Arrays]]
    backward_data: Callable[[LayerSpec, Target, LayerArgs, Saved, Arrays], tuple[Arrays, Arrays]]
    backward_weights: Callable[[LayerSpec, Target, LayerArgs, Saved, Arrays], _AllWeights] = (
        hoisted.backward_weights
    )
    backward: (
        Callable[[LayerSpec, Target, LayerArgs, Saved, Arrays], tuple[Arrays, _AllWeights]] | None
    ) = None
    lacks: Objection[LayerSpec, LayerArgs] = no_objection
    slower: Objection[LayerSpec, LayerArgs] = no_objection
    slower_backward: Objection[LayerSpec, LayerArgs] = no_objection
    takes_dcs: bool = False  # whether its backward pass takes a cotangent for every step's c


_PASSES = (
    _Passes(
        NATIVE,
        native.forward,
        native.backward_data,
        native.backward_weights,
        lacks=native.lacks,
        slower_backward=native.slower_backward,
    ),
    _Passes(
        CUDA,
        cuda.forward,
        cuda.backward_data,
        backward=cuda.backward,
        lacks=cuda.lacks,
        slower=cuda.slower,
        slower_backward=cuda.slower_backward,
        takes_dcs=True,
    ),
    _Passes(
        pallas.PALLAS,
        functools.partial(hoisted.forward, pallas),
        functools.partial(hoisted.backward_data, pallas),
        lacks=pallas.lacks,
        slower=pallas.slower,
    ),
    _Passes(
        XLA,
        functools.partial(hoisted.forward, scan),
        functools.partial(hoisted.backward_data, scan),
        takes_dcs=True,
    ),
)


def _whole(passes: _Passes) -> Implementation[LayerSpec, LayerArgs]:
    def forward(
        spec: LayerSpec, target: Target, args: LayerArgs, wanted: LayerArgs | None
    ) -> tuple[Arrays, Arrays]:
        if not spec.every_c:
            return passes.forward(spec, target, args, wanted)
        outputs, saved = passes.forward(spec, target, args, jax.tree.map(lambda _: True, args))
        return (*outputs, hoisted.cell_states(spec, args, Saved(*saved))), saved if wanted else ()

    def backward(
        spec: LayerSpec,
        target: Target,
        args: LayerArgs,
        wanted: LayerArgs,
        residuals: Arrays,
        cotangents: Cotangents,
    ) -> LayerArgs:
        y = jnp.zeros((*args.x.shape[:2], spec.config.output_size), args.x.dtype)
        pairs = zip(cotangents, (y, *args.state), strict=False)
        filled = tuple(jnp.zeros_like(like) if each is None else each for each, like in pairs)
        dcs = tuple(each for each in cotangents[3:] if each is not None)
        spec = dataclasses.replace(spec, every_c=bool(dcs))
        chosen = passes if passes.takes_dcs or not dcs else _PASSES[-1]
        call = spec, target, args, Saved(*residuals)
        if chosen.backward:
            (dx, dh, *dc), dweights = chosen.backward(*call, filled + dcs)
        else:
            (dx, dh, *dc), deltas = chosen.backward_data(*call, filled + dcs)
            dweights = chosen.backward_weights(*call, deltas)
        return LayerArgs(dx, dweights, dh, dc[0] if dc else None, Masks())

    objections = passes.lacks, passes.slower, passes.slower_backward
    return Implementation(passes.backend, forward, backward, *objections)


def _half(
    passes: _Passes,
    compute: Callable[
        [_Passes, LayerSpec, Target, BackwardArgs, BackwardArgs | None], tuple[Arrays, Arrays]
    ],
) -> Implementation[LayerSpec, BackwardArgs]:
    def slower(spec: LayerSpec, target: Target, args: BackwardArgs) -> str | None:
        call = spec, target, args.layer
        return passes.slower(*call) or passes.slower_backward(*call)

    return Implementation(
        passes.backend,
        functools.partial(compute, passes),
        lacks=lambda spec, target, args: passes.lacks(spec, target, args.layer),
        slower=slower,
    )


def _data(
    passes: _Passes,
    spec: LayerSpec,
    target: Target,
    args: BackwardArgs,
    wanted: BackwardArgs | None,
) -> tuple[Arrays, Arrays]:
    saved = Saved(*args.saved)
    gradients, deltas = passes.backward_data(spec, target, args.layer, saved, args.cotangents)
    return gradients, () if wanted is None else deltas


def _weights(
    passes: _Passes,
    spec: LayerSpec,
    target: Target,
    args: BackwardArgs,
    wanted: BackwardArgs | None,
) -> tuple[Arrays, Arrays]:
    found = passes.backward_weights(spec, target, args.layer, Saved(*args.saved), args.deltas)
    return tuple(jax.tree.leaves(found)), ()


def _reference_gradients(spec: LayerSpec, args: BackwardArgs, *fields: str) -> Arrays:
    def layer(*values: object) -> Arrays:
        changed = args.layer._asdict() | dict(zip(fields, values, strict=True))
        return reference.layer(spec, LayerArgs._make(changed.values()))

    _, pullback = jax.vjp(layer, *(getattr(args.layer, field) for field in fields))
    return tuple(jax.tree.leaves(pullback(args.cotangents)))


def _residuals(spec: LayerSpec, args: LayerArgs, wanted: LayerArgs) -> list[jax.ShapeDtypeStruct]:
    config, (steps, rows) = spec.config, spec.order.steps_and_rows(args.x)
    lead = steps, len(config.directions), rows
    return [
        jax.ShapeDtypeStruct((*lead, cells.KEPT[config.cell] * config.hidden_size), args.h.dtype),
        jax.ShapeDtypeStruct((*lead, config.state_size), args.x.dtype),
    ]


def _example_axes(spec: LayerSpec) -> tuple[LayerArgs, tuple[int, ...], tuple[int, ...]]:
    rows = spec.order.batch_axis
    return (
        LayerArgs._make([rows, None, 1, 1, Masks._make([0, rows, rows]), 1]),
        (rows, 1, 1, rows),
        (2, 2),
    )


def _half_by_rows(spec: LayerSpec, args: BackwardArgs) -> BackwardArgs:
    """Where the arguments of either half have their rows. The deltas lie as `Saved` does."""
    layer, outputs, _ = _example_axes(spec)
    return BackwardArgs._make([layer, outputs[: len(args.cotangents)], 2, 2])


def _data_splits(
    spec: LayerSpec, args: BackwardArgs, wanted: BackwardArgs
) -> list[Split[BackwardArgs]]:
    return [Split(_half_by_rows(spec, args), (spec.order.batch_axis, 1, 1), saved=2)]


def _weights_splits(
    spec: LayerSpec, args: BackwardArgs, wanted: BackwardArgs
) -> list[Split[BackwardArgs]]:
    return [Split(_half_by_rows(spec, args), outputs=None)]


LAYER = Op(
    "rnn",
    reference.layer,
    tuple(map(_whole, _PASSES)),
    residuals=_residuals,
    example_axes=_example_axes,
)
BACKWARD_DATA = Op(
    "rnn_backward_data",
    lambda spec, args: _reference_gradients(spec, args, "x", "h", "c"),
    tuple(_half(passes, _data) for passes in _PASSES),
    splits=_data_splits,
)
BACKWARD_WEIGHTS = Op(
    "rnn_backward_weights",
    lambda spec, args: _reference_gradients(spec, args, "weights"),
    tuple(_half(passes, _weights) for passes in _PASSES),
    splits=_weights_splits,
)
