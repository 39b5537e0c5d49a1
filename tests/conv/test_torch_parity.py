"""The same outputs and gradients as PyTorch, in its layout."""

import functools

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import jaxops
from tests.conv import oracle
from tests.support import assert_close, implementations, normal, outputs_and_gradients

torch = pytest.importorskip("torch")


def compare(rng, x, kernel, geometry, implementation, activation="tanh"):
    """ReLU is given a zero bias, so that blank regions land exactly on its kink."""
    transposed = "output_padding" in geometry
    name = f"conv{'_transpose' * transposed}{x.ndim - 2}d"
    bias = normal(rng, kernel.shape[1] * geometry.get("groups", 1) if transposed else len(kernel))
    bias *= activation != "relu"
    tensors = [torch.tensor(np.float64(each), requires_grad=True) for each in (x, kernel, bias)]
    expected = getattr(torch, activation)(getattr(torch.nn.functional, name)(*tensors, **geometry))
    cotangent = normal(rng, *expected.shape)
    expected.backward(torch.tensor(np.float64(cotangent)))
    run = functools.partial(
        jaxops.conv_transpose if transposed else jaxops.conv,
        activation=activation,
        channels_first=True,
        implementation=implementation,
        **geometry,
    )
    got = outputs_and_gradients(run, (x, kernel, bias), cotangent)
    assert_close(got, (expected.detach().numpy(), [each.grad.numpy() for each in tensors]), 2e-5)


@pytest.mark.parametrize("implementation", implementations("reference", "xla", "native"))
@hypothesis.given(data=st.data())
def test_random_geometries(implementation, data):
    rng, x, kernel, geometry = oracle.draw_case(data.draw)
    geometry["padding"] = geometry["padding"].min(1)
    geometry = {name: np.array(value).tolist() for name, value in geometry.items()}
    x, kernel = np.moveaxis(x, -1, 1), np.moveaxis(kernel, (-1, -2), (0, 1))
    x, kernel = np.ascontiguousarray(x), np.ascontiguousarray(kernel)
    compare(rng, x, kernel, geometry, implementation, "tanh" if x.all() else "relu")


def test_a_ported_transposed_kernel_needs_no_flip(implementation):
    rng = np.random.default_rng(0)
    geometry = {"stride": 4, "padding": 0, "output_padding": 0}
    compare(rng, normal(rng, 2, 3, 5, 5), normal(rng, 3, 2, 4, 4), geometry, implementation)
