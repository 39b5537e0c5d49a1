"""XLA's GPU compiler obeys a file that `pin_conv_algorithms` rewrote."""

import dataclasses
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.accelerators import h100

pytestmark = pytest.mark.h100

X, KERNEL, BIAS = (4, 20, 20, 16), (3, 3, 16, 32), (32,)

# What XLA would write after tuning `layer` on an H100. An entry matches on its device, hlo and
# version, so a newer jax may need them updated: TF_CPP_MIN_LOG_LEVEL=0
# TF_CPP_VMODULE=autotuner_cache=10 prints the key that XLA looked for.
DEVICE = (
    "CUDA: 9.0, Cores: 132, GPU clock: 1.98 GHz, Memory bandwidth: 3352 GB/s, L2 cache: 50 MB, "
    "DNN version: 9.10.0"
)
HLO = (
    "(f32[4,20,20,32]{3,2,1,0}, u8[0]{0}) custom-call(f32[4,20,20,16]{3,2,1,0}, "
    "f32[32,3,3,16]{3,2,1,0}, f32[32]{0}), window={size=3x3 pad=1_1x1_1}, "
    'dim_labels=b01f_o01i->b01f, custom_call_target="__cudnn$convBiasActivationForward", '
    'backend_config={"cudnn_conv_backend_config":{"activation_mode":"kRelu","conv_result_scale":1,'
    '"leakyrelu_alpha":0,"side_input_scale":0},"device_type":"DEVICE_TYPE_INVALID",'
    '"force_earliest_schedule":false,"operation_queue_id":"0","reification_cost":[]}'
)
TUNED = f"""version: 3
results {{
  device: "{DEVICE}"
  hlo: '{HLO}'
  result {{
    algorithm {{
      algo_id: 1
      math_type: TENSOR_OP_MATH
      tuning_knobs {{ key: 9 value: 9 }}
      workspace_size {{ value: 16 }}
    }}
  }}
  version: 45
}}
"""


def layer(x, kernel, bias):
    return jaxops.conv(x, kernel, bias, activation="relu")


def compiled_text(function, *shapes, **options):
    sharding = jax.sharding.SingleDeviceSharding(h100.devices()[0])
    arguments = [jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding) for shape in shapes]
    return jax.jit(function).lower(*arguments).compile(options).as_text()


@pytest.mark.parametrize(
    "algorithm",
    [
        {"algorithm": 34, "tuning_knobs": {2: 4, 13: 0}, "workspace_size": 4096},
        {"algorithm": 0, "tensor_ops_enabled": False, "tuning_knobs": {}, "workspace_size": 0},
    ],
    ids=["tensor ops", "all zero"],
)
def test_the_pinned_algorithm_reaches_the_compiled_call(algorithm, tmp_path):
    path = tmp_path / "pinned.textproto"
    path.write_text(
        jaxops.pin_conv_algorithms(
            TUNED, lambda call: dataclasses.replace(call.config, **algorithm)
        )
    )
    # XLA keeps the results that it has loaded until the process ends.
    text = subprocess.check_output(
        [sys.executable, "-m", "tests.accelerators.test_pinned_algorithm", path],
        cwd=pathlib.Path(__file__).parents[2],
        text=True,
    )
    (call,) = jaxops.conv_calls(text)
    assert call.config == jaxops.CudnnConvBackendConfig(activation_mode="relu", **algorithm)
    assert f"u8[{algorithm['workspace_size']}]{{0}}) custom-call(" in text


def test_conv_calls_reads_a_compiled_training_step():
    def loss(x, kernel):
        y = jax.lax.conv_general_dilated(
            x, kernel, (2, 1), ((1, 1), (2, 2)), None, (1, 2), ("NHWC", "HWIO", "NHWC"), 2
        )
        return jnp.sum(jnp.sin(y))

    text = compiled_text(jax.grad(loss, (0, 1)), (4, 21, 20, 16), (3, 3, 8, 32))
    calls = jaxops.conv_calls(text)
    assert len(calls) == text.count('custom_call_target="__cudnn$conv') == 3
    forward = calls[0]
    assert forward.target == "__cudnn$convForward"
    assert forward.operand_shapes == (("f32", (4, 21, 20, 16)), ("f32", (32, 3, 3, 8)))
    assert forward.result_shape == ("f32", (4, 11, 20, 32))
    assert forward.window == ((3, 3), (2, 1), ((1, 1), (2, 2)), (1, 1), (1, 2), (0, 0))
    assert forward.feature_group_count == 2
    for call in calls:
        assert None not in call.operand_shapes
        assert call.config.conv_result_scale == 1
        assert call.config.to_json()[1:-1] in text  # spelled exactly as XLA spells it


if __name__ == "__main__":
    print(compiled_text(layer, X, KERNEL, BIAS, xla_gpu_load_autotune_results_from=sys.argv[1]))
