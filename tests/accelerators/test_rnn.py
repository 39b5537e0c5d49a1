"""What recurrent layers compile to: few launches per step on "xla", and none on a kernel."""

import functools
import math
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops

KERNEL_CALL = {"h100": "jaxops_cuda", "tpu": "tpu_custom_call"}
KERNEL = {"h100": None, "tpu": "pallas"}  # a GPU takes its kernel by default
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
def test_each_pass_is_one_kernel(chip, cell, hidden, rows, dtype, precision):
    config = jaxops.RnnConfig(cell, 8, hidden, bidirectional=True)
    options = {"implementation": KERNEL[chip.name], "precision": precision}
    step = training(config, 37, rows, dtype, ("lengths", "resets"), **options)
    assert_two_kernels_and_no_loop(chip, chip.compile(*step))


def test_a_kernel_with_64_bit_types_enabled(chip):
    step = training(
        jaxops.RnnConfig("gru", 8, 16), 9, 8, "float32", implementation=KERNEL[chip.name]
    )
    with jax.enable_x64():
        assert_two_kernels_and_no_loop(chip, chip.compile(*step))


def test_a_kernel_with_rare_options_under_vmap_inside_shard_map(chip):
    config = jaxops.RnnConfig("lstm", 8, 24, peephole=True, cell_clip=3.0)
    gradients, params, x, _ = training(config, 9, 16, "float32", implementation=KERNEL[chip.name])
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
    assert KERNEL_CALL[chip.name] in compiled.as_text()
    assert "all-gather" not in compiled.as_text()


@pytest.mark.h100
def test_a_backward_pass_that_would_lose_is_left_to_the_scan(chip):
    step = training(jaxops.RnnConfig("lstm", 8, 1024), 16, 64, "float32")
    text = chip.lower(*step).as_text()
    assert "jaxops_lstm_forward" in text and "jaxops_lstm_backward" not in text


@pytest.mark.h100
def test_around_the_kernels_no_array_of_all_gates_is_copied(chip):
    config = jaxops.RnnConfig("lstm", 256, 256, bidirectional=True)
    text = chip.compile(*training(config, 250, 64, "bfloat16", ("lengths",))).as_text()
    made = re.findall(
        r"= \(?\w+\[([\d,]+)\]\S* (?:fusion|copy|transpose)\((.*)", text.split("ENTRY")[1]
    )
    wide = [rest for dims, rest in made if math.prod(map(int, dims.split(","))) >= 250 * 64 * 2048]
    assert len(wide) <= 1, wide  # the input terms, if XLA does their product itself


@pytest.mark.h100
def test_the_example_trains_with_no_loop_of_launches(chip, monkeypatch):
    for name in ("matplotlib", "sklearn.datasets", "sklearn.model_selection", "tqdm"):
        monkeypatch.setitem(sys.modules, name, mock.Mock())  # only for its data and its picture
    from examples import read_digits

    rng = np.random.default_rng(0)
    params = read_digits.init(rng)
    batch = read_digits.compose_lines(rng, np.ones((3, 8, 8)), np.arange(3), read_digits.BATCH)
    state = read_digits.OPTIMIZER.init(params)
    with jax.numpy_rank_promotion("allow"):
        text = chip.compile(
            read_digits.train_step, *jax.device_put((params, state, batch))
        ).as_text()
    assert "jaxops_lstm_forward" in text and "jaxops_lstm_backward" in text
    assert " while(" not in text
