"""Running a function on a mesh of CPU devices, and checking it against one device."""

import contextlib
import functools
import io
import os
import re
from unittest import mock

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.backend import programs
from tests.support import assert_close

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
BATCH = (P(), P("data"), P("data"))


def make_mesh(kind=AUTO, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


def place(mesh, args, specs):
    """A spec covers a whole argument, or is a function of each of its arrays."""

    def put(spec, array):
        return jax.device_put(array, NamedSharding(mesh, spec(array) if callable(spec) else spec))

    pairs = zip(args, specs, strict=True)
    return [jax.tree.map(functools.partial(put, spec), tree) for tree, spec in pairs]


def run_sharded(fun, mesh, args, specs):
    placed = place(mesh, args, specs)
    with jax.set_mesh(mesh):
        program = jax.jit(fun).lower(*placed).compile()
        return program, program(*placed)


def training(run, implementation=None):
    def loss(weights, x, extra):
        return jnp.sin(run(weights, x, extra, implementation)).sum()

    return jax.value_and_grad(loss, (0, 1))


def arguments(case):
    return case.weights, case.x, case.extra


def last_axis_over(name):
    """As FSDP shards weights."""
    return lambda array: P(*[None] * (array.ndim - 1), None if array.shape[-1] % 4 else name)


def check(fun, mesh, args, specs, shards, implementation=None):
    """`fun(implementation)` runs a kernel on this many shards, and equals the reference."""
    with (
        jax.default_matmul_precision("highest"),
        mock.patch.dict(os.environ, JAXOPS_LOG="1"),
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        program, got = run_sharded(fun(implementation), mesh, args, specs)
    kernel = implementation or "native"
    choices = re.findall(r"takes '(\w+)'.*shards: (\d+)", log.getvalue())
    assert set(choices) == {(kernel, str(shards))}, log.getvalue()
    assert programs.kernel_calls(program, kernel)
    assert_close(got, jax.jit(fun("reference"))(*args), 5e-5)
    return program
