"""One of the two processes of test_devices.py: a training step of each op, with a split batch."""

import sys

import jax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._src.cpu import library
from tests.backend import programs
from tests.support import assert_close


def check(case, mesh):
    def step(weights, x, extra):
        loss, gradient = jax.value_and_grad(lambda w: (case.run(w, x, extra) ** 2).sum())(weights)
        optimizer = jaxops.rmsprop(0.1, eps=1.0)
        return loss, optimizer.update(gradient, optimizer.init(weights))[0]

    def place(spec, array):
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, spec), array.__getitem__
        )

    weights = jax.tree.map(lambda each: place(P(), each), case.weights)
    replicated = jax.jit(step, out_shardings=NamedSharding(mesh, P()))
    args = weights, place(P("batch"), case.x), place(P("batch"), case.extra)
    program = replicated.lower(*args).compile()
    assert programs.kernel_calls(program, "native") or library.load().absent
    assert_close(program(*args), jax.jit(step)(case.weights, case.x, case.extra), 2e-5)


if __name__ == "__main__":
    address, rank = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    assert (jax.device_count(), jax.local_device_count()) == (2, 1)
    from tests import cases  # it starts JAX's back end, which had to wait until now

    for name in ("spatial", "linear", "conv", "lstm"):
        check(cases.make(name), jax.make_mesh((2,), ("batch",), (AxisType.Auto,)))
    jax.distributed.shutdown()
