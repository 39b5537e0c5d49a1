"""Every public pytree can be an argument or a result of a serialised function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import assert_equal

pytest.importorskip("flatbuffers")
ONE = np.ones(2, np.float32)
PYTREES = {
    "CudnnConvBackendConfig": lambda cls: cls(3, activation_mode="relu", tuning_knobs={2: 1}),
    "RmsPropMomentumState": lambda cls: cls({"w": ONE}),
    "RmsPropState": lambda cls: cls(ONE, {"w": ONE}, None, jaxops.RmsPropMomentumState([ONE])),
    "RnnConfig": lambda cls: cls("lstm", 2, 3, num_layers=2, cell_clip=1.5),
}


def restored(function, *args):
    return jax.export.deserialize(jax.export.export(jax.jit(function))(*args).serialize()).call


def public_pytrees():
    classes = [cls for name in jaxops.__all__ if isinstance(cls := getattr(jaxops, name), type)]
    return [cls.__name__ for cls in classes if jax.tree_util.is_tree_node(cls)]


@pytest.mark.parametrize("name", public_pytrees())
def test_each_public_pytree(name):
    cls = getattr(jaxops, name)
    tree = PYTREES[name](cls) if name in PYTREES else cls(*[ONE] * len(cls._fields))
    result, _ = restored(lambda *args: args, tree, ONE)(tree, ONE)
    assert jax.tree.structure(result) == jax.tree.structure(tree)


@pytest.mark.parametrize("state_dtype", [None, jnp.bfloat16])
def test_an_rmsprop_step(state_dtype):
    optimizer = jaxops.rmsprop(1e-3, centered=True, state_dtype=state_dtype)
    args = {"w": ONE}, optimizer.init({"w": ONE})
    expected = jax.jit(optimizer.update)(*args)
    assert_equal(restored(optimizer.update, *args)(*args), expected)
