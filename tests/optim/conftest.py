"""A float64 oracle and a step loop for the optimizer tests."""

import jax
import numpy as np
import optax
import pytest


def _oracle(
    p,
    grads,
    rates,
    *,
    decay,
    eps,
    momentum=0.0,
    centered=False,
    weight_decay=0.0,
    decoupled_weight_decay=False,
    eps_in_sqrt=False,
    initial_scale=0.0,
    lr_in_momentum=False,
    nesterov=False,
):
    p = np.asarray(p, np.float64)
    v, m, buf = np.full_like(p, initial_scale), 0.0, 0.0
    history = []
    for g, rate in zip(np.asarray(grads, np.float64), rates, strict=True):
        if decoupled_weight_decay:
            p = p * (1 - rate * weight_decay)
        else:
            g = g + weight_decay * p
        v = decay * v + (1 - decay) * g**2
        m = decay * m + (1 - decay) * g
        spread = v - m**2 if centered else v
        u = g / (np.sqrt(spread + eps) if eps_in_sqrt else np.sqrt(spread) + eps)
        inner, outer = (rate, 1.0) if lr_in_momentum else (1.0, rate)
        buf = momentum * buf + inner * u
        p = p - outer * (inner * u + momentum * buf if nesterov else buf)
        history.append(p)
    return np.array(history)


def _run(optimizer, params, grads, state=None):
    def step(carry, grad):
        params, state = carry
        updates, state = optimizer.update(grad, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    state = optimizer.init(params) if state is None else state
    (_, state), history = jax.lax.scan(step, (params, state), grads)
    return history, state


@pytest.fixture(scope="session")
def oracle():
    """The textbook formula, with `v - m^2`: the parameters after each step."""
    return _oracle


@pytest.fixture(scope="session")
def run():
    """Steps through the leading axis of `grads`: the parameters after each, and the last state."""
    return _run


@pytest.fixture(scope="session")
def normal():
    """Seeded float32 or complex64 noise."""

    def draw(seed, *shape, dtype=np.float32):
        real, imag = np.random.default_rng(seed).standard_normal((2, *shape))
        return np.asarray(real + 1j * imag if dtype == np.complex64 else real).astype(dtype)

    return draw
