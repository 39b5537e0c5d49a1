"""The fused convolution as an op for the back end."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src import checks
from jaxops._src.backend import dispatch
from jaxops._src.backend.backends import XLA, Backend
from jaxops._src.backend.op import Arrays, Implementation, Objection, Op, no_objection
from jaxops._src.backend.target import Target
from jaxops._src.conv import native, passes, reference
from jaxops._src.conv.activations import Activation
from jaxops._src.conv.spec import ConvArgs, ConvSpec
from jaxops._src.conv.xla import kernels as xla
from jaxops._src.cpu.library import NATIVE


def _implementation(
    backend: Backend,
    kernels: Callable[[Target], passes.Kernels],
    lacks: Objection[ConvSpec, ConvArgs] = no_objection,
    slower: Objection[ConvSpec, ConvArgs] = no_objection,
) -> Implementation[ConvSpec, ConvArgs]:
    def forward(spec: ConvSpec, target: Target, args: ConvArgs, wanted: Any) -> Any:
        return passes.forward(kernels(target), spec, args, wanted)

    def backward(
        spec: ConvSpec, target: Target, args: ConvArgs, wanted: Any, saved: Any, cotangents: Any
    ) -> ConvArgs:
        return passes.backward(kernels(target), spec, args, wanted, saved, cotangents[0])

    return Implementation(backend, forward, backward, lacks, slower)


def _tangent(spec: ConvSpec, args: ConvArgs, dots: Any) -> Arrays:
    """The product rule, on "xla": the reference's tangent would meet lax's slow cases."""
    wide = checks.accumulator_dtype(args.x.dtype, spec.out_dtype)
    linear = dataclasses.replace(spec, activation=Activation(), out_dtype=wide)

    def conv(*operands: Any) -> jax.Array:
        return dispatch.apply(CONV, linear, ConvArgs(*operands), "xla")[0]

    z = conv(*args)
    pairs = [(dots.x, args.kernel), (args.x, dots.kernel)]
    terms = [
        conv(x, kernel, None, None) for x, kernel in pairs if not (x is None or kernel is None)
    ]
    total = functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(z)
    dz = reference.before_activation(dataclasses.replace(spec, scale=1), total, dots)
    return (jax.jvp(spec.activation.differentiable, (z,), (dz,))[1].astype(spec.out_dtype),)


def _is_linear(spec: ConvSpec, moving: Any) -> bool:
    return spec.activation == Activation() and not (moving.x and moving.kernel)


CONV: Op[ConvSpec, ConvArgs] = Op(
    "conv",
    reference.fused_conv,
    (
        _implementation(NATIVE, lambda _: native.KERNELS, native.lacks, native.slower),
        _implementation(XLA, xla.for_target),
    ),
    tangent=_tangent,
    is_linear=_is_linear,
    example_axes=lambda _: (ConvArgs._make([0, None, None, 0]), (0,), (0,)),
)
