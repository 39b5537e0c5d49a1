"""Records: exact at full precision, close at half, and loud when damaged."""

import collections
import dataclasses
import enum
import io
import pathlib
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxops
from jaxops import RmsPropMomentumState, RmsPropState

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"


class Pair(NamedTuple):
    second: Any
    first: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: Any
    bias: Any
    activation: Any = dataclasses.field(metadata={"static": True})


class Key(enum.IntEnum):
    ONE = 1


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def pinned_state():
    """The state in the fixtures, with one array for each way of storing one."""

    def tree(scale):
        return {
            "wide": np.float32([[2.0**-100, 1.5], [2.0**100, 0]]) * scale,
            "rest": [None, (np.asarray(scale, jnp.bfloat16), np.zeros((0, 2), np.float32))],
            "complex": {3: np.complex64([1 + 2j]) * scale},
        }

    return RmsPropState(np.int32(12), tree(1), tree(-2), RmsPropMomentumState(tree(4)))


@pytest.mark.parametrize("precision", ["half", "full", "double"])
def test_version_1_is_pinned(precision):
    with np.load(FIXTURES / f"rmsprop_v1_{precision}.npz") as file:
        assert_identical(RmsPropState.from_record(file), pinned_state())
        assert_identical(pinned_state().to_record(precision), dict(file))


@pytest.mark.parametrize("state_dtype", [None, jnp.bfloat16])
def test_a_resumed_run_is_bit_identical(run, normal, state_dtype):
    optimizer = jaxops.rmsprop(lambda n: 0.1 / (1 + n), centered=True, state_dtype=state_dtype)
    train = jax.jit(lambda params, grads, state: run(optimizer, params, grads, state))
    start = {"w": normal(0, 3, 5), "z": normal(1, 2, dtype=np.complex64)}
    grads = {"w": normal(2, 9, 3, 5), "z": normal(3, 9, 2, dtype=np.complex64)}
    _, state = train(start, grads, optimizer.init(start))
    for precision in ("full", "double"):
        restored = RmsPropState.from_record(state.to_record(precision))
        assert_identical(train(start, grads, restored), train(start, grads, state))


@pytest.mark.parametrize("noise", [0.1, 1e-4])
@pytest.mark.parametrize("centered", [False, True])
def test_the_update_after_a_half_record_is_within_1_percent(run, normal, centered, noise):
    grads = np.logspace(-6, 4, 501, dtype=np.float32) * (1 + noise * normal(0, 201, 501))
    for momentum in (0, 0.9):
        optimizer = jaxops.rmsprop(0.01, decay=0.9, eps=1e-12, momentum=momentum, centered=centered)
        _, state = run(optimizer, grads[0], grads[:-1])
        restored = RmsPropState.from_record(state.to_record("half"))
        actual, expected = (optimizer.update(grads[-1], s)[0] for s in (restored, state))
        np.testing.assert_allclose(actual, expected, rtol=0.01)


def test_half_keeps_the_whole_range_in_one_array():
    values = np.float32([1e-37, -1e-12, 0, 1e8, np.finfo(np.float32).max, -np.inf, np.nan])
    restored = RmsPropMomentumState.from_record(RmsPropMomentumState(values).to_record("half"))
    np.testing.assert_allclose(restored.buf, values, rtol=2**-8)


def test_sizes(run, normal):
    _, state = run(jaxops.rmsprop(0.01, centered=True), normal(0, 5000), normal(1, 20, 5000))
    for precision, width in {"half": 2, "full": 4, "double": 8}.items():
        size = sum(array.nbytes for array in state.to_record(precision).values())
        assert 0 < size - 3 * 5000 * width < 500


def test_float64_is_never_cut_in_silence():
    state = RmsPropMomentumState(np.array([1 + 1e-12, 1e200]))
    with jax.enable_x64():
        assert_identical(RmsPropMomentumState.from_record(state.to_record()), state)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        RmsPropMomentumState.from_record(state.to_record())
    with pytest.raises(ValueError, match="precision='full'"):
        state.to_record("half")


def test_a_record_shares_no_memory_with_a_state():
    state = RmsPropMomentumState(jnp.ones(4096))
    record = state.to_record()
    restored = RmsPropMomentumState.from_record(record)
    record["buf_0"][:] = 0
    assert state.buf.all() and restored.buf.all()


X = np.float32([1, 2])


@pytest.mark.parametrize(
    "make",
    [
        lambda: X,
        dict,
        lambda: {"a/b": None, "": [X, (X, {})], "c": {10: X, 2: 2 * X}, "d": {("x", 1): X}},
        lambda: Pair(X, collections.OrderedDict(z=X, a=2 * X)),
        lambda: Layer(X, optax.MaskedNode(), "relu"),
        lambda: flax.core.freeze({"dense": {"kernel": X}}),
        lambda: nnx.state(nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))),
    ],
)
def test_containers_come_back_as_they_were(make):
    state = jaxops.rmsprop(0.1, centered=True, initial_scale=1.0).init(make())
    assert_identical(RmsPropState.from_record(state.to_record()), state)


def test_a_container_that_cannot_be_rebuilt_still_resumes():
    params = {Key.ONE: Layer(X, 2 * X, jax.nn.relu)}
    optimizer = jaxops.rmsprop(0.1, weight_decay=0.1)
    _, state = optimizer.update(params, optimizer.init(params), params)
    restored = RmsPropState.from_record(state.to_record())
    assert list(restored.square_avg["1"]) == ["weight", "bias"]
    updates, after = optimizer.update(params, restored, params)
    assert_identical(updates, optimizer.update(params, state, params)[0])
    assert jax.tree.structure(after) == jax.tree.structure(restored)


def through_flax(record, target, path):
    return flax.serialization.from_bytes(target, flax.serialization.to_bytes(record))


def through_msgpack(record, target, path):
    return flax.serialization.msgpack_restore(flax.serialization.msgpack_serialize(record))


def through_numpy(record, target, path):
    np.savez(file := io.BytesIO(), **record)
    return np.load(io.BytesIO(file.getvalue()))


def through_orbax(record, target, path):
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "record", record)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(path / "record")
        assert_identical(checkpointer.restore(path / "record", target), restored)
    return restored


@pytest.mark.parametrize("precision", ["half", "full", "double"])
@pytest.mark.parametrize("through", [through_flax, through_msgpack, through_numpy, through_orbax])
def test_serializers(tmp_path, through, precision):
    state = pinned_state()
    target = jax.tree.map(np.zeros_like, state).to_record(precision)
    record = through(state.to_record(precision), target, tmp_path)
    assert_identical(RmsPropState.from_record(record), state)


@pytest.mark.parametrize("name", ["checksums", "manifest", "count_0", "square_avg_3", "buf_0"])
def test_damage_to_any_entry_is_found(name):
    record = pinned_state().to_record()
    flipped = record[name].copy()
    flipped.reshape(-1).view(np.uint8)[-1] ^= 1
    for wrong in (flipped, record[name].reshape(-1)[1:], record[name].astype(np.float64), "text"):
        with pytest.raises(ValueError, match="record is damaged"):
            RmsPropState.from_record({**record, name: wrong})
    del record[name]
    with pytest.raises(ValueError, match=f"damaged.*it has no '{name}'"):
        RmsPropState.from_record(record)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": np.int32(2)}, "version 2, from a newer jaxops"),
        ({"version": np.int32(0)}, "damaged.*'version'"),
        ({"buf_9": np.ones(1)}, "damaged.*'buf_9'"),
        ({"buf_0": np.ones((1, 2), np.float32)}, "damaged.*'buf_0' do not match its checksum"),
    ],
)
def test_the_cause_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        RmsPropState.from_record(pinned_state().to_record() | change)


def test_misuse():
    state = pinned_state()
    with pytest.raises(ValueError, match=r"open it with RmsPropMomentumState\.from_record"):
        RmsPropState.from_record(state.momentum.to_record())
    with pytest.raises(TypeError, match="record must be the dict from to_record, got bytes"):
        RmsPropState.from_record(b"")
    with pytest.raises(ValueError, match="precision must be one of 'half'"):
        state.to_record("float16")
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(RmsPropState.to_record)(state)
