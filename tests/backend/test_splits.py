"""Each way in which an op says that devices can share its work gives the reference's values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from tests import cases
from tests.backend import programs
from tests.backend.meshes import (
    AUTO,
    BATCH,
    EXPLICIT,
    arguments,
    check,
    make_mesh,
    run_sharded,
    training,
)
from tests.support import assert_close, cuda_marks, implementations, native_marks, normal

pytestmark = native_marks()


def gradients(fun, count):
    """For `check`: the value of `fun(*args, implementation)`, and gradients of the first few."""

    def make(implementation):
        def loss(*args):
            return jnp.sin(fun(*args, implementation=implementation)).sum()

        return jax.value_and_grad(loss, range(count))

    return make


def gathered(program):
    return sum(each.size for each in programs.collectives(program) if each.kind != "all-reduce")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=cuda_marks())
        for name in cases.NAMES
        if "cuda" in cases.make(name).implementations
    ],
)
def test_examples_on_the_emulator(name):
    """Four rows to a shard, so that the transformations' tests have compiled the same kernels."""
    case, mesh = cases.make(name, 16), make_mesh(EXPLICIT, model=2, data=4)
    program = check(functools.partial(training, case.run), mesh, arguments(case), BATCH, 4, "cuda")
    assert programs.kinds(program) == {"all-reduce"}


@pytest.mark.parametrize("implementation", implementations("cuda"))
def test_a_cell_is_translated_inside_shard_map(implementation):
    case = cases.make("cell", 8)

    def mapped(weights, x, extra, implementation):
        local = functools.partial(case.run, implementation=implementation)
        return jax.shard_map(local, in_specs=BATCH, out_specs=P("data"))(weights, x, extra)

    with jax.default_matmul_precision("highest"):
        fun, mesh = training(mapped, implementation), make_mesh(EXPLICIT, data=2)
        _, got = run_sharded(fun, mesh, arguments(case), BATCH)
    assert_close(got, jax.jit(training(case.run, "reference"))(*arguments(case)), 5e-5)


@pytest.mark.parametrize("implementation", implementations("native", "cuda"))
def test_the_three_rnn_calls(implementation):
    config, case = jaxops.RnnConfig("gru", 3, 4), cases.make("gru", 16)

    def three_calls(implementation):
        def train(params, x, lengths):
            options = {"lengths": lengths, "implementation": implementation}
            y, _, reserve = jaxops.rnn_forward(config, params, x, **options)
            dx, dstate, reserve = jaxops.rnn_backward_data(config, params, reserve, y)
            return dx, dstate, jaxops.rnn_backward_weights(config, reserve)

        return train

    mesh = make_mesh(data=4, model=2)
    program = check(three_calls, mesh, arguments(case), BATCH, 4, implementation)
    assert programs.kinds(program) == {"all-reduce"}
    assert len(programs.kernel_calls(program, implementation)) >= 2


@pytest.mark.parametrize(
    ("function", "x", "kernel", "options", "x_is_cut", "in_kernel"),
    [
        (jaxops.conv, (2, 5, 3), (3, 3, 8), {}, False, 2),
        (jaxops.conv, (2, 5, 8), (3, 1, 8), {"groups": 8}, True, 2),
        (jaxops.conv, (2, 8, 5), (16, 1, 3), {"groups": 8, "channels_first": True}, True, 0),
        (jaxops.conv_transpose, (2, 5, 3), (3, 8, 3), {"stride": 2}, False, 1),
        (
            jaxops.conv_transpose,
            (2, 12, 5),
            (12, 2, 3),
            {"groups": 4, "channels_first": True},
            True,
            0,
        ),
    ],
)
def test_channels_beside_a_batch(function, x, kernel, options, x_is_cut, in_kernel):
    rng, first = np.random.default_rng(0), options.get("channels_first")
    fun = functools.partial(function, activation="silu", **options)
    x, kernel = normal(rng, *x), normal(rng, *kernel)
    y = jax.eval_shape(fun, x, kernel).shape
    args = x, kernel, normal(rng, y[1 if first else 2]), normal(rng, *y)
    both = P("data", "model") if first else P("data", None, "model")
    specs = both if x_is_cut else P("data"), P(*[None] * in_kernel, "model"), P("model"), both
    mesh = make_mesh(EXPLICIT if x_is_cut else AUTO, data=2, model=4)
    program = check(gradients(fun, 4), mesh, args, specs, shards=8)
    if function is jaxops.conv_transpose and x_is_cut:  # the type of its `y` has whole channels
        on_xla, _ = run_sharded(gradients(fun, 4)("xla"), mesh, args, specs)
        assert gathered(program) <= gathered(on_xla)
    else:
        assert programs.kinds(program) == {"all-reduce"}


@pytest.mark.parametrize(("channels", "kernel"), [(4, (3, 1, 8)), (1, (3, 1, 4))])
def test_a_shard_that_would_save_other_residuals_takes_xla(channels, kernel):
    """With a single group or channel to a device, the shard or else the whole is depthwise."""
    rng = np.random.default_rng(0)
    fun = gradients(functools.partial(jaxops.conv, groups=channels, activation="silu"), 2)
    args = normal(rng, 2, 5, channels), normal(rng, *kernel)
    specs = P(), P(None, None, "model")
    program, got = run_sharded(fun(None), make_mesh(data=2, model=4), args, specs)
    assert not programs.kernel_calls(program, "native")
    assert_close(got, jax.jit(fun("reference"))(*args), 5e-5)


def test_a_summed_loss_over_two_axes_of_positions_that_the_devices_do_not_divide():
    rng, spec = np.random.default_rng(0), P("data", None, "model")

    def loss(logits, labels, implementation):
        if implementation != "reference":
            logits, labels = jax.lax.with_sharding_constraint((logits, labels), spec)
        return jaxops.softmax_cross_entropy(logits, labels, axis=1, implementation=implementation)

    args = normal(rng, 3, 6, 5), rng.random((3, 6, 5), np.float32)
    check(gradients(loss, 2), make_mesh(data=2, model=4), args, (P(), P()), shards=8)


def test_class_weights_get_no_gradient_from_the_padding_of_an_uneven_batch():
    rng = np.random.default_rng(0)
    logits, labels = normal(rng, 3, 5, 3), rng.integers(0, 3, (3, 5))

    def loss(weights, logits, labels, spec):
        logits, labels = jax.lax.with_sharding_constraint((logits, labels), spec)
        return jaxops.softmax_cross_entropy(logits, labels, class_weights=weights)

    with jax.set_mesh(make_mesh(data=2, model=4)):
        gradient = functools.partial(jax.jit(jax.grad(loss), static_argnums=3), np.ones(3))
        assert_close(*(gradient(logits, labels, spec) for spec in (P("data"), P())))


def linear_loss(x, kernel, labels, implementation):
    return jaxops.linear_softmax_cross_entropy(x, kernel, labels, implementation=implementation)


def log_probs(x, kernel, labels, implementation):
    return jaxops.linear_log_probs(x, kernel, labels, implementation=implementation)


def divergence(x, kernel, labels, implementation):
    teacher = jax.lax.stop_gradient((x * labels[:, None].astype(x.dtype), kernel))
    options = {"reduction": "none", "implementation": implementation}
    return jaxops.linear_kl_divergence(x, kernel, *teacher, **options)


@pytest.mark.parametrize(
    ("loss", "kind"), [(linear_loss, AUTO), (log_probs, EXPLICIT), (divergence, AUTO)]
)
def test_a_last_layer_is_gathered_along_its_width_but_never_its_classes(loss, kind):
    rng, mesh, fun = np.random.default_rng(0), make_mesh(kind, data=8), gradients(loss, 2)
    args = normal(rng, 16, 16), normal(rng, 16, 72, scale=0.3), rng.integers(0, 3, 16)
    program = check(fun, mesh, args, (P("data"), P("data"), P("data")), shards=8)
    assert {each.size for each in programs.collectives(program)} == {1, 16 * 72}
    specs = P("data"), P(None, "data"), P("data")
    (program, _), (on_xla, _) = (
        run_sharded(fun(each), mesh, args, specs) for each in (None, "xla")
    )
    assert not programs.kernel_calls(program, "native")
    assert sorted(programs.collectives(program)) == sorted(programs.collectives(on_xla))
