"""The summed CTC loss with its gradient, from logits: jaxops, optax and PyTorch."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from benchmarks import contenders
from benchmarks.contenders import Array, ArrayFunction, Builder, Contender, Job, ToTensor, random

if TYPE_CHECKING:
    from torch import Tensor


class Ctc(NamedTuple):
    rows: int
    frames: int
    classes: int
    labels: int
    dtype: str = "float32"

    def jobs(self) -> list[Job]:
        logits = random(0, *self[:3]).astype(self.dtype)
        labels = np.random.default_rng(0).integers(
            1, self.classes, (self.rows, self.labels), np.int32
        )

        def train(loss: ArrayFunction, **options: str) -> Builder:
            both = jax.value_and_grad(functools.partial(loss, **options))
            return functools.partial(contenders.from_jax, both, logits, labels)

        builders = {
            "jaxops": train(jaxops.ctc_loss, reduction="sum"),
            "xla": train(jaxops.ctc_loss, reduction="sum", implementation="xla"),
            "optax": train(_optax_loss),
            "PyTorch": functools.partial(_torch, logits, labels),
        }
        # The peers keep logarithms in float32, so their gradients have only about three digits.
        return [Job("train", builders, ("optax", "PyTorch"), 0, 2 * logits.nbytes, tolerance=5e-3)]


def _optax_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    loss = optax.ctc_loss
    return loss(logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape)).sum()


@contenders.needs_torch
def _torch(torch: ModuleType, tensor: ToTensor, logits: Array, labels: Array) -> Contender:
    """It gets the time-major layout that it wants."""
    lengths = [[each.shape[1]] * len(labels) for each in (logits, labels)]
    logits = tensor(logits.swapaxes(0, 1)).contiguous().requires_grad_()
    labels = tensor(labels).long()

    def train() -> tuple["Tensor", ...]:
        value = torch.nn.functional.ctc_loss(
            logits.log_softmax(2), labels, *lengths, reduction="sum"
        )
        return value, *torch.autograd.grad(value, logits)

    return contenders.from_torch(torch, train, lambda out: [out[0], out[1].transpose(0, 1)])
