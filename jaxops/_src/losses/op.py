"""The losses as ops for the back end."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxops._src.backend.backends import XLA
from jaxops._src.backend.op import Args, Arrays, Implementation, Objection, Op, Spec
from jaxops._src.backend.target import Target
from jaxops._src.cpu import library
from jaxops._src.cuda.backend import CUDA
from jaxops._src.losses import one_trip
from jaxops._src.losses.cuda import ctc as cuda_ctc
from jaxops._src.losses.cuda import softmax as cuda
from jaxops._src.losses.native import ctc as native_ctc
from jaxops._src.losses.native import softmax as native
from jaxops._src.losses.reference import ctc as reference_ctc
from jaxops._src.losses.reference import linear as reference_linear
from jaxops._src.losses.reference import softmax as reference
from jaxops._src.losses.spec import (
    CtcArgs,
    CtcSpec,
    DivergenceArgs,
    DivergenceSpec,
    Layer,
    LinearArgs,
    LinearSpec,
    LogitsArgs,
    LogProbsArgs,
    LogProbsSpec,
    LossSpec,
)
from jaxops._src.losses.tiled import cross_entropy, divergence, log_probs, memory
from jaxops._src.losses.xla import ctc as xla_ctc
from jaxops._src.losses.xla import lattice, moments
from jaxops._src.losses.xla import softmax as xla


def _lacks_float64(spec: object, target: Target, args: object) -> str | None:
    wide = any(each.dtype == jnp.float64 for each in jax.tree.leaves(args))
    return "float64" if wide else None


def _lacks_class_tiles(spec: LinearSpec, target: Target, args: LinearArgs) -> str | None:
    if memory.splits_classes(spec.tiling):
        return "tiles of classes, which this memory_limit needs"
    return _lacks_float64(spec, target, args)


def _on_tiles(
    forward: Callable[..., tuple[Arrays, Arrays]],
    backward: Callable[..., Args | None],
    kernels_lack: Objection[Spec, Args],
) -> tuple[Implementation[Spec, Args], ...]:
    """Every back end runs the same loops, with its own passes over the rows of a tile."""
    return (
        Implementation(
            CUDA, partial(forward, cuda.ROWS), partial(backward, cuda.ROWS), kernels_lack
        ),
        Implementation(
            library.NATIVE,
            partial(forward, native.ROWS),
            partial(backward, native.ROWS),
            kernels_lack,
        ),
        Implementation(XLA, partial(forward, xla.ROWS), partial(backward, xla.ROWS)),
    )


CROSS_ENTROPY: Op[LossSpec, LogitsArgs] = Op(
    "softmax_cross_entropy",
    reference.cross_entropy,
    (
        Implementation(
            CUDA,
            partial(one_trip.forward, cuda.ROWS),
            partial(one_trip.backward, cuda.ROWS),
            cuda.lacks,
            cuda.slower,
        ),
        Implementation(
            library.NATIVE,
            partial(one_trip.forward, native.ROWS),
            partial(one_trip.backward, native.ROWS),
            lambda spec, target, args: library.needs_float32(args),
        ),
        Implementation(XLA, xla.forward, xla.backward),
    ),
    residuals=lambda spec, args, wanted: moments.residuals(spec, args.targets),
)
LINEAR_CROSS_ENTROPY: Op[LinearSpec, LinearArgs] = Op(
    "linear_softmax_cross_entropy",
    reference_linear.cross_entropy,
    _on_tiles(cross_entropy.forward, cross_entropy.backward, _lacks_class_tiles),
    residuals=cross_entropy.residuals,
    smooth=cross_entropy.smooth,
)
LOG_PROBS: Op[LogProbsSpec, LogProbsArgs] = Op(
    "linear_log_probs",
    reference_linear.log_probs,
    _on_tiles(log_probs.forward, log_probs.backward, _lacks_float64),
    residuals=log_probs.residuals,
    smooth=log_probs.smooth,
    example_axes=lambda spec: (
        LogProbsArgs._make([Layer._make([0, None, None]), 0, 0, None]),
        (0, 0),
        (0, 0, 0, 0),
    ),
)
DIVERGENCE: Op[DivergenceSpec, DivergenceArgs] = Op(
    "linear_kl_divergence",
    reference_linear.divergence,
    _on_tiles(divergence.forward, divergence.backward, _lacks_float64),
    residuals=divergence.residuals,
    smooth=divergence.smooth,
)
CTC: Op[CtcSpec, CtcArgs] = Op(
    "ctc_loss",
    reference_ctc.ctc,
    (
        Implementation(
            CUDA,
            partial(xla_ctc.forward, cuda.normalise, cuda_ctc.paths),
            xla_ctc.backward,
            cuda_ctc.lacks,
        ),
        Implementation(library.NATIVE, native_ctc.forward, native_ctc.backward, _lacks_float64),
        Implementation(
            XLA, partial(xla_ctc.forward, xla.ROWS.normalise, lattice.paths), xla_ctc.backward
        ),
    ),
    residuals=xla_ctc.residuals,
    example_axes=lambda spec: (
        CtcArgs._make([int(spec.time_major), 0, 0, 0]),
        (0,),
        (0, 0, int(spec.time_major), int(spec.time_major)),
    ),
)
