"""Every op compiles for the chip, in both passes, to code that is meant for it."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests import cases


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", cases.NAMES)
def test_forward_and_backward_compile(chip, name, dtype):
    case = cases.make(name).as_dtype(dtype)
    train = jax.value_and_grad(lambda *args: case.run(*args).sum(), (0, 1))
    lowered = chip.lower(train, case.weights, case.x, case.extra.astype("int32"))
    # No C++ kernel for a CPU, and no host callback.
    calls = set(re.findall(r"custom_call @(\w+)", lowered.as_text()))
    assert calls <= ({"jaxops_cuda"} if chip.name == "h100" else set())
    if name in ("conv", "conv-transpose") and not calls:  # not rewritten as it is for a CPU
        assert lowered.as_text().count("stablehlo.convolution") == 3
    assert not re.search(
        r'custom_call_target="(jaxops"|[^"]*callback)', lowered.compile().as_text()
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_rmsprop_compiles(chip, dtype):
    optimizer = jaxops.rmsprop(0.1, centered=True, state_dtype=dtype)
    params = {"w": jax.ShapeDtypeStruct((256, 256), dtype)}
    state = jax.eval_shape(optimizer.init, params)
    assert "custom-call" not in chip.compile(optimizer.update, params, state).as_text()


def linear_loss_memory(chip, tied=False, **options):
    def loss(x, kernel, labels):
        kernel = kernel.T if tied else kernel
        return jaxops.linear_softmax_cross_entropy(x, kernel, labels, **options)

    shapes = (8192, 2304), (256000, 2304) if tied else (2304, 256000)
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    labels = jax.ShapeDtypeStruct((8192,), jnp.int32)
    lowered = chip.lower(jax.value_and_grad(loss, (0, 1)), *args, labels)
    tiles = re.findall(r"dot_general.*-> tensor<(.*)xf32>", lowered.as_text())
    narrowest = min(int(size) for tile in tiles for size in tile.split("x") if size != "1")
    return lowered.compile().memory_analysis().temp_size_in_bytes / 2**20, narrowest


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("limit", "most"), [(None, 4000), (512 * 2**20, 512)])
def test_linear_loss_scratch(chip, limit, most, tied):
    mebibytes, narrowest = linear_loss_memory(chip, tied, memory_limit=limit)
    print(f"{chip.name}: {mebibytes:.0f} MiB of scratch, no product narrower than {narrowest}")
    table = 2304 * 256000 * 2 / 2**20  # XLA may transpose it, and its gradient, once each
    assert mebibytes <= most + 2 * table * tied
    assert narrowest >= 1024  # enough to fill the matrix units
