"""The mean cross-entropy with its gradients: jaxops, optax and PyTorch. All the losses' shapes."""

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
from benchmarks.ctc import Ctc
from benchmarks.last_layer import Divergence, LinearLoss, LogProbs

if TYPE_CHECKING:
    from torch import Tensor


class Loss(NamedTuple):
    shape: tuple[int, ...]  # the classes are axis 1
    dtype: str = "float32"

    def jobs(self) -> list[Job]:
        rows, classes, *pixels = self.shape
        logits = random(0, *self.shape, scale=2).astype(self.dtype)
        labels = np.random.default_rng(0).integers(0, classes, (rows, *pixels), np.int32)

        def train(loss: ArrayFunction, **options: str) -> Builder:
            both = jax.value_and_grad(functools.partial(loss, axis=1, **options))
            return functools.partial(contenders.from_jax, both, logits, labels)

        builders = {
            "jaxops": train(jaxops.softmax_cross_entropy),
            "xla": train(jaxops.softmax_cross_entropy, implementation="xla"),
            "optax": train(_optax_loss),
            "PyTorch": functools.partial(_torch, logits, labels),
        }
        tolerance = 1e-4 if self.dtype == "float32" else 3e-2
        rivals = ("optax", "PyTorch")
        return [Job("train", builders, rivals, bytes_moved=2 * logits.nbytes, tolerance=tolerance)]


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
        "2048 x 32000 bfloat16": Loss((2048, 32000), "bfloat16"),
    },
    "linear-loss": {
        "N2048 D256 V32000": LinearLoss(2048, 256, 32000),
        "N4096 D256 V32000": LinearLoss(4096, 256, 32000),
        "N1001 D384 V10007": LinearLoss(1001, 384, 10007),
        "N2048 D256 V32000 tied": LinearLoss(2048, 256, 32000, tied=True),
        "N2048 D256 V32000 75% ignored": LinearLoss(2048, 256, 32000, ignored=0.75),
    },
    "post-training": {
        "log-probs N2048 D256 V32000": LogProbs(2048, 256, 32000),
        "divergence N2048 D256 V32000": Divergence(2048, 256, 32000),
    },
    "ctc": {
        "B32 T500 V1024 L100": Ctc(32, 500, 1024, 100),
        "B32 T1000 V32 L200": Ctc(32, 1000, 32, 200),
        "B5 T63 V37 L11": Ctc(5, 63, 37, 11),
    },
}
GPU_FAMILIES = {
    "loss": {
        "8192 x 32000": Loss((8192, 32000)),
        "8192 x 32000 bfloat16": Loss((8192, 32000), "bfloat16"),
        "2048 x 128256 bfloat16": Loss((2048, 128256), "bfloat16"),
        "262144 x 1000 bfloat16": Loss((262144, 1000), "bfloat16"),
        "pixels 16 x 21 x 512 x 512": Loss((16, 21, 512, 512)),
        "4096 x 50257 bfloat16": Loss((4096, 50257), "bfloat16"),
    },
    "linear-loss": {
        "N16384 D768 V50257": LinearLoss(16384, 768, 50257, "bfloat16", tied=True),
        "N8192 D4096 V128256": LinearLoss(8192, 4096, 128256, "bfloat16", tied=True),
        "N8192 D2304 V256000": LinearLoss(8192, 2304, 256000, "bfloat16", tied=True),
        "N16384 D768 V50257 75% ignored": LinearLoss(16384, 768, 50257, "bfloat16", True, 0.75),
    },
    "post-training": {
        "log-probs N16384 D768 V50257": LogProbs(16384, 768, 50257, "bfloat16"),
        "divergence N16384 D768 V50257": Divergence(16384, 768, 50257, "bfloat16"),
    },
    "ctc": {name: FAMILIES["ctc"][name] for name in ("B32 T500 V1024 L100", "B32 T1000 V32 L200")},
}


def _optax_loss(logits: jax.Array, labels: jax.Array, axis: int) -> jax.Array:
    loss = optax.softmax_cross_entropy_with_integer_labels
    return loss(logits.astype(jnp.float32), labels, axis=axis).mean()


@contenders.needs_torch
def _torch(torch: ModuleType, tensor: ToTensor, logits: Array, labels: Array) -> Contender:
    logits, labels = tensor(logits).requires_grad_(), tensor(labels).long()

    def train() -> tuple["Tensor", ...]:
        value = torch.nn.functional.cross_entropy(logits, labels)
        return value, *torch.autograd.grad(value, logits)

    return contenders.from_torch(torch, train)
