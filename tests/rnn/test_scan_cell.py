"""`scan_cell` on every implementation, against float64 NumPy."""

import collections
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._src.rnn.custom import run
from tests.rnn import custom_cells as cells
from tests.rnn import oracle
from tests.support import (
    assert_close,
    assert_gradients,
    cuda_marks,
    implementations,
    normal,
    outputs_and_gradients,
    random_like,
)


@pytest.fixture(params=implementations("reference", "xla", "cuda"))
def implementation(request):
    return request.param


def check(
    cell,
    implementation,
    steps,
    rows,
    hidden,
    dtype=np.float32,
    tolerance=2e-5,
    spoil=False,
    **options,
):
    if (cell, implementation) == (cells.layer_norm_lstm, "cuda"):
        pytest.skip("a layer norm is not elementwise")
    rng = np.random.default_rng(0)
    args = cells.random_case(rng, cell, steps, rows, hidden, options.get("time_major"), dtype)
    exact = functools.partial(cells.oracle, cell, **options)
    expected = exact(*args)
    cotangents = random_like(rng, expected)

    def scan(inputs, kernel, state, weights):
        inputs = jnp.where(options["mask"][..., None], inputs, jnp.nan) if spoil else inputs
        step = functools.partial(cell, cells.JAX)
        return jaxops.scan_cell(
            step, inputs, kernel, state, weights=weights, implementation=implementation, **options
        )

    outputs, gradients = outputs_and_gradients(scan, args, cotangents)
    assert_close(outputs, expected, tolerance)
    assert (outputs[0].dtype, outputs[1][0].dtype) == (dtype, np.float32)
    assert_gradients(exact, args, cotangents, gradients, tolerance, rng)
    return scan, args, expected


@pytest.mark.parametrize("cell", cells.CELLS)
def test_plain_and_in_inference(cell, implementation):
    scan, args, expected = check(cell, implementation, 5, 3, 10)
    assert_close(jax.jit(scan)(*args), expected, 2e-5)


@pytest.mark.parametrize("cell", cells.CELLS)
def test_masks_with_nan_behind_them(cell, implementation):
    rng, reverse = np.random.default_rng(1), cell is not cells.hard_lstm
    time_major = cell is cells.light_gru
    shape = (7, 6) if time_major else (6, 7)
    masks = {"mask": rng.random(shape) < 0.7, "resets": rng.random(shape) < 0.3}
    options = {
        "lengths": np.array([7, 0, 9, 5, 7, 1]),
        "reverse": reverse,
        "time_major": time_major,
    }
    check(cell, implementation, 7, 6, 9, spoil=True, **masks, **options)


def test_half_precision_in_a_team_of_blocks(implementation):
    check(cells.slstm, implementation, 4, 2, 140, jnp.bfloat16, 2e-2)


@pytest.mark.parametrize("cell", [cells.light_gru, cells.layer_norm_lstm])
@pytest.mark.parametrize(("steps", "rows"), [(0, 2), (3, 0)])
def test_empty_input(cell, steps, rows, implementation):
    check(cell, implementation, steps, rows, 4)


def lstm(a, b, state, weights):
    i, f, g, o = map(jnp.add, a, b)
    c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def test_an_lstm_equals_rnn(implementation):
    config = jaxops.RnnConfig("lstm", 3, 6, bias="none")
    params, x, (h, c) = oracle.random_case(np.random.default_rng(0), config)
    kernel, recurrent = params["layer_0"]["forward"].values()
    y, _ = jaxops.scan_cell(
        lstm, x @ kernel, recurrent, (h[0], c[0]), implementation=implementation
    )
    assert_close(y, oracle.rnn(config, params, x, jaxops.RnnState(h, c))[0])


INPUTS, KERNEL, H0 = (normal(np.random.default_rng(0), *s) for s in [(4, 3, 4), (4, 4), (4, 4)])


State = collections.namedtuple("State", "h")


def by_hand(cell, inputs):
    h, ys = H0, []
    for t in range(3):
        ys.append(h := cell((inputs[:, t],), (h @ KERNEL,), (h,), None)[0])
    return jnp.stack(ys, 1)


def spike(slope, kind):
    """A step function, with a surrogate gradient that only its rule knows."""
    step = kind(lambda x: (x > 0).astype(x.dtype))
    if kind is jax.custom_jvp:
        step.defjvp(lambda x, dx: (step(*x), slope * dx[0] / (1 + x[0] ** 2)))
    else:
        step.defvjp(lambda x: (step(x), x), lambda x, dy: (slope * dy / (1 + x**2),))
    return step


def test_closures_and_custom_derivatives(implementation):
    """With B = H, so that an array along the wrong axis would pass for a right one."""

    def loss(scan, slope, per_unit, per_row, scalar, inputs):
        keep = jnp.arange(4) != 2

        @jax.jit
        def cell(a, b, state, weights):
            v = jnp.where(
                keep[None], a[0] + b[0] * jax.nn.softplus(per_unit)[None], per_row[:, None]
            )
            spikes = spike(slope, jax.custom_jvp)(v) - spike(2.0, jax.custom_vjp)(v - 1)
            return (jnp.tanh(scalar * v) + 0.1 * spikes + jnp.zeros_like(v),)

        return jnp.sum(scan(cell, inputs) ** 2)

    def ours(cell, inputs):
        return jaxops.scan_cell(cell, inputs, KERNEL, (H0,), implementation=implementation)[0]

    for slope in (1.0, 3.0):
        got, expected = (
            jax.jit(jax.grad(functools.partial(loss, scan, slope), (0, 1, 2, 3)))(
                KERNEL[0], KERNEL[1], 0.7, INPUTS
            )
            for scan in (ours, by_hand)
        )
        assert_close(got, expected, 2e-5)


@pytest.mark.parametrize("implementation", ["reference", "xla"])
def test_padding_gives_no_nan_to_shared_weights(implementation):
    def cell(a, b, state, shift):
        z = a[0] + b[0] + shift[None]
        return (jnp.tanh(z / jnp.linalg.norm(z, axis=-1, keepdims=True)),)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(shift, inputs, mask=None):
        first = State(0 * H0)
        options = {"weights": shift, "mask": mask, "implementation": implementation}
        y, final = jaxops.scan_cell(cell, inputs, KERNEL, first, **options)
        return y.sum(), final.h

    left_padded = np.broadcast_to([False, True, True], (4, 3))
    assert_close(gradient(0 * H0[0], INPUTS, left_padded), gradient(0 * H0[0], INPUTS[:, 1:]))


def test_a_rule_that_closes_over_a_tracer_is_refused():
    def run(slope):
        return jaxops.scan_cell(
            lambda a, *_: (spike(slope, jax.custom_jvp)(a[0]),), INPUTS, KERNEL, (H0,)
        )

    with pytest.raises(ValueError, match="closes over a traced array"):
        jax.jit(run)(2.0)


def test_a_new_closure_neither_compiles_nor_stays_alive():
    def call(scale, shift=1):
        array = jnp.full((1, 4), scale)

        def cell(a, b, state, weights):
            return (jax.nn.relu(a[0] + b[0]) * array * weights + shift,)

        y = jaxops.scan_cell(cell, INPUTS, KERNEL, (H0,), weights=scale)[0]
        assert_close(y, by_hand(lambda *xs: cell(*xs[:3], scale), INPUTS))
        return weakref.ref(array), weakref.ref(cell)

    references, compiled = call(0.5), run.scan._cache_size()
    references += call(0.25) + call(-0.5)
    assert run.scan._cache_size() == compiled
    gc.collect()
    assert not any(each() is not None for each in references[2:])
    call(0.5, shift=2)


@pytest.mark.parametrize("implementation", [pytest.param("cuda", marks=cuda_marks())])
@pytest.mark.parametrize(
    ("step", "primitive"),
    [(jax.nn.standardize, "reduce_sum"), (jnp.transpose, "transpose"), (jax.lax.lgamma, "lgamma")],
)
def test_other_primitives_take_xla_or_are_named(step, primitive, implementation):
    def cell(a, b, state, weights):
        return (jnp.tanh(step(a[0] + b[0])),)

    assert_close(jaxops.scan_cell(cell, INPUTS, KERNEL, (H0,))[0], by_hand(cell, INPUTS), 1e-4)
    with pytest.raises(ValueError, match=f"'cuda': it lacks the primitive '{primitive}'"):
        jaxops.scan_cell(cell, INPUTS, KERNEL, (H0,), implementation=implementation)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cell": "lstm"}, "cell must be a function"),
        ({"cell": lambda a, b, state, weights: a[0]}, "cell must return the new state, a tuple"),
        ({"cell": lambda a, b, state, weights: (a[0][:1],)}, r"shapes \[\(4, 4\)\]"),
        ({"cell": lambda a, b, state, weights: (a[0] > 0,)}, r"cell\(...\)\[0\] must be float"),
        ({"recurrent_kernel": KERNEL[:3]}, r"recurrent_kernel must have shape \[H, G \* H\]"),
        ({"inputs": INPUTS[..., :3]}, r"inputs must have shape \[B, T, 4\]"),
        ({"state": H0}, r"state must be a tuple.*\(h,\)"),
        ({"time_major": True}, r"state\[0\] must have shape \(3, 4\)"),
        ({"mask": np.ones((4, 3))}, "mask must be boolean"),
        ({"implementation": "native"}, "implementation.*'cuda', 'xla'"),
    ],
)
def test_bad_arguments(changes, message):
    given = {"cell": lambda a, *_: a, "inputs": INPUTS, "recurrent_kernel": KERNEL, "state": (H0,)}
    with pytest.raises((ValueError, TypeError), match=message):
        jaxops.scan_cell(**given | changes)
