"""The collectives that eight chips need, under automatic axes, explicit axes and shard_map."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests import cases
from tests.backend.programs import collectives

pytestmark = pytest.mark.h100
TOKENS, WIDTH, CLASSES = 32768, 256, 32768


def compiled(chip, mode, function, args, specs):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = Mesh(np.array(chip.devices(8)), ("x",), (kind,))

    def place(spec, tree):
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree
        )

    if mode == "shard_map":
        local = function
        function = jax.shard_map(
            lambda *xs: jax.lax.psum(local(*xs), "x"), mesh=mesh, in_specs=specs, out_specs=P()
        )
    return chip.compile(jax.value_and_grad(function, (0, 1)), *map(place, specs, args))


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("name", cases.NAMES)
def test_a_sharded_batch_needs_only_all_reduces(chip, name, mode):
    case = cases.make(name, 8)
    args, specs = (case.weights, case.x, case.extra.astype("int32")), (P(), P("x"), P("x"))
    program = compiled(chip, mode, lambda *xs: case.run(*xs).sum(), args, specs)
    assert {kind for kind, _, _ in collectives(program)} == {"all-reduce"}


def linear_loss(chip, mode, specs, limit):
    def loss(x, kernel, labels):
        return jaxops.linear_softmax_cross_entropy(x, kernel, labels, memory_limit=limit)

    args = [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(TOKENS, WIDTH), (WIDTH, CLASSES)]]
    return compiled(chip, mode, loss, [*args, jax.ShapeDtypeStruct((TOKENS,), jnp.int32)], specs)


@pytest.mark.parametrize("limit", [None, 100 * 2**20])
@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_the_kernel_gradient_is_all_reduced_once(chip, mode, limit):
    program = linear_loss(chip, mode, (P("x"), P(), P("x")), limit)
    large = [each for each in collectives(program) if each[1] > 1]
    assert large == [("all-reduce", WIDTH * CLASSES, True)]


@pytest.mark.parametrize("limit", [None, 100 * 2**20])
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_a_sharded_vocabulary_is_never_gathered_by_the_linear_loss(chip, mode, limit):
    found = collectives(linear_loss(chip, mode, (P(), P(None, "x"), P()), limit))
    assert {kind for kind, _, _ in found} == {"all-reduce"}
    assert max(size for _, size, _ in found) <= TOKENS * WIDTH  # the gradient of x


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_sharded_logits_are_never_gathered(chip, mode):
    def loss(logits, weights, labels):
        options = {"weights": weights, "label_smoothing": 0.1}
        return jaxops.softmax_cross_entropy(logits, labels, **options)

    shapes = ((512, CLASSES), jnp.bfloat16), ((512,), jnp.float32), ((512,), jnp.int32)
    args = [jax.ShapeDtypeStruct(*each) for each in shapes]
    found = collectives(compiled(chip, mode, loss, args, (P(None, "x"), P(), P())))
    assert max(size for _, size, _ in found) <= 8 * 512  # a few numbers per position


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_optimizer_state_stays_sharded(chip, kind):
    sharding = NamedSharding(Mesh(np.array(chip.devices(8)), ("x",), (kind,)), P("x"))
    optimizer = jaxops.rmsprop(0.1, centered=True, state_dtype=jnp.bfloat16)

    def step(params):
        return optimizer.update(params, optimizer.init(params), params)[1]

    program = chip.compile(step, jax.ShapeDtypeStruct((1024, 256), jnp.float32, sharding=sharding))
    state = program.output_shardings
    for each in (state.square_avg, state.grad_avg, state.momentum.buf):
        assert each.is_equivalent_to(sharding, 2)
    assert not collectives(program)
