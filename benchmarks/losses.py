"""The mean cross-entropy with its gradients: jaxops, optax and PyTorch."""

import functools
from typing import Any

import jax
import numpy as np

import jaxops
from benchmarks import contenders
from benchmarks.contenders import Job, random
from benchmarks.shapes import LinearLoss, Loss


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
