"""Each preset follows its framework for 200 steps under a schedule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops

RATES = (0.01 * (1.1 + np.cos(np.arange(200) / 9))).astype(np.float32)
TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}
FULL = {"momentum": 0.8, "centered": True, "weight_decay": 0.05}


def schedule(count):
    return jnp.asarray(RATES)[count]


@pytest.fixture
def problem(normal):
    """Gradient sizes run from 1e-6 to 100, so that the value and the place of eps matter."""
    return normal(0, 3, 9), normal(1, 200, 3, 9) * np.logspace(-6, 2, 9, dtype=np.float32)


@pytest.mark.parametrize(
    ("options", "is_complex"), [({}, False), (FULL, False), (FULL, True)], ids=str
)
def test_torch(run, problem, options, is_complex):
    torch = pytest.importorskip("torch")
    start, grads = (x + 1j * x[::-1] if is_complex else x for x in problem)
    param = torch.tensor(start, requires_grad=True)
    theirs = torch.optim.RMSprop([param], **options)
    expected = []
    for grad, rate in zip(grads, RATES, strict=True):
        param.grad, theirs.param_groups[0]["lr"] = torch.tensor(grad), float(rate)
        theirs.step()
        expected.append(param.detach().numpy().copy())
    actual, _ = run(jaxops.rmsprop_like("torch", schedule, **options), start, grads)
    np.testing.assert_allclose(actual, expected, **TOLERANCE)


@pytest.mark.parametrize("options", [{}, FULL], ids=str)
def test_keras(run, problem, options):
    keras = pytest.importorskip("keras")
    start, grads = problem

    class Rates(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return schedule(keras.ops.convert_to_tensor(step))

    theirs = keras.optimizers.RMSprop(Rates(), **options)
    theirs.build([keras.Variable(start)])

    def step(carry, grad):
        params, variables = theirs.stateless_apply(carry[1], [grad], carry[0])
        return (params, variables), params[0]

    _, expected = jax.lax.scan(step, ([start], [v.value for v in theirs.variables]), grads)
    actual, _ = run(jaxops.rmsprop_like("keras", schedule, **options), start, grads)
    np.testing.assert_allclose(actual, expected, **TOLERANCE)


@pytest.mark.parametrize(
    ("options", "is_complex"),
    [
        ({}, False),
        ({"momentum": 0.8, "centered": True, "nesterov": True, "initial_scale": 0.5}, False),
        ({"momentum": 0.8, "centered": True, "eps_in_sqrt": False}, True),
    ],
    ids=str,
)
def test_optax(run, problem, options, is_complex):
    start, grads = (x + 1j * x[::-1] if is_complex else x for x in problem)
    expected, _ = run(optax.rmsprop(schedule, **options), start, grads)
    actual, _ = run(jaxops.rmsprop_like("optax", schedule, **options), start, grads)
    np.testing.assert_allclose(actual, expected, **TOLERANCE)


TENSORFLOW = {
    "decay": 0.9,
    "eps": 1e-10,
    "eps_in_sqrt": True,
    "initial_scale": 1.0,
    "lr_in_momentum": True,
}
BURN = {"decay": 0.99, "eps": 1e-5, "momentum": 0.9}


@pytest.mark.parametrize(
    ("framework", "formula", "options"),
    [
        ("tensorflow", TENSORFLOW, {}),
        ("tensorflow", TENSORFLOW, {"momentum": 0.8, "centered": True}),
        ("timm", TENSORFLOW, {}),
        ("timm", TENSORFLOW, FULL),
        ("timm", TENSORFLOW, {**FULL, "decoupled_weight_decay": True, "lr_in_momentum": False}),
        ("burn", BURN, FULL),
    ],
)
def test_from_the_formula(run, oracle, problem, framework, formula, options):
    actual, _ = run(jaxops.rmsprop_like(framework, schedule, **options), *problem)
    np.testing.assert_allclose(actual, oracle(*problem, RATES, **formula | options), **TOLERANCE)


def test_the_defaults_are_burns(run, oracle, problem):
    actual, _ = run(jaxops.rmsprop(schedule), *problem)
    np.testing.assert_allclose(actual, oracle(*problem, RATES, **BURN), **TOLERANCE)


def test_burns_published_figures(run):
    # From the tests in burn's rmsprop.rs (tracel-ai/burn): two weights and the bias of a linear
    # layer whose outputs are summed, so that a weight's gradient is the sum of its two inputs.
    grads = np.float32(
        [[0.6294 + 0.7152, 0.0940 + 0.9559, 2.0], [0.8491 + 0.3270, 0.2108 + 0.0412, 2.0]]
    )
    optimizer = jaxops.rmsprop_like("burn", 0.01, eps=1e-8, weight_decay=0.05)
    history, _ = run(optimizer, np.float32([1.0, 1.0, 0.5]), grads)
    np.testing.assert_allclose(history[-1], [0.743937, 0.783809, 0.239199], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("framework", "kept"), [("torch", 0), ("burn", 0), ("optax", 0.9), ("tensorflow", 0.9)]
)
def test_a_rate_of_zero_stops_only_some_frameworks(run, framework, kept):
    optimizer = jaxops.rmsprop_like(framework, lambda n: jnp.where(n == 0, 0.1, 0.0), momentum=0.9)
    (first, second), _ = run(optimizer, np.float32(0), np.ones(2, np.float32))
    assert first < 0
    np.testing.assert_allclose(second - first, kept * first, rtol=1e-6)
