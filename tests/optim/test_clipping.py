"""`clip_by_tensor_norm`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops


def clip(max_norm, grads):
    transformation = jaxops.clip_by_tensor_norm(max_norm)
    return transformation.update(grads, transformation.init(grads))[0]


def test_each_array_is_clipped_alone(normal):
    grads = {
        "large": 9 * normal(0, 7, 3),
        "huge": np.float32([3e38, -2e38]),
        "complex": 9 * normal(1, 5, dtype=np.complex64),
        "scalar": np.float32(-4),
        "half": np.full(1000, 600, np.float16),
    }
    untouched = {"small": 0.1 * normal(2, 3), "zero": np.zeros(2, np.float32), "none": None}
    untouched["empty"] = np.ones((0, 2), np.float32)
    clipped = jax.jit(clip)(2.0, grads | untouched)
    for name, grad in grads.items():
        assert clipped[name].dtype == grad.dtype
        exact = grad.astype(complex)
        rtol = 1e-3 if name == "half" else 1e-6
        np.testing.assert_allclose(clipped[name], 2 * exact / np.linalg.norm(exact), rtol=rtol)
    for name, grad in untouched.items():
        np.testing.assert_array_equal(clipped[name], grad)


def test_tiny_norms():
    np.testing.assert_allclose(clip(1e-30, jnp.array([3e-25, 4e-25])), [6e-31, 8e-31], rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_gradient_is_not_hidden(bad):
    assert not np.isfinite(clip(1.0, jnp.array([bad, 1.0]))).all()


def test_derivatives():
    jacobian = jax.jit(jax.jacrev(lambda g: clip(1.0, g)))
    np.testing.assert_array_equal(jacobian(jnp.zeros(2)), np.eye(2))
    expected = (np.eye(2) - np.outer([0.6, 0.8], [0.6, 0.8])) / 5
    np.testing.assert_allclose(jacobian(jnp.array([3.0, 4.0])), expected, rtol=1e-5)


def test_the_limit_can_be_scheduled(run):
    scheduled = optax.inject_hyperparams(jaxops.clip_by_tensor_norm)(lambda n: 1.0 + n)
    history, _ = run(scheduled, np.float32(0), np.full(3, 2.5, np.float32))
    np.testing.assert_allclose(history, [1, 3, 5.5], rtol=1e-6)


@pytest.mark.parametrize("max_norm", [0, -1.0, np.nan])
def test_bad_limits(max_norm):
    with pytest.raises(ValueError, match="max_norm must be"):
        jaxops.clip_by_tensor_norm(max_norm)
