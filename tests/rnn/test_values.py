"""Outputs and gradients of every implementation, against float64 NumPy."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.rnn import oracle
from tests.support import (
    assert_close,
    assert_equal,
    assert_gradients,
    implementations,
    outputs_and_gradients,
    random_like,
)

CELLS = ["lstm", "gru", "tanh", "relu"]


def skip_unless_supported(config, implementation):
    if implementation == "pallas" and config.cell not in ("lstm", "gru"):
        pytest.skip("the Pallas kernels are for the LSTM and the GRU")


def check(config, implementation, steps, rows, *, seed=0, dtype=np.float32, tolerance=2e-5, **kw):
    skip_unless_supported(config, implementation)
    rng = np.random.default_rng(seed)
    args = oracle.random_case(rng, config, steps, rows, kw.get("time_major", False), dtype)
    exact = functools.partial(oracle.rnn, config, **kw)
    expected = exact(*args)
    cotangents = random_like(rng, expected)
    run = functools.partial(jaxops.rnn, config, implementation=implementation, **kw)
    outputs, gradients = outputs_and_gradients(run, args, cotangents)
    assert_close(outputs, expected, tolerance)
    assert outputs[0].dtype == dtype
    assert_gradients(exact, args, cotangents, gradients, tolerance, rng)
    return run, args, expected


@pytest.mark.parametrize("cell", CELLS)
def test_cells_with_lengths_and_resets(cell, implementation):
    config = jaxops.RnnConfig(cell, 7, 19, num_layers=2, bidirectional=True)
    resets = np.random.default_rng(1).random((8, 6)) < 0.25
    lengths = np.array([0, 6, 1, 3, 9, -2, 5, 2])
    run, args, expected = check(config, implementation, 6, 8, lengths=lengths, resets=resets)
    assert_close(jax.jit(run)(*args), expected, 2e-5)  # inference saves nothing, and is other code


@st.composite
def configs(draw, implementation):
    pallas, kernel = implementation == "pallas", implementation in ("pallas", "cuda")
    cell = draw(st.sampled_from(CELLS[:2] if pallas else CELLS))
    hidden = draw(st.integers(1, 40))
    options = {
        "num_layers": 1 if kernel else draw(st.integers(1, 2)),  # interpreting is slow
        "bias": draw(st.sampled_from(["double", "input", "recurrent", "none"])),
        **draw(st.sampled_from([{}, {"bidirectional": True}, {"reverse": True}])),
    }
    if implementation != "native":
        options["skip_input"] = draw(st.booleans())
        if cell == "gru" and not kernel:
            options["reset_after"] = draw(st.booleans())
        if cell == "lstm":
            options["proj_size"] = None if kernel else draw(st.none() | st.integers(1, 9))
            options["cell_clip"] = draw(st.sampled_from([None, 0.7, (-0.3, 1.1)]))
            options["peephole"] = draw(st.booleans())
    inputs = hidden if options.get("skip_input") else draw(st.integers(1, 20))
    return jaxops.RnnConfig(cell, inputs, hidden, **options)


@pytest.mark.parametrize(
    "implementation", implementations("reference", "xla", "native", "cuda", "pallas")
)
@hypothesis.given(data=st.data())
def test_option_combinations(implementation, data):
    config = data.draw(configs(implementation))
    steps, rows, seed = (data.draw(st.integers(1, high)) for high in (6, 9, 1000))
    rng, time_major = np.random.default_rng(seed), data.draw(st.booleans())
    options = {"time_major": time_major}
    if data.draw(st.booleans()):
        options["lengths"] = rng.integers(0, steps + 1, rows)
    if data.draw(st.booleans()):
        options["resets"] = rng.random((steps, rows) if time_major else (rows, steps)) < 0.3
    if data.draw(st.booleans()):
        options["mask"] = rng.random((steps, rows) if time_major else (rows, steps)) < 0.7
    check(config, implementation, steps, rows, seed=seed, **options)


@pytest.mark.parametrize("implementation", ["reference", "xla"])
@pytest.mark.parametrize(
    "config",
    [
        jaxops.RnnConfig("gru", 5, 5, reset_after=False, skip_input=True, bidirectional=True),
        jaxops.RnnConfig(
            "lstm", 3, 6, proj_size=4, cell_clip=(-0.4, 0.9), peephole=True, bidirectional=True
        ),
    ],
)
def test_rare_options_in_float64(config, implementation):
    with jax.enable_x64():
        lengths = np.array([5, 2, 0])
        check(config, implementation, 5, 3, dtype=np.float64, tolerance=1e-12, lengths=lengths)


@pytest.mark.parametrize("implementation", implementations("native"))
@pytest.mark.parametrize(
    ("cell", "steps", "rows", "hidden"),
    [
        ("lstm", 4, 1, 300),
        ("gru", 3, 2, 333),
        ("tanh", 3, 1, 600),
        ("gru", 70, 1, 8),
        ("lstm", 3, 53, 70),
        ("lstm", 17, 1, 300),
        ("gru", 13, 2, 333),
        ("lstm", 1, 7, 77),  # unpacked weights, in tiles of four rows, of two and of one
    ],
)
def test_shapes_that_split_the_work_differently(cell, steps, rows, hidden, implementation):
    resets = np.random.default_rng(0).random((rows, steps)) < 0.2
    check(jaxops.RnnConfig(cell, 150, hidden), implementation, steps, rows, resets=resets)


@pytest.mark.parametrize(
    "implementation", implementations("reference", "xla", "native", "cuda", "pallas")
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2e-2), (jnp.float16, 3e-3)])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_half_precision(cell, dtype, tolerance, implementation):
    check(jaxops.RnnConfig(cell, 6, 9), implementation, 7, 3, dtype=dtype, tolerance=tolerance)


@pytest.mark.parametrize("implementation", implementations("native"))
def test_half_precision_weights_that_are_packed(implementation):
    config = jaxops.RnnConfig("lstm", 19, 37, bidirectional=True)
    check(config, implementation, 9, 7, dtype=jnp.float16, tolerance=3e-3)


def test_cell_state_accumulates_past_what_bfloat16_can_count():
    config = jaxops.RnnConfig("lstm", 1, 1, bias="input")
    zeros = jnp.zeros((1, 4), jnp.bfloat16)
    weights = {"input_kernel": zeros, "recurrent_kernel": zeros, "input_bias": zeros[0] + 30}
    x = jnp.zeros((1, 1001, 1), jnp.bfloat16)
    _, state = jaxops.rnn(config, {"layer_0": {"forward": weights}}, x)
    assert state.c.item() == pytest.approx(1001, rel=1e-5)


@pytest.mark.parametrize(("steps", "rows"), [(0, 2), (3, 0)])
def test_empty_input(steps, rows, implementation):
    check(jaxops.RnnConfig("lstm", 3, 4, bidirectional=True), implementation, steps, rows)


def test_length_zero_gives_zero_output_and_the_initial_state(implementation):
    config = jaxops.RnnConfig("lstm", 2, 3)
    params, x, state = oracle.random_case(np.random.default_rng(0), config, 3, 2)
    y, final = jaxops.rnn(config, params, x, state, lengths=[0, 3], implementation=implementation)
    assert not y[0].any()
    np.testing.assert_array_equal(np.stack(final)[:, :, 0], np.stack(state)[:, :, 0])


def test_each_row_is_as_if_run_alone(implementation):
    config = jaxops.RnnConfig("gru", 2, 3, bidirectional=True)
    params, x, _ = oracle.random_case(np.random.default_rng(0), config, 3, 2)
    run = jax.jit(functools.partial(jaxops.rnn, config, implementation=implementation))
    (y, final), alone = jax.device_get(
        (run(params, x, lengths=np.array([1, 3])), run(params, x[:1, :1]))
    )
    assert_close((y[:1, :1], final.h[:, :1]), alone)


@pytest.mark.parametrize("cell", CELLS)
def test_nan_reaches_the_output_only_from_real_input(cell, implementation):
    config = jaxops.RnnConfig(cell, 3, 5, bidirectional=True)
    skip_unless_supported(config, implementation)
    params, x, state = oracle.random_case(np.random.default_rng(0), config, 4, 2)
    run = functools.partial(jaxops.rnn, config, lengths=[2, 4], implementation=implementation)
    padded = x.copy()
    padded[0, 2:] = np.nan

    @jax.jit
    def train(x):
        (y, final), pullback = jax.vjp(run, params, x, state)
        return y, final, pullback((x[..., :1] + y, final))  # NaN in the cotangent's padding too

    assert_equal(train(padded), train(x))
    padded[1, 1, 0] = np.nan
    y = np.asarray(train(padded)[0])
    assert np.isnan(y[1, 1:, :5]).all() and np.isnan(y[1, :2, 5:]).all()
    assert np.isfinite(y[0]).all() and np.isfinite(y[1, 0, :5]).all()


@pytest.mark.parametrize("cell", CELLS)
def test_zeros_stay_exact_zeros(cell, implementation):
    """With no bias, a ReLU sits on its kink, where any rounding would let a gradient through."""
    config = jaxops.RnnConfig(cell, 3, 5, bias="none")
    skip_unless_supported(config, implementation)
    params, x, state = oracle.random_case(np.random.default_rng(0), config, 4, 2)
    x, state = jax.tree.map(np.zeros_like, (x, state))
    run = functools.partial(jaxops.rnn, config, implementation=implementation)
    cotangents = jax.tree.map(np.ones_like, oracle.rnn(config, params, x, state))
    outputs, (dparams, dx, _) = outputs_and_gradients(run, (params, x, state), cotangents)
    assert not any(each.any() for each in jax.tree.leaves((outputs, dparams)))
    assert dx.any() == (cell != "relu")


def test_saturated_and_tiny_inputs(implementation):
    config = jaxops.RnnConfig("lstm", 1, 4, bias="none")
    params, _, state = oracle.random_case(np.random.default_rng(0), config, 2, 1)
    state = jax.tree.map(np.zeros_like, state)
    for size in (1e-6, 1e4, np.inf):
        x = np.array([[[size], [-size / 2]]], np.float32)
        got = jaxops.rnn(config, params, x, state, implementation=implementation)
        assert_close(got, oracle.rnn(config, params, x, state), floor=1e-12)


@pytest.mark.parametrize("piece", [1, 3])
def test_streaming_equals_the_whole_sequence(piece, implementation):
    config = jaxops.RnnConfig("lstm", 3, 5, num_layers=2)
    params, x, state = oracle.random_case(np.random.default_rng(0), config, 6, 2)
    expected, pieces = oracle.rnn(config, params, x, state), []
    run = jax.jit(functools.partial(jaxops.rnn, config, implementation=implementation))
    for part in np.split(x, 6 // piece, axis=1):
        y, state = run(params, part, state)
        pieces.append(y)
    assert_close((np.concatenate(pieces, 1), state), expected)


def test_dropout_acts_between_layers_and_only_with_a_key():
    config = jaxops.RnnConfig("relu", 50, 50, num_layers=2, bias="none", dropout=0.25)
    identity = {"input_kernel": np.eye(50), "recurrent_kernel": np.zeros((50, 50))}
    params = {f"layer_{layer}": {"forward": identity} for layer in range(2)}
    x = np.ones((8, 20, 50), np.float32)
    np.testing.assert_array_equal(jaxops.rnn(config, params, x)[0], x)
    y, state = jaxops.rnn(config, params, x, dropout_key=jax.random.key(0))
    np.testing.assert_allclose(np.unique(y), [0, 4 / 3], rtol=1e-6)
    assert y.mean() == pytest.approx(1, abs=0.03)
    assert (state.h[0] == 1).all()
    other, _ = jaxops.rnn(config, params, x, dropout_key=jax.random.PRNGKey(1))
    assert (other != y).any()


def test_initialisation():
    config = jaxops.RnnConfig("lstm", 30, 25, bidirectional=True)
    forward, reverse = jaxops.init_rnn(jax.random.key(0), config)["layer_0"].values()
    assert 0.19 < np.abs(forward["recurrent_kernel"]).max() <= 0.2
    assert (forward["input_kernel"] != reverse["input_kernel"]).any()
    biases = forward["input_bias"] + forward["recurrent_bias"]
    np.testing.assert_array_equal(biases, np.repeat([0, 1, 0, 0], 25))
