"""Cells of one's own beside `lax.scan`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import nn

import jaxops
from benchmarks import contenders
from benchmarks.contenders import Job, random

Arrays = tuple[jax.Array, ...]


def lstm(a: Arrays, b: Arrays, state: Arrays, weights: None) -> Arrays:
    i, f, g, o = map(jnp.add, a, b)
    c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
    return nn.sigmoid(o) * jnp.tanh(c), c


def slstm(a: Arrays, b: Arrays, state: Arrays, weights: None) -> Arrays:
    (i, f, z, o), (_, c, n, m) = map(jnp.add, a, b), state
    f = nn.log_sigmoid(f) + m
    m = jnp.maximum(f, i)
    i, f = jnp.exp(i - m), jnp.exp(f - m)
    c, n = f * c + i * jnp.tanh(z), f * n + i
    return nn.sigmoid(o) * c / n, c, n, m


def light_gru(a: Arrays, b: Arrays, state: Arrays, weights: None) -> Arrays:
    z = nn.sigmoid(a[0] + b[0])
    return (z * state[0] + (1 - z) * nn.relu(a[1] + b[1]),)


def layer_norm_lstm(a: Arrays, b: Arrays, state: Arrays, weights: None) -> Arrays:
    i, f, g, o = (nn.standardize(x + y) for x, y in zip(a, b, strict=True))
    c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
    return nn.sigmoid(o) * jnp.tanh(c), c


_GATES_AND_STATES = {lstm: (4, 2), slstm: (4, 4), light_gru: (2, 1), layer_norm_lstm: (4, 2)}


class Cell(NamedTuple):
    """Training, time-major. On a GPU the input product is included, to compare with `rnn`."""

    cell: Callable[[Arrays, Arrays, Arrays, None], Arrays]
    steps: int
    batch: int
    hidden: int
    dtype: str = "float32"

    def jobs(self) -> list[Job]:
        (gates, states), hidden = _GATES_AND_STATES[self.cell], self.hidden
        first, project = (
            (np.zeros((self.batch, hidden), np.float32),) * states,
            not contenders.on_cpu(),
        )
        kernels = [
            random(n, hidden, gates * hidden, scale=0.3 * hidden**-0.5) for n in range(1 + project)
        ]
        x, dy = (
            random(n, self.steps, self.batch, n * hidden) for n in (1 if project else gates, 1)
        )

        def ours(x: jax.Array, recurrent: jax.Array, *kernel: jax.Array) -> jax.Array:
            inputs = x @ kernel[0] if kernel else x
            return jaxops.scan_cell(self.cell, inputs, recurrent, first, time_major=True)[0]

        def scan(x: jax.Array, recurrent: jax.Array, *kernel: jax.Array) -> jax.Array:
            def step(state: Arrays, a: jax.Array) -> tuple[Arrays, jax.Array]:
                b = state[0].astype(x.dtype) @ recurrent
                state = self.cell(
                    *(jnp.split(v.astype("float32"), gates, -1) for v in (a, b)), state, None
                )
                return state, state[0].astype(x.dtype)

            return jax.lax.scan(step, first, x @ kernel[0] if kernel else x)[1]

        def built_in(x: jax.Array, recurrent: jax.Array, kernel: jax.Array) -> jax.Array:
            params = {
                "layer_0": {"forward": {"input_kernel": kernel, "recurrent_kernel": recurrent}}
            }
            config = jaxops.RnnConfig("lstm", hidden, hidden, bias="none")
            return jaxops.rnn(config, params, x, time_major=True)[0]

        ways = {"jaxops": ours, "lax": scan}
        if project and self.cell is lstm:
            ways["jaxops rnn"] = built_in
        arrays = [each.astype(self.dtype) for each in (dy, x, *kernels)]
        builders = {
            name: functools.partial(contenders.from_jax, contenders.with_gradients(run), *arrays)
            for name, run in ways.items()
        }
        flops = 6 * self.steps * self.batch * sum(each.size for each in kernels)
        return [Job("train", builders, (list(ways)[-1],), flops, tolerance=1e-3)]


def _named(*shapes: Cell) -> dict[str, Cell]:
    return {f"{s.cell.__name__} T{s.steps} B{s.batch} H{s.hidden} {s.dtype}": s for s in shapes}


FAMILIES = {
    "cell": _named(
        *(Cell(cell, 128, 32, 128) for cell in _GATES_AND_STATES),
        Cell(slstm, 40, 64, 384),
        Cell(light_gru, 200, 5, 100),
        Cell(lstm, 100, 1, 256),
    ),
}
GPU_FAMILIES = {
    "cell": _named(
        Cell(lstm, 256, 32, 128),
        Cell(lstm, 256, 64, 512, "bfloat16"),
        Cell(slstm, 256, 64, 256, "bfloat16"),
    )
}
