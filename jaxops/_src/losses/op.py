"""The losses as ops for the back end."""

import functools

from jaxops._src.backend.backends import XLA
from jaxops._src.backend.op import Implementation, Op
from jaxops._src.backend.target import Target
from jaxops._src.cpu import library
from jaxops._src.losses import linear, native, reference, tiling, xla
from jaxops._src.losses.spec import LinearArgs, LogitsArgs, LossSpec


def _native_lacks(spec: LossSpec, target: Target, args: LogitsArgs) -> str | None:
    return library.needs_float32(args)


def _native_linear_lacks(spec: LossSpec, target: Target, args: LinearArgs) -> str | None:
    if tiling.splits_classes(spec, args):
        return "tiles of classes, which this memory_limit needs"
    return library.needs_float32(args)


CROSS_ENTROPY: Op[LossSpec, LogitsArgs] = Op(
    "softmax_cross_entropy",
    reference.cross_entropy,
    (
        Implementation(library.NATIVE, native.forward, native.backward, _native_lacks),
        Implementation(XLA, xla.forward, xla.backward),
    ),
)
LINEAR_CROSS_ENTROPY: Op[LossSpec, LinearArgs] = Op(
    "linear_softmax_cross_entropy",
    reference.linear_cross_entropy,
    (
        Implementation(
            library.NATIVE,
            functools.partial(linear.forward, native.softmax_pass),
            functools.partial(linear.backward, native.softmax_pass),
            _native_linear_lacks,
        ),
        Implementation(
            XLA,
            functools.partial(linear.forward, xla.softmax_pass),
            functools.partial(linear.backward, xla.softmax_pass),
        ),
    ),
    smooth=linear.reference_by_tiles,
)
