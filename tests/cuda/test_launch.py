"""The real handler, driven through the emulator's stand-in for the driver."""

import concurrent.futures
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._src.backend.target import H100, Target, local_target
from jaxops._src.cuda.kernel import Kernel, launch
from tests.support import cuda_marks

pytestmark = cuda_marks()
emulated_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it tests the emulator")


def kernel(body, **changes):
    parameters = "const float* x, float* y"
    text = f'extern "C" __global__ void KERNEL({parameters}) {{ SHARED_MEMORY(shared); {body} }}'
    made = Kernel("probe", "values.h", {"kScale": 2.5}, (2,), 64, 256, functions=text)
    return dataclasses.replace(made, **changes)


def run(kernel, x=None):
    x = jnp.arange(128.0) if x is None else x
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return np.asarray(jax.jit(lambda x: launch(kernel, local_target(), [x], [like])[0])(x))


REVERSE = """
    const int at = blockIdx.x * kThreads;
    shared[threadIdx.x] = __float_as_uint(kScale * x[at + threadIdx.x]);
    BARRIER;
    y[at + threadIdx.x] = __uint_as_float(shared[kThreads - 1 - threadIdx.x]);
"""
WITH_BARRIER = REVERSE.replace("BARRIER", "__syncthreads()")
REVERSED = 2.5 * np.arange(128.0).reshape(2, 64)[:, ::-1].ravel()


def test_a_launch_from_eight_threads():
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for result in pool.map(lambda _: run(kernel(WITH_BARRIER)), range(8)):
            np.testing.assert_array_equal(result, REVERSED)


@emulated_only
def test_the_emulator_shows_a_missing_barrier_and_a_missed_write():
    assert np.isnan(run(kernel(REVERSE.replace("BARRIER", "")))).any()
    assert np.isnan(run(kernel(WITH_BARRIER, grid=(1,)))[64:]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shared_bytes": 2**20}, "load"),
        ({"grid": (1, 70000)}, "launch"),
        ({"grid": (100_000,), "together": True}, "launch .too many blocks"),
    ],
)
def test_a_refused_launch_names_the_kernel_and_the_way_out(changes, message):
    with pytest.raises(Exception, match=f"jaxops_probe failed to {message}.*JAXOPS_DISABLE=cuda"):
        run(kernel(WITH_BARRIER, **changes))


@emulated_only
def test_a_wait_that_cannot_end_is_an_exception():
    with pytest.raises(Exception, match=r"jaxops_probe failed.*trapped"):
        run(kernel("for (int polls = 0; x[0] == 0;) keep_waiting(polls);", grid=(1,)))
    np.testing.assert_array_equal(run(kernel(WITH_BARRIER)), REVERSED)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_converts_as_numpy_does(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    every = every[np.isfinite(every) & ((every == 0) | (np.abs(every) > 1e-30))][::7]
    ties = every[:-1] / 2 + np.nextafter(every[:-1].astype(dtype), dtype(0)).astype("f4") / 2
    x = np.resize(np.concatenate([[np.inf, -np.inf, np.nan, 65520, 1e-8], every, ties]), 2**15)
    name = "kBfloat16" if dtype == jnp.bfloat16 else "kFloat16"
    body = f"const int i = blockIdx.x * 64 + threadIdx.x; y[i] = rounded_to<{name}>(x[i]);"
    with np.errstate(over="ignore"):
        expected = x.astype(np.float32).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(run(kernel(body, grid=(512,)), jnp.float32(x)), expected)


def test_the_cubin_travels_in_the_program():
    pytest.importorskip("nvidia.cuda_nvrtc")
    like = jax.ShapeDtypeStruct((128,), jnp.float32)
    call = jax.jit(lambda x: launch(kernel(WITH_BARRIER), Target("cuda", gpu=H100), [x], [like]))
    text = call.trace(like).lower(lowering_platforms=("cuda",)).as_text()
    assert b"\x7fELF".hex().upper() in text
