"""On an H100, a convolution is one cuDNN call whose config is the user's."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxops

pytestmark = pytest.mark.h100
Mode = jaxops.ActivationMode
FUSED = "__cudnn$convBiasActivationForward"


def arrays(dtype, rank=2, first=False, groups=1):
    data = (4, 32, *[16] * rank) if first else (4, *[16] * rank, 32)
    kernel = (32, 32 // groups, *[3] * rank) if first else (*[3] * rank, 32 // groups, 32)
    wide = jnp.float32 if dtype == jnp.int8 else dtype
    shapes = (data, dtype), (kernel, dtype), ((32,), wide), (data, wide)
    return [jax.ShapeDtypeStruct(*each) for each in shapes]


def fused_config(chip, function, *args, **options):
    calls = jaxops.conv_calls(chip.compile(function, *args, **options).as_text())
    (call,) = (each for each in calls if each.target == FUSED)
    config = call.config
    return config.conv_result_scale, config.side_input_scale, config.activation_mode, len(calls)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (jnp.float32, {}),
        (jnp.float16, {"first": True}),
        (jnp.bfloat16, {}),
        (jnp.int8, {}),
        (jnp.float32, {"rank": 1}),
        (jnp.float16, {"rank": 3}),
        (jnp.float32, {"groups": 2}),
    ],
)
def test_scales_and_relu_are_fused(chip, dtype, shape):
    config = jaxops.CudnnConvBackendConfig(
        conv_result_scale=0.5, side_input_scale=0.25, activation_mode=Mode.RELU
    )
    options = {"channels_first": shape.get("first", False), "groups": shape.get("groups", 1)}
    conv = functools.partial(jaxops.conv, config=config, **options)
    assert fused_config(chip, conv, *arrays(dtype, **shape)) == (0.5, 0.25, Mode.RELU, 1)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_relu_stays_fused_in_training(chip, dtype):
    def loss(*args):
        return (jaxops.conv(*args, activation="relu") ** 2).sum()

    train = jax.grad(loss, (0, 1, 2, 3))
    assert fused_config(chip, train, *arrays(dtype)) == (1, 1, Mode.RELU, 3)


@pytest.mark.parametrize("mode", [Mode.RELU6, Mode.ELU, Mode.LEAKY_RELU])
def test_runtime_fusion_in_float16(chip, mode):
    conv = functools.partial(jaxops.conv, activation=mode)
    found = fused_config(chip, conv, *arrays(jnp.float16)[:3], xla_gpu_use_runtime_fusion=True)
    assert found == (1, 0, mode, 1)


def test_a_float32_bias_does_not_unfuse_half_precision(chip):
    (x, kernel, _, _), bias = arrays(jnp.bfloat16), arrays(jnp.float32)[2]
    conv = functools.partial(jaxops.conv, activation="relu")
    assert fused_config(chip, conv, x, kernel, bias) == (1, 0, Mode.RELU, 1)


@pytest.mark.parametrize("activation", ["gelu_exact", "tanh"])
def test_an_activation_that_cudnn_lacks_does_not_widen_the_convolution(chip, activation):
    conv = functools.partial(jaxops.conv, activation=activation)
    (call,) = jaxops.conv_calls(chip.compile(conv, *arrays(jnp.bfloat16)).as_text())
    assert call.target == FUSED and "bf16" in str(call.result_shape)


def test_transposed_convolutions_insert_no_zeros(chip):
    conv = functools.partial(jaxops.conv_transpose, stride=2)
    (call,) = jaxops.conv_calls(chip.compile(conv, *arrays(jnp.float32)[:2]).as_text())
    assert call.target == "__cudnn$convBackwardInput"
    assert jaxops.conv_calls(chip.compile(conv, *arrays(jnp.int8)[:2]).as_text())
