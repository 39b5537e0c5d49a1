"""Every implementation of every op equals its reference under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops._src.cpu import library
from tests import cases
from tests.backend import programs
from tests.support import assert_close


def scalar(run):
    return lambda weights, x, extra: jnp.sin(run(weights, x, extra)).sum()


def gradient(run):
    return jax.grad(scalar(run), (0, 1))


def stacked(tree):
    return jax.tree.map(lambda leaf: jnp.stack([leaf, leaf[::-1]]), tree)


def forward_mode(run, w, x, extra):
    return jax.jvp(lambda w, x: run(w, x, extra), (w, x), (w, x))


def vmap_inputs(run, w, x, extra):
    mapped = jax.vmap(run, (None, 0, None))
    per_example = jax.vmap(gradient(run), (None, 0, 0))(w, stacked(x), stacked(extra))
    return gradient(mapped)(w, stacked(x), extra), per_example


def vmap_weights(run, w, x, extra):
    return jax.value_and_grad(scalar(jax.vmap(run, (0, None, None))), (0, 1))(stacked(w), x, extra)


def forward_over_reverse(run, w, x, extra):
    return forward_mode(gradient(run), w, x, extra)


def reverse_over_reverse_in_a_scan(run, w, x, extra):
    def scanned(w, x, extra):
        return jax.lax.map(lambda x: run(w, x, extra), stacked(x))

    return gradient(lambda *args: gradient(scanned)(*args)[1])(w, x, extra)


def remat_and_jacobians(run, w, x, extra):
    def small(scale):
        return run(w, x * scale[0] + scale[1], extra)[0].ravel()[:2]

    at = jnp.array([1.0, 0.1])
    return gradient(jax.checkpoint(run))(w, x, extra), jax.jacfwd(small)(at), jax.jacrev(small)(at)


@functools.cache
def transformed(transform, name, implementation):
    case = cases.make(name)
    run = functools.partial(case.run, implementation=implementation)
    with jax.numpy_dtype_promotion("strict"), jax.default_matmul_precision("highest"):
        return jax.jit(functools.partial(transform, run))(case.weights, case.x, case.extra)


@pytest.mark.parametrize(("name", "implementation"), cases.EVERY_IMPLEMENTATION)
@pytest.mark.parametrize(
    "transform",
    [
        forward_mode,
        vmap_inputs,
        vmap_weights,
        forward_over_reverse,
        reverse_over_reverse_in_a_scan,
        remat_and_jacobians,
    ],
)
def test_equals_the_reference(transform, name, implementation):
    expected = transformed(transform, name, "reference")
    assert_close(transformed(transform, name, implementation), expected, 5e-5)


@pytest.mark.parametrize("name", cases.NAMES)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batch(axis_type, name):
    case, mesh = cases.make(name, 8), jax.make_mesh((8,), ("batch",), (axis_type,))
    train = jax.jit(jax.value_and_grad(scalar(case.run), (0, 1)))
    expected = train(case.weights, case.x, case.extra)
    weights = jax.device_put(case.weights, NamedSharding(mesh, P()))
    batch = jax.device_put((case.x, case.extra), NamedSharding(mesh, P("batch")))
    with jax.set_mesh(mesh):
        compiled = train.lower(weights, *batch).compile()
        assert_close(compiled(weights, *batch), expected, 2e-5)
    assert programs.kinds(compiled) == {"all-reduce"}
    if "native" in case.implementations and jax.default_backend() == "cpu":
        assert programs.kernel_calls(compiled, "native") or library.load().absent


@pytest.mark.parametrize("name", cases.NAMES)
def test_shard_map(name):
    case, mesh = cases.make(name), jax.make_mesh((2,), ("batch",), (AxisType.Auto,))
    specs = (P(), P("batch"), P("batch"))
    mapped = jax.shard_map(case.run, mesh=mesh, in_specs=specs, out_specs=P("batch"))

    def in_halves(w, x, extra):
        return jnp.concatenate([case.run(w, x[at], extra[at]) for at in (np.s_[:2], np.s_[2:])])

    args = case.weights, case.x, case.extra
    got, expected = (
        jax.jit(functools.partial(forward_over_reverse, f)) for f in (mapped, in_halves)
    )
    assert_close(got(*args), expected(*args), 5e-5)


@pytest.mark.parametrize("name", cases.NAMES)
def test_export_with_a_symbolic_batch(name):
    case = cases.make(name)
    (rows,) = jax.export.symbolic_shape("rows")
    batch = [
        jax.ShapeDtypeStruct((rows, *a.shape[1:]), jnp.result_type(a)) for a in (case.x, case.extra)
    ]
    run = case.run if name != "linear-tiled" else cases.make("linear").run
    exported = jax.export.export(jax.jit(gradient(run)))(case.weights, *batch)
    args = case.weights, case.x, case.extra
    assert_close(exported.call(*args), jax.jit(gradient(run))(*args), 2e-5)


@pytest.mark.parametrize("name", ["softmax", "conv", "gru"])
def test_without_jit(name):
    case = cases.make(name)
    args = case.weights, case.x, case.extra
    expected = jax.jit(gradient(case.run))(*args)
    assert_close(gradient(case.run)(*args), expected)
    with jax.disable_jit():
        assert_close(gradient(case.run)(*args), expected)


@pytest.mark.parametrize("name", cases.NAMES)
def test_float32_stays_float32_under_x64(name):
    case = cases.make(name)
    args = case.weights, case.x, case.extra
    expected = jax.jit(gradient(case.run))(*args)
    with jax.enable_x64():
        got = jax.jit(gradient(case.run))(*args)
    assert {leaf.dtype for leaf in jax.tree.leaves(got)} == {np.dtype(np.float32)}
    assert_close(got, expected)
