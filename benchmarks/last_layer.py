"""The losses of a model's last layer with their gradients, beside optax on dense logits."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from benchmarks import contenders
from benchmarks.contenders import Array, ArrayFunction, Builder, Contender, Job, ToTensor

if TYPE_CHECKING:
    from torch import Tensor


class LinearLoss(NamedTuple):
    tokens: int
    width: int
    classes: int
    dtype: str = "float32"
    tied: bool = False  # the kernel is [V, D]
    ignored: float = 0.0  # the share of the tokens

    def jobs(self) -> list[Job]:
        x, table, labels = _layer(*self[:4])
        labels = np.where(np.random.default_rng(1).random(self.tokens) < self.ignored, -100, labels)
        options = {"transposed": self.tied, "ignore_index": -100 if self.ignored else None}

        def dense(x: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
            logits = _logits(x, kernel if self.tied else kernel.T)
            each = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
            return each.mean(where=labels >= 0)

        ours = functools.partial(jaxops.linear_softmax_cross_entropy, **options)
        job = _job(ours, dense, (x, table if self.tied else table.T, labels), products=3)
        job.flops *= 1 - self.ignored
        if contenders.on_cpu():
            job.builders["PyTorch"] = functools.partial(_torch, x, table, labels, self.tied)
        return [job]


class LogProbs(NamedTuple):
    """A policy gradient with an entropy bonus."""

    tokens: int
    width: int
    classes: int
    dtype: str = "float32"

    def jobs(self) -> list[Job]:
        advantages = contenders.random(2, self.tokens)

        def ours(*args: jax.Array, **options: str) -> jax.Array:
            found = jaxops.linear_log_probs(*args, transposed=True, return_entropy=True, **options)
            return -(advantages * found[0] + found[1]).mean()

        def dense(x: jax.Array, table: jax.Array, labels: jax.Array) -> jax.Array:
            log_p = jax.nn.log_softmax(_logits(x, table))
            picked = jnp.take_along_axis(log_p, labels[:, None], 1)[:, 0]
            return -(advantages * picked - (jnp.exp(log_p) * log_p).sum(1)).mean()

        return [_job(ours, dense, _layer(*self), products=3)]


class Divergence(NamedTuple):
    """Distillation from a teacher of the same width."""

    tokens: int
    width: int
    classes: int
    dtype: str = "float32"

    def jobs(self) -> list[Job]:
        def dense(*args: jax.Array) -> jax.Array:
            student, teacher = (jax.nn.log_softmax(_logits(*args[at : at + 2])) for at in (0, 2))
            return optax.losses.kl_divergence_with_log_targets(student, teacher).mean()

        ours = functools.partial(jaxops.linear_kl_divergence, transposed=True)
        return [_job(ours, dense, (*_layer(*self)[:2], *_layer(*self, seed=1)[:2]), products=4)]


def _layer(
    tokens: int, width: int, classes: int, dtype: str, seed: int = 0
) -> tuple[jax.Array, ...]:
    """`x`, a table `[V, D]` and labels. They are drawn on the device, as they may be gigabytes."""
    keys = jax.random.split(jax.random.key(seed), 3)
    x = jax.random.normal(keys[0], (tokens, width)).astype(dtype)
    table = (jax.random.normal(keys[1], (classes, width)) * width**-0.5).astype(dtype)
    return x, table, jax.random.randint(keys[2], (tokens,), 0, classes)


def _job(ours: ArrayFunction, dense: ArrayFunction, args: tuple[Array, ...], products: int) -> Job:
    losses = {"jaxops": ours, "xla": functools.partial(ours, implementation="xla"), "optax": dense}
    builders: dict[str, Builder] = {
        name: functools.partial(contenders.from_jax, jax.value_and_grad(loss, (0, 1)), *args)
        for name, loss in losses.items()
    }
    return Job("train", builders, ("optax",), flops=2 * products * len(args[0]) * args[1].size)


def _logits(x: jax.Array, table: jax.Array) -> jax.Array:
    return (x @ table.T).astype(jnp.float32)


@contenders.needs_torch
def _torch(
    torch: ModuleType, tensor: ToTensor, x: Array, table: Array, labels: Array, tied: bool
) -> Contender | None:
    loss = getattr(torch.nn.functional, "linear_cross_entropy", None)
    if loss is None:
        return None
    args, labels = [tensor(each).requires_grad_() for each in (x, table)], tensor(labels).long()

    def train() -> tuple["Tensor", ...]:  # without options, it holds all the logits
        value = loss(*args, labels, options=torch.nn.LinearCrossEntropyOptions())
        return value, *torch.autograd.grad(value, args)

    return contenders.from_torch(torch, train, lambda out: [*out[:2], out[2] if tied else out[2].T])
