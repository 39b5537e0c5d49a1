"""The compiled step: in place, sharded like the parameters, and under JAX's transformations."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops

STATE_DTYPES = pytest.mark.parametrize("state_dtype", [None, jnp.bfloat16])


def stepper(optimizer):
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def compile_donated(optimizer, arrays):
    params = [jax.ShapeDtypeStruct((512, 512), jnp.float32)] * arrays
    step = jax.jit(stepper(optimizer), donate_argnums=(0, 1))
    return step.lower(params, jax.eval_shape(optimizer.init, params), params).compile()


def mesh_of(axis_type):
    return jax.make_mesh((4, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu"))


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize(("state_dtype", "arrays"), [(None, 40), (jnp.bfloat16, 3)])
def test_a_donated_step_copies_nothing(state_dtype, arrays):
    compiled = compile_donated(jaxops.rmsprop(0.01, centered=True, state_dtype=state_dtype), arrays)
    assert " copy(" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * 512
    assert len(re.findall(r"\[512,512\]\S* fusion\(", compiled.as_text())) <= 4 * arrays


@STATE_DTYPES
@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_no_option_makes_it_copy_an_array(framework, state_dtype):
    options = {"centered": True, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}
    schedule = optax.cosine_decay_schedule(0.1, 10)
    optimizer = jaxops.rmsprop_like(framework, schedule, state_dtype=state_dtype, **options)
    assert not re.search(r"\[512,512\]\S* copy\(", compile_donated(optimizer, 1).as_text())


@STATE_DTYPES
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_state_is_sharded_like_its_parameter(normal, axis_type, state_dtype):
    mesh = mesh_of(axis_type)
    shardings = [NamedSharding(mesh, P("y", "x")), NamedSharding(mesh, P())]
    host = [normal(0, 6, 12), normal(1, 5)]
    params = jax.device_put(host, shardings)
    optimizer = jaxops.rmsprop(0.01, centered=True, state_dtype=state_dtype)
    step = jax.jit(stepper(optimizer))

    eager, jitted = optimizer.init(params), jax.jit(optimizer.init)(params)
    compiled = step.lower(params, jitted, params).compile()
    assert not re.search("all-gather|all-reduce|all-to-all|collective", compiled.as_text())
    result = compiled(params, jitted, params)
    with jax.set_mesh(mesh):
        in_context = step(params, optimizer.init(params), params)[1]
    for state in (eager, jitted, result[1], in_context, optimizer.update(params, eager)[1]):
        for tree in (state.square_avg, state.grad_avg, state.momentum.buf):
            for leaf, sharding in zip(tree, shardings, strict=True):
                assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    unsharded = step(host, optimizer.init(host), host)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=1e-6),
        result,
        unsharded,
    )


@STATE_DTYPES
def test_vmap_over_runs_and_learning_rates(run, normal, state_dtype):
    def last(rate, start, grads):
        return run(jaxops.rmsprop(rate, centered=True, state_dtype=state_dtype), start, grads)[0]

    batch = np.float32([0.1, 0.01, 0.001]), normal(0, 3, 5), normal(1, 3, 4, 5)
    expected = [jax.jit(last)(*one) for one in zip(*batch, strict=True)]
    np.testing.assert_allclose(jax.jit(jax.vmap(last))(*batch), expected, rtol=1e-5)


@STATE_DTYPES
def test_scan_inside_shard_map(run, normal, state_dtype):
    optimizer = jaxops.rmsprop(0.01, centered=True, state_dtype=state_dtype)
    train = jax.jit(lambda start, grads: run(optimizer, start, grads)[0][-1])
    start, grads = normal(0, 12), normal(1, 4, 12)
    sharded = jax.shard_map(
        train, mesh=mesh_of(AxisType.Auto), in_specs=(P("x"), P(None, "x")), out_specs=P("x")
    )
    expected = [train(start[i : i + 3], grads[:, i : i + 3]) for i in range(0, 12, 3)]
    np.testing.assert_allclose(jax.jit(sharded)(start, grads), np.concatenate(expected), rtol=1e-6)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_only_the_cpu_gets_the_fusion_barrier(platform):
    optimizer = jaxops.rmsprop(0.01, state_dtype=jnp.bfloat16)
    traced = jax.jit(optimizer.update).trace(jnp.ones(3), optimizer.init(jnp.ones(3)))
    assert "inlineable" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "inlineable" not in traced.lower(lowering_platforms=(platform,)).as_text()
