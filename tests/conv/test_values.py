"""Outputs and gradients of every implementation, against float64 NumPy."""

import functools
import re

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.conv import oracle
from tests.support import (
    assert_close,
    assert_gradients,
    implementations,
    normal,
    outputs_and_gradients,
)


def either(*args, **options):
    return (jaxops.conv_transpose if "output_padding" in options else jaxops.conv)(*args, **options)


def check(rng, x, kernel, geometry, activation="tanh", tolerance=2e-5, **options):
    shape = oracle.conv(x, kernel, **geometry).shape
    side_shape = np.where(rng.random(len(shape)) < rng.choice([0, 0.5]), 1, shape)
    bias, side = normal(rng, shape[-1], dtype=x.dtype), normal(rng, *side_shape, dtype=x.dtype)
    args, mode = (x, kernel, bias, side), jaxops.ActivationMode.__members__.get(activation.upper())
    scale, side_scale = (1, 1) if mode is None else (0.75, -1.5)

    def exact(x, kernel, bias, side):
        z = scale * oracle.conv(x, kernel, **geometry) + side_scale * np.float64(side)
        return oracle.ACTIVATIONS[activation](z + np.float64(bias))

    options |= oracle.named(activation)
    if mode is not None:
        options["activation"], options["config"] = (
            None,
            jaxops.CudnnConvBackendConfig(
                conv_result_scale=scale,
                side_input_scale=side_scale,
                activation_mode=mode,
                leakyrelu_alpha=0.01,
            ),
        )
    run = functools.partial(either, **geometry, **options)
    cotangent = normal(rng, *shape, dtype=x.dtype)
    y, gradients = outputs_and_gradients(run, args, cotangent)
    assert y.dtype == x.dtype
    assert_close(y, exact(*args), tolerance)
    assert_gradients(exact, args, cotangent, gradients, tolerance, rng)


@pytest.mark.parametrize("implementation", implementations("reference", "xla", "native"))
@hypothesis.given(data=st.data())
def test_random_geometries(implementation, data):
    check(*oracle.draw_case(data.draw), implementation=implementation)


@pytest.mark.parametrize("implementation", implementations("cuda"))
@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 2)
@hypothesis.given(data=st.data())
def test_random_depthwise_geometries(implementation, data):
    rng, *case = oracle.draw_case(data.draw, depthwise=True)
    check(rng, *case, rng.choice(list(oracle.ACTIVATIONS)), implementation=implementation)


@pytest.mark.parametrize("implementation", implementations("cuda"))
@pytest.mark.parametrize(
    ("x", "window", "geometry", "activation", "dtype"),
    [
        ((2, 75, 6), (31,), {"padding": 15}, "gelu_tanh", jnp.float16),
        ((2, 9, 15, 10), (7, 7), {"padding": 3}, "none", jnp.bfloat16),
        ((2, 11, 10, 16), (3, 3), {"padding": 1, "stride": 2}, "hardswish", jnp.bfloat16),
        (
            (1, 12, 11, 5),
            (2, 3),
            {"padding": 2, "stride": 2, "dilation": (2, 3)},
            "elu",
            np.float32,
        ),
        ((3, 50, 7), (3,), {"padding": [(0, 9)], "dilation": 4}, "silu", jnp.bfloat16),
        ((70, 9, 1100), (2,), {"padding": 0, "stride": 3, "output_padding": 1}, "tanh", np.float32),
    ],
)
def test_each_kind_of_depthwise_shape(x, window, geometry, activation, dtype, implementation):
    rng, tolerance = np.random.default_rng(0), max(2e-5, float(jnp.finfo(dtype).eps))
    kernel = normal(rng, *window, 1, x[-1], dtype=dtype, scale=np.prod(window) ** -0.5)
    case = normal(rng, *x, dtype=dtype), kernel, {"groups": x[-1], **geometry}
    check(rng, *case, activation, tolerance, implementation=implementation)


@pytest.mark.parametrize("activation", oracle.ACTIVATIONS)
def test_activations(activation, implementation):
    rng = np.random.default_rng(0)
    x, kernel = normal(rng, 2, 9, 3), normal(rng, 3, 3, 19)
    check(rng, x, kernel, {"padding": 1}, activation, implementation=implementation)


@pytest.mark.parametrize(
    ("x", "kernel", "geometry"),
    [
        ((3, 21, 23, 37), (3, 3, 37, 70), {"padding": 1}),
        ((2, 25, 26, 32), (3, 3, 40, 32), {"padding": [(0, 2), (3, 0)], "output_padding": 0}),
        ((2, 9, 11, 300), (1, 1, 300, 290), {}),
        ((2, 19, 21, 3), (7, 7, 3, 20), {"stride": 2, "padding": 3}),
        ((2, 9, 30, 150), (3, 3, 1, 150), {"groups": 150, "padding": 1}),
        ((2, 130, 20), (4, 1, 20), {"groups": 20, "padding": [(3, 0)]}),
        ((1, 9, 17, 21), (5, 7, 1, 21), {"groups": 21, "padding": 2, "stride": (2, 1)}),
        ((2, 8, 9, 7), (3, 3, 1, 21), {"groups": 7, "padding": 1}),
        ((2, 12, 13, 6), (9, 9, 1, 6), {"groups": 6, "padding": 4, "stride": 2}),
        ((2, 8, 9, 42), (3, 3, 2, 42), {"groups": 21, "padding": 1, "stride": 2}),
        ((2, 8, 9, 40), (3, 3, 8, 40), {"groups": 5, "padding": 1}),
        ((2, 3, 2, 5), (2, 4, 5, 9), {"stride": 3, "padding": [(0, 1), (9, 4)]}),
        ((2, 16, 16), (3, 16, 16), {"padding": [(4, 0)]}),
        ((2, 40, 24), (5, 24, 24), {"padding": [(4, 1)], "stride": 2}),
        ((2, 16, 16), (3, 16, 16), {"padding": [(4, 0)], "output_padding": 0}),
        ((2, 9, 12, 16), (3, 2, 16, 16), {"padding": [(2, 0), (0, 5)], "stride": (4, 1)}),
        ((2, 45, 70, 3), (5, 4, 1, 3), {"groups": 3, "padding": [(7, 0), (1, 2)], "dilation": 2}),
        ((2, 2500, 2), (9, 1, 2), {"groups": 2, "padding": [(11, 2)], "output_padding": 0}),
        ((1, 1000, 1), (300, 1, 70), {"stride": 64}),
        ((1, 7, 5), (70, 1, 5), {"stride": 32, "padding": 3, "output_padding": 2}),
    ],
)
def test_each_kind_of_shape(x, kernel, geometry, implementation):
    rng = np.random.default_rng(0)
    kernel = normal(rng, *kernel, scale=np.prod(kernel[:-1]) ** -0.5)
    geometry = {"padding": 0, **geometry}
    check(rng, normal(rng, *x), kernel, geometry, "none", implementation=implementation)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.bfloat16, 8e-3), (jnp.float16, 1e-3), (np.float64, 1e-12)]
)
def test_dtypes(dtype, tolerance, implementation):
    if dtype == np.float64 and implementation == "native":
        pytest.skip("the kernels compute in float32")
    rng = np.random.default_rng(0)
    x, kernel = normal(rng, 2, 9, 6, dtype=dtype), normal(rng, 3, 3, 8, dtype=dtype)
    with jax.enable_x64(dtype == np.float64):
        geometry = {"padding": 1, "groups": 2, "stride": 2}
        check(rng, x, kernel, geometry, "relu", tolerance, implementation=implementation)


@pytest.mark.parametrize("implementation", ["reference", "xla"])
@pytest.mark.parametrize("geometry", [{}, {"output_padding": 1, "stride": 2}])
@pytest.mark.parametrize("channels", [5, 700])
def test_int8_is_exact_then_rounds_and_saturates(channels, geometry, implementation):
    rng = np.random.default_rng(0)
    x, kernel = (
        rng.integers(90, 128, s, np.int8) for s in [(1, 6, channels), (3, *[channels] * 2)]
    )
    kernel[..., ::2, ::2] *= -1
    exact = oracle.conv(x, kernel, padding=1, **geometry)

    def run(**options):
        options |= {"padding": 1, "implementation": implementation, **geometry}
        return np.asarray(jax.jit(functools.partial(either, **options))(x, kernel))

    np.testing.assert_array_equal(run(), np.float32(exact), strict=True)
    scale = 2.0 ** np.ceil(np.log2(200 / exact.max()))
    y = run(config=jaxops.CudnnConvBackendConfig(conv_result_scale=scale), out_dtype=jnp.int8)
    expected = np.clip(np.round(np.float32(exact) * scale), -128, 127).astype(np.int8)
    np.testing.assert_array_equal(y, expected, strict=True)
    assert y.max() == 127


@pytest.mark.parametrize(
    ("name", "pair"),
    [("SAME", (2, 3)), ("SAME_LOWER", (3, 2)), ("VALID", (0, 0)), ("CAUSAL", (6, 0))],
)
def test_named_padding_and_the_adjoint(name, pair):
    rng = np.random.default_rng(0)
    x, kernel = normal(rng, 2, 10, 3), normal(rng, 3, 3, 4)
    options = {"stride": 2, "dilation": 3}
    y = jaxops.conv(x, kernel, padding=name, **options)
    assert_close(y, oracle.conv(x, kernel, padding=pair, **options))
    adjoint = jax.linear_transpose(lambda x: jaxops.conv(x, kernel, padding=name, **options), x)
    extra = 0 if "SAME" in name else 1
    got = jaxops.conv_transpose(y, kernel, padding=name, output_padding=extra, **options)
    assert_close(got, adjoint(y))


def test_channels_first(implementation):
    rng = np.random.default_rng(0)
    x, kernel, side = (
        normal(rng, 2, 131, 5, 29),
        normal(rng, 19, 131, 1, 3),
        normal(rng, 2, 19, 5, 27),
    )

    def exact(x, kernel, side):
        y = oracle.conv(np.moveaxis(x, 1, -1), kernel.transpose(2, 3, 1, 0))
        return np.maximum(np.moveaxis(y, -1, 1) + side, 0)

    def run(x, kernel, side):
        options = {"padding": 0, "activation": "relu", "implementation": implementation}
        return jaxops.conv(x, kernel, None, side, channels_first=True, **options)

    y, gradients = outputs_and_gradients(run, (x, kernel, side), side)
    assert_close(y, exact(x, kernel, side))
    assert_gradients(exact, (x, kernel, side), side, gradients, 1e-5, rng)


@pytest.mark.parametrize(
    ("x", "window", "geometry"),
    [
        ((3, 5, 70, 67), (3, 4), {"padding": [(1, 4), (5, 0)]}),
        ((2, 19, 37), (5,), {"padding": 1, "dilation": 2, "output_padding": 1}),
    ],
)
def test_channels_first_depthwise(x, window, geometry, depthwise_implementation):
    rng, geometry = np.random.default_rng(0), {"groups": x[1], **geometry}

    def exact(x, kernel, bias):
        z = oracle.conv(np.moveaxis(x, 1, -1), np.moveaxis(kernel, (0, 1), (-1, -2)), **geometry)
        return np.moveaxis(np.tanh(z + bias), -1, 1)

    args = normal(rng, *x), normal(rng, x[1], 1, *window, scale=0.3), normal(rng, x[1])
    options = {"activation": "tanh", "implementation": depthwise_implementation, **geometry}
    cotangent = normal(rng, *exact(*args).shape)
    run = functools.partial(either, channels_first=True, **options)
    y, gradients = outputs_and_gradients(run, args, cotangent)
    assert_close(y, exact(*args))
    assert_gradients(exact, args, cotangent, gradients, 2e-5, rng)


def test_few_channels_are_activated_once(implementation):
    rng, geometry = np.random.default_rng(0), {"groups": 3, "padding": 1}
    x, kernel = normal(rng, 1, 3, 50, 3), normal(rng, 3, 3, 1, 3, scale=0.3)
    for activation in ("leaky_relu", "sigmoid"):
        check(rng, x, kernel, geometry, activation, implementation=implementation)


def test_only_a_linear_convolution_has_a_transpose():
    x, kernel = jnp.ones((1, 4, 2)), jnp.ones((3, 2, 2))
    with pytest.raises(ValueError, match="not linear"):
        jax.linear_transpose(lambda x: jaxops.conv(x, kernel, activation="relu"), x)(x)


@pytest.mark.parametrize(("activation", "z"), [("tanh", 3.5), ("sigmoid", 6.5), ("elu", -6.5)])
def test_bfloat16_keeps_the_slope_where_the_output_saturates(activation, z):
    def slope(dtype):
        def total(x):
            return jaxops.conv(x, jnp.ones_like(x), activation=activation).sum()

        return jax.jit(jax.grad(total))(np.full((1, 1, 1), z, dtype))

    assert_close(slope(jnp.bfloat16), slope(jnp.float32), 2**-8)


def test_integer_bias_for_int8():
    x = np.full((1, 1, 1), 3, np.int8)
    assert jaxops.conv(x, x, np.array([100_000])).item() == 100_009


def test_export_with_a_symbolic_length():
    rng, run = np.random.default_rng(0), jax.jit(functools.partial(jaxops.conv, stride=2))
    shape = jax.export.symbolic_shape("2, t, 3", constraints=["t >= 3"])
    x, kernel = normal(rng, 2, 8, 3), normal(rng, 3, 3, 4)
    exported = jax.export.export(run)(jax.ShapeDtypeStruct(shape, jnp.float32), kernel)
    assert_close(exported.call(x, kernel), oracle.conv(x, kernel, 2, [(0, 1)]))


def test_negative_leak(implementation):
    config = jaxops.CudnnConvBackendConfig(activation_mode=8, leakyrelu_alpha=-0.5)

    def run(x):
        return jaxops.conv(x, [[[1.0]]], config=config, implementation=implementation)

    x = np.float32([[[-2], [3]]])
    assert_close(
        outputs_and_gradients(run, (x,), x * 0 + 1), (x * 0 + [[1], [3]], x * 0 + [[-0.5], [1]])
    )


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3)])
@pytest.mark.parametrize("function", [jaxops.conv, jaxops.conv_transpose])
def test_empty_input(function, shape, implementation):
    def total(kernel):
        y = function(np.ones(shape), kernel, np.ones(3), implementation=implementation)
        assert y.shape == shape
        return y.sum()

    assert not np.asarray(jax.jit(jax.grad(total))(np.ones((3, 3, 3)))).any()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("kernel", "geometry"),
    [
        ((3, 3, 32, 32), {}),
        ((3, 3, 4, 32), {"groups": 8}),
        ((3, 3, 2, 32), {"stride": 2, "output_padding": 0}),
    ],
)
def test_a_non_finite_pixel_reaches_only_its_window(kernel, geometry, bad, implementation):
    rng = np.random.default_rng(0)
    x, kernel = normal(rng, 2, 24, 24, 32), normal(rng, *kernel)
    x[1, 5, 6, 7] = bad
    y = either(x, kernel, padding=1, activation="relu", implementation=implementation, **geometry)
    with np.errstate(invalid="ignore"):
        assert_close(y, np.maximum(oracle.conv(x, kernel, padding=1, **geometry), 0), 2e-5)


@pytest.mark.parametrize("implementation", implementations("native"))
def test_highest_precision_rules_out_winograd(implementation):
    rng = np.random.default_rng(0)
    x, kernel = (np.float32(rng.integers(-9, 9, s)) for s in [(4, 24, 24, 32), (3, 3, 32, 32)])

    def gradients(**options):  # small integers: a direct convolution is exact
        run = functools.partial(jaxops.conv, **options)
        return outputs_and_gradients(run, (x, kernel), x)

    config = jaxops.CudnnConvBackendConfig(tensor_ops_enabled=False)
    expected = gradients(implementation="reference")
    assert_close(gradients(config=config, implementation=implementation), expected, 0)
    assert_close(gradients(implementation=implementation), expected, 1e-5)


@pytest.mark.parametrize(
    "options",
    [{"precision": "highest"}, {"config": jaxops.CudnnConvBackendConfig(tensor_ops_enabled=False)}],
)
def test_precision_reaches_both_passes_on_a_gpu(options):
    train = jax.jit(jax.value_and_grad(lambda *a: jaxops.conv(*a, **options).sum(), (0, 1)))
    traced = train.trace(jnp.ones((1, 8, 8, 4)), jnp.ones((3, 3, 4, 4)))
    found = re.findall(
        "stablehlo.convolution.*", traced.lower(lowering_platforms=("cuda",)).as_text()
    )
    assert len(found) == 3 and all("HIGHEST" in each for each in found)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("extra", [{}, {"output_padding": 1}])
def test_the_accelerator_formulation_has_the_same_values(extra, first):
    rng = np.random.default_rng(0)
    args = normal(rng, 2, 6, 6), normal(rng, *((6, 3, 3) if first else (3, 3, 6))), normal(rng, 6)
    options = {"stride": 2, "padding": 1, "groups": 2, "activation": "elu", **extra}

    def train(*args, **more):
        y, pullback = jax.vjp(
            functools.partial(either, channels_first=first, **options, **more), *args
        )
        return y, pullback(y)

    portable = jax.export.export(jax.jit(train), platforms=["cpu", "cuda"])(*args)
    expected = jax.jit(functools.partial(train, implementation="reference"))(*args)
    assert_close(portable.call(*args), expected)
