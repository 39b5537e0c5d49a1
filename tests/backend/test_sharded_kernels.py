"""Under a sharded jit, each of eight devices gets a kernel for its own shard."""

import dataclasses
import functools
import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._src.backend import dispatch
from jaxops._src.backend.backends import XLA
from jaxops._src.backend.op import Implementation, Op
from jaxops._src.cpu.library import NATIVE
from tests import cases
from tests.backend import programs
from tests.backend.meshes import (
    AUTO,
    BATCH,
    EXPLICIT,
    arguments,
    check,
    last_axis_over,
    make_mesh,
    place,
    run_sharded,
    training,
)
from tests.support import assert_close, cuda_marks, native_marks, normal

pytestmark = native_marks()


def test_a_batch_that_the_devices_do_not_divide():
    """The four devices get two rows, two, one and none."""
    case = cases.make("lstm", 5)

    def run(weights, x, extra, implementation):
        if not jax.sharding.get_abstract_mesh().empty:
            x, extra = jax.lax.with_sharding_constraint((x, extra), P("data"))
        return case.run(weights, x, extra, implementation)

    mesh = make_mesh(data=4, model=2)
    program = check(functools.partial(training, run), mesh, arguments(case), [P()] * 3, shards=4)
    assert " conditional(" in program.as_text()


@pytest.mark.parametrize(("name", "kind"), [("conv", AUTO), ("gru", EXPLICIT)])
def test_fsdp_gathers_only_weights(name, kind):
    case, specs = cases.make(name, 8), (last_axis_over("data"), *BATCH[1:])
    fun = functools.partial(training, case.run)
    program = check(fun, make_mesh(kind, model=2, data=4), arguments(case), specs, shards=4)
    assert programs.kinds(program) == {"all-gather", "all-reduce"}
    sizes = {1, *(each.size for each in jax.tree.leaves(case.weights))}
    assert all(each.size in sizes and each.outside_loops for each in programs.collectives(program))


def in_a_scan_with_remat(run):
    def scanned(weights, x, extra, implementation):
        step = jax.checkpoint(lambda x, _: (run(weights, x, extra, implementation), None))
        return jax.lax.scan(step, x, length=2)[0]

    return functools.partial(training, scanned)


def for_each_example(run):
    def gradients(implementation, weights, x, extra):
        one = training(run, implementation)
        return jax.vmap(one, (None, 0, 0))(weights, x[:, None], extra[:, None])

    return lambda implementation: functools.partial(gradients, implementation)


def for_two_sets_of_weights(run):
    def mapped(weights, x, extra, implementation):
        both = jax.tree.map(lambda each: jnp.stack([each, -each]), weights)
        return jax.vmap(lambda each: run(each, x, extra, implementation))(both)

    return functools.partial(training, mapped)


def for_two_inputs(run):
    """The mapped axis is folded into the batch, which is the one that is sharded."""

    def mapped(weights, x, extra, implementation):
        return jax.vmap(lambda x: run(weights, x, extra, implementation))(jnp.stack([x, -x]))

    return functools.partial(training, mapped)


@pytest.mark.parametrize(
    ("transform", "kind", "expected"),
    [
        (in_a_scan_with_remat, AUTO, {"all-reduce"}),
        (for_each_example, EXPLICIT, set()),
        (for_two_sets_of_weights, AUTO, {"all-reduce"}),
        (for_two_inputs, AUTO, {"all-reduce"}),
    ],
)
def test_with_transformations(transform, kind, expected):
    case = cases.make("conv", 8)
    program = check(transform(case.run), make_mesh(kind, data=8), arguments(case), BATCH, shards=8)
    assert programs.kinds(program) == expected


@pytest.mark.parametrize(
    ("name", "kind", "axis"),
    [("conv", AUTO, "first"), ("conv", AUTO, "last"), ("gru", EXPLICIT, "last")],
)
def test_a_partly_manual_mesh(name, kind, axis):
    """One other axis holds examples and the third holds copies, which a sum must not count."""
    case, spec = cases.make(name, 8), P(("manual", axis))

    def run(weights, x, extra, implementation):
        local = functools.partial(case.run, implementation=implementation)
        if implementation == "reference":
            return local(weights, x, extra)
        specs = {"in_specs": (P(), P("manual"), P("manual")), "out_specs": P("manual")}
        return jax.shard_map(local, axis_names={"manual"}, **specs)(weights, x, extra)

    mesh = make_mesh(kind, first=2, manual=2, last=2)
    program = check(
        functools.partial(training, run), mesh, arguments(case), (P(), spec, spec), shards=2
    )
    if kind is AUTO:  # with explicit axes, `shard_map` itself gathers whatever crosses its edge
        assert programs.kinds(program) == {"all-reduce"}


def test_sharded_positions_take_xla_and_refuse_a_name(monkeypatch, capsys):
    rng, mesh = np.random.default_rng(0), make_mesh(data=2, time=4)
    args, specs = (normal(rng, 2, 16, 3), normal(rng, 3, 3, 4)), (P("data", "time"), P())
    on_xla, expected = run_sharded(
        functools.partial(jaxops.conv, implementation="xla"), mesh, args, specs
    )
    monkeypatch.setenv("JAXOPS_LOG", "1")
    program, got = run_sharded(jaxops.conv, mesh, args, specs)
    assert "conv takes 'xla' (not 'native': an array of shape (2, 16, 3)" in capsys.readouterr().err
    assert not programs.kernel_calls(program, "native")
    assert programs.collectives(program) == programs.collectives(on_xla)
    assert_close(got, expected)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"'native'.*sharded \(2, 4, 1\) ways"):
        run_sharded(functools.partial(jaxops.conv, implementation="native"), mesh, args, specs)


def marking_op(mark, **objections):
    """`x * w`, whose "native" passes add `mark`, so that the result tells which ones ran."""

    def implementation(backend, mark):
        def forward(spec, target, args, wanted):
            return (args[0] * args[1] + mark,), (args[0],) if wanted else ()

        def backward(spec, target, args, wanted, saved, cotangents):
            return cotangents[0] * args[1] + mark, (cotangents[0] * saved[0]).sum()

        return Implementation(backend, forward, backward)

    return Op(
        "marking",
        lambda spec, args: (args[0] * args[1],),
        (dataclasses.replace(implementation(NATIVE, mark), **objections), implementation(XLA, 0)),
        example_axes=lambda spec: ((0, None), (0,), (0,)),
    )


def with_gradients(op, x, w):
    (y,), pullback = jax.vjp(lambda *args: dispatch.apply(op, None, args, None), x, w)
    return y, *pullback((jnp.ones_like(y),))


def over_two_rows(spec, target, args):
    return "more than two rows" if target.platform != "any" and args[0].shape[0] > 2 else None


@pytest.mark.parametrize(
    ("objection", "rows", "marks"),
    [
        ("lacks", 16, (100, 100)),
        ("lacks", 24, (0, 0)),
        ("slower", 16, (100, 100)),
        ("slower_backward", 24, (100, 0)),
    ],
)
def test_objections_judge_the_shard(objection, rows, marks):
    x, op = np.arange(rows, dtype=np.float32), marking_op(100, **{objection: over_two_rows})
    fun, args = functools.partial(with_gradients, op), (x, np.float32(2))
    _, got = run_sharded(fun, make_mesh(data=8), args, (P("data"), P()))
    assert_close(got, (2 * x + marks[0], np.full(rows, 2 + marks[1]), x.sum()))


def test_calls_that_are_described_alike_keep_their_own_kernels():
    x = np.arange(8, dtype=np.float32)
    args = place(make_mesh(data=8), (x, np.float32(2)), (P("data"), P()))
    lowered = {
        mark: jax.jit(functools.partial(with_gradients, marking_op(mark))).lower(*args)
        for mark in (10, 20)
    }
    for mark, each in lowered.items():
        assert_close(each.compile()(*args)[0], 2 * x + mark)


def test_a_program_may_use_two_meshes():
    case = cases.make("conv", 8)
    weights = jax.device_put(case.weights, NamedSharding(make_mesh(a=2, b=4), P()))
    batch = place(make_mesh(data=8), arguments(case)[1:], BATCH[1:])
    program = jax.jit(case.run).lower(weights, *batch).compile()
    assert programs.kernel_calls(program, "native")
    assert_close(program(weights, *batch), case.run(*arguments(case), "reference"))


def test_export_is_portable():
    case, mesh = cases.make("conv", 8), AbstractMesh((8,), ("data",), (AUTO,))

    def describe(tree, spec):
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, jnp.result_type(a), sharding=sharding), tree
        )

    export = jax.export.export(jax.jit(training(case.run)), platforms=["cpu"])
    exported = export(*map(describe, arguments(case), BATCH))
    assert "custom_call" not in exported.mlir_module()
    got = exported.call(*place(make_mesh(data=8), arguments(case), BATCH))
    assert_close(got, jax.jit(training(case.run, "reference"))(*arguments(case)), 5e-5)


@pytest.mark.parametrize("emulated", [pytest.param("1", marks=cuda_marks())])
def test_a_second_process_finds_the_program_in_the_persistent_cache(tmp_path, emulated):
    """It then traces no kernel, and must still be able to run them."""
    command = [sys.executable, "-m", "tests.backend.cached_process", str(tmp_path)]
    options = {"env": {**os.environ, "JAXOPS_CUDA_EMULATE": emulated}, "text": True}
    root = pathlib.Path(__file__).parents[2]
    first, second = (subprocess.check_output(command, cwd=root, **options).split() for _ in "12")
    assert (first[::2], second[::2]) == (["0", "0"], ["1", "1"])
    assert first[1::2] == second[1::2]
