"""A step of centered RMSProp with momentum, in place: jaxops, optax and PyTorch's foreach."""

import functools
import time
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxops
from benchmarks import contenders
from benchmarks.contenders import Array, Contender, Job, ToTensor, random

_RATE, _DECAY, _MOMENTUM, _EPS = 0.01, 0.99, 0.9, 1e-5


class Optimizer(NamedTuple):
    arrays: int
    side: int

    def jobs(self) -> list[Job]:
        return jobs(self)


FAMILIES = GPU_FAMILIES = {"rmsprop": {"40 x 512 x 512": Optimizer(40, 512)}}


def jobs(shape: Optimizer) -> list[Job]:
    params, grads = (
        [random(seed + index, shape.side, shape.side) for index in range(shape.arrays)]
        for seed in (0, shape.arrays)
    )
    options = {"decay": _DECAY, "momentum": _MOMENTUM, "eps": _EPS, "centered": True}
    optimizers = {
        "jaxops": jaxops.rmsprop(_RATE, **options),
        "bfloat16 state": jaxops.rmsprop(_RATE, state_dtype=jnp.bfloat16, **options),
        "optax": optax.rmsprop(_RATE, eps_in_sqrt=False, **options),
    }
    builders = {
        name: functools.partial(_jax, each, params, grads) for name, each in optimizers.items()
    }
    builders["PyTorch"] = functools.partial(_torch, params, grads)
    moved = 9 * sum(each.nbytes for each in params)  # five arrays read, four written
    return [Job("step", dict(builders), ("optax", "PyTorch"), bytes_moved=moved, tolerance=1e-3)]


def _jax(
    optimizer: optax.GradientTransformation, params: list[Array], grads: list[Array]
) -> Contender:
    def step(
        params: optax.Params, state: optax.OptState, grads: optax.Updates
    ) -> tuple[optax.Params, optax.OptState]:
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, grads = jax.tree.map(jnp.array, (params, grads))
    held, start = [params, optimizer.init(params)], time.perf_counter()
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*held, grads).compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()

    def run() -> list[Array]:
        held[:] = jax.block_until_ready(compiled(*held, grads))
        return held[0]

    return Contender(run, list, memory and memory.temp_size_in_bytes, seconds)


@contenders.needs_torch
def _torch(
    torch: ModuleType, tensor: ToTensor, params: list[Array], grads: list[Array]
) -> Contender:
    tensors = [tensor(each) for each in params]
    for each, grad in zip(tensors, grads, strict=True):
        each.grad = tensor(grad)
    optimizer = torch.optim.RMSprop(
        tensors, _RATE, _DECAY, _EPS, momentum=_MOMENTUM, centered=True, foreach=True
    )
    return contenders.from_torch(torch, optimizer.step, lambda _: tensors)
