"""`to_device`, and the `device` of `from_record`."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.support import assert_equal

OPTIMIZER = jaxops.rmsprop(0.01, centered=True)


@pytest.fixture(scope="module")
def params(normal):
    return {"w": normal(0, 8, 3), "b": normal(1, 8), "scale": normal(2)}


@pytest.fixture(scope="module")
def state(params):
    return jax.jit(OPTIMIZER.update)(params, OPTIMIZER.init(params))[1]


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit])
def mesh(request):
    return jax.make_mesh((8,), ("x",), (request.param,), devices=jax.devices("cpu"))


def test_to_a_device(state):
    device = jax.devices("cpu")[3]
    for original in (state, state.momentum):
        restored = type(original).from_record(original.to_record(), device=device)
        for moved in (original.to_device(device), restored):
            assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(moved))
            jax.tree.map(
                np.testing.assert_array_equal, jax.device_get(moved), jax.device_get(original)
            )


def test_to_one_sharding(state, mesh):
    rows = NamedSharding(mesh, P("x"))
    moved = state.to_device(rows)
    assert moved.square_avg["w"].sharding == moved.momentum.buf["b"].sharding == rows
    assert moved.count.sharding == moved.grad_avg["scale"].sharding == NamedSharding(mesh, P())
    assert_equal(moved.to_record(), state.to_record())


def test_to_a_sharding_for_each_parameter(state, params, mesh):
    specs = {"w": P("x", None), "b": P(), "scale": P()}
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    moved = jaxops.RmsPropState.from_record(state.to_record(), device=shardings)
    assert jax.tree.map(lambda x: x.sharding, moved.grad_avg) == shardings
    update = jax.jit(OPTIMIZER.update)
    actual, _ = update(jax.device_put(params, shardings), moved)
    np.testing.assert_allclose(actual["w"], update(params, state)[0]["w"], rtol=1e-6)


def test_to_a_device_for_each_parameter(state, params):
    devices = dict(zip(params, jax.devices("cpu")[1:], strict=False))
    _, after = OPTIMIZER.update(jax.device_put(params, devices), state.to_device(devices))
    assert jax.tree.map(lambda x: x.device, after.momentum.buf) == devices


def test_bad_targets(state, mesh):
    with pytest.raises(TypeError, match=r"jax\.Device.*got str"):
        state.to_device("cpu")
    with pytest.raises(ValueError, match=r"square_avg\['b'\].*a sharding for each parameter"):
        state.to_device(NamedSharding(mesh, P(None, "x")))
    with pytest.raises(ValueError, match=r"no device or sharding was given for square_avg\['b'\]"):
        state.to_device({"w": jax.devices()[0]})
