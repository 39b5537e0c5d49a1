"""Pickles of every public class, written by version 0.1, still load and still work.

Never regenerate the fixtures. A pickle names each class's module and holds only the attributes of
its day, so a failure here means that a class has moved or has a new attribute with no default.
"""

import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxops
import jaxops.nnx
from tests.support import assert_close

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
HLO = (
    "%conv = (f32[1,6,4], u8[0]) custom-call(f32[1,8,2] %x, f32[4,3,2] %w), window={size=3}, "
    'dim_labels=b0f_o0i->b0f, custom_call_target="__cudnn$convForward", '
    'backend_config={"cudnn_conv_backend_config":{"conv_result_scale":0.5}}'
)


def values():
    """What values_v1.pickle holds, made by today's code."""
    config = jaxops.RnnConfig("lstm", 2, 3, num_layers=2, cell_clip=2.0, dropout=0.25)
    tree = {"w": np.float32([1, 2])}
    return {
        "ActivationMode": jaxops.ActivationMode.LEAKY_RELU,
        "ConvCall": jaxops.conv_calls(HLO)[0],
        "CudnnConvBackendConfig": jaxops.CudnnConvBackendConfig(
            algorithm=28, tuning_knobs={2: 3}, activation_mode="relu", workspace_size=64
        ),
        "LossAux": jaxops.LossAux(np.float32(2), np.float32([1, 3]), np.int32([0, 1])),
        "RmsPropMomentumState": jaxops.RmsPropMomentumState(tree),
        "RmsPropState": jaxops.RmsPropState(
            np.int32(3), tree, None, jaxops.RmsPropMomentumState(tree)
        ),
        "RnnConfig": config,
        "RnnSequenceDescriptors": jaxops.RnnSequenceDescriptors.create(config, 5, 4),
        "RnnState": jaxops.RnnState(
            np.ones((2, 1, 3), np.float32), np.zeros((2, 1, 3), np.float32)
        ),
    }


def load(name):
    return pickle.loads((FIXTURES / name).read_bytes())


@pytest.mark.parametrize("name", values())
def test_values(name):
    stored, fresh = load("values_v1.pickle")[name], values()[name]
    assert type(stored) is getattr(jaxops, name)
    assert repr(stored) == repr(fresh)
    if not isinstance(stored, tuple):
        assert stored == fresh and hash(stored) == hash(fresh)


def test_stored_values_are_accepted_by_the_functions():
    stored = load("values_v1.pickle")
    config = stored["RnnConfig"]
    params, key = jaxops.init_rnn(jax.random.key(0), config), jax.random.key(1)
    y, _ = jaxops.rnn(config, params, jnp.ones((1, 4, 2)), stored["RnnState"], dropout_key=key)
    assert y.shape == (1, 4, 3)
    weights = {"w": jnp.ones(2)}
    updates, state = jaxops.rmsprop(0.1).update(weights, stored["RmsPropState"], weights)
    assert state.count == 4 and (optax.apply_updates(weights, updates)["w"] < 1).all()


@pytest.mark.parametrize(
    "name", ["Conv", "ConvTranspose", "GRU", "LSTM", "RNN", "SoftmaxCrossEntropy"]
)
def test_modules_give_the_outputs_that_they_gave(name):
    module, inputs, expected = load("modules_v1.pickle")[name]
    assert type(module) is getattr(jaxops.nnx, name)
    with jax.default_matmul_precision("highest"):
        assert_close(nnx.jit(lambda module: module(*inputs))(module), expected)
