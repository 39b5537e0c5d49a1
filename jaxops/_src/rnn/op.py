"""A layer as ops for the back end: whole, and as the two halves of its backward pass."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._src.backend.backends import XLA, Backend
from jaxops._src.backend.op import Arrays, Implementation, Op, no_objection
from jaxops._src.backend.target import Target
from jaxops._src.cpu.library import NATIVE
from jaxops._src.rnn import native, pallas, reference
from jaxops._src.rnn.spec import LayerArgs, LayerSpec, Saved
from jaxops._src.rnn.xla import hoisted, scan


class BackwardArgs(NamedTuple):
    """The arrays of either half. Its reference reads only the first two."""

    layer: LayerArgs
    cotangents: Arrays
    saved: Arrays
    deltas: Arrays = ()


class _Passes(NamedTuple):
    backend: Backend
    forward: Callable[..., Any]
    backward_data: Callable[..., Any]
    backward_weights: Callable[..., Any]
    lacks: Callable[..., str | None] = no_objection
    slower: Callable[..., str | None] = no_objection


def _around(backend: Backend, loops: Any, *limits: Callable[..., str | None]) -> _Passes:
    forward = functools.partial(hoisted.forward, loops)
    backward_data = functools.partial(hoisted.backward_data, loops)
    return _Passes(backend, forward, backward_data, hoisted.backward_weights, *limits)


_PASSES = (
    _Passes(
        NATIVE,
        native.forward,
        native.backward_data,
        native.backward_weights,
        native.lacks,
        native.slower,
    ),
    _around(pallas.PALLAS, pallas, pallas.lacks, pallas.slower),
    _around(XLA, scan),
)


def _whole(passes: _Passes) -> Implementation[LayerSpec, LayerArgs]:
    def backward(
        spec: LayerSpec, target: Target, args: LayerArgs, wanted: Any, saved: Any, cotangents: Any
    ) -> LayerArgs:
        y = jnp.zeros((*args.x.shape[:2], spec.config.output_size), args.x.dtype)
        filled = tuple(
            jnp.zeros_like(like) if each is None else each
            for each, like in zip(cotangents, jax.tree.leaves((y, args.h, args.c)), strict=True)
        )
        saved = Saved(*saved)
        (dx, dh, *dc), deltas = passes.backward_data(spec, target, args, saved, filled)
        dweights = passes.backward_weights(spec, target, args, saved, deltas)
        return LayerArgs(dx, dweights, dh, dc[0] if dc else None, None, None)

    return Implementation(passes.backend, passes.forward, backward, passes.lacks, passes.slower)


def _half(passes: _Passes, compute: Callable[..., Any]) -> Implementation[LayerSpec, BackwardArgs]:
    return Implementation(
        passes.backend,
        functools.partial(compute, passes),
        lacks=lambda spec, target, args: passes.lacks(spec, target, args.layer),
        slower=lambda spec, target, args: passes.slower(spec, target, args.layer),
    )


def _data(passes: _Passes, spec: LayerSpec, target: Target, args: BackwardArgs, wanted: Any) -> Any:
    saved = Saved(*args.saved)
    gradients, deltas = passes.backward_data(spec, target, args.layer, saved, args.cotangents)
    return gradients, () if wanted is None else deltas


def _weights(passes: _Passes, spec: LayerSpec, target: Target, args: BackwardArgs, _: Any) -> Any:
    found = passes.backward_weights(spec, target, args.layer, Saved(*args.saved), args.deltas)
    return tuple(jax.tree.leaves(found)), ()


def _reference_gradients(spec: LayerSpec, args: BackwardArgs, *fields: str) -> Arrays:
    def layer(*values: Any) -> Arrays:
        return reference.layer(spec, args.layer._replace(**dict(zip(fields, values, strict=True))))

    _, pullback = jax.vjp(layer, *(getattr(args.layer, field) for field in fields))
    return tuple(jax.tree.leaves(pullback(args.cotangents)))


def _example_axes(spec: LayerSpec) -> Any:
    rows = spec.batch_axis
    return LayerArgs(rows, None, 1, 1, 0, rows), (rows, 1, 1), (2, 2)  # type: ignore[arg-type]


LAYER = Op("rnn", reference.layer, tuple(map(_whole, _PASSES)), example_axes=_example_axes)
BACKWARD_DATA = Op(
    "rnn_backward_data",
    lambda spec, args: _reference_gradients(spec, args, "x", "h", "c"),
    tuple(_half(passes, _data) for passes in _PASSES),
)
BACKWARD_WEIGHTS = Op(
    "rnn_backward_weights",
    lambda spec, args: _reference_gradients(spec, args, "weights"),
    tuple(_half(passes, _weights) for passes in _PASSES),
)
