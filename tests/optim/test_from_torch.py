"""A PyTorch run goes on in JAX."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.interop import rmsprop_state_from_torch

NAMES = ["z.weight", "a.weight"]  # alike in shape, and not in JAX's order


def nest(arrays):
    return {name[0]: {"weight": array} for name, array in arrays.items()}


def to_kernels(arrays):
    return {"first": arrays["z.weight"].T, "second": arrays["a.weight"].T}


@pytest.mark.parametrize(
    ("port", "arguments", "options", "dtype"),
    [
        (dict, {"names": NAMES}, {}, np.float32),
        (nest, {}, {"momentum": 0.9, "centered": True, "weight_decay": 0.1}, np.float32),
        (lambda arrays: list(arrays.values()), {}, {"centered": True}, np.float32),
        (to_kernels, {"convert": to_kernels}, {"momentum": 0.9}, np.float32),
        (dict, {}, {"momentum": 0.9, "centered": True}, np.complex64),
    ],
)
def test_a_run_goes_on(run, normal, port, arguments, options, dtype):
    torch = pytest.importorskip("torch")
    tensors = {n: torch.tensor(normal(i, 3, 3, dtype=dtype)) for i, n in enumerate(NAMES)}
    given = tensors.values() if "names" in arguments else tensors.items()
    theirs = torch.optim.RMSprop(list(given), lr=0.01, **options)
    grads = normal(5, 30, 2, 3, 3, dtype=dtype)

    def advance(grads):
        for pair in grads:
            for tensor, grad in zip(tensors.values(), pair, strict=True):
                tensor.grad = torch.tensor(grad)
            theirs.step()
        return port({name: tensor.numpy().copy() for name, tensor in tensors.items()})

    params = advance(grads[:10])
    state = rmsprop_state_from_torch(theirs.state_dict(), params, **arguments)
    expected = advance(grads[10:])
    rest = [port(dict(zip(NAMES, pair, strict=True))) for pair in grads[10:]]
    rest = jax.tree.map(lambda *steps: np.stack(steps), *rest)
    history, state = run(jaxops.rmsprop_like("torch", 0.01, **options), params, rest, state)
    assert state.count == 30
    for ours, wanted in zip(jax.tree.leaves(history), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours[-1], wanted, rtol=1e-5, atol=1e-6)


def test_bfloat16_tensors_give_float32_state():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(2, dtype=torch.bfloat16)
    tensor.grad = 2 * tensor
    theirs = torch.optim.RMSprop([tensor], alpha=0.5)
    theirs.step()
    state = rmsprop_state_from_torch(theirs.state_dict(), jnp.ones(2, jnp.bfloat16))
    np.testing.assert_array_equal(state.square_avg, np.float32([2, 2]), strict=True)


STATE_DICT = {
    "state": {
        0: {"step": 4, "square_avg": [[4.0, 3.9]], "grad_avg": [[1.0, 2.0]]},
        1: {"step": 3, "square_avg": [[1.0, 1.0]], "grad_avg": [[0.0, 0.0]]},
    },
    "param_groups": [
        {"params": [0], "momentum": 0, "centered": True},
        {"params": [1], "momentum": 0, "centered": True},
    ],
}
PARAMS = dict.fromkeys(NAMES, np.ones((1, 2), np.float32))


def test_negative_variance_missing_state_and_placement():
    device = jax.devices("cpu")[2]
    state_dict = {**STATE_DICT, "state": {0: STATE_DICT["state"][0]}}
    state = rmsprop_state_from_torch(state_dict, jax.device_put(PARAMS, device), names=NAMES)
    np.testing.assert_array_equal(state.square_avg["z.weight"], [[3, 0]])
    np.testing.assert_array_equal(state.square_avg["a.weight"], [[0, 0]])
    assert all(leaf.device == device for leaf in jax.tree.leaves(state.grad_avg))
    assert state.count == 4 and state.momentum is None


@pytest.mark.parametrize(
    ("params", "arguments", "message"),
    [
        (PARAMS, {}, "does not name its parameters"),
        (PARAMS, {"names": NAMES[:1]}, "has 2 parameters"),
        (PARAMS, {"names": NAMES[:1] * 2}, "2 different entries"),
        (PARAMS, {"names": ["z.weight", "b"]}, r"only PyTorch has \['b'\]"),
        ([np.ones((2, 1))] * 2, {}, r"params\['0'\] is float32\[2, 1\]"),
        (PARAMS, {"names": NAMES, "convert": to_kernels}, "which params does not have"),
        (PARAMS, {"names": NAMES, "convert": lambda d: {}}, "convert gave nothing for"),
        (PARAMS, {"names": ["p", "q"], "convert": to_kernels}, "convert asked for"),
        (np.ones((1, 2)), {"names": NAMES, "convert": lambda d: sum(d.values())}, "only move"),
    ],
)
def test_mismatches(params, arguments, message):
    with pytest.raises(ValueError, match=message):
        rmsprop_state_from_torch(STATE_DICT, params, **arguments)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.pop("state"), r"pass optimizer\.state_dict\(\)"),
        (lambda d: d["param_groups"][0].pop("centered"), "not from an RMSprop"),
        (lambda d: d["param_groups"][0].update(momentum=0.9), "convert each alone"),
        (lambda d: d["state"][1].pop("grad_avg"), "no 'grad_avg' for the parameter 'a.weight'"),
        (lambda d: d["param_groups"][0].update(param_names=NAMES[::-1]), "another order"),
    ],
)
def test_bad_state_dicts(spoil, message):
    spoil(state_dict := copy.deepcopy(STATE_DICT))
    with pytest.raises(ValueError, match=message):
        rmsprop_state_from_torch(state_dict, PARAMS, names=NAMES)
