"""The ways in which "xla" writes a convolution for a GPU. They are plain JAX, so they run here."""

import jax
import numpy as np
import pytest

from jaxops._src.backend.target import Target
from jaxops._src.conv import geometry, passes, reference
from jaxops._src.conv.activations import Activation
from jaxops._src.conv.spec import ConvArgs, ConvSpec, Sequences
from jaxops._src.conv.xla import kernels
from tests.support import assert_close, normal, outputs_and_gradients


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("x", "kernel", "stride", "padding", "transposed", "convolutions"),
    [
        ((2, 13, 6), (4, 1, 6), 1, "CAUSAL", False, 0),
        ((2, 13, 6), (3, 1, 6), 2, [(4, 0)], False, 0),
        ((2, 13, 6), (3, 1, 6), 2, [(4, 0)], True, 0),
        ((2, 15, 12, 3), (7, 7, 3, 5), 2, 3, False, 3),
        ((2, 14, 13, 3), (4, 3, 3, 5), (4, 1), [(0, 0), (5, 0)], False, 3),
        ((2, 43, 1), (10, 1, 5), 5, "VALID", False, 3),
    ],
)
def test_shifts_and_stems(x, kernel, stride, padding, transposed, convolutions, first):
    rng = np.random.default_rng(0)
    dims = geometry.resolve(x[1:-1], kernel[:-2], stride, 1, padding, 0, transposed)
    sizes = geometry.Geometry(dims, x[-1] // kernel[-2])
    spec = ConvSpec(sizes, transposed, first, None, np.dtype("f4"), 0.5, 1, Activation("silu"))
    x, kernel, bias = normal(rng, *x), normal(rng, *kernel), normal(rng, kernel[-1])
    if first:
        x, kernel = np.moveaxis(x, -1, 1), np.moveaxis(kernel, (-1, -2), (0, 1))
    rows = (
        [Sequences(np.int32([2, 1]) * n) for n in (5, 3)] if x.ndim == 3 and not transposed else []
    )
    dy = normal(rng, *spec.output_shape(x, kernel))

    def both(*arrays):
        args = ConvArgs(*arrays, None, *rows)
        steps = kernels.for_call(spec, Target("cuda"), args)
        (y,), saved = passes.forward(steps, spec, args, saving=True)
        return y, passes.backward(steps, spec, args, ConvArgs(True, True), saved, dy)[:3]

    def definition(*arrays):
        return reference.fused_conv(spec, ConvArgs(*arrays, None, *rows))[0]

    lowered = jax.jit(both).lower(x, kernel, bias)
    calls = [line for line in lowered.as_text().splitlines() if "stablehlo.convolution" in line]
    assert len(calls) == convolutions and all("stride = [1" in call for call in calls)
    expected = outputs_and_gradients(definition, (x, kernel, bias), dy)
    assert_close(lowered.compile()(x, kernel, bias), expected, 2e-5)
