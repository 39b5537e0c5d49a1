"""The recurrent networks that `python -m jaxops --check` runs."""

import functools

import jax
import numpy as np

from jaxops._src.backend.op import Arrays
from jaxops._src.rnn.api import rnn
from jaxops._src.rnn.config import RnnConfig
from jaxops._src.rnn.custom.api import scan_cell
from jaxops._src.rnn.params import param_shapes
from jaxops._src.selfcheck import Check, random


def checks() -> list[Check]:
    """Each dtype, in one block and in a team of blocks."""
    return [
        _layer(RnnConfig("lstm", 8, 24), "float32", ("native", "cuda")),
        _layer(RnnConfig("lstm", 8, 200, bidirectional=True), "bfloat16", ("cuda",)),
        _layer(RnnConfig("gru", 8, 131), "float32", ("native", "cuda"), precision="highest"),
        _layer(RnnConfig("gru", 8, 40, reverse=True), "float16", ("cuda",)),
        Check(
            "a cell of one's own",
            ("cuda",),
            _own_cell,
            (
                random("float32", 3, 7, 40),
                random("float32", 20, 40, scale=0.2),
                random("float32", 3, 20),
            ),
        ),
    ]


def _own_cell(inputs: jax.Array, kernel: jax.Array, h: jax.Array, implementation: str) -> object:
    def cell(a: Arrays, b: Arrays, state: Arrays, weights: None) -> Arrays:
        gate = jax.nn.sigmoid(a[0] + b[0])
        return ((1 - gate) * state[0] + gate * jax.nn.softplus(a[1] + gate * b[1]),)

    return scan_cell(cell, inputs, kernel, (h,), implementation=implementation)


def _layer(
    config: RnnConfig, dtype: str, backends: tuple[str, ...], precision: str | None = None
) -> Check:
    params = jax.tree.map(
        lambda shape: random(dtype, *shape, scale=config.hidden_size**-0.5),
        param_shapes(config),
        is_leaf=lambda node: isinstance(node, tuple),
    )
    resets = np.arange(21).reshape(3, 7) % 5 == 4
    run = functools.partial(
        rnn, config, lengths=np.array([7, 2, 5]), resets=resets, precision=precision
    )
    name = f"{config.cell} of {config.hidden_size} units"
    return Check(name, backends, run, (params, random(dtype, 3, 7, config.input_size)))
