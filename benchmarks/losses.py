"""The mean cross-entropy with its gradients: jaxops, optax and PyTorch."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxops
from benchmarks import contenders
from benchmarks.contenders import Job, random


class Loss(NamedTuple):
    shape: tuple[int, ...]  # the classes are axis 1

    def jobs(self) -> list[Job]:
        return jobs(self)


class LinearLoss(NamedTuple):
    tokens: int
    width: int
    classes: int

    def jobs(self) -> list[Job]:
        return linear_jobs(self)


# Standard shapes come first, then awkward ones. A GPU is timed on `GPU_FAMILIES`.
FAMILIES = {
    "loss": {
        "2048 x 32000": Loss((2048, 32000)),
        "256 x 8192": Loss((256, 8192)),
        "65536 x 128": Loss((65536, 128)),
        "pixels 8 x 21 x 256 x 256": Loss((8, 21, 256, 256)),
        "7 x 50257": Loss((7, 50257)),
        "4099 x 10": Loss((4099, 10)),
        "pixels 1 x 150 x 97 x 131": Loss((1, 150, 97, 131)),
    },
    "linear-loss": {
        "N2048 D256 V32000": LinearLoss(2048, 256, 32000),
        "N4096 D256 V32000": LinearLoss(4096, 256, 32000),
        "N1001 D384 V10007": LinearLoss(1001, 384, 10007),
    },
}
GPU_FAMILIES = FAMILIES


def _optax_loss(logits: Any, labels: Any) -> Any:
    optax = contenders.optional("optax")
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels, axis=1).mean()


def _from_jax(loss: Any, *args: Any) -> Any:
    train = jax.value_and_grad(loss, tuple(range(len(args) - 1)))
    return functools.partial(contenders.from_jax, train, *args)


@contenders.needs_torch
def _torch(torch: Any, tensor: Any, name: str, arrays: Any, labels: Any) -> Any:
    loss = getattr(torch.nn.functional, name, None)
    if loss is None:
        return None
    args, targets = [tensor(each).requires_grad_() for each in arrays], tensor(labels).long()
    # Without options, PyTorch's linear loss holds all the logits.
    options = {"options": torch.nn.LinearCrossEntropyOptions()} if len(args) == 2 else {}

    def train() -> Any:
        value = loss(*args, targets, **options)
        return value, *torch.autograd.grad(value, args)

    return contenders.from_torch(torch, train, lambda out: [*out[:2], *(k.T for k in out[2:])])


def jobs(shape: Loss) -> list[Job]:
    logits, (rows, classes, *pixels) = random(0, *shape.shape, scale=2), shape.shape
    labels = np.random.default_rng(0).integers(0, classes, (rows, *pixels), np.int32)
    ours = functools.partial(jaxops.softmax_cross_entropy, axis=1)
    builders = {
        "jaxops": _from_jax(ours, logits, labels),
        "xla": _from_jax(functools.partial(ours, implementation="xla"), logits, labels),
        "optax": _from_jax(_optax_loss, logits, labels),
        "PyTorch": functools.partial(_torch, "cross_entropy", [logits], labels),
    }
    return [Job("train", builders, ("optax", "PyTorch"), bytes_moved=2 * logits.nbytes)]


def linear_jobs(shape: LinearLoss) -> list[Job]:
    tokens, width, classes = shape
    x, kernel = random(0, tokens, width), random(1, width, classes, scale=width**-0.5)
    labels = np.random.default_rng(0).integers(0, classes, tokens, np.int32)
    ours, args = jaxops.linear_softmax_cross_entropy, (x, kernel, labels)
    table = np.ascontiguousarray(kernel.T)
    builders = {
        "jaxops": _from_jax(ours, *args),
        "xla": _from_jax(functools.partial(ours, implementation="xla"), *args),
        "optax": _from_jax(lambda x, kernel, labels: _optax_loss(x @ kernel, labels), *args),
        "PyTorch": functools.partial(_torch, "linear_cross_entropy", [x, table], labels),
    }
    return [Job("train", builders, ("optax",), flops=6 * tokens * width * classes)]
