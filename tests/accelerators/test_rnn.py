"""What recurrent layers compile to: few launches per step on "xla", and none on "pallas"."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops

KERNEL_CALL = {"h100": "__gpu$xla.gpu.triton", "tpu": "tpu_custom_call"}
# Instructions that only name a buffer. Every other one, copies included, counts as a launch.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}


def training(config, steps, rows, dtype, masks=(), **options):
    """A function that takes a layer's gradients, and the shapes of its arguments."""
    params = jax.eval_shape(lambda: jaxops.init_rnn(jax.random.key(0), config, dtype))
    x = jax.ShapeDtypeStruct((rows, steps, config.input_size), dtype)
    shapes = {
        "lengths": jax.ShapeDtypeStruct((rows,), jnp.int32),
        "resets": jax.ShapeDtypeStruct((rows, steps), jnp.bool),
    }

    def loss(params, x, masks):
        y, _ = jaxops.rnn(config, params, x, **masks, **options)
        return jnp.sum(y.astype(jnp.float32) ** 2)

    return jax.grad(loss, (0, 1)), params, x, {name: shapes[name] for name in masks}


def launches(text):
    """How many kernels one run of a compiled GPU program launches."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", text, re.M | re.S))

    def of_instruction(line):
        opcode = re.search(r" = .*? ([a-z][a-z-]*)\(", line)[1]
        if opcode not in ("while", "call", "conditional"):
            return opcode not in FREE
        assert opcode == "while", line
        trips = int(re.search(r'"known_trip_count":\{"n":"(\d+)"', line)[1])
        return trips * sum(map(of_computation, re.findall(r"(?:body|condition)=%([\w.-]+)", line)))

    def of_computation(name):
        return sum(map(of_instruction, bodies[name].splitlines()))

    return of_computation(re.search(r"^ENTRY %(\S+)", text, re.M)[1])


def assert_two_kernels_and_no_loop(chip, compiled):
    text = compiled.as_text()
    assert text.count(f'custom_call_target="{KERNEL_CALL[chip.name]}"') == 2
    assert " while(" not in text


@pytest.mark.h100
@pytest.mark.parametrize(
    ("bidirectional", "masks", "dtype"),
    [
        (False, (), "float32"),
        (True, ("lengths", "resets"), "bfloat16"),
    ],
)
def test_launches_per_step_of_an_lstm_in_training(chip, bidirectional, masks, dtype):
    config, steps = jaxops.RnnConfig("lstm", 256, 256, bidirectional=bidirectional), 256
    text = chip.compile(*training(config, steps, 64, dtype, masks, implementation="xla")).as_text()
    assert text.count(" while(") == 2  # one per pass, however many directions
    # No fewer is possible than a product and a cell in each pass.
    assert 4 <= launches(text) / steps <= 6.5


@pytest.mark.parametrize(
    ("cell", "hidden", "rows", "dtype", "precision"),
    [
        ("lstm", 128, 8, "bfloat16", "highest"),
        ("lstm", 256, 8, "float32", None),
        ("lstm", 512, 8, "float32", None),
        ("gru", 5, 1, "float32", "high"),
        ("gru", 100, 21, "float16", None),
        ("gru", 512, 8, "bfloat16", None),
    ],
)
def test_pallas_runs_each_pass_as_one_kernel(chip, cell, hidden, rows, dtype, precision):
    config = jaxops.RnnConfig(cell, 8, hidden, bidirectional=True)
    options = {"implementation": "pallas", "precision": precision}
    step = training(config, 37, rows, dtype, ("lengths", "resets"), **options)
    assert_two_kernels_and_no_loop(chip, chip.compile(*step))


def test_pallas_with_64_bit_types_enabled(chip):
    step = training(jaxops.RnnConfig("gru", 8, 16), 4, 8, "float32", implementation="pallas")
    with jax.enable_x64():
        assert_two_kernels_and_no_loop(chip, chip.compile(*step))


def test_pallas_with_rare_options_under_vmap_inside_shard_map(chip):
    config = jaxops.RnnConfig("lstm", 8, 24, peephole=True, cell_clip=3.0)
    gradients, params, x, _ = training(config, 9, 16, "float32", implementation="pallas")
    mesh = jax.sharding.Mesh(chip.devices(2), "rows")
    step = jax.shard_map(
        jax.vmap(functools.partial(gradients, masks={}), (0, None)),
        mesh=mesh,
        in_specs=(P(), P("rows")),
        out_specs=(P(), P(None, "rows")),
    )
    params = jax.tree.map(
        lambda w: jax.ShapeDtypeStruct((3, *w.shape), w.dtype, sharding=NamedSharding(mesh, P())),
        params,
    )
    x = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, P("rows")))
    compiled = chip.compile(step, params, x)
    assert_two_kernels_and_no_loop(chip, compiled)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.h100
@pytest.mark.parametrize(("precision", "tensor_cores"), [(None, True), ("highest", False)])
def test_precision_reaches_the_gpu_kernel(chip, precision, tensor_cores, tmp_path):
    config = jaxops.RnnConfig("gru", 8, 16)
    step = training(config, 4, 16, "float32", implementation="pallas", precision=precision)
    chip.compile(*step, xla_dump_to=str(tmp_path))
    programs = (path.read_text() for path in tmp_path.glob("*.ptx"))
    kernels = [each for each in programs if re.search(r"\.entry gru_(for|back)ward", each)]
    assert [".tf32" in each for each in kernels] == [tensor_cores] * 2
