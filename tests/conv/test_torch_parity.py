"""The same outputs and gradients as PyTorch, in its layout."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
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


def compare_with(theirs, ours, args, tolerance=2e-5):
    """For complex arrays, PyTorch's gradients and cotangents are the conjugates of JAX's."""
    tensors = [torch.tensor(each * np.float64(1), requires_grad=True) for each in args]
    expected = theirs(*tensors)
    cotangent = np.cos(expected.detach().numpy())
    expected.backward(torch.tensor(cotangent.conj()))
    wanted = (
        expected.detach().numpy(),
        [each.grad.resolve_conj().numpy().conj() for each in tensors],
    )
    got = outputs_and_gradients(ours, args, cotangent)
    for part in (np.real, np.imag):
        assert_close(*(jax.tree.map(part, each) for each in (got, wanted)), tolerance)


@pytest.mark.parametrize(
    ("mode", "options", "activation"),
    [
        ("reflect", {"activation": "silu"}, torch.nn.SiLU()),
        ("replicate", {"activation": "gelu_tanh"}, torch.nn.GELU("tanh")),
        ("circular", {"activation": "hardswish"}, torch.nn.Hardswish()),
        ("zeros", {"activation": "leaky_relu", "negative_slope": 0.2}, torch.nn.LeakyReLU(0.2)),
    ],
)
def test_padding_modes_and_activations(mode, options, activation, depthwise_implementation):
    rng, geometry = np.random.default_rng(0), {"stride": (1, 2), "padding": (1, 3), "groups": 6}
    layer = torch.nn.Conv2d(6, 6, (2, 3), padding_mode=mode, **geometry)

    def theirs(x, weight, bias, side):
        z = torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)
        return activation(z + side)

    options = {**options, **geometry, "implementation": depthwise_implementation}
    ours = functools.partial(jaxops.conv, padding_mode=mode, channels_first=True, **options)
    shapes = (2, 6, 5, 4), (6, 1, 2, 3), (6,), (2, 6, 1, 1)
    compare_with(theirs, ours, tuple(normal(rng, *shape) for shape in shapes))


@pytest.mark.parametrize(
    ("name", "real"), [("conv1d", None), ("conv_transpose1d", "kernel"), ("conv1d", "x")]
)
def test_complex(name, real, implementation):
    rng, options = np.random.default_rng(0), {"stride": 2, "padding": 1, "groups": 2}
    shapes = {"x": (2, 4, 7), "kernel": (4, 2, 3), "bias": (4,), "side": (4, 1)}
    args = tuple(
        normal(rng, *shape) if key == real else normal(rng, *shape) + 1j * normal(rng, *shape)
        for key, shape in shapes.items()
    )

    def theirs(x, kernel, bias, side):
        return getattr(torch.nn.functional, name)(x + 0j, kernel + 0j, bias, **options) + side

    function = jaxops.conv if name == "conv1d" else jaxops.conv_transpose
    ours = functools.partial(
        function, channels_first=True, implementation=implementation, **options
    )
    compare_with(theirs, ours, args)


@pytest.mark.parametrize("affine", [False, True])
def test_a_folded_batch_norm(affine):
    torch.manual_seed(0)
    layer, norm = (
        torch.nn.Conv2d(4, 6, 3, groups=2, bias=affine),
        torch.nn.BatchNorm2d(6, 1e-2, affine=affine),
    )
    for each in (*norm.parameters(), norm.running_mean, norm.running_var):
        torch.nn.init.uniform_(each, 0.1, 2)
    x = torch.randn(2, 4, 5, 5)
    expected = norm.eval()(layer(x)).detach().numpy()
    statistics = {"mean": norm.running_mean, "variance": norm.running_var, "eps": norm.eps}
    fold = functools.partial(
        jaxops.interop.fold_batch_norm, scale=norm.weight, offset=norm.bias, **statistics
    )
    folded = fold(layer.weight, layer.bias, channels_first=True)
    assert_close(
        jaxops.conv(x.numpy(), *folded, padding=0, groups=2, channels_first=True), expected
    )

    last = layer.weight.detach().numpy().transpose(2, 3, 1, 0)
    kernel, bias = jax.jit(lambda kernel: fold(kernel, layer.bias))(last)
    assert_close((kernel.transpose(3, 2, 0, 1), bias), folded)
    assert fold(last.astype(np.float16))[0].dtype == np.float16
    with pytest.raises(ValueError, match=r"must have shape \(3,\).*channels_first=False"):
        fold(layer.weight)
